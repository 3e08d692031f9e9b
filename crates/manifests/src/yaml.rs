//! Turns YAML into JSON values, one document at a time.
//!
//! This works on the parser's events, since a deserializer neither types words as kubectl does nor keeps lines.
//! No error quotes the file, which may hold a Secret.

use std::collections::{HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};

use crate::limits::{DEEPEST, LARGEST_FILE, MOST_VALUES};
use crate::parse::{Document, Fault, fault};
use crate::scalar;

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

pub(crate) fn read(text: &str, mut take: impl FnMut(Document) -> Result<(), Fault>) -> Result<(), Fault> {
    let mut builder = Builder::default();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| explain(&error, text))?;
        if let Some(document) = builder.take(event, span.start.line())? {
            // Some mistakes turn a whole object into one text.
            let source = document.value.is_string().then(|| text.lines().nth(document.line.saturating_sub(1)));
            if let Some(cause) = source.flatten().and_then(usual_cause) {
                return fault(document.line, cause);
            }
            take(document)?;
        }
    }
    Ok(())
}

/// Puts the usual causes in words; the parser names only the symptom, often a line late.
fn explain(error: &ScanError, text: &str) -> Fault {
    let line = error.marker().line().min(text.lines().count()).max(1);
    // The parser looks ahead through brackets, and so meets its own limit before ours.
    if error.info().contains("recursion limit") {
        return Fault { line, message: too_deep() };
    }
    let mut suspects = (1..).zip(text.lines()).skip(line.saturating_sub(2)).take(2);
    let known = suspects.find_map(|(line, source)| Some(Fault { line, message: usual_cause(source)?.to_owned() }));
    known.unwrap_or_else(|| {
        // Some of the parser's messages go on to show a character of the file.
        let info = error.info().to_string();
        let symptom = info.split(['`', '\'', '"']).next().unwrap_or_default().trim_end_matches([' ', ':', ',']);
        let fix = "check the indentation, and quote values that hold punctuation";
        Fault { line, message: format!("not valid YAML ({symptom}); {fix}") }
    })
}

fn too_deep() -> String {
    format!("values nest over {DEEPEST} deep; flatten them")
}

fn usual_cause(source: &str) -> Option<&'static str> {
    let indentation = &source[..source.len() - source.trim_start().len()];
    if indentation.contains('\t') {
        Some("this line is indented with a tab, which YAML forbids; use spaces")
    } else if source.contains('\u{a0}') {
        Some("this line has a no-break space, as text copied from a web page often does; use plain spaces")
    } else if source.starts_with("```") {
        Some("this line is a Markdown code fence; remove it, and the one that closes it")
    } else if source.trim_start().starts_with("//") {
        Some("this line is a `//` comment, which neither JSON nor YAML has; remove it")
    } else if source.starts_with("<<<<<<<") {
        Some("this line marks a merge conflict; resolve it")
    } else {
        None
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
    depth: usize,
}

#[derive(Clone)]
struct Node {
    value: Value,
    size: Size,
    /// An unquoted `<<`.
    is_merge: bool,
}

enum Key {
    Name(String),
    Merge,
}

enum Content {
    List(Vec<Value>),
    /// With the key whose value comes next.
    Map(Map<String, Value>, Option<Key>),
}

struct Open {
    line: usize,
    anchor: usize,
    size: Size,
    content: Content,
}

