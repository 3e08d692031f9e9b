//! From policies and pods to rules.
//!
//! A new connection costs one map look-up by source for egress, and one by destination for ingress. Each leads
//! to a chain of what that pod may do, which ends in a drop. The directions have a hook each, since both must
//! accept. Sets are named by a digest of what they select and chains by a digest of their rules. So equal ones are
//! shared, a peer that comes or goes changes only elements, and nothing but numbers comes from the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Debug, Display};
use std::net::IpAddr;

use coracle_watch::Items;
use ipnet::IpNet;

use crate::members::{Member, Members};
use crate::plan::{Chain, Plan, Set};
use crate::routers::Routers;
use crate::selector::Labels;
use crate::spans::{Family, Span};
use crate::spec::{self, Direction, Group, Peers, Ports, Protocol, Rule, Specs};
use crate::stand_in::StandIn;

/// The pods' bridge. It is also the bridge plugin's default, so another CNI configuration is likely to use it.
pub const BRIDGE: &str = "cni0";

const FORWARD: &str = "type filter hook forward priority filter; policy accept;";
const INPUT: &str = "type filter hook input priority filter; policy accept;";
const OUTPUT: &str = "type filter hook output priority filter; policy accept;";
/// After the service proxy, which has a mark to clear from what it masquerades.
const SOURCE_NAT: &str = "type nat hook postrouting priority srcnat + 10; policy accept;";
const REPLIES: &str = "ct state established,related accept";
const NEIGHBOURS: &str = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } ip6 hoplimit 255 accept";

pub struct Cluster<'a> {
    pub specs: &'a Specs,
    pub namespaces: &'a Items<Labels>,
    pub members: &'a Members<'a>,
    pub stand_ins: &'a [&'a StandIn],
    pub router: Option<Router<'a>>,
}

/// The built-in ingress as a caller of pods.
#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub group: u32,
    pub stand_in: &'a StandIn,
    pub addresses: &'a Routers,
    pub cluster_ranges: &'a [IpNet],
}

/// The rules, and the keys of the pods that they mention. There are none unless a pod of this node is selected, or
/// the node runs the built-in ingress.
pub fn render<'a>(cluster: &Cluster<'a>) -> (Plan, BTreeSet<&'a str>) {
    let mut renderer = Renderer { cluster, plan: Plan::default(), mentioned: BTreeSet::new(), done: BTreeMap::new() };
    for (namespace, members) in cluster.members {
        for member in members.iter().filter(|member| member.local) {
            renderer.confine(namespace, member, Direction::Ingress);
            renderer.confine(namespace, member, Direction::Egress);
        }
    }
    renderer.name_router();
    (renderer.plan, renderer.mentioned)
}

struct Renderer<'a, 'b> {
    cluster: &'b Cluster<'a>,
    plan: Plan,
    mentioned: BTreeSet<&'a str>,
    /// The chain for each combination of policies.
    done: BTreeMap<(Direction, Vec<&'a str>), String>,
}

impl<'a> Renderer<'a, '_> {
    /// If its labels are not known, any policy of the namespace may select it, and only those for all pods surely do.
    fn confine(&mut self, namespace: &str, member: &Member, direction: Direction) {
        let candidates = spec::in_namespace(self.cluster.specs, namespace)
            .filter_map(|(key, spec)| Some((key.as_str(), &spec.pods, spec.rules(direction)?)));
        let (sure, others): (Vec<_>, Vec<_>) =
            candidates.partition(|(_, pods, _)| pods.surely_matches(member.labels()));
        if sure.is_empty() && (member.pod.is_some() || others.is_empty()) {
            return;
        }
        let combination = (direction, sure.iter().map(|(key, ..)| *key).collect());
        let chain = match self.done.get(&combination) {
            Some(chain) => chain.clone(),
            None => self.chain(sure.iter().flat_map(|(.., rules)| *rules), direction),
        };
        self.hook(direction);
        for &address in &member.addresses {
            let family = Family::of(address);
            self.plan.insert(&pod_map(direction, family), address.to_string(), Some(format!("goto {chain}")));
            self.plan.insert(&self_set(family), format!("{address} . {address}"), None);
        }
        self.done.insert(combination, chain);
    }

