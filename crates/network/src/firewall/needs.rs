//! What the pod network needs of a firewall, as packets that have to pass.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use coracle_host::net::{Family, Topology};
use coracle_watch::{Items, Node};
use ipnet::IpNet;

use super::model::{Field, Hook, Span, TCP, UDP, span};
use crate::cni::BRIDGE;

/// Stands for any port, since a rule for some port does not let pods' traffic through.
const ODD_PORT: u128 = 47_113;
const ANY: Span = 0..=u128::MAX;
/// More peers than these get one rule for all.
const MAX_NAMED_PEERS: usize = 8;

#[derive(Clone, Debug)]
pub struct FirewallNeeds {
    pub node_name: String,
    pub node_ips: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
    /// The overlay's: one for each cluster range, or one for all. They matter once there is another node.
    pub udp_ports: Vec<u16>,
    /// Where pods reach the built-in DNS, if it runs.
    pub dns_port: Option<u16>,
    /// Where pods reach the API, on a server.
    pub api_port: Option<u16>,
}

/// What one rule would allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    FromPods(IpNet),
    ToPods(IpNet),
    Port { purpose: Purpose, from: IpNet, protocol: &'static str, port: u16 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Dns,
    Api,
    Ingress,
    Overlay,
    Nodes,
}

#[derive(Clone, Debug)]
pub struct Probe {
    pub opening: Opening,
    pub hook: Hook,
    pub family: Family,
    /// The links that it may come from. None means any.
    pub from: Vec<String>,
    pub to: Vec<String>,
    pub states: &'static [&'static str],
    source: Span,
    destination: Span,
    protocol: u128,
    port: Span,
}

impl Probe {
    pub fn value(&self, field: Field) -> Span {
        match field {
            Field::Source => self.source.clone(),
            Field::Destination => self.destination.clone(),
            Field::Protocol => self.protocol..=self.protocol,
            Field::SourcePort => ODD_PORT..=ODD_PORT,
            Field::DestinationPort => self.port.clone(),
            // Those who accept by a mark, as VPNs do, set it on their own packets.
            Field::Mark => 0..=0,
        }
    }
}

