//! Turns a settings file into its keys and values.
//!
//! This works on the parser's events, not through serde, because it needs what a deserializer drops:
//! each scalar as it was written, repeated keys, and lines. No error quotes the file, which holds secrets.

use std::collections::HashMap;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, ScanError, Span};

const DEEPEST: usize = 16;
const MOST_KEYS: usize = 1_000;
/// These two count an alias as a copy of what it names.
const MOST_VALUES: usize = 10_000;
const MOST_BYTES: usize = 2 << 20;

pub struct Node {
    pub line: usize,
    pub content: Content,
    size: Size,
}

pub enum Content {
    /// Null is empty.
    Text(String),
    List(Vec<Rc<Node>>),
    /// Keys and values by turns.
    Map(Vec<Rc<Node>>),
}

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
    depth: usize,
}

pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Rc<Node>,
}

#[derive(Debug)]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

fn fault<T>(line: usize, message: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { line, message: message.into() })
}

fn too_deep() -> String {
    format!("values nest over {DEEPEST} deep; a setting is a value or a flat list")
}

/// The top-level entries of every document, in order.
pub fn parse(text: &str) -> Result<Vec<Entry>, Fault> {
    let mut builder = Builder::default();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| explain(&error, text))?;
        builder.take(event, span)?;
    }
    let mut entries = Vec::new();
    for document in &builder.documents {
        entries.extend(entries_of(document)?);
    }
    match entries.get(MOST_KEYS) {
        Some(entry) => fault(entry.line, format!("the file has over {MOST_KEYS} keys; write repeated keys as lists")),
        None => Ok(entries),
    }
}

/// A map's entries, with those of its merge keys. A blank has none.
pub fn entries_of(node: &Node) -> Result<Vec<Entry>, Fault> {
    const SHAPE: &str = "expected `flag-name: value`, with a space after the colon and no leading dashes";
    let children = match &node.content {
        Content::Map(children) => children,
        Content::Text(text) if text.trim().is_empty() => return Ok(Vec::new()),
        _ => return fault(node.line, SHAPE),
    };
    let (mut entries, mut inherited) = (Vec::new(), Vec::new());
    for [key, value] in children.as_chunks().0 {
        match (&key.content, &value.content) {
            (Content::Text(name), Content::List(maps)) if name == "<<" => inherited.extend(maps),
            (Content::Text(name), _) if name == "<<" => inherited.push(value),
            (Content::Text(name), _) => {
                entries.push(Entry { key: name.trim().to_owned(), line: key.line, value: value.clone() })
            }
            _ => return fault(key.line, SHAPE),
        }
    }
    // YAML's merge key: a map's own keys win, then those of the maps named first.
    for map in inherited {
        let mut merged = entries_of(map)?;
        merged.retain(|new| entries.iter().all(|entry| entry.key != new.key));
        entries.splice(0..0, merged);
    }
    Ok(entries)
}

/// The line and the cause, if a text that another parser has refused has one of the usual typing mistakes.
pub fn typing_mistake(text: &str) -> Option<(usize, &'static str)> {
    (1..)
        .zip(text.lines())
        .filter(|(_, source)| is_content(source))
        .find_map(|(line, it)| Some((line, usual_cause(it)?)))
}

fn is_content(source: &str) -> bool {
    !source.trim().is_empty() && !source.trim_start().starts_with('#')
}

/// Puts the usual causes in words; the parser's own message names only the symptom.
fn explain(error: &ScanError, text: &str) -> Fault {
    let line = error.marker().line();
    // The parser looks ahead through brackets, and so meets its own limit before ours.
    if error.info().contains("recursion limit") {
        return Fault { line, message: too_deep() };
    }
    // The parser often stumbles one line after the cause, so look at that line too.
    let so_far: Vec<_> = (1..).zip(text.lines()).take(line).collect();
    let mut suspects = so_far.into_iter().rev().filter(|(_, source)| is_content(source)).take(2);
    let known = suspects.find_map(|(line, source)| Some(Fault { line, message: usual_cause(source)?.to_owned() }));
    known.unwrap_or_else(|| Fault {
        line,
        message: format!(
            "not valid YAML ({}); check the indentation, and quote values that hold punctuation",
            error.info()
        ),
    })
}

