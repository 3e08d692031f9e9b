//! The places at which a Service answers.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use coracle_watch::{Protocol, ServicePort, ServiceSpec};

use crate::route::Here;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Its header, as nftables spells it.
    pub fn ip(self) -> &'static str {
        match self {
            Self::V4 => "ip",
            Self::V6 => "ip6",
        }
    }
}

/// The digit that ends names, and that `ipv4_addr` and `nfproto ipv6` hold.
impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::V4 { "4" } else { "6" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Address(IpAddr),
    /// Every address of the node but loopback.
    Node(Family),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub place: Place,
    pub protocol: Protocol,
    pub port: u16,
}

impl Frontend {
    pub fn family(self) -> Family {
        match self.place {
            Place::Address(address) => Family::of(address),
            Place::Node(family) => family,
        }
    }
}

/// Why a Service answers at a frontend. Of two that want the same one, the earlier kind wins: the cluster hands
/// out the first three, while anyone who may write a Service can name any external address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    External,
}

/// What a frontend leads to: one port of a Service, in the family of one of its cluster addresses.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub kind: Kind,
    pub cluster_ip: IpAddr,
    pub port: &'a ServicePort,
}

pub fn frontends<'a>(spec: &'a ServiceSpec, here: &Here) -> BTreeMap<Frontend, Target<'a>> {
    let mut found = BTreeMap::new();
    for &cluster_ip in spec.cluster_ips.iter().filter(|address| here.families.contains(&Family::of(**address))) {
        let family = Family::of(cluster_ip);
        for port in &spec.ports {
            let mut add = |kind, place, number| {
                let frontend = Frontend { place, protocol: port.protocol, port: number };
                found.entry(frontend).or_insert(Target { kind, cluster_ip, port });
            };
            add(Kind::ClusterIp, Place::Address(cluster_ip), port.port);
            if let Some(node_port) = port.node_port {
                add(Kind::NodePort, Place::Node(family), node_port);
            }
            // The built-in load balancer's addresses are the nodes' own, so a port counts only once it is confirmed.
            let is_confirmed =
                |address: &IpAddr| spec.balanced.as_ref().map(|it| it.lists(*address, (port.protocol, port.port)));
            let is_alike = |address: &&IpAddr| Family::of(**address) == family;
            for address in spec.load_balancer_ips.iter().filter(is_alike).filter(|it| is_confirmed(it) != Some(false)) {
                add(Kind::LoadBalancer, Place::Address(*address), port.port);
            }
            let mut own = here.proxy.node_ips.iter().chain(&here.proxy.external_ips);
            if own.any(|address| is_confirmed(address) == Some(true)) && spec.balances_family_of(cluster_ip) {
                add(Kind::LoadBalancer, Place::Node(family), port.port);
            }
            for address in spec.external_ips.iter().filter(is_alike) {
                add(Kind::External, Place::Address(*address), port.port);
            }
        }
    }
    found
}
