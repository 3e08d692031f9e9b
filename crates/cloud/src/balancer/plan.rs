//! Decides which nodes serve which Service.
//!
//! Every node's proxy sends what is addressed to a listed address and port to the Service. So listing a node takes the
//! port from it for the whole cluster, and needs the word of each node that has the address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use coracle_watch::{Balanced, Items, Listed, POOL_LABEL, Protocol, Service, ServiceSpec};

use crate::host::{ENABLE_LABEL, Host, without_borrowed_addresses};
use crate::report::Port;

const NAMED_NODES: usize = 3;
const NAMED_CONFLICTS: usize = 5;

/// A Service that is ours, or that may be in the way of one.
#[derive(Debug, PartialEq)]
pub struct Wish {
    spec: Arc<ServiceSpec>,
    /// With the policy `Local`, the nodes that have a ready pod.
    only_on: Option<BTreeSet<Box<str>>>,
}

impl Wish {
    pub fn of(service: &Service) -> Option<Self> {
        let spec = &service.spec;
        let matters = spec.balanced.is_some() || node_ports(spec).next().is_some() || fixed(spec).next().is_some();
        let ready = service.slices.iter().flat_map(|slice| &slice.endpoints).filter(|endpoint| endpoint.ready);
        let is_local = spec.balanced.is_some() && spec.external_local;
        let only_on = is_local.then(|| ready.filter_map(|endpoint| endpoint.node.clone()).collect());
        matters.then(|| Self { spec: spec.clone(), only_on })
    }
}

fn node_ports(spec: &ServiceSpec) -> impl Iterator<Item = Port> {
    let health_check = spec.health_check_port.map(|number| Port(Protocol::Tcp, number));
    spec.ports.iter().filter_map(|port| Some(Port(port.protocol, port.node_port?))).chain(health_check)
}

/// The addresses that a Service has by other means than ours.
fn fixed(spec: &ServiceSpec) -> impl Iterator<Item = IpAddr> {
    spec.load_balancer_ips.iter().filter(|_| spec.balanced.is_none()).chain(&spec.external_ips).copied()
}

#[derive(Debug)]
pub struct Outcome<'a> {
    pub key: &'a str,
    pub spec: &'a ServiceSpec,
    pub balanced: &'a Balanced,
    pub listed: Listed,
    /// Reasons and messages.
    pub complaints: Vec<(&'static str, String)>,
    /// Some node could serve it, but none has said so yet.
    pub is_unconfirmed: bool,
}

/// What each Service had in the last plan, by its key and uid. A status forgets that whenever it is emptied.
pub type Tenures = BTreeMap<(String, String), BTreeSet<(IpAddr, Port)>>;

/// One outcome for each Service that is ours, the oldest first.
pub fn plan<'a>(wishes: &'a Items<Wish>, hosts: &Items<Host>, tenures: &mut Tenures) -> Vec<Outcome<'a>> {
    let hosts = without_borrowed_addresses(hosts);
    loop {
        let (outcomes, renewed) = round(wishes, &hosts, tenures);
        // What was given up in this round may be what another Service waits for.
        let mut has_lapsed = false;
        for (service, held) in tenures.iter_mut() {
            let (before, kept) = (held.len(), renewed.get(service));
            held.retain(|place| kept.is_some_and(|kept| kept.contains(place)));
            has_lapsed |= held.len() < before;
        }
        if !has_lapsed {
            *tenures = renewed;
            return outcomes;
        }
    }
}

