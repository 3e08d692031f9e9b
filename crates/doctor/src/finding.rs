//! What a check can find.

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($variant:ident = $text:literal,)*) => {
        /// Scripts match on these, so none is ever renamed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Id {
            $(#[serde(rename = $text)] $variant,)*
        }

        impl Id {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

// Causes come before their effects, and a report keeps this order.
ids! {
    KernelFeature = "kernel-feature",
    Capability = "capability",
    MemoryCgroup = "memory-cgroup",
    Cgroup = "cgroup",
    Settings = "settings",
    PortTaken = "port-taken",
    RangeClash = "range-clash",
    DiskFull = "disk-full",
    DiskInodes = "disk-inodes",
    DiskReadOnly = "disk-read-only",
    DiskSlow = "disk-slow",
    DiskStalled = "disk-stalled",
    ClockSkew = "clock-skew",
    CaExpiry = "ca-expiry",
    CertificateExpiry = "certificate-expiry",
    CertificateDamaged = "certificate-damaged",
    FirewallDrops = "firewall-drops",
    PortUnreachable = "port-unreachable",
    OverlayBlocked = "overlay-blocked",
    PathMtu = "path-mtu",
    DnsLoop = "dns-loop",
    DnsSilent = "dns-silent",
    QuorumLost = "quorum-lost",
    DatastoreDown = "datastore-down",
    TunnelMissing = "tunnel-missing",
    NodeNotReady = "node-not-ready",
    NodeStopped = "node-stopped",
    NodeHung = "node-hung",
    ChildFailing = "child-failing",
    NodeWaiting = "node-waiting",
    NodeWarning = "node-warning",
    CheckUnfinished = "check-unfinished",
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Something does not work, or will not.
    Problem,
    /// It may be meant, or there is still time.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub id: Id,
    pub evidence: String,
    pub fix: String,
}

impl Id {
    pub fn problem(self, evidence: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.at(Level::Problem, evidence, fix)
    }

    pub fn warning(self, evidence: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.at(Level::Warning, evidence, fix)
    }

    pub fn at(self, level: Level, evidence: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level, id: self, evidence: evidence.into(), fix: fix.into() }
    }

    /// From one of the node's own messages, which read "cause; fix". `otherwise` is for one that names no fix.
    pub(crate) fn quoting(self, level: Level, message: &str, otherwise: &str) -> Finding {
        match message.split_once("; ") {
            Some((evidence, fix)) => self.at(level, evidence, fix),
            None => self.at(level, message, otherwise),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_finding_and_no_other() {
        let manual = include_str!("../../../docs/troubleshooting.md");
        let section = manual.split("\n## ").find(|section| section.starts_with("Findings")).unwrap();
        let listed: Vec<_> = section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
        assert_eq!(listed, Id::ALL.iter().map(|id| id.as_str()).collect::<Vec<_>>());
    }

    #[test]
    fn every_finding_is_named_by_a_test_that_causes_it() {
        let tests = [
            include_str!("../../../tests/operations/doctor/host.rs"),
            include_str!("../../../tests/operations/doctor/node.rs"),
            include_str!("../../../tests/operations/doctor/cluster.rs"),
        ];
        for id in Id::ALL.iter().map(|id| format!("{:?}", id.as_str())) {
            assert!(tests.iter().any(|source| source.contains(&id)), "{id}");
        }
    }
}