#[derive(Default)]
struct Builder {
    open: Vec<Open>,
    anchors: HashMap<usize, Node>,
    /// Of this document.
    top_keys: HashSet<String>,
    item_lines: Vec<usize>,
    /// Of the file, with every copy that an anchor or an alias makes.
    total: Size,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, line: usize) -> Result<Option<Document>, Fault> {
        // An unquoted password that starts with '!' would otherwise vanish without a word.
        if event.tag().is_some_and(|tag| tag.suffix_in_namespace(STANDARD_TAGS).is_none()) {
            return fault(line, "a value starts with '!', which YAML reads as a tag; put it in quotes");
        }
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let size = Size { values: 1, bytes: value.len(), depth: 0 };
                self.count(size, line)?;
                let is_merge = is_plain && value == "<<";
                let value = typed(&value, is_plain, tag.as_deref()).or_else(|message| fault(line, message))?;
                self.place(Node { value, size, is_merge }, anchor_id, line)
            }
            Event::Alias { anchor_id, .. } => {
                let Some(node) = self.anchors.get(&anchor_id).cloned() else {
                    return fault(line, "an alias names no finished value of its document; write the value out");
                };
                self.count(node.size, line)?;
                self.place(node, 0, line)
            }
            Event::SequenceStart { anchor_id, .. } => self.begin(Content::List(Vec::new()), anchor_id, line),
            Event::MappingStart { anchor_id, .. } => self.begin(Content::Map(Map::new(), None), anchor_id, line),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { line, anchor, size, content }) = self.open.pop() else { return Ok(None) };
                let value = match content {
                    Content::List(items) => Value::Array(items),
                    Content::Map(entries, _) => Value::Object(entries),
                };
                self.place(Node { value, size, is_merge: false }, anchor, line)
            }
            _ => Ok(None),
        }
    }

    fn begin(&mut self, content: Content, anchor: usize, line: usize) -> Result<Option<Document>, Fault> {
        let size = Size { values: 1, bytes: 0, depth: 1 };
        self.count(size, line)?;
        self.open.push(Open { line, anchor, size, content });
        Ok(None)
    }

    fn count(&mut self, size: Size, line: usize) -> Result<(), Fault> {
        self.total.values += size.values;
        self.total.bytes += size.bytes;
        if self.open.len() + size.depth > DEEPEST {
            return fault(line, too_deep());
        }
        if self.total.values > MOST_VALUES || self.total.bytes > 2 * LARGEST_FILE {
            let limit = format!("{MOST_VALUES} values or {} MiB", (2 * LARGEST_FILE) >> 20);
            return fault(line, format!("with its aliases written out the file is over {limit}; split it"));
        }
        Ok(())
    }

    fn place(&mut self, node: Node, anchor: usize, line: usize) -> Result<Option<Document>, Fault> {
        if anchor != 0 {
            self.count(node.size, line)?;
            self.anchors.insert(anchor, node.clone());
        }
        if let [Open { content: Content::Map(_, Some(Key::Name(key))), .. }, _] = &self.open[..]
            && key == "items"
        {
            self.item_lines.push(line);
        }
        let is_top = self.open.len() == 1;
        let Some(Open { size, content, .. }) = self.open.last_mut() else {
            self.anchors.clear();
            self.top_keys.clear();
            return Ok(Some(Document { line, value: node.value, item_lines: std::mem::take(&mut self.item_lines) }));
        };
        size.values += node.size.values;
        size.bytes += node.size.bytes;
        size.depth = size.depth.max(node.size.depth + 1);
        match content {
            Content::List(items) => items.push(node.value),
            Content::Map(entries, next) => match next.take() {
                Some(Key::Name(name)) => _ = entries.insert(name, node.value),
                Some(Key::Merge) => merge(entries, node.value, line)?,
                None if node.is_merge => *next = Some(Key::Merge),
                None => {
                    let name = key(node.value, line)?;
                    // Further down the last one wins, as with kubectl. Here a whole object would be dropped.
                    if is_top && !self.top_keys.insert(name.clone()) {
                        return fault(line, "this key is in the object already; put a line `---` between objects");
                    }
                    *next = Some(Key::Name(name));
                }
            },
        }
        Ok(None)
    }
}

fn typed(text: &str, is_plain: bool, tag: Option<&Tag>) -> Result<Value, &'static str> {
    let word = || scalar::resolve(text).ok_or("this number is not finite; put it in quotes if it is text");
    let word_that = |fits: fn(&Value) -> bool| Some(word()?).filter(fits).ok_or("this value does not fit its tag");
    match tag.and_then(|tag| tag.suffix_in_namespace(STANDARD_TAGS)).as_deref() {
        None if is_plain => word(),
        Some("null") => word_that(Value::is_null),
        Some("bool") => word_that(Value::is_boolean),
        Some("int" | "float") => word_that(Value::is_number),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            text.map(Value::String).ok_or("this !!binary value is not text in base64; remove the tag")
        }
        _ => Ok(text.into()),
    }
}

fn key(value: Value, line: usize) -> Result<String, Fault> {
    match value {
        Value::String(name) => Ok(name),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        Value::Null => fault(line, "a key is empty or null; put it in quotes"),
        _ => fault(line, "a key is a list or a map, as in a template's `{{ }}`; render the template, or use quotes"),
    }
}

/// As with kubectl, a merge also replaces the keys above it. Of several maps the first wins.
fn merge(entries: &mut Map<String, Value>, merged: Value, line: usize) -> Result<(), Fault> {
    let maps = match merged {
        Value::Array(maps) => maps,
        map => vec![map],
    };
    for map in maps.into_iter().rev() {
        let Value::Object(map) = map else { return fault(line, "`<<` takes a map or a list of maps") };
        entries.extend(map);
    }
    Ok(())
}