    fn hook(&mut self, direction: Direction) {
        let (name, own) = match direction {
            Direction::Ingress => ("np-ingress", "daddr"),
            Direction::Egress => ("np-egress", "saddr"),
        };
        if self.plan.chains.contains_key(name) {
            return;
        }
        let mut rules = vec![REPLIES.to_owned(), NEIGHBOURS.to_owned()];
        // These reach a pod, or leave it, under an address that does not say which pod it is.
        rules.push(format!("iifname \"{BRIDGE}\" ip6 {own} fe80::/10 drop"));
        if direction == Direction::Ingress {
            rules.push(format!("iifname \"{BRIDGE}\" meta pkttype {{ broadcast, multicast }} drop"));
        }
        for family in Family::BOTH {
            let (ip, kind) = words(family);
            let (pods, itself) = (pod_map(direction, family), self_set(family));
            rules.push(format!("ct status dnat {ip} saddr . {ip} daddr @{itself} accept"));
            rules.push(format!("{ip} {own} vmap @{pods}"));
            self.plan.sets.insert(pods, Set::map(format!("type {kind} : verdict;")));
            self.plan.sets.entry(itself).or_insert_with(|| Set::of(format!("type {kind} . {kind};"), []));
        }
        if direction == Direction::Egress {
            self.plan.chains.insert("np-to-host".to_owned(), Chain { hook: Some(INPUT), rules: rules.clone() });
        }
        self.plan.chains.insert(name.to_owned(), Chain { hook: Some(FORWARD), rules });
        // Unlike all else on its node, the router does not reach a pod as of right.
        if let Some(Router { group, .. }) = self.cluster.router.filter(|_| direction == Direction::Ingress) {
            let rules = Family::BOTH.map(|family| {
                format!(
                    "meta skgid {group} ct state new {} daddr vmap @{}",
                    words(family).0,
                    pod_map(direction, family)
                )
            });
            self.plan.chains.insert("np-from-router".to_owned(), Chain { hook: Some(OUTPUT), rules: rules.into() });
        }
    }

    /// Gives the router's connections the address by which other nodes know it.
    fn name_router(&mut self) {
        let Some(Router { group, addresses, cluster_ranges, .. }) = self.cluster.router else { return };
        let rule = |own: &IpAddr| {
            let range = cluster_ranges.iter().find(|range| range.contains(own))?.trunc();
            let ip = words(Family::of(*own)).0;
            Some(format!("meta skgid {group} meta l4proto tcp {ip} daddr {range} snat {ip} to {own}"))
        };
        let rules: Vec<_> = addresses.own.iter().filter_map(rule).collect();
        if !rules.is_empty() {
            self.plan.chains.insert("np-as-router".to_owned(), Chain { hook: Some(SOURCE_NAT), rules });
        }
    }

