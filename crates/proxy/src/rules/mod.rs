//! Turns routes into nftables objects. Only addresses and numbers come here, so no name can alter a rule.
//!
//! A connection's first packet takes two look-ups, however many Services there are. A verdict map leads from its
//! destination to a chain that all frontends with as many endpoints share. That chain draws a number, and a second
//! map leads from destination and number to the endpoint. So a Service is map elements, and has chains of its own
//! only for session affinity and source ranges.

mod fixed;
mod lane;
mod shared;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use coracle_nftables::{Ruleset, Update};
use ipnet::IpNet;

pub use self::fixed::fixed;
use self::lane::Lane;
pub use self::shared::Shared;
use self::shared::{Clients, Pick};
use crate::frontend::{Frontend, Kind, Place, Target};
use crate::route::{Action, Here, Masquerade, Route};

/// kube-proxy's, which other network software knows to leave alone.
const MASQUERADE_MARK: u32 = 0x4000;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Objects {
    sets: BTreeMap<String, String>,
    maps: BTreeMap<String, String>,
    chains: BTreeMap<String, Vec<String>>,
    /// By set and key, with the value if the set is a map.
    elements: BTreeMap<(String, String), Option<String>>,
}

impl Objects {
    pub fn add_to(self, rules: &mut Ruleset) {
        for (name, declaration) in self.sets {
            rules.set(&name, &declaration);
        }
        for (name, declaration) in self.maps {
            rules.map(&name, &declaration);
        }
        for (name, lines) in self.chains {
            rules.chain(&name, None, lines);
        }
        for ((set, key), value) in self.elements {
            rules.element(&set, element(&key, value.as_deref()));
        }
    }

    /// `None` if they are the same. Nothing is used before it is made, or deleted while it is in use.
    pub fn update_to(&self, new: &Self) -> Option<Update> {
        if self == new {
            return None;
        }
        let mut update = Update::default();
        for ((set, key), _) in differing(&self.elements, &new.elements) {
            update.delete_element(set, key);
        }
        for (name, declaration) in differing(&new.sets, &self.sets) {
            update.add_set(name, declaration);
        }
        for (name, declaration) in differing(&new.maps, &self.maps) {
            update.add_map(name, declaration);
        }
        for (name, lines) in differing(&new.chains, &self.chains) {
            update.put_chain(name, None, lines);
        }
        for ((set, key), value) in differing(&new.elements, &self.elements) {
            update.add_element(set, element(key, value.as_deref()));
        }
        for name in self.chains.keys().filter(|name| !new.chains.contains_key(*name)) {
            update.delete_chain(name);
        }
        for (name, _) in differing(&self.sets, &new.sets).chain(differing(&self.maps, &new.maps)) {
            update.delete_set(name);
        }
        Some(update)
    }

    fn map_to(&mut self, map: String, key: String, value: String) {
        self.elements.insert((map, key), Some(value));
    }
}

fn differing<'a, K: Ord, V: PartialEq>(
    these: &'a BTreeMap<K, V>,
    others: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    these.iter().filter(|(key, value)| others.get(key) != Some(value))
}

fn element(key: &str, value: Option<&str>) -> String {
    value.map_or_else(|| key.to_owned(), |value| format!("{key} : {value}"))
}

/// Writes one frontend's own objects, and notes the shared ones that they need.
pub struct Renderer<'a> {
    pub here: &'a Here,
    pub frontend: Frontend,
    pub target: Target<'a>,
    pub affinity_seconds: Option<u32>,
    pub objects: &'a mut Objects,
    pub needs: &'a mut BTreeSet<Shared>,
}

