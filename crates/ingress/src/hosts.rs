//! Which namespace each host belongs to.
//!
//! The first to name a host keeps it for as long as it names it. Age alone would not do, since an old Ingress can be
//! edited to name another's host. So the owners are recorded, and age decides only among newcomers.

use std::collections::BTreeMap;

use coracle_router::table::ANY_HOST;

use crate::objects::Ingress;

/// The ConfigMap in `kube-system` that holds the [`Owners`] as JSON.
pub const RECORD: &str = "coracle-ingress-hosts";
/// Its number is the format's version.
pub const RECORD_KEY: &str = "owners-1.json";

/// From host to namespace.
pub type Owners = BTreeMap<String, String>;

pub struct Hosts<'a> {
    /// The owner's Ingresses that name the host, of which there is at least one.
    holders: BTreeMap<&'a str, Vec<&'a Ingress>>,
}

/// The wildcard that matches `host`.
pub fn wildcard_over(host: &str) -> Option<String> {
    host.split_once('.').filter(|(first, _)| *first != "*").map(|(_, rest)| format!("*.{rest}"))
}

impl<'a> Hosts<'a> {
    /// `ingresses` are the oldest first.
    pub fn settle(ingresses: &[&'a Ingress], recorded: &Owners) -> Self {
        let claims = || ingresses.iter().flat_map(|&ingress| ingress.hosts().map(move |host| (host, ingress)));
        let is_recorded = |(host, ingress): &(&str, &Ingress)| recorded.get(*host) == Some(&ingress.namespace);
        let mut hosts = Self { holders: BTreeMap::new() };
        for (host, ingress) in claims().filter(is_recorded) {
            hosts.holders.entry(host).or_default().push(ingress);
        }
        for (host, ingress) in claims().filter(|claim| !is_recorded(claim)) {
            let is_free = !hosts.holders.contains_key(host) && hosts.obstacle(host, &ingress.namespace).is_none();
            if is_free || hosts.owner(host) == Some(ingress.namespace.as_str()) {
                hosts.holders.entry(host).or_default().push(ingress);
            }
        }
        hosts
    }

    pub fn owners(&self) -> Owners {
        self.holders().map(|(host, holder)| (host.to_owned(), holder.namespace.clone())).collect()
    }

    /// Each host, with the oldest of its owner's Ingresses.
    pub fn holders(&self) -> impl Iterator<Item = (&'a str, &'a Ingress)> {
        self.holders.iter().filter_map(|(host, holders)| Some((*host, *holders.first()?)))
    }

    pub fn owner(&self, host: &str) -> Option<&'a str> {
        self.holders.get(host)?.first().map(|holder| holder.namespace.as_str())
    }

    /// The Ingress that keeps `namespace` from using `host`.
    pub fn obstacle(&self, host: &str, namespace: &str) -> Option<&'a Ingress> {
        if host == ANY_HOST {
            return None;
        }
        let holders = self.holders.get(host).or_else(|| self.holders.get(wildcard_over(host)?.as_str()))?;
        let welcomes = |holder: &&Ingress| {
            holder.namespace == namespace
                || holder.wishes.shares_with.iter().any(|name| name == namespace || name == "*")
        };
        holders.first().copied().filter(|_| !holders.iter().any(welcomes))
    }
}