fn round<'a>(wishes: &'a Items<Wish>, hosts: &Items<Host>, tenures: &Tenures) -> (Vec<Outcome<'a>>, Tenures) {
    let mut oldest_first: Vec<_> = wishes.iter().collect();
    oldest_first.sort_by_key(|(_, wish)| wish.spec.created);
    let mut ledger = Ledger::new(hosts);
    // What is listed stays its Service's until the status is seen without it, so no two ever have the same.
    for (key, wish) in &oldest_first {
        for (address, ports) in wish.spec.balanced.iter().flat_map(|balanced| &balanced.listed) {
            let owners = ledger.owners.get(address).into_iter().flatten();
            let addresses: Vec<_> = owners.flat_map(|(_, host)| host.addresses()).chain([*address]).collect();
            let ports = Port::all_of(&wish.spec).filter(|port| ports.contains(&(port.0, port.1)));
            ports.for_each(|port| ledger.claim(key, addresses.iter().copied(), port));
        }
    }
    for (key, wish) in &oldest_first {
        Port::all_of(&wish.spec).for_each(|port| ledger.claim(key, fixed(&wish.spec), port));
        ledger.node_ports.extend(node_ports(&wish.spec).map(|port| (port, key.as_str())));
    }
    for ((key, uid), held) in tenures {
        let Some((key, wish)) = wishes.get_key_value(key) else { continue };
        if wish.spec.balanced.as_ref().is_some_and(|balanced| balanced.uid == *uid) {
            held.iter().for_each(|(address, port)| ledger.claim(key, [*address].into_iter(), *port));
        }
    }
    let place = |(key, wish): (&'a String, &'a Wish)| Some(ledger.place(key, wish, wish.spec.balanced.as_deref()?));
    (oldest_first.into_iter().filter_map(place).collect(), ledger.tenures)
}

/// Who has what, as the Services take their turns.
struct Ledger<'a, 'h> {
    hosts: &'h Items<Host>,
    /// Once any node has the label, the labels choose.
    is_labelled: bool,
    /// Nodes behind one NAT share an external address.
    owners: BTreeMap<IpAddr, Vec<(&'h str, &'h Host)>>,
    claims: BTreeMap<(IpAddr, Port), &'a str>,
    node_ports: BTreeMap<Port, &'a str>,
    /// For the next plan.
    tenures: Tenures,
}

impl<'a, 'h> Ledger<'a, 'h> {
    fn new(hosts: &'h Items<Host>) -> Self {
        let mut owners = BTreeMap::<_, Vec<_>>::new();
        for (name, host) in hosts {
            host.addresses().for_each(|address| owners.entry(address).or_default().push((name.as_str(), host)));
        }
        let is_labelled = hosts.values().any(|host| host.is_enabled.is_some());
        Self {
            hosts,
            is_labelled,
            owners,
            claims: BTreeMap::new(),
            node_ports: BTreeMap::new(),
            tenures: Tenures::new(),
        }
    }

    fn claim(&mut self, key: &'a str, addresses: impl Iterator<Item = IpAddr>, port: Port) {
        addresses.for_each(|address| _ = self.claims.entry((address, port)).or_insert(key));
    }

    fn is_chosen(&self, host: &Host, balanced: &Balanced) -> bool {
        let is_in_pool = balanced.pool.as_ref().is_none_or(|pool| pool.is_empty() || host.pool.as_ref() == Some(pool));
        !self.is_labelled || host.is_enabled == Some(true) && is_in_pool
    }

    /// Notes what a Service has on a node, so that it has the first claim to that next time.
    fn renew(&mut self, key: &str, spec: &ServiceSpec, balanced: &Balanced, host: &Host) {
        let wanted = host.addresses().flat_map(|address| Port::all_of(spec).map(move |port| (address, port)));
        let held = wanted.filter(|place| self.claims.get(place).is_some_and(|holder| *holder == key));
        self.tenures.entry((key.to_owned(), balanced.uid.clone())).or_default().extend(held);
    }

