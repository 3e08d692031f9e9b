//! What an installation is made of, so that the next one and the removal find it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_host::fs;
use coracle_host::lock::Lock;
use serde::{Deserialize, Serialize};

pub const FILE: &str = "/etc/coracle/install.json";
pub const LOCK: &str = "/run/coracle-install.lock";
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    pub role: String,
    pub program: PathBuf,
    pub config: PathBuf,
    pub data_dir: PathBuf,
    /// A digest of all that the service had when it was last started from here.
    pub started_with: String,
}

impl Record {
    pub fn read() -> Result<Option<Self>> {
        fs::read_optional(Path::new(FILE))?.map(|json| Self::parse(&json)).transpose()
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let record = serde_json::from_slice(json).ok().filter(|record: &Self| record.version == VERSION);
        record
            .with_context(|| format!("{FILE} is damaged or from a newer release; use that release, or remove the file"))
    }

    pub fn write(&self) -> Result<()> {
        fs::write_if_changed(Path::new(FILE), serde_json::to_string_pretty(self)? + "\n", 0o600)?;
        Ok(())
    }
}

/// The data directory of the service, if one is installed.
pub fn installed_data_dir() -> Result<Option<PathBuf>> {
    Ok(Record::read()?.map(|record| record.data_dir))
}

pub fn take_turn() -> Result<Lock> {
    Lock::acquire(Path::new(LOCK))?.context("another `coracle install` or `uninstall` is at work; wait for it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable() {
        let json = r#"{"version":1,"role":"agent","program":"/p","config":"/c","dataDir":"/d","startedWith":""}"#;
        assert_eq!(Record::parse(json.as_bytes()).unwrap().data_dir, Path::new("/d"));
        assert!(Record::parse(json.replace(":1", ":2").as_bytes()).unwrap_err().to_string().contains("newer release"));
    }
}