fn usual_cause(source: &str) -> Option<&'static str> {
    let indentation = &source[..source.len() - source.trim_start().len()];
    let is_name = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-+".contains(c));
    let lacks_space = |(key, rest): (&str, &str)| is_name(key) && rest.starts_with(|c: char| !c.is_whitespace());
    if indentation.contains('\t') {
        Some("this line is indented with a tab, which YAML forbids; use spaces")
    } else if source.contains('\u{a0}') {
        Some("this line has a no-break space, as text copied from a web page often does; use plain spaces")
    } else if source.trim_start().starts_with("*:") {
        Some("this line starts with '*', which YAML reads as an alias; put it in quotes")
    } else if source.starts_with("```") {
        Some("this line is a Markdown code fence; remove it, and the one that closes it")
    } else if source.split_once(':').is_some_and(lacks_space) {
        Some("this line has no space after its colon; add one")
    } else {
        None
    }
}

struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Rc<Node>>,
}

#[derive(Default)]
struct Builder {
    open: Vec<Open>,
    anchors: HashMap<usize, Rc<Node>>,
    documents: Vec<Rc<Node>>,
    total: Size,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, span: Span) -> Result<(), Fault> {
        let line = span.start.line();
        // An unquoted password that starts with '!' or '&' would otherwise vanish without a word.
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return fault(line, "a value starts with '!', which YAML reads as a tag; put it in quotes");
        }
        match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                if plain && value.contains(" - ") && span.end.line() > line {
                    return fault(line + 1, "this list item is indented more than the one above; line them up");
                }
                let null = plain && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                if null && anchor_id != 0 {
                    return fault(line, "a value starts with '&', which YAML reads as an anchor; put it in quotes");
                }
                let text = if null { "" } else { &value };
                let size = Size { values: 1, bytes: text.len(), depth: 0 };
                self.count(size, line)?;
                self.place(Rc::new(Node { line, content: Content::Text(text.to_owned()), size }), anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let Some(node) = self.anchors.get(&anchor_id).cloned() else {
                    return fault(line, "an alias is inside the value that it names; write the value out");
                };
                self.count(node.size, line)?;
                self.place(node, 0);
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                self.count(Size { values: 1, bytes: 0, depth: 1 }, line)?;
                self.open.push(Open { line, anchor: anchor_id, children: Vec::new() });
            }
            Event::SequenceEnd { .. } => self.close(Content::List),
            Event::MappingEnd { .. } => self.close(Content::Map),
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, size: Size, line: usize) -> Result<(), Fault> {
        self.total.values += size.values;
        self.total.bytes += size.bytes;
        if self.open.len() + size.depth > DEEPEST {
            return fault(line, too_deep());
        }
        if self.total.values > MOST_VALUES || self.total.bytes > MOST_BYTES {
            return fault(
                line,
                format!("with aliases written out the file is over {MOST_VALUES} values or 2 MiB; shorten it"),
            );
        }
        Ok(())
    }

    fn close(&mut self, content: fn(Vec<Rc<Node>>) -> Content) {
        let Some(Open { line, anchor, children }) = self.open.pop() else { return };
        let size = children.iter().fold(Size { values: 1, bytes: 0, depth: 1 }, |size, child| Size {
            values: size.values + child.size.values,
            bytes: size.bytes + child.size.bytes,
            depth: size.depth.max(child.size.depth + 1),
        });
        self.place(Rc::new(Node { line, content: content(children), size }), anchor);
    }

    fn place(&mut self, node: Rc<Node>, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None => self.documents.push(node),
        }
    }
}
