//! The built-in ingress, which policies know as Traefik's pods.
//!
//! It is a process on each node, where its sockets are told by their group. Towards pods it has the first address of
//! its node's pod range. That is the bridge's, so no pod has it, and nothing else takes it to another node: what the
//! node sends itself or masquerades has the address of the link that it leaves by.

use std::collections::BTreeSet;
use std::net::IpAddr;

use coracle_watch::{INGRESS_PORTS, Items, Node};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::spans::{Family, span};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routers {
    /// Where one listens.
    pub hosts: BTreeSet<IpAddr>,
    /// What they call pods from.
    pub sources: BTreeSet<IpAddr>,
    /// Those of the sources that are this node's, if it runs one.
    pub own: Vec<IpAddr>,
}

impl Routers {
    pub fn among(nodes: &Items<Node>, own_name: &str) -> Self {
        let mut routers = Self::default();
        for (name, node) in nodes.iter().filter(|(_, node)| !node.ingress_ports.is_empty()) {
            if node.ingress_ports == INGRESS_PORTS {
                routers.hosts.extend(node.internal_addresses.iter().chain(&node.external_addresses));
            }
            let sources = node.pod_ranges.iter().filter_map(first_address);
            routers.sources.extend(sources.clone());
            if name == own_name {
                routers.own.extend(sources);
            }
        }
        routers
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

fn first_address(range: &IpNet) -> Option<IpAddr> {
    let (first, last) = span(*range);
    (first < last).then(|| Family::of(range.addr()).address(first + 1))
}
