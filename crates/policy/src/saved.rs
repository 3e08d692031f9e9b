//! What a node needs to go on confining pods with no server, and its file.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coracle_host::fs;
use coracle_watch::Items;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::pod::{Attached, Pod};
use crate::routers::Routers;
use crate::selector::Labels;
use crate::spec::Specs;

const VERSION: u32 = 1;

/// All empty while the cluster has no policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub specs: Specs,
    pub attached: Vec<Attached>,
    /// Those of this node, and those that its rules mention.
    pub pods: Items<Arc<Pod>>,
    /// Those of these pods.
    pub namespaces: Items<Labels>,
    pub dns_hosts: BTreeSet<IpAddr>,
    #[serde(default, skip_serializing_if = "Routers::is_empty")]
    pub routers: Routers,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    /// One changed letter in a selector would still parse, and would open a pod.
    sha256: String,
    #[serde(borrow)]
    known: &'a RawValue,
}

impl Known {
    /// Whether the two differ only in what other nodes hold, which changes too often to write at once.
    pub fn is_locally_like(&self, other: &Self, node: &str) -> bool {
        let is_local = |(_, pod): &(&String, &Arc<Pod>)| pod.node == node;
        (&self.specs, &self.attached) == (&other.specs, &other.attached)
            && self.pods.iter().filter(is_local).eq(other.pods.iter().filter(is_local))
    }
}

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("network-policy.json")
}

pub fn load(path: &Path) -> io::Result<Option<Known>> {
    let Some(bytes) = fs::read_optional(path)? else { return Ok(None) };
    decode(&bytes).map(Some).map_err(|error| fs::context("use", path, error))
}

fn decode(bytes: &[u8]) -> io::Result<Known> {
    let Envelope { version, sha256, known } = serde_json::from_slice(bytes)?;
    if version != VERSION {
        return Err(io::Error::other(format!("its format is {version}, and this release reads {VERSION}")));
    }
    if crate::sha256(known.get().as_bytes()) != sha256 {
        return Err(io::Error::other("its checksum is wrong"));
    }
    Ok(serde_json::from_str(known.get())?)
}

pub fn store(path: &Path, known: &Known) -> io::Result<()> {
    let known = serde_json::value::to_raw_value(known)?;
    let envelope = Envelope { version: VERSION, sha256: crate::sha256(known.get().as_bytes()), known: &known };
    // A file that lacks the newest policy would be believed after a restart; none is safer.
    fs::write_atomic(path, serde_json::to_vec(&envelope)?, 0o600).inspect_err(|_| drop(fs::remove(path)))
}
