//! Built-in servers that policies know as the pods that they replace.

use std::collections::BTreeSet;
use std::net::IpAddr;

use coracle_watch::{DNS_PORT, INGRESS_PORTS, Items};
use ipnet::IpNet;

use crate::selector::Labels;
use crate::spans::{Family, span};
use crate::spec::{Peers, Ports, Protocol, Rule};

pub const NAMESPACE: &str = "kube-system";

pub struct StandIn {
    labels: Labels,
    ports: Vec<Port>,
    /// The pod would have an address in each pod range, and its Service has these. A block must cover one of them.
    known_as: Vec<IpNet>,
    /// Where it really listens.
    pub hosts: BTreeSet<IpAddr>,
}

struct Port {
    protocol: Protocol,
    name: &'static str,
    /// As policies know it.
    number: u16,
    real: u16,
}

impl StandIn {
    pub fn dns(cluster_ranges: &[IpNet], service: &[IpAddr], hosts: BTreeSet<IpAddr>) -> Self {
        let port = |protocol, name| Port { protocol, name, number: 53, real: DNS_PORT };
        Self {
            labels: [("k8s-app".to_owned(), "kube-dns".to_owned())].into(),
            ports: vec![port(Protocol::Udp, "dns"), port(Protocol::Tcp, "dns-tcp")],
            known_as: cluster_ranges.iter().copied().chain(service.iter().copied().map(IpNet::from)).collect(),
            hosts,
        }
    }

    pub fn traefik(cluster_ranges: &[IpNet], hosts: BTreeSet<IpAddr>) -> Self {
        let labels = [("app.kubernetes.io/name", "traefik"), ("app.kubernetes.io/instance", "traefik-kube-system")];
        let port = |((name, number), real)| Port { protocol: Protocol::Tcp, name, number, real };
        Self {
            labels: labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
            ports: [("web", 8000), ("websecure", 8443)].into_iter().zip(INGRESS_PORTS).map(port).collect(),
            known_as: cluster_ranges.to_vec(),
            hosts,
        }
    }

    /// The real ports that an egress rule opens.
    pub fn opened_by(&self, rule: &Rule, family: Family, namespaces: &Items<Labels>) -> Vec<(Protocol, u16)> {
        if rule.peers.as_ref().is_some_and(|peers| !self.is_among(peers, family, namespaces)) {
            return Vec::new();
        }
        let open = self.ports.iter().filter(|port| rule.ports.as_ref().is_none_or(|ports| port.is_among(ports)));
        open.map(|port| (port.protocol, port.real)).collect()
    }

    fn is_among(&self, peers: &Peers, family: Family, namespaces: &Items<Labels>) -> bool {
        let allowed = peers.spans(family);
        let mut ranges = self.known_as.iter().copied().filter(|range| Family::of(range.addr()) == family).map(span);
        ranges.any(|(first, last)| allowed.iter().any(|&(start, end)| start <= first && last <= end))
            || self.is_selected_by(peers, namespaces)
    }

    pub fn is_selected_by(&self, peers: &Peers, namespaces: &Items<Labels>) -> bool {
        peers.groups.iter().any(|group| {
            group.namespaces.surely_matches_namespace(NAMESPACE, namespaces.get(NAMESPACE))
                && group.pods.surely_matches(Some(&self.labels))
        })
    }
}

impl Port {
    fn is_among(&self, ports: &Ports) -> bool {
        ports.names.iter().any(|(protocol, name)| *protocol == self.protocol && name == self.name)
            || ports.spans(self.protocol).iter().any(|&(first, last)| (first..=last).contains(&self.number.into()))
    }
}