    /// The other Service that has `port` on a node.
    fn rival(&self, key: &str, port: Port, host: &Host) -> Option<&'a str> {
        let claimants = host.addresses().filter_map(|address| self.claims.get(&(address, port)));
        self.node_ports.get(&port).into_iter().chain(claimants).copied().find(|other| *other != key)
    }

    /// Who is in the way of `port` on a node, and on which node that holder is.
    fn holder(&self, key: &str, port: Port, name: &'h str, sharers: &[(&'h str, &Host)]) -> Option<(String, &'h str)> {
        let service = self.rival(key, port, &self.hosts[name]);
        let on_host = || sharers.iter().find_map(|(name, host)| Some((host.report.held.get(&port)?.clone(), *name)));
        service.map(|other| (format!("the Service {other}"), name)).or_else(on_host)
    }

    fn place(&mut self, key: &'a str, wish: &'a Wish, balanced: &'a Balanced) -> Outcome<'a> {
        let spec = &*wish.spec;
        let usable = |all: &[IpAddr]| Vec::from_iter(all.iter().copied().filter(|it| spec.balances_family_of(*it)));
        let (mut external, mut internal) = (Listed::new(), Listed::new());
        let mut conflicts = BTreeMap::<(Port, String), BTreeSet<&str>>::new();
        let (mut candidates, mut unconfirmed) = (0, 0);
        for (name, host) in self.hosts {
            let (addresses, list) = match usable(&host.external) {
                none if none.is_empty() => (usable(&host.internal), &mut internal),
                some => (some, &mut external),
            };
            if addresses.is_empty() || !self.is_chosen(host, balanced) {
                continue;
            }
            // One that waits for another Service keeps nothing, or two could wait for each other for ever.
            if Port::all_of(spec).all(|port| self.rival(key, port, host).is_none()) {
                self.renew(key, spec, balanced, host);
            }
            if !host.is_ready {
                continue;
            }
            candidates += 1;
            let sharers: Vec<_> = addresses.iter().flat_map(|address| &self.owners[address]).copied().collect();
            let held = Port::all_of(spec).filter_map(|port| Some((port, self.holder(key, port, name, &sharers)?)));
            let held: Vec<_> = held.collect();
            if !held.is_empty() {
                for (port, (holder, node)) in held {
                    conflicts.entry((port, holder)).or_default().insert(node);
                }
                continue;
            }
            // Also where it has no pod now, or a rolling update would cost it the port.
            Port::all_of(spec).for_each(|port| self.claim(key, host.addresses(), port));
            self.renew(key, spec, balanced, host);
            let is_free = |port: &Port| sharers.iter().all(|(_, it)| !it.is_ready || it.report.free.contains(port));
            let free: BTreeSet<_> = Port::all_of(spec).filter(is_free).map(|port| (port.0, port.1)).collect();
            // A node that serves goes on with the old ports while it looks at a new one.
            let serves = addresses.iter().any(|address| free.iter().any(|port| balanced.lists(*address, *port)));
            if !serves && !Port::all_of(spec).all(|port| is_free(&port)) {
                unconfirmed += 1;
            } else if wish.only_on.as_ref().is_none_or(|nodes| nodes.contains(name.as_str())) {
                list.extend(addresses.into_iter().map(|address| (address, free.clone())));
            }
        }
        let mut complaints: Vec<_> = conflicts.into_iter().take(NAMED_CONFLICTS).map(conflict).collect();
        complaints.extend((candidates == 0).then(|| ("NoNode", self.why_no_node(balanced))));
        let listed = if external.is_empty() { internal } else { external };
        Outcome { key, spec, balanced, listed, complaints, is_unconfirmed: candidates > 0 && unconfirmed == candidates }
    }

    fn why_no_node(&self, balanced: &Balanced) -> String {
        if !self.is_labelled || self.hosts.values().any(|host| self.is_chosen(host, balanced)) {
            return "no Ready node has an address in a family that its ipFamilies and source ranges allow".to_owned();
        }
        let pool = balanced.pool.as_ref().map(|pool| format!(" and {POOL_LABEL}={pool}")).unwrap_or_default();
        format!("no node is chosen for it; label one with {ENABLE_LABEL}=true{pool}")
    }
}

fn conflict(((port, holder), nodes): ((Port, String), BTreeSet<&str>)) -> (&'static str, String) {
    let named = nodes.iter().take(NAMED_NODES).copied().collect::<Vec<_>>().join(", ");
    let rest = if nodes.len() > NAMED_NODES { " and others" } else { "" };
    // Coracle's other ports are reserved, and so named by their use.
    let (holder, fix) = match (port, holder.as_str()) {
        (Port(Protocol::Tcp, 80 | 443), "the process coracle") => {
            ("the built-in ingress", "use an Ingress, start the servers with --disable traefik")
        }
        (_, holder) => (holder, "free it"),
    };
    ("PortInUse", format!("port {port} is held by {holder} on {named}{rest}; {fix}, or give the Service another port"))
}
