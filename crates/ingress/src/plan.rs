//! From our Ingresses to what the nodes serve, and what their owners must be told.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use coracle_addon::Trouble;
use coracle_router::table::{ANY_HOST, Action, Path, PathKind, Route};
use coracle_watch::Items;

use crate::backends::resolve;
use crate::class::is_ours;
use crate::hosts::{Hosts, Owners, wildcard_over};
use crate::limits::{self, NAMESPACE_SECRET_BYTES};
use crate::objects::{Class, Destination, Ingress, RulePath, Service, Tls};
use crate::orders::Orders;
use crate::secrets::{Good, Secrets};

pub struct Inputs<'a> {
    /// As [`ours`] gives them.
    pub ingresses: &'a [&'a Ingress],
    pub services: &'a Items<Service>,
    pub secrets: &'a Secrets,
    pub owners: &'a Owners,
    pub external_names: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub orders: Orders,
    pub owners: Owners,
    pub troubles: Vec<Trouble>,
    /// No fault, but nobody should be unaware of them.
    pub notices: BTreeSet<Trouble>,
}

/// The oldest first.
pub fn ours<'a>(ingresses: &'a Items<Ingress>, classes: &Items<Class>) -> Vec<&'a Ingress> {
    let mut ours: Vec<_> = ingresses.values().filter(|ingress| is_ours(ingress.class.as_deref(), classes)).collect();
    ours.sort_by_key(|ingress| ingress.created);
    ours
}

pub fn plan(inputs: &Inputs<'_>) -> Plan {
    let orders = Orders { serve: !inputs.ingresses.is_empty(), ..Orders::default() };
    let (admitted, troubles) = limits::admit(inputs.ingresses);
    let inputs = &Inputs { ingresses: &admitted, ..*inputs };
    let hosts = Hosts::settle(inputs.ingresses, inputs.owners);
    let plan = Plan { orders, owners: hosts.owners(), troubles, ..Plan::default() };
    let mut planner =
        Planner { inputs, hosts, plan, paths: BTreeMap::new(), tls: BTreeMap::new(), secret_bytes: BTreeMap::new() };
    let entries: Vec<_> = inputs.ingresses.iter().map(|&ingress| planner.tls_entries(ingress)).collect();
    for &ingress in inputs.ingresses {
        planner.remark_on(ingress);
    }
    // A host's owner comes before those with whom it shares it.
    for as_guest in [false, true] {
        for (&ingress, entries) in inputs.ingresses.iter().zip(&entries) {
            planner.add(ingress, entries, as_guest);
        }
    }
    planner.add_defaults();
    planner.notice_leftovers();
    planner.plan
}

struct Planner<'a> {
    inputs: &'a Inputs<'a>,
    hosts: Hosts<'a>,
    plan: Plan,
    /// Who has each path, by host, path and whether it is exact.
    paths: BTreeMap<(&'a str, &'a str, bool), &'a Ingress>,
    /// Who has given each host its certificate.
    tls: BTreeMap<&'a str, (&'a Ingress, &'a Tls)>,
    /// Of the Secrets in the orders, by namespace.
    secret_bytes: BTreeMap<&'a str, usize>,
}

fn shown(host: &str) -> &str {
    if host == ANY_HOST { "any host" } else { host }
}

impl<'a> Planner<'a> {
    fn tell(&mut self, ingress: &Ingress, reason: &'static str, message: String) {
        self.plan.troubles.push(Trouble { subject: ingress.subject(), reason, message });
    }

    fn notice(&mut self, ingress: &Ingress, reason: &'static str, message: String) {
        self.plan.notices.insert(Trouble { subject: ingress.subject(), reason, message });
    }

    fn remark_on(&mut self, ingress: &'a Ingress) {
        for (reason, message) in &ingress.wishes.remarks {
            self.tell(ingress, reason, message.clone());
        }
        for host in ingress.hosts() {
            let Some(holder) = self.hosts.obstacle(host, &ingress.namespace) else { continue };
            let message = format!(
                "{host} belongs to the Ingress {}, so nothing here is used for it; that one can share it with \
                 ingress.coracle.io/share-hosts-with: {}",
                holder.key(),
                ingress.namespace
            );
            self.tell(ingress, "HostTaken", message);
            self.notice(
                holder,
                "HostDefended",
                format!("the Ingress {} asks for {host}, and is refused", ingress.key()),
            );
        }
        for tls in &ingress.tls {
            let Some(secret) = self.inputs.secrets.get(&tls.secret) else { continue };
            let Some(fault) = &secret.fault else { continue };
            let meanwhile = if secret.last_good.is_some() { "; its last good certificate stays in use" } else { "" };
            self.tell(ingress, "BadSecret", format!("the Secret {} {fault}{meanwhile}", tls.secret));
        }
    }

