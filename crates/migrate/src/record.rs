//! How far a migration has come, and what it takes to undo it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_components::Minor;
use coracle_config::{Layout, Role};
use coracle_host::fs;
use serde::{Deserialize, Serialize};

use crate::datastore::Kind;
use crate::source::{Service, Variables};

pub const FILE: &str = "/etc/coracle/migration.json";
pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// No node has run on the copy, so it can be made again.
    Copying,
    /// Only the service is missing.
    Copied,
    Done,
    GivingBack,
    /// k3s has everything; only Coracle's files are left.
    GivenBack,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    pub stage: Stage,
    pub from: PathBuf,
    pub to: PathBuf,
    pub kubernetes: Minor,
    pub k3s_config: PathBuf,
    pub service: Option<Service>,
    pub was_enabled: bool,
    /// For Coracle's service.
    pub variables: Variables,
    /// `None` on an agent.
    pub datastore: Option<Kind>,
    /// Of kine's SQLite file, when it was read.
    pub revision: Option<i64>,
    /// SHA-256 of the token, if k3s's settings name one.
    pub token: Option<String>,
    pub encrypts: bool,
    /// These two are relative to the data directory.
    pub left_behind: Vec<PathBuf>,
    pub manifests: Vec<PathBuf>,
}

impl Record {
    pub fn read() -> Result<Option<Self>> {
        fs::read_optional(Path::new(FILE))?.map(|json| Self::parse(&json)).transpose()
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let record = serde_json::from_slice(json).ok().filter(|record: &Self| record.version == VERSION);
        record.with_context(|| format!("{FILE} is damaged or from a newer release; use that release"))
    }

    pub fn reach(&mut self, stage: Stage) -> Result<()> {
        self.stage = stage;
        Ok(fs::write_atomic(Path::new(FILE), serde_json::to_string_pretty(self)? + "\n", 0o600)?)
    }

    pub fn role(&self) -> Role {
        if self.datastore.is_some() { Role::Server } else { Role::Agent }
    }
}

pub fn marker(layout: &Layout) -> PathBuf {
    layout.root().join("half-migrated")
}

pub fn mark(layout: &Layout) -> Result<()> {
    if !layout.root().exists() {
        fs::create_private_dir(layout.root())?;
    }
    Ok(fs::write_atomic(&marker(layout), "`coracle migrate` has not finished with this directory.\n", 0o600)?)
}

/// Why no node may start on this data directory, if so.
pub fn unfinished(layout: &Layout) -> Option<String> {
    marker(layout).exists().then(|| {
        format!(
            "{} is half migrated; run `coracle migrate` again, or `coracle migrate --undo` to go back to k3s",
            layout.root().display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable() {
        let json = r#"{"version":1,"stage":"done","from":"/a","to":"/b","kubernetes":"1.33","k3sConfig":"/c",
            "service":{"systemd":"k3s.service"},"wasEnabled":true,"variables":{},"datastore":{"sqlite":"/a/state.db"},
            "revision":7,"token":null,"encrypts":false,"leftBehind":[],"manifests":["server/manifests/a.yaml"]}"#;
        let record = Record::parse(json.as_bytes()).unwrap();
        assert_eq!((record.role(), record.stage, record.kubernetes), (Role::Server, Stage::Done, Minor(33)));
        assert!(Record::parse(json.replace(":1,", ":2,").as_bytes()).is_err());
    }
}
