//! Arguments of the upstream programs, and the `--*-arg` values that override them.

use std::fmt;
use std::str::FromStr;

use crate::value::Invalid;

/// A program's `--key=value` arguments in order. A key may repeat.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Args(Vec<(String, String)>);

impl Args {
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes `value` the only value of `key`.
    pub fn set(&mut self, key: &str, value: impl ToString) -> &mut Self {
        let place = self.first_place(key);
        self.remove(key);
        self.0.insert(place, (key.to_owned(), value.to_string()));
        self
    }

    /// Adds a value after those that `key` already has.
    pub fn append(&mut self, key: &str, value: impl ToString) -> &mut Self {
        let place = self.0.iter().rposition(|(k, _)| k == key).map_or(self.0.len(), |last| last + 1);
        self.0.insert(place, (key.to_owned(), value.to_string()));
        self
    }

    /// The last value, which is the one that a single-valued flag takes.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.get_all(key).pop()
    }

    pub fn get_all(&self, key: &str) -> Vec<&str> {
        self.iter().filter(|(k, _)| *k == key).map(|(_, value)| value).collect()
    }

    pub fn remove(&mut self, key: &str) -> &mut Self {
        self.0.retain(|(k, _)| k != key);
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn to_command_line(&self) -> Vec<String> {
        self.iter().map(|(key, value)| format!("--{key}={value}")).collect()
    }

    fn first_place(&self, key: &str) -> usize {
        self.0.iter().position(|(k, _)| k == key).unwrap_or(self.0.len())
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Args {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl fmt::Debug for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.to_command_line()).finish()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Placement {
    Before,
    Replace,
    After,
}

/// One `--*-arg` value: `key=value`, `--key=value`, a bare `key` (true), `key+=value` or `key-=value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtraArg {
    key: String,
    placement: Placement,
    value: String,
}

impl FromStr for ExtraArg {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let text = given.trim_start().trim_start_matches('-');
        let (key, value) = text.split_once('=').unwrap_or((text.trim_end(), "true"));
        let (key, placement) = match (key.strip_suffix('+'), key.strip_suffix('-')) {
            (Some(key), _) => (key, Placement::After),
            (_, Some(key)) => (key, Placement::Before),
            _ => (key, Placement::Replace),
        };
        if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            return Err(Invalid::new(key, "is not an argument's name; write key=value, such as max-pods=200"));
        }
        if value.contains('\0') {
            return Err(Invalid::new(key, "has a NUL character in its value; remove it"));
        }
        // Kubernetes's programs read `_` in a flag's name as `-`, so both must override the same default.
        Ok(Self { key: key.replace('_', "-"), placement, value: value.to_owned() })
    }
}

/// The user's overrides for one program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraArgs(Vec<ExtraArg>);

impl ExtraArgs {
    pub fn parse<S: AsRef<str>>(values: impl IntoIterator<Item = S>) -> Result<Self, Invalid> {
        values.into_iter().map(|value| value.as_ref().parse()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys that the user named, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|arg| arg.key.as_str())
    }

    /// `key=value` replaces the default, `key+=value` goes after it and `key-=value` before it.
    /// Nothing that the user gave is dropped: a key given twice is passed twice.
    pub fn merge(&self, defaults: Args) -> Args {
        let mut args = defaults;
        for arg in self.placed(Placement::Replace) {
            args.remove(&arg.key);
        }
        for arg in self.placed(Placement::Replace).chain(self.placed(Placement::After)) {
            args.append(&arg.key, &arg.value);
        }
        for arg in self.placed(Placement::Before).rev() {
            args.0.insert(args.first_place(&arg.key), (arg.key.clone(), arg.value.clone()));
        }
        args
    }

    fn placed(&self, placement: Placement) -> impl DoubleEndedIterator<Item = &ExtraArg> {
        self.0.iter().filter(move |arg| arg.placement == placement)
    }
}

impl FromIterator<ExtraArg> for ExtraArgs {
    fn from_iter<I: IntoIterator<Item = ExtraArg>>(args: I) -> Self {
        Self(args.into_iter().collect())
    }
}