impl Renderer<'_> {
    pub fn render(&mut self, route: &Route) {
        let lane = Lane::of(self.frontend);
        if self.target.kind == Kind::ClusterIp {
            self.needs.insert(Shared::ClusterIp(self.target.cluster_ip));
        }
        match &route.action {
            Action::Forward(endpoints, masquerade) => self.forward(lane, endpoints, *masquerade),
            Action::Reject => self.objects.map_to(lane.refusals(), self.key(), format!("goto {}", fixed::REJECT)),
            Action::Drop => self.objects.map_to(lane.refusals(), self.key(), "drop".to_owned()),
        }
        if let Some(endpoints) = &route.shortcut {
            self.forward(lane.shortcut(), endpoints, Masquerade::AllButPods);
        }
        if let Some(ranges) = &route.sources {
            let name = format!("svc-guard-{}", self.label());
            let ranges = ranges.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", ");
            self.objects.map_to(lane.guards(), self.key(), format!("jump {name}"));
            self.objects.chains.insert(name, vec![format!("{} saddr != {{ {ranges} }} drop", lane.family.ip())]);
        }
    }

    fn forward(&mut self, lane: Lane, endpoints: &[SocketAddr], masquerade: Masquerade) {
        let chain = match self.affinity_seconds {
            None => self.at_random(lane, endpoints, masquerade),
            Some(seconds) => self.by_client(lane, endpoints, masquerade, seconds),
        };
        self.objects.map_to(lane.verdicts(), self.key(), format!("goto {chain}"));
    }

    fn at_random(&mut self, lane: Lane, endpoints: &[SocketAddr], masquerade: Masquerade) -> String {
        let Frontend { place, protocol, port } = self.frontend;
        for (index, endpoint) in endpoints.iter().enumerate() {
            let key = match place {
                Place::Address(address) => format!("{address} . {port} . {index}"),
                Place::Node(_) => format!("{port} . {index}"),
            };
            self.objects.map_to(lane.endpoints(protocol), key, format!("{} . {}", endpoint.ip(), endpoint.port()));
        }
        let pick = Pick { lane, protocol, masquerade, among: endpoints.len() };
        self.needs.extend([Shared::Endpoints(lane, protocol), Shared::Pick(pick)]);
        pick.name()
    }

    /// Each endpoint has a set of its clients, which lives as long as the endpoint is in use.
    fn by_client(&mut self, lane: Lane, endpoints: &[SocketAddr], masquerade: Masquerade, seconds: u32) -> String {
        let (ip, protocol) = (lane.family.ip(), self.frontend.protocol);
        let service = SocketAddr::new(self.target.cluster_ip, self.target.port.port);
        let (mut known, mut new, mut overflow) = (Vec::new(), Vec::new(), Vec::new());
        for (index, &endpoint) in endpoints.iter().enumerate() {
            let clients = Clients { service, protocol, endpoint };
            self.needs.insert(Shared::Clients(clients));
            let set = clients.name();
            let remember =
                format!("update @{set} {{ {ip} saddr timeout {}s }}", seconds.clamp(1, MAX_AFFINITY_SECONDS));
            let forward = format!("meta l4proto {} dnat {ip} to {endpoint}", protocol.lower_case());
            let draw = format!("numgen random mod {} == 0", endpoints.len() - index);
            known.push(format!("{ip} saddr @{set} {remember} {forward}"));
            new.push(format!("{draw} {remember} {forward}"));
            // A full set fails the rule that adds to it. Such a client is served without being remembered.
            overflow.push(format!("{draw} {forward}"));
        }
        let name = format!("svc-sticky-{}{}", self.label(), if lane.is_shortcut { "-inside" } else { "" });
        let lines = mark(self.here, lane, masquerade).into_iter().chain(known).chain(new).chain(overflow);
        self.objects.chains.insert(name.clone(), lines.collect());
        name
    }

    fn key(&self) -> String {
        let Frontend { place, protocol, port } = self.frontend;
        match place {
            Place::Address(address) => format!("{address} . {} . {port}", protocol.lower_case()),
            Place::Node(_) => format!("{} . {port}", protocol.lower_case()),
        }
    }

    fn label(&self) -> String {
        let Frontend { place, protocol, port } = self.frontend;
        let place = match place {
            Place::Address(address) => in_name(address),
            Place::Node(family) => format!("node{family}"),
        };
        format!("{place}-{}-{port}", protocol.lower_case())
    }
}

/// The API's own limit.
const MAX_AFFINITY_SECONDS: u32 = 86_400;

/// A name cannot hold a colon.
fn in_name(address: IpAddr) -> String {
    address.to_string().replace(':', "_")
}

fn mark(here: &Here, lane: Lane, masquerade: Masquerade) -> Option<String> {
    let mark = format!("meta mark set meta mark | {MASQUERADE_MARK:#x}");
    match masquerade {
        Masquerade::Nobody => None,
        Masquerade::Everybody => Some(mark),
        Masquerade::AllButPods => {
            let ip = lane.family.ip();
            let no_pod: String = here.pod_ranges(lane.family).map(|range| format!("{ip} saddr != {range} ")).collect();
            (!no_pod.is_empty()).then(|| no_pod + &mark)
        }
    }
}
