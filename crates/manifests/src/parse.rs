//! From a file's bytes to its objects. No error quotes the file.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::limits::{LONGEST_TYPE, MOST_OBJECTS, MOST_VALUES};
use crate::object::Object;
use crate::yaml;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub line: usize,
    pub message: String,
}

pub(crate) fn fault<T>(line: usize, message: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { line, message: message.into() })
}

pub(crate) struct Document {
    pub line: usize,
    pub value: Value,
    /// Where each of a list's `items` starts.
    pub item_lines: Vec<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Manifest {
    pub objects: Vec<Object>,
    /// An empty `List` says that there are no objects. An empty file says nothing.
    pub has_list: bool,
}

impl Manifest {
    pub(crate) fn is_blank(&self) -> bool {
        self.objects.is_empty() && !self.has_list
    }

    fn add(&mut self, Document { line, mut value, item_lines }: Document) -> Result<(), Fault> {
        let listed_kind = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
        // A custom kind may end in List too, but has a name.
        let is_list = |kind: &String| kind.is_empty() || value["metadata"]["name"].is_null();
        let Some(listed_kind) = listed_kind.filter(is_list) else {
            if self.objects.len() == MOST_OBJECTS && !value.is_null() {
                return fault(line, format!("the file has over {MOST_OBJECTS} objects; split it"));
            }
            if !value.is_null() {
                self.objects.push(Object::new(line, value).or_else(|message| fault(line, message))?);
            }
            return Ok(());
        };
        let Value::Array(items) = value["items"].take() else {
            return fault(line, "this list has no items; write `items: []` if it is meant to be empty");
        };
        self.has_list = true;
        // Each item gets a copy of these, so only what could be true is handed down.
        let is_short = |text: &str| (1..=LONGEST_TYPE).contains(&text.len());
        let is_typed = is_short(&listed_kind) && value["apiVersion"].as_str().is_some_and(is_short);
        for (index, mut item) in items.into_iter().enumerate() {
            // The API leaves both out of the items of a ConfigMapList, for one.
            if item.is_object() && is_typed && item["kind"].is_null() && item["apiVersion"].is_null() {
                item["kind"] = listed_kind.as_str().into();
                item["apiVersion"] = value["apiVersion"].clone();
            }
            let line = item_lines.get(index).copied().unwrap_or(line);
            self.add(Document { line, value: item, item_lines: Vec::new() })?;
        }
        Ok(())
    }
}

/// UTF-8, or UTF-16 with a byte-order mark. Also says whether some bytes were neither.
pub(crate) fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Files joined by `cat` keep their marks.
    (text.replace("\n\u{feff}", "\n"), is_malformed)
}

/// The content tells YAML from JSON. `is_named_json` only chooses whose error is shown.
pub(crate) fn parse(bytes: &[u8], is_named_json: bool) -> Result<Manifest, Fault> {
    let (mut text, is_malformed) = decode(bytes);
    if let Some(at) = text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        return fault(text[..at].matches('\n').count() + 1, "this line is not UTF-8 text; save the file as UTF-8");
    }
    // kubectl does so too, which shows in a block of text at the file's end.
    if !text.ends_with('\n') {
        text.push('\n');
    }
    let mut json_fault = None;
    if text.trim_start().starts_with('{') {
        match json_documents(&text) {
            Ok(documents) => {
                let mut manifest = Manifest::default();
                return documents.into_iter().try_for_each(|document| manifest.add(document)).map(|()| manifest);
            }
            Err(fault) => json_fault = is_named_json.then_some(fault),
        }
    }
    let mut manifest = Manifest::default();
    yaml::read(&text, |document| manifest.add(document)).map_err(|fault| json_fault.unwrap_or(fault))?;
    Ok(manifest)
}

/// One value after another, as `jq` writes them.
fn json_documents(text: &str) -> Result<Vec<Document>, Fault> {
    #[derive(Default, Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }

    if text.bytes().filter(|byte| b",[{".contains(byte)).count() > MOST_VALUES {
        return fault(1, format!("the file has over {MOST_VALUES} values; split it"));
    }
    let (mut counted, mut line) = (0, 1);
    let mut line_at = |offset: usize| {
        line += text[counted..offset].matches('\n').count();
        counted = offset;
        line
    };
    let (mut documents, mut values) = (Vec::new(), serde_json::Deserializer::from_str(text).into_iter::<Value>());
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        let value = match values.next() {
            None => return Ok(documents),
            Some(Ok(value)) => value,
            Some(Err(error)) => return fault(error.line(), format!("not valid JSON ({error})")),
        };
        let list: List<'_> = serde_json::from_str(&text[start..values.byte_offset()]).unwrap_or_default();
        let line = line_at(start);
        let item_lines = list.items.iter().map(|item| line_at(item.get().as_ptr().addr() - text.as_ptr().addr()));
        documents.push(Document { line, value, item_lines: item_lines.collect() });
    }
}
