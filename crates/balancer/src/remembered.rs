//! The servers that an agent knew when it last ran, in k3s's `k3s-agent-load-balancer.json` format.

use std::io;
use std::path::Path;

use coracle_host::fs;
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    /// The `--server` through which the addresses were learnt.
    #[serde(rename = "ServerURL")]
    pub server_url: String,
    #[serde(rename = "ServerAddresses", deserialize_with = "list_or_null")]
    pub addresses: Vec<String>,
}

impl Remembered {
    /// A missing or damaged file counts as empty: the agent can still join through `--server`.
    pub fn load(path: &Path) -> Self {
        Self::read(path).unwrap_or_else(|error| {
            tracing::warn!("Ignoring the remembered servers in {}: {error}", path.display());
            Self::default()
        })
    }

    /// Writes the file only if it would change.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        fs::write_if_changed(path, serde_json::to_string_pretty(self)? + "\n", 0o600).map(drop)
    }

    fn read(path: &Path) -> io::Result<Self> {
        let Some(content) = fs::read_optional(path)? else { return Ok(Self::default()) };
        Ok(serde_json::from_slice(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content))?)
    }
}

/// Go writes an empty list as `null`.
fn list_or_null<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
