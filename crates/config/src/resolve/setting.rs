//! One flag's value, and where each part of it came from.

use std::fmt;
use std::path::PathBuf;

use crate::flags::{Flag, Kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Default,
    Environment(String),
    File { path: PathBuf, line: usize },
    CommandLine,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Environment(name) => write!(f, "environment {name}"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::CommandLine => f.write_str("command line"),
        }
    }
}

/// A value as `config show` reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Switch(bool),
    /// As it was written; empty when unset.
    Text(String),
    List(Vec<String>),
}

#[derive(Clone)]
pub(crate) struct Item {
    pub text: String,
    pub source: Source,
}

#[derive(Clone)]
pub struct Setting {
    pub(crate) flag: &'static Flag,
    /// At most one unless the flag is repeatable. A switch holds `true` or `false`.
    pub(crate) items: Vec<Item>,
}

impl Setting {
    pub fn name(&self) -> &'static str {
        self.flag.name
    }

    /// Whether a person set it, even if to the default.
    pub fn is_set(&self) -> bool {
        self.items.iter().any(|item| item.source != Source::Default)
    }

    /// The environment variables that can set it.
    pub fn variables(&self) -> Vec<String> {
        self.flag.variable.map(|variable| variable.names()).unwrap_or_default()
    }

    pub fn is_path(&self) -> bool {
        matches!(self.flag.placeholder, "FILE" | "DIR")
    }

    /// A secret reads `<hidden>`.
    pub fn value(&self) -> Value {
        if self.flag.secret && !self.items.is_empty() { Value::Text("<hidden>".into()) } else { self.exposed_value() }
    }

    pub fn exposed_value(&self) -> Value {
        match self.flag.kind {
            Kind::Switch => Value::Switch(self.text() == Some("true")),
            Kind::Text | Kind::CommaText => Value::Text(self.text().unwrap_or_default().to_owned()),
            Kind::List | Kind::CommaList => Value::List(self.items.iter().map(|item| item.text.clone()).collect()),
        }
    }

    /// As the flag would be given on a command line, once for each. Secrets are not hidden.
    pub fn exposed_texts(&self) -> Vec<String> {
        match self.exposed_value() {
            Value::Switch(on) => vec![on.to_string()],
            Value::Text(text) if text.is_empty() => Vec::new(),
            Value::Text(text) => vec![text],
            Value::List(items) => items,
        }
    }

    /// Where the value came from. A list can have several sources; each file is named once.
    pub fn source(&self) -> String {
        let mut sources: Vec<_> = self.items.iter().map(|item| &item.source).collect();
        sources.dedup_by(|a, b| match (a, b) {
            (Source::File { path: a, .. }, Source::File { path: b, .. }) => a == b,
            (a, b) => a == b,
        });
        if sources.is_empty() {
            sources.push(&Source::Default);
        }
        sources.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn text(&self) -> Option<&str> {
        self.items.last().map(|item| item.text.as_str())
    }

    pub(crate) fn texts(&self) -> Vec<&str> {
        self.items.iter().map(|item| item.text.as_str()).collect()
    }

    /// Adds to a list, and replaces anything else. A blank adds nothing.
    pub(super) fn add(&mut self, text: &str, source: &Source) -> Result<(), String> {
        let item = |text: &str| Item { text: text.to_owned(), source: source.clone() };
        if text.trim().is_empty() {
            return Ok(());
        }
        match self.flag.kind {
            Kind::Switch => {
                let on = crate::value::parse_bool(text.trim()).map_err(|error| about(self.name(), source, error))?;
                self.items = vec![item(&on.to_string())];
            }
            Kind::Text | Kind::CommaText => self.items = vec![item(text.trim())],
            Kind::List => self.items.push(item(text)),
            Kind::CommaList => self.items.extend(text.split(',').map(str::trim).filter(|s| !s.is_empty()).map(item)),
        }
        Ok(())
    }
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:?} ({})", self.name(), self.value(), self.source())
    }
}

/// A flag's name with the place to go and change it.
pub(crate) fn label(name: &str, source: &Source) -> String {
    match source {
        Source::CommandLine => format!("--{name}"),
        _ => format!("--{name} ({source})"),
    }
}

pub(crate) fn about(name: &str, source: &Source, message: impl fmt::Display) -> String {
    format!("{}: {message}", label(name, source))
}
