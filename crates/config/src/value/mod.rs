//! The types of single settings. Each is checked when it is parsed, and so is safe to use anywhere after.

mod endpoints;
mod labels;
mod names;
mod ranges;
mod scalars;
mod secret;

pub use endpoints::{DatastoreEndpoint, ServerUrl};
pub use labels::{Label, Taint, TaintEffect};
pub use names::{DnsName, NodeName, San};
pub(crate) use ranges::parse_range;
pub use ranges::{PortRange, Ranges};
pub(crate) use scalars::*;
pub use scalars::{parse_bool, parse_duration};
pub use secret::Secret;

/// A value that cannot be used, with the reason and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    /// `complaint` continues a sentence that starts with the quoted value.
    pub(crate) fn new(given: &str, complaint: impl std::fmt::Display) -> Self {
        Self(format!("{} {complaint}", quote(given)))
    }

    /// For values that may hold a password, which must not be repeated.
    pub(crate) fn unquoted(sentence: impl Into<String>) -> Self {
        Self(sentence.into())
    }
}

/// Users' text as it goes into a message: on one line, and short.
pub(crate) fn quote(text: &str) -> String {
    const LONGEST: usize = 120;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