    fn chain<'r>(&mut self, rules: impl Iterator<Item = &'r Rule>, direction: Direction) -> String {
        let mut matches = BTreeSet::new();
        for rule in rules {
            for family in Family::BOTH {
                let ports =
                    rule.ports.as_ref().map_or(vec![String::new()], |ports| self.ports(ports, direction, family));
                let peers =
                    rule.peers.as_ref().map_or(vec![String::new()], |peers| self.peers(peers, direction, family));
                matches.extend(peers.iter().flat_map(|peer| ports.iter().map(move |port| format!("{peer}{port}"))));
                if direction == Direction::Egress {
                    matches.extend(self.stand_ins(rule, family));
                }
            }
        }
        let rules: Vec<_> = matches.iter().map(|what| format!("{what}accept")).chain(["drop".to_owned()]).collect();
        let name = name("pod", &rules);
        self.plan.chains.insert(name.clone(), Chain { hook: None, rules });
        name
    }

    fn peers(&mut self, peers: &Peers, direction: Direction, family: Family) -> Vec<String> {
        let (ip, kind) = words(family);
        let mut sets = Vec::new();
        if !peers.groups.is_empty() {
            sets.push(self.set(name("peers", &(family, &peers.groups)), |this| {
                let addresses = peers.groups.iter().flat_map(|group| this.addresses_in(group, family));
                Set::of(format!("type {kind};"), addresses.map(|address| address.to_string()))
            }));
        }
        let spans = peers.spans(family);
        if !spans.is_empty() {
            sets.push(self.set(name("blocks", &(family, &spans)), |_| {
                let ranges = spans.iter().map(|span| range(*span, |number| family.address(number)));
                Set::of(format!("type {kind}; flags interval;"), ranges)
            }));
        }
        let Cluster { router, namespaces, .. } = *self.cluster;
        let router = router.filter(|router| direction == Direction::Ingress && !router.addresses.sources.is_empty());
        if let Some(router) = router.filter(|router| router.stand_in.is_selected_by(peers, namespaces)) {
            sets.push(self.set(format!("np-routers-{ip}"), |_| {
                let sources = of_family(&router.addresses.sources, family);
                Set::of(format!("type {kind};"), sources.map(|address| address.to_string()))
            }));
        }
        let other = if direction == Direction::Ingress { "saddr" } else { "daddr" };
        sets.iter().map(|set| format!("{ip} {other} @{set} ")).collect()
    }

    fn addresses_in(&mut self, group: &Group, family: Family) -> Vec<IpAddr> {
        let Cluster { members, namespaces, .. } = *self.cluster;
        let spaces =
            members.iter().filter(|(name, _)| group.namespaces.surely_matches_namespace(name, namespaces.get(**name)));
        let mut addresses = Vec::new();
        for member in
            spaces.flat_map(|(_, members)| members).filter(|member| group.pods.surely_matches(member.labels()))
        {
            self.mentioned.extend(member.key);
            addresses.extend(of_family(&member.addresses, family));
        }
        addresses
    }

    fn ports(&mut self, ports: &Ports, direction: Direction, family: Family) -> Vec<String> {
        let mut matches = Vec::new();
        for protocol in Protocol::ALL {
            let ranges: Vec<_> = ports.spans(protocol).into_iter().map(|span| range(span, |port| port)).collect();
            match ranges.as_slice() {
                [] => {}
                [one] => matches.push(format!("{} dport {one} ", keyword(protocol))),
                many => matches.push(format!("{} dport {{ {} }} ", keyword(protocol), many.join(", "))),
            }
        }
        if !ports.names.is_empty() {
            let set = name("ports", &(family, direction, &ports.names));
            let set = self.set(set, |this| this.named_ports(&ports.names, direction, family));
            matches.push(format!("{} daddr . meta l4proto . th dport @{set} ", words(family).0));
        }
        matches
    }

    /// A name means what the destination says it does, and under ingress rules the destination is on this node.
    fn named_ports(&mut self, names: &[(Protocol, String)], direction: Direction, family: Family) -> Set {
        let mut elements = Vec::new();
        for member in self.cluster.members.values().flatten().filter(|to| to.local || direction == Direction::Egress) {
            for (protocol, name, port) in member.pod.iter().flat_map(|pod| &pod.ports) {
                if names.iter().any(|wanted| (&wanted.0, &wanted.1) == (protocol, name)) {
                    self.mentioned.extend(member.key);
                    let addresses = of_family(&member.addresses, family);
                    elements.extend(addresses.map(|address| format!("{address} . {} . {port}", number(*protocol))));
                }
            }
        }
        Set::of(format!("type {} . inet_proto . inet_service;", words(family).1), elements)
    }

    fn stand_ins(&mut self, rule: &Rule, family: Family) -> Vec<String> {
        let (ip, kind) = words(family);
        let mut matches = Vec::new();
        for (index, stand_in) in self.cluster.stand_ins.iter().enumerate() {
            for (protocol, port) in stand_in.opened_by(rule, family, self.cluster.namespaces) {
                let set = self.set(format!("np-built-in-{index}-{ip}"), |_| {
                    Set::of(format!("type {kind};"), of_family(&stand_in.hosts, family).map(|host| host.to_string()))
                });
                matches.push(format!("{ip} daddr @{set} {} dport {port} ", keyword(protocol)));
            }
        }
        matches
    }

    fn set(&mut self, name: String, make: impl FnOnce(&mut Self) -> Set) -> String {
        if !self.plan.sets.contains_key(&name) {
            let set = make(self);
            self.plan.sets.insert(name.clone(), set);
        }
        name
    }
}

/// A cryptographic digest, so that no tenant can write a selector that shares another's set.
fn name(kind: &str, meaning: &impl Debug) -> String {
    format!("np-{kind}-{}", &crate::sha256(format!("{meaning:?}").as_bytes())[..32])
}

fn pod_map(direction: Direction, family: Family) -> String {
    format!("np-{}-{}", if direction == Direction::Ingress { "to" } else { "from" }, words(family).0)
}

/// A pod may always reach itself, also through a Service.
fn self_set(family: Family) -> String {
    format!("np-self-{}", words(family).0)
}

fn of_family<'a>(all: impl IntoIterator<Item = &'a IpAddr>, family: Family) -> impl Iterator<Item = IpAddr> {
    all.into_iter().copied().filter(move |address| Family::of(*address) == family)
}

fn range<T: Display>((first, last): Span, show: impl Fn(u128) -> T) -> String {
    if first == last { show(first).to_string() } else { format!("{}-{}", show(first), show(last)) }
}

/// The header's keyword and the address's type.
fn words(family: Family) -> (&'static str, &'static str) {
    match family {
        Family::V4 => ("ip", "ipv4_addr"),
        Family::V6 => ("ip6", "ipv6_addr"),
    }
}

fn keyword(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Sctp => "sctp",
    }
}

fn number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Sctp => 132,
    }
}
