//! Kubernetes minors, and those that this release runs.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// The N of Kubernetes 1.N.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Minor(pub u16);

impl Minor {
    /// Oldest first, without gaps. The pin file has a row for each.
    pub const SUPPORTED: &[Self] = &[Self(33), Self(34)];
    pub const OLDEST: Self = Self::SUPPORTED[0];
    pub const NEWEST: Self = Self::SUPPORTED[Self::SUPPORTED.len() - 1];

    /// The pinned version, such as `1.34.3`, if this minor is supported.
    pub fn version(self) -> Option<&'static str> {
        crate::pins::Pin::in_minor(crate::Program::Kubelet, self).map(|pin| pin.project.version.as_str())
    }

    /// For people: the pinned version, or else the minor alone.
    pub fn describe(self) -> String {
        self.version().map_or_else(|| self.to_string(), str::to_owned)
    }

    /// Where a `--components-dir` keeps this minor's programs apart from those of others.
    pub fn folder(self) -> String {
        format!("kubernetes-{self}")
    }
}

impl Default for Minor {
    fn default() -> Self {
        Self::NEWEST
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a version of Kubernetes; write it like {newest}", newest = Minor::NEWEST)]
pub struct NotAVersion(String);

/// Also takes a whole version, as in `v1.34.3+k3s1`.
impl FromStr for Minor {
    type Err = NotAVersion;

    fn from_str(given: &str) -> Result<Self, NotAVersion> {
        let rest = given.strip_prefix('v').unwrap_or(given).strip_prefix("1.");
        let number = rest.and_then(|rest| rest.split('.').next()).filter(|n| n.bytes().all(|b| b.is_ascii_digit()));
        number.and_then(|number| number.parse().ok()).map(Self).ok_or_else(|| NotAVersion(given.to_owned()))
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", self.0)
    }
}

impl TryFrom<String> for Minor {
    type Error = NotAVersion;

    fn try_from(text: String) -> Result<Self, NotAVersion> {
        text.parse()
    }
}

impl From<Minor> for String {
    fn from(minor: Minor) -> Self {
        minor.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_supported_minor_is_pinned_and_no_other() {
        for minor in (0..60).map(Minor) {
            let pinned = minor.version().map(|version| version.parse::<Minor>().unwrap());
            assert_eq!(pinned, Minor::SUPPORTED.contains(&minor).then_some(minor));
        }
        assert!(Minor::SUPPORTED.len() >= 2 && Minor::SUPPORTED.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0));
    }

    #[test]
    fn a_minor_is_read_from_any_version() {
        for text in ["1.33", "v1.33", "1.33.4", "v1.33.4+k3s1"] {
            assert_eq!(text.parse::<Minor>().unwrap(), Minor(33));
        }
        for text in ["", "1", "1.", "2.0", "1.+3", "1.x", "1.99999999", "latest"] {
            assert!(text.parse::<Minor>().is_err(), "{text}");
        }
    }
}
