//! A member's files: `db/etcd` as k3s lays it out, and beside it what this server last knew of the cluster.

use std::io;
use std::path::PathBuf;

use coracle_config::Layout;
use coracle_host::fs;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Known {
    pub(crate) cluster_id: u64,
    /// Zero while this server has no member.
    pub(crate) member_id: u64,
    /// Client URLs of the voters on other servers.
    pub(crate) others: Vec<String>,
    /// This member's peer URLs, as the cluster has them.
    #[serde(default)]
    pub(crate) listed_at: Vec<String>,
    /// The nodes that the other members are named after.
    #[serde(default)]
    pub(crate) other_nodes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    known: Known,
}

#[derive(Clone, Debug)]
pub struct Home {
    pub(crate) data: PathBuf,
    known: PathBuf,
}

impl Home {
    pub fn new(layout: &Layout) -> Self {
        Self { data: layout.etcd_data(), known: layout.server_db().join("etcd-members.json") }
    }

    /// Whether etcd would restart as the member that it was, or found a cluster from a seed.
    pub fn is_member(&self) -> bool {
        self.data.join("member/wal").exists() || self.is_seeded()
    }

    /// Also true of a first start that was cut short, and of a damaged directory.
    pub fn has_data(&self) -> bool {
        self.data.join("member").exists()
    }

    /// Client URLs of the voters on other servers, as last known.
    pub fn others(&self) -> Vec<String> {
        self.known().others
    }

    pub fn knows_others(&self) -> bool {
        !self.known().others.is_empty()
    }

    /// `<node>-<8 hex>`, kept for as long as the data and the node's name are.
    pub(crate) fn name(&self, node: &str) -> io::Result<String> {
        let file = self.data.join("name");
        let kept = String::from_utf8_lossy(&fs::read_optional(&file)?.unwrap_or_default()).trim().to_owned();
        if node_of(&kept) == Some(node) {
            return Ok(kept);
        }
        let name = format!("{node}-{}", coracle_pki::random_hex::<4>());
        fs::create_private_dir(&self.data)?;
        fs::write_atomic(&file, &name, 0o600)?;
        Ok(name)
    }

    /// For data that is no longer used.
    pub(crate) fn free_place(&self) -> PathBuf {
        let (time, salt) = (coracle_pki::clock::now().unix_timestamp(), coracle_pki::random_hex::<2>());
        self.data.with_file_name(format!("etcd-old-{time}-{salt}"))
    }

    pub(crate) fn forget(&self) -> io::Result<()> {
        fs::remove(&self.known)
    }

    pub(crate) fn set_aside(&self) -> io::Result<PathBuf> {
        let aside = self.free_place();
        std::fs::rename(&self.data, &aside).map_err(|error| fs::context("move", &self.data, error))?;
        Ok(aside)
    }

    /// A damaged file only costs the knowledge, which the next member list brings back.
    pub(crate) fn known(&self) -> Known {
        let stored = std::fs::read(&self.known).ok().and_then(|json| serde_json::from_slice::<Stored>(&json).ok());
        stored.filter(|stored| stored.version == VERSION).map(|stored| stored.known).unwrap_or_default()
    }

    pub(crate) fn remember(&self, known: Known) -> io::Result<()> {
        fs::write_if_changed(&self.known, serde_json::to_vec(&Stored { version: VERSION, known })?, 0o600).map(drop)
    }
}

/// The node that a member is named after.
pub(crate) fn node_of(member: &str) -> Option<&str> {
    let (node, suffix) = member.rsplit_once('-')?;
    (suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_lasts_as_long_as_the_data_and_the_nodes_name() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(&Layout::new(dir.path()).unwrap());
        let first = home.name("edge-1").unwrap();
        assert_eq!(node_of(&first), Some("edge-1"));
        assert_eq!(home.name("edge-1").unwrap(), first);
        let aside = home.set_aside().unwrap();
        assert_eq!(std::fs::read_to_string(aside.join("name")).unwrap(), first);
        assert_ne!(home.name("edge-1").unwrap(), first);
        assert_eq!(node_of(&home.name("edge").unwrap()), Some("edge"));
    }

    #[test]
    fn the_first_version_of_the_members_file_opens() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(&Layout::new(dir.path()).unwrap());
        let json = r#"{"version":1,"clusterId":18446744073709551615,"memberId":2,"others":["https://192.0.2.1:2379"]}"#;
        fs::write_atomic(&home.known, json, 0o600).unwrap();
        let others = vec!["https://192.0.2.1:2379".to_owned()];
        assert_eq!(home.known(), Known { cluster_id: u64::MAX, member_id: 2, others, ..Known::default() });
        fs::write_atomic(&home.known, &json[..30], 0o600).unwrap();
        assert!(!home.knows_others());
    }
}
