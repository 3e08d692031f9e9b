//! Decides which way a connection from kube-apiserver goes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use coracle_config::EgressMode;
use coracle_watch::{Items, Node, Pod};
use ipnet::IpNet;

use crate::STREAM_PORT;

const DEFAULT_KUBELET_PORT: u16 = 10250;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    Tunnel { node: String, target: SocketAddr },
}

/// Both may pass by themselves, when a node connects or is deleted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoute {
    #[error(
        "node {0} has no tunnel to this server; check that its agent runs and can reach this server's port \
         (`coracle status` on {0} says what is wrong)"
    )]
    NoTunnel(String),
    #[error(
        "nodes {} all claim the address {address}; give each its own --node-ip, or remove one that is gone \
         with `kubectl delete node`",
        nodes.join(", ")
    )]
    Contested { address: String, nodes: Vec<String> },
}

struct Facts {
    kubelet_port: u16,
    has_agent: bool,
    carries_egress: bool,
}

#[derive(Default)]
pub struct NodeIndex {
    by_name: HashMap<String, Facts>,
    by_address: HashMap<IpAddr, Vec<String>>,
    /// By prefix length first. A cluster has one or two lengths, so a look-up tries each.
    by_range: BTreeMap<u8, HashMap<IpNet, Vec<String>>>,
}

impl NodeIndex {
    pub fn new(nodes: &Items<Node>) -> Self {
        let mut index = Self::default();
        for (name, node) in nodes {
            let kubelet_port = node.kubelet_port.unwrap_or(DEFAULT_KUBELET_PORT);
            let facts = Facts { kubelet_port, has_agent: node.has_agent, carries_egress: node.carries_egress };
            index.by_name.insert(name.clone(), facts);
            for address in node.internal_addresses.iter().chain(&node.external_addresses) {
                index.by_address.entry(address.to_canonical()).or_default().push(name.clone());
            }
            for range in &node.pod_ranges {
                let of_length = index.by_range.entry(range.prefix_len()).or_default();
                of_length.entry(range.trunc()).or_default().push(name.clone());
            }
        }
        index
    }

    fn with_range_around(&self, address: IpAddr) -> impl Iterator<Item = &String> {
        let around = move |length: u8| IpNet::new(address, length).ok().map(|range| range.trunc());
        self.by_range.iter().filter_map(move |(length, ranges)| ranges.get(&around(*length)?)).flatten()
    }
}

/// The nodes of pods, by the pods' addresses.
#[derive(Default)]
pub struct PodIndex(HashMap<IpAddr, Vec<String>>);

impl PodIndex {
    pub fn new(pods: &Items<Pod>) -> Self {
        let mut index = Self::default();
        for pod in pods.values().filter(|pod| !pod.host_network) {
            for address in &pod.addresses {
                index.0.entry(address.to_canonical()).or_default().push(pod.node.clone());
            }
        }
        index
    }
}

pub struct Map<'a> {
    pub mode: EgressMode,
    pub own_node: Option<&'a str>,
    pub nodes: &'a NodeIndex,
    pub pods: &'a PodIndex,
}

impl Map<'_> {
    pub fn route(&self, host: &str, port: u16, is_connected: impl Fn(&str) -> bool) -> Result<Route, NoRoute> {
        let address = host.parse().ok().map(|address: IpAddr| address.to_canonical());
        let claims = self.claims(host, address, port);
        if claims.values().all(Option::is_none) || self.own_node.is_some_and(|own| claims.contains_key(own)) {
            return Ok(Route::Direct);
        }
        let way_to = |node: &str, target: Option<SocketAddr>| {
            let has_agent = self.nodes.by_name.get(node).is_some_and(|facts| facts.has_agent);
            match target {
                Some(target) if is_connected(node) => Ok(Route::Tunnel { node: node.to_owned(), target }),
                Some(_) if has_agent => Err(NoRoute::NoTunnel(node.to_owned())),
                _ => Ok(Route::Direct),
            }
        };
        // A node writes its own addresses. It must not get the streams of another that can be reached.
        let mut ways: Vec<_> = claims.iter().map(|(node, target)| way_to(node, *target)).collect();
        if ways.len() > 1 {
            ways.retain(Result::is_ok);
            ways.dedup();
        }
        match <[_; 1]>::try_from(ways) {
            Ok([only]) => only,
            Err(_) => Err(NoRoute::Contested {
                address: host.to_owned(),
                nodes: claims.into_keys().map(Into::into).collect(),
            }),
        }
    }

    /// Each node that `host` belongs to, with what to ask its tunnel for if this is a matter for one.
    fn claims<'a>(
        &'a self,
        host: &'a str,
        address: Option<IpAddr>,
        port: u16,
    ) -> BTreeMap<&'a str, Option<SocketAddr>> {
        let mut hosts = BTreeSet::new();
        let mut of_pods = BTreeSet::new();
        match (self.mode, address) {
            (EgressMode::Disabled, _) => {}
            (_, None) => _ = hosts.insert(host),
            (_, Some(address)) if address.is_loopback() || address.is_unspecified() => {}
            (mode, Some(address)) => {
                hosts.extend(self.nodes.by_address.get(&address).into_iter().flatten().map(String::as_str));
                if mode == EgressMode::Pod {
                    of_pods.extend(self.pods.0.get(&address).into_iter().flatten().map(String::as_str));
                } else if mode == EgressMode::Cluster {
                    of_pods.extend(self.nodes.with_range_around(address).map(String::as_str));
                }
            }
        }
        let claim = |&node: &&'a str| {
            let facts = self.nodes.by_name.get(node)?;
            let target = if hosts.contains(node) && [facts.kubelet_port, STREAM_PORT].contains(&port) {
                Some(Ipv4Addr::LOCALHOST.into())
            } else {
                address.filter(|_| self.mode != EgressMode::Agent && facts.carries_egress)
            };
            Some((node, target.map(|target| SocketAddr::new(target, port))))
        };
        hosts.union(&of_pods).filter_map(claim).collect()
    }
}
