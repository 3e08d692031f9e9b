//! Decides where a frontend's connections go, from this node. It knows nothing of nftables.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use coracle_watch::{Endpoint, Hints, Service, ServiceSpec};
use ipnet::IpNet;

use crate::Proxy;
use crate::frontend::{Family, Frontend, Kind, Target};

/// This node, as far as the choice of endpoints depends on it.
#[derive(Clone, Debug)]
pub struct Here {
    pub proxy: Proxy,
    pub families: Vec<Family>,
    pub zone: Option<String>,
}

impl Here {
    pub fn new(proxy: Proxy) -> Self {
        let ranges = proxy.cluster_ranges.iter().chain(&proxy.service_ranges);
        let families: BTreeSet<_> = ranges.map(|range| Family::of(range.addr())).collect();
        Self { families: families.into_iter().collect(), proxy, zone: None }
    }

    pub fn pod_ranges(&self, family: Family) -> impl Iterator<Item = IpNet> {
        of_family(&self.proxy.cluster_ranges, family)
    }

    pub fn service_ranges(&self, family: Family) -> impl Iterator<Item = IpNet> {
        of_family(&self.proxy.service_ranges, family)
    }

    fn hosts(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(&self.proxy.node_name)
    }
}

fn of_family(ranges: &[IpNet], family: Family) -> impl Iterator<Item = IpNet> {
    ranges.iter().map(IpNet::trunc).filter(move |range| Family::of(range.addr()) == family)
}

/// Whose address is replaced by the node's, so that the answer comes back through here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Masquerade {
    Nobody,
    AllButPods,
    Everybody,
}

#[derive(Debug)]
pub enum Action {
    /// To one of these, of which there is at least one.
    Forward(Vec<SocketAddr>, Masquerade),
    /// The Service has no endpoint anywhere.
    Reject,
    /// It has none on this node, and its policy allows no other.
    Drop,
}

#[derive(Debug)]
pub struct Route {
    pub action: Action,
    /// Where this cluster's pods and this host go instead: a `Local` external policy is not meant for them.
    pub shortcut: Option<Vec<SocketAddr>>,
    /// `None` admits anyone.
    pub sources: Option<Vec<IpNet>>,
    /// Where flows that exist may stay, whatever the policies and hints now say.
    pub serving: BTreeSet<SocketAddr>,
}

type Endpoints<'a> = BTreeMap<SocketAddr, &'a Endpoint>;

pub fn route(here: &Here, service: &Service, frontend: Frontend, target: Target<'_>) -> Route {
    let spec = &service.spec;
    let all = endpoints(here, service, target);
    let anywhere = usable(&all, |_| true, hinted(here, &all));
    let is_internal = target.kind == Kind::ClusterIp;
    let is_local = if is_internal { spec.internal_local } else { spec.external_local };
    let masquerade = match (is_internal, is_local) {
        (true, _) => Masquerade::AllButPods,
        (false, true) => Masquerade::Nobody,
        (false, false) => Masquerade::Everybody,
    };
    let (action, shortcut) = if anywhere.is_empty() {
        (Action::Reject, None)
    } else if is_local {
        let local = usable(&all, |endpoint| here.hosts(endpoint), |_| true);
        let action = if local.is_empty() { Action::Drop } else { Action::Forward(local, masquerade) };
        (action, (!is_internal).then_some(anywhere))
    } else {
        (Action::Forward(anywhere, masquerade), None)
    };
    let sources = if target.kind == Kind::LoadBalancer { sources(here, spec, frontend.family()) } else { None };
    let serving = all.iter().filter(|(_, endpoint)| endpoint.ready || endpoint.serving).map(|(address, _)| *address);
    Route { action, shortcut, sources, serving: serving.collect() }
}