impl FirewallNeeds {
    /// Where other nodes' wrapped packets come from.
    pub(super) fn peers<'a>(&self, nodes: impl Iterator<Item = (&'a String, &'a Node)>) -> Vec<IpAddr> {
        let others = nodes.filter(|(name, _)| **name != self.node_name && !self.udp_ports.is_empty());
        let published = others.flat_map(|(_, node)| ["public-ip", "public-ipv6"].map(|name| node.flannel.get(name)));
        published.filter_map(|address| address?.parse().ok()).collect()
    }

    /// Those that the built-in ingress holds here.
    pub(super) fn ingress_ports(&self, nodes: &Items<Node>) -> Vec<u16> {
        nodes.get(&self.node_name).map(|node| node.ingress_ports.clone()).unwrap_or_default()
    }

    pub(super) fn probes(&self, topology: &Topology, peers: &[IpAddr], ingress_ports: &[u16]) -> Vec<Probe> {
        let mut probes = Vec::new();
        for (index, range) in self.cluster_ranges.iter().map(IpNet::trunc).enumerate() {
            let family = Family::of(range.addr());
            let own = self.node_ips.iter().copied().find(|&address| Family::of(address) == family);
            let peers: Vec<_> = peers.iter().copied().filter(|&peer| Family::of(peer) == family).collect();
            // The overlay may use another link than the node's address is on.
            let faces_peer = |address: &IpNet| peers.iter().any(|peer| address.contains(peer));
            let uplinks = (topology.links.iter().filter(|link| link.addresses.iter().any(faces_peer)))
                .chain(own.and_then(|address| topology.link_with(address)))
                .chain(topology.default_link(family));
            let uplinks: Vec<_> = uplinks.map(|link| link.name.clone()).collect();
            let outbound = Probe {
                opening: Opening::FromPods(range),
                hook: Hook::Forward,
                family,
                from: vec![BRIDGE.to_owned()],
                to: uplinks.clone(),
                states: &["new"],
                source: span(range),
                destination: span(somewhere_outside(family)),
                protocol: TCP,
                port: ODD_PORT..=ODD_PORT,
            };
            probes.extend(forwarded(&outbound, range, topology));

            let arriving = |purpose, from, protocol, port: u16| Probe {
                opening: Opening::Port { purpose, from, protocol, port },
                hook: Hook::Input,
                to: vec![String::new()],
                states: &["new", "dnat"],
                destination: own.map_or(ANY, span),
                protocol: if protocol == "tcp" { TCP } else { UDP },
                port: port.into()..=port.into(),
                ..outbound.clone()
            };
            for protocol in ["udp", "tcp"] {
                probes.extend(self.dns_port.map(|port| arriving(Purpose::Dns, range, protocol, port)));
            }
            probes.extend(self.api_port.map(|port| arriving(Purpose::Api, range, "tcp", port)));
            for &port in ingress_ports {
                // The user may have narrowed who gets in, and by which link.
                let probe = arriving(Purpose::Ingress, IpNet::new_assert(range.addr(), 0).trunc(), "tcp", port);
                probes.push(Probe { from: uplinks.clone(), source: ANY, states: &["new"], ..probe });
            }
            let Some(&port) = self.udp_ports.get(index).or(self.udp_ports.first()) else { continue };
            for &peer in &peers {
                let allowed =
                    if peers.len() > MAX_NAMED_PEERS { IpNet::new_assert(peer, 0).trunc() } else { peer.into() };
                let probe = arriving(Purpose::Overlay, allowed, "udp", port);
                let (from, source) = (uplinks.clone(), span(peer));
                let destination = topology.links.iter().filter(|link| from.contains(&link.name));
                let is_only_address = destination
                    .flat_map(|link| &link.addresses)
                    .all(|address| Family::of(address.addr()) != family || Some(address.addr()) == own);
                let destination = if is_only_address { probe.destination.clone() } else { ANY };
                probes.push(Probe { from, source, destination, states: &["new"], ..probe });
            }
        }
        probes
    }
}

/// Other nodes' connections to a server, by any link and to any of its addresses.
pub(super) fn from_nodes(topology: &Topology, server_ports: &[(IpNet, u16)]) -> Vec<Probe> {
    let addressed = topology.links.iter().filter(|link| !link.addresses.is_empty() && link.name != BRIDGE);
    let uplinks: Vec<_> = addressed.map(|link| link.name.clone()).collect();
    let probe = |&(from, port): &(IpNet, u16)| Probe {
        opening: Opening::Port { purpose: Purpose::Nodes, from, protocol: "tcp", port },
        hook: Hook::Input,
        family: Family::of(from.addr()),
        from: uplinks.clone(),
        to: vec![String::new()],
        states: &["new"],
        source: span(from),
        destination: ANY,
        protocol: TCP,
        port: port.into()..=port.into(),
    };
    server_ports.iter().map(probe).collect()
}

fn forwarded(outbound: &Probe, range: IpNet, topology: &Topology) -> [Probe; 5] {
    let tunnels = topology.links.iter().map(|link| &link.name).filter(|name| name.starts_with("flannel"));
    let between_pods = Probe { to: outbound.from.clone(), destination: span(range), ..outbound.clone() };
    let from_other_node = Probe { from: tunnels.chain(&outbound.to).cloned().collect(), ..between_pods.clone() };
    let reply = Probe {
        opening: Opening::ToPods(range),
        from: outbound.to.clone(),
        source: outbound.destination.clone(),
        states: &["established"],
        ..between_pods.clone()
    };
    // The user may have narrowed who reaches which Service.
    let to_node_port = Probe { source: ANY, port: 0..=u16::MAX.into(), states: &["new", "dnat"], ..reply.clone() };
    [outbound.clone(), between_pods, from_other_node, reply, to_node_port]
}

/// Only compared with rules; nothing is sent there.
fn somewhere_outside(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(203, 0, 113, 77).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 0x77).into(),
    }
}
