//! Keeps the flags and variables that concern snapshots, so that a restore finds the datastore of a stopped server.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coracle_config::{Layout, Remembered, ServerSettings};
use coracle_host::fs;
use serde_json::{Value, json};

const VERSION: u64 = 1;

fn path(layout: &Layout) -> PathBuf {
    layout.server().join("snapshot-settings.json")
}

pub(super) fn record(settings: &ServerSettings) -> std::io::Result<()> {
    let (Remembered { flags, variables }, path) = (&settings.snapshots.remembered, path(&settings.layout));
    if flags.is_empty() && variables.is_empty() {
        return fs::remove(&path);
    }
    let record = json!({ "version": VERSION, "flags": flags, "variables": variables });
    fs::write_if_changed(&path, record.to_string(), 0o600).map(drop)
}

/// What the server had when it last started.
pub fn recall(layout: &Layout) -> Result<Remembered> {
    let path = path(layout);
    let Some(bytes) = fs::read_optional(&path)? else { return Ok(Remembered::default()) };
    let parse = || {
        let mut record: Value = serde_json::from_slice(&bytes)?;
        ensure!(record.get("version") == Some(&json!(VERSION)));
        let mut map = |name| serde_json::from_value(record[name].take());
        Ok(Remembered { flags: map("flags")?, variables: map("variables")? })
    };
    // The parser's words could quote a password.
    parse().ok().with_context(|| {
        format!("{} is damaged or from a newer release; remove it, and give the server's flags here", path.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path()).unwrap();
        let record = r#"{"version":1,"flags":{"etcd-snapshot-dir":"/a"},"variables":{"K3S_TOKEN":"b"}}"#;
        fs::write_atomic(&path(&layout), record, 0o600).unwrap();
        let Remembered { flags, variables } = recall(&layout).unwrap();
        assert_eq!((&*flags["etcd-snapshot-dir"], &*variables["K3S_TOKEN"]), ("/a", "b"));
        fs::write_atomic(&path(&layout), record.replace(":1", ":2"), 0o600).unwrap();
        assert!(recall(&layout).unwrap_err().to_string().contains("newer release"));
    }
}
