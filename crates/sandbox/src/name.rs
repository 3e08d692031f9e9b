//! Names of sandboxes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 63;

/// A DNS label, so safe in a path and in a cgroup's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let well_formed = given.bytes().all(allowed) && !given.starts_with('-') && !given.ends_with('-');
        if well_formed && (1..=MAX_LENGTH).contains(&given.len()) {
            return Ok(Self(given.to_owned()));
        }
        Err(format!("a sandbox's name is 1 to {MAX_LENGTH} lower-case letters, digits and inner dashes, like `demo-1`"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