/// What a health check reports: the ready pods of the Service on this node.
pub fn local_endpoints(here: &Here, service: &Service) -> usize {
    let in_use = service.slices.iter().filter(|slice| !slice.ports.is_empty()).flat_map(|slice| &slice.endpoints);
    let local: BTreeSet<IpAddr> =
        in_use.filter(|endpoint| endpoint.ready && here.hosts(endpoint)).map(|endpoint| endpoint.address).collect();
    // A pod of both families is one pod.
    let ipv4 = local.iter().filter(|address| address.is_ipv4()).count();
    ipv4.max(local.len() - ipv4)
}

fn endpoints<'a>(here: &Here, service: &'a Service, target: Target<'_>) -> Endpoints<'a> {
    let mut all = Endpoints::new();
    for slice in &service.slices {
        let ports = slice.ports.iter();
        for port in ports.filter(|port| port.name == target.port.name && port.protocol == target.port.protocol) {
            for endpoint in slice.endpoints.iter().filter(|it| it.address.is_ipv4() == target.cluster_ip.is_ipv4()) {
                // An address can be listed twice while a new pod takes it over from one that is ending.
                let rank = |endpoint: &Endpoint| (here.hosts(endpoint), endpoint.ready, endpoint.serving);
                let listed = all.entry(SocketAddr::new(endpoint.address, port.port)).or_insert(endpoint);
                if rank(endpoint) > rank(listed) {
                    *listed = endpoint;
                }
            }
        }
    }
    all
}

/// The ready and preferred ones among the eligible; failing that, those that still serve while they end.
fn usable(
    all: &Endpoints<'_>,
    eligible: impl Fn(&Endpoint) -> bool,
    preferred: impl Fn(&Endpoint) -> bool,
) -> Vec<SocketAddr> {
    let those = |wanted: &dyn Fn(&Endpoint) -> bool| -> Vec<SocketAddr> {
        all.iter().filter(|(_, endpoint)| eligible(endpoint) && wanted(endpoint)).map(|(address, _)| *address).collect()
    };
    let ready = those(&|endpoint| endpoint.ready && preferred(endpoint));
    if ready.is_empty() { those(&|endpoint| endpoint.serving && endpoint.terminating) } else { ready }
}

/// A kind of hint counts only if every ready endpoint has it and one is meant for here. Nodes go before zones.
fn hinted<'a>(here: &'a Here, all: &Endpoints<'_>) -> impl Fn(&Endpoint) -> bool + use<'a> {
    type Names = fn(&Hints) -> &[String];
    fn names(endpoint: &Endpoint, kind: Names) -> &[String] {
        endpoint.hints.as_deref().map_or(&[], kind)
    }
    let kinds: [(Names, Option<&String>); 2] =
        [(|hints| &hints.nodes, Some(&here.proxy.node_name)), (|hints| &hints.zones, here.zone.as_ref())];
    let ready = || all.values().filter(|endpoint| endpoint.ready);
    let in_force = kinds.into_iter().filter_map(|(kind, ours)| Some((kind, ours?))).find(|&(kind, ours)| {
        ready().all(|endpoint| !names(endpoint, kind).is_empty())
            && ready().any(|endpoint| names(endpoint, kind).contains(ours))
    });
    move |endpoint| in_force.is_none_or(|(kind, ours)| names(endpoint, kind).contains(ours))
}

/// Ranges of one family say nothing about the other.
fn sources(here: &Here, spec: &ServiceSpec, family: Family) -> Option<Vec<IpNet>> {
    let mut ranges: Vec<IpNet> = of_family(&spec.source_ranges, family).collect();
    // A node that holds the balancer's address calls from it.
    let node_ip = here.proxy.node_ips.iter().find(|address| Family::of(**address) == family);
    if node_ip.is_some_and(|node_ip| ranges.iter().any(|range| range.contains(node_ip))) {
        ranges.extend(spec.load_balancer_ips.iter().filter(|it| Family::of(**it) == family).map(|it| IpNet::from(*it)));
    }
    // nft refuses ranges that overlap.
    let ranges = IpNet::aggregate(&ranges);
    ranges.first().is_some_and(|range| range.prefix_len() > 0).then_some(ranges)
}