    fn add(&mut self, ingress: &'a Ingress, entries: &[(&'a str, &'a Tls)], as_guest: bool) {
        let has_turn = |hosts: &Hosts<'_>, host: &str| {
            let is_guest = hosts.owner(host).is_some_and(|owner| owner != ingress.namespace);
            is_guest == as_guest && hosts.obstacle(host, &ingress.namespace).is_none()
        };
        for rule in &ingress.rules {
            if has_turn(&self.hosts, &rule.host) {
                rule.paths.iter().for_each(|path| self.add_path(ingress, &rule.host, path));
            }
        }
        for &(host, tls) in entries {
            if has_turn(&self.hosts, host) {
                self.add_certificate(ingress, host, tls);
            }
        }
    }

    fn add_path(&mut self, ingress: &'a Ingress, host: &'a str, RulePath { path, kind, to }: &'a RulePath) {
        match self.paths.entry((host, path, *kind == PathKind::Exact)) {
            Entry::Occupied(taken) => {
                let message = format!(
                    "{path} on {} is already served by the Ingress {}; remove one of the two",
                    shown(host),
                    taken.get().key()
                );
                return self.tell(ingress, "PathTaken", message);
            }
            Entry::Vacant(free) => _ = free.insert(ingress),
        }
        if path.contains(['*', '(', '[', '{', '$', '^']) {
            let message = format!("{path} is matched letter by letter, not as a pattern; write a plain prefix");
            self.tell(ingress, "LiteralPath", message);
        }
        self.serve(ingress, host, path, *kind, to);
    }

    fn serve(&mut self, ingress: &Ingress, host: &str, path: &str, kind: PathKind, to: &Destination) {
        let path = Path { path: path.to_owned(), kind, route: self.route(ingress, to) };
        self.plan.orders.routes.hosts.entry(host.to_owned()).or_default().push(path);
    }

    /// What cannot be served is refused, so that its requests do not go to a shorter path's backend.
    fn route(&mut self, ingress: &Ingress, to: &Destination) -> Route {
        let forward = (!ingress.wishes.is_closed).then(|| self.backend(ingress, to)).flatten();
        let refuse = || Action::Refuse { status: 503, reason: "this is not served; see its Ingress's Events".into() };
        Route { action: forward.map_or_else(refuse, Action::Forward), options: ingress.wishes.options }
    }

    fn backend(&mut self, ingress: &Ingress, to: &Destination) -> Option<String> {
        let resolved = match to {
            Destination::Resource { kind } => Err(format!("a {kind} cannot be a backend; name a Service")),
            Destination::Service { name, port } => {
                let key = format!("{}/{name}", ingress.namespace);
                let resolved = resolve(&key, port, self.inputs.services, self.inputs.external_names);
                resolved.map(|resolved| (format!("{key}:{port}"), resolved))
            }
        };
        let (name, (source, remark)) = resolved.map_err(|why| self.tell(ingress, "BadBackend", why)).ok()?;
        if let Some(remark) = remark {
            self.tell(ingress, "UnknownProtocol", remark);
        }
        self.plan.orders.backends.insert(name.clone(), source);
        Some(name)
    }

    /// Each host with its entry. One that names no host is for those of the rules: of several, for those that it fits.
    fn tls_entries(&self, ingress: &'a Ingress) -> Vec<(&'a str, &'a Tls)> {
        let named = ingress.tls.iter().flat_map(|tls| tls.hosts.iter().map(move |host| (host.as_str(), tls)));
        let mut entries: Vec<_> = named.collect();
        let mut secrets = BTreeSet::new();
        let open: Vec<_> =
            ingress.tls.iter().filter(|tls| tls.hosts.is_empty() && secrets.insert(&tls.secret)).collect();
        if open.is_empty() {
            return entries;
        }
        let mut first_with = BTreeMap::<&str, usize>::new();
        for (index, tls) in open.iter().enumerate() {
            for name in self.good(tls).into_iter().flat_map(|good| &good.names) {
                first_with.entry(name).or_insert(index);
            }
        }
        let mut settled: BTreeSet<_> = entries.iter().map(|(host, _)| *host).collect();
        let hosts = ingress.rules.iter().map(|rule| rule.host.as_str());
        for host in hosts.chain(ingress.rules.is_empty().then_some(ANY_HOST)).filter(|host| settled.insert(*host)) {
            let wildcard = wildcard_over(host);
            let names = [Some(host), wildcard.as_deref()].into_iter().flatten();
            let fitting = names.filter_map(|name| first_with.get(name).copied()).min();
            entries.push((host, open[fitting.unwrap_or(0)]));
        }
        entries
    }

    fn good(&self, tls: &Tls) -> Option<&'a Good> {
        self.inputs.secrets.get(&tls.secret)?.last_good.as_ref()
    }

    /// Puts the Secret in the orders, unless its namespace has no room for it.
    fn send_secret(&mut self, ingress: &'a Ingress, tls: &Tls) -> bool {
        let Some(good) = self.good(tls) else { return true };
        if let Entry::Vacant(unsent) = self.plan.orders.secrets.entry(tls.secret.clone()) {
            let used = self.secret_bytes.entry(&ingress.namespace).or_default();
            if *used + good.bytes > NAMESPACE_SECRET_BYTES {
                return false;
            }
            *used += good.bytes;
            unsent.insert(good.certificate.clone());
        }
        true
    }

    fn add_certificate(&mut self, ingress: &'a Ingress, host: &'a str, tls: &'a Tls) {
        if !self.tls.contains_key(host) && !self.send_secret(ingress, tls) {
            let message = format!(
                "{} is not used: its namespace would have over {} MiB of certificates and keys; remove some",
                tls.secret,
                NAMESPACE_SECRET_BYTES >> 20
            );
            return self.tell(ingress, limits::REASON, message);
        }
        let (holder, held) = *self.tls.entry(host).or_insert((ingress, tls));
        if held.secret != tls.secret {
            let (host, holder) = (shown(host), holder.key());
            let message =
                format!("{} is not used for {host}, which has the certificate of the Ingress {holder}", tls.secret);
            return self.tell(ingress, "CertificateTaken", message);
        }
        if host != ANY_HOST && self.good(tls).is_some_and(|good| !good.covers(host)) {
            let message =
                format!("the certificate in {} is not valid for {host}, so clients will refuse it", tls.secret);
            self.tell(ingress, "WrongCertificate", message);
        }
        self.plan.orders.tls.insert(host.to_owned(), tls.secret.clone());
    }

    /// One default backend gets what nothing matches. Each other gets what is left of its own Ingress's hosts.
    fn add_defaults(&mut self) {
        let ingresses = self.inputs.ingresses;
        let all = || ingresses.iter().filter_map(|&ingress| Some((ingress, ingress.default.as_ref()?)));
        let Some((first, to)) = all().min_by_key(|(ingress, _)| !ingress.rules.is_empty()) else { return };
        self.plan.orders.routes.default = Some(self.route(first, to));
        for (ingress, to) in all().filter(|(ingress, _)| !std::ptr::eq(*ingress, first)) {
            let hosts: Vec<_> =
                ingress.rules.iter().map(|rule| rule.host.as_str()).filter(|host| *host != ANY_HOST).collect();
            if hosts.is_empty() {
                let message =
                    format!("the default backend is that of the Ingress {}; remove one of the two", first.key());
                self.tell(ingress, "DefaultTaken", message);
            }
            for host in hosts {
                if self.hosts.owner(host) == Some(ingress.namespace.as_str())
                    && let Entry::Vacant(free) = self.paths.entry((host, "/", false))
                {
                    free.insert(ingress);
                    self.serve(ingress, host, "/", PathKind::Prefix, to);
                }
            }
        }
        self.paths.insert((ANY_HOST, "", false), first);
    }

    /// What a host's own paths do not match goes on to wider rules, which may be another namespace's.
    fn notice_leftovers(&mut self) {
        // For each host, somebody from each of up to two namespaces: one of those is not the one that asks.
        let mut users = BTreeMap::<&str, Vec<&Ingress>>::new();
        for (&(host, ..), &ingress) in &self.paths {
            let known = users.entry(host).or_default();
            if known.len() < 2 && known.iter().all(|other| other.namespace != ingress.namespace) {
                known.push(ingress);
            }
        }
        for (host, holder) in self.hosts.holders().collect::<Vec<_>>() {
            let wider = [wildcard_over(host), Some(ANY_HOST.to_owned())];
            let mut others = wider.iter().flatten().filter_map(|wider| users.get(wider.as_str())).flatten();
            let Some(other) = others.find(|other| other.namespace != holder.namespace) else { continue };
            if !self.paths.contains_key(&(host, "/", false)) {
                let message = format!(
                    "requests for {host} that match none of its paths can go to the Ingress {}; to keep them, add a \
                     path for the prefix /",
                    other.key()
                );
                self.notice(holder, "HostOpen", message);
            }
        }
    }
}
