//! What a node knows of its cluster, kept on disk so that it can start while no server answers.

use coracle_config::ServerUrl;
use coracle_host::fs;
use serde::{Deserialize, Serialize};

use crate::{ClusterConfig, NodeFiles};

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq)]
pub struct Membership {
    /// The endpoint that won the race.
    pub server: ServerUrl,
    /// `None` for a plain upstream control plane.
    pub config: Option<ClusterConfig>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    server: String,
    config: Option<ClusterConfig>,
}

impl Membership {
    /// A file that cannot be used only means waiting for a server, which writes it anew.
    pub fn load(files: &NodeFiles) -> Option<Self> {
        Self::parse(&std::fs::read(files.membership()).ok()?)
    }

    fn parse(json: &[u8]) -> Option<Self> {
        let stored = serde_json::from_slice::<Stored>(json).ok().filter(|stored| stored.format == FORMAT)?;
        Some(Self { server: stored.server.parse().ok()?, config: stored.config })
    }

    pub(super) fn save(&self, files: &NodeFiles) -> std::io::Result<()> {
        let stored = Stored { format: FORMAT, server: self.server.to_string(), config: self.config.clone() };
        fs::write_if_changed(&files.membership(), serde_json::to_vec(&stored)?, 0o600).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens() {
        let json =
            br#"{"format":1,"server":"https://192.0.2.1:6443","config":{"HTTPSPort":6443,"ClusterDomain":"a.test"}}"#;
        let membership = Membership::parse(json).unwrap();
        assert_eq!((membership.server.port(), membership.config.unwrap().cluster_domain.as_str()), (6443, "a.test"));
    }
}
