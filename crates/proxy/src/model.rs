//! The Services as the kernel has them, and the smallest step from there to what the cluster says.
//!
//! No rendered copy is kept. A change renders the Services that it touches twice, before and after.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use coracle_nftables::{Ruleset, Update};
use coracle_watch::{Changed, Items, Protocol, Service};

use crate::flows::{Serving, Sweep};
use crate::frontend::{Frontend, Kind, frontends};
use crate::route::{Here, route};
use crate::rules::{Objects, Renderer, Shared, fixed};

/// A Service by its key, or `None` if it has gone.
pub type Change = (Arc<str>, Option<Service>);

/// The first claim on a frontend holds it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    frontend: Frontend,
    kind: Kind,
    created: i64,
    key: Arc<str>,
}

pub struct Model {
    here: Here,
    services: BTreeMap<Arc<str>, Service>,
    claims: BTreeSet<Claim>,
    /// How many Services need each.
    users: BTreeMap<Shared, usize>,
}

#[derive(Default)]
struct Rendered {
    objects: Objects,
    needs: BTreeMap<Shared, usize>,
    udp: Serving,
}

impl Model {
    pub fn new(here: Here) -> Self {
        Self { here, services: BTreeMap::new(), claims: BTreeSet::new(), users: BTreeMap::new() }
    }

    pub fn here(&self) -> &Here {
        &self.here
    }

    /// What differs between the view and this.
    pub fn changes(&self, items: &Items<Service>, changed: Changed<'_>) -> Vec<Change> {
        let keys = match changed {
            Changed::Keys(keys) => keys,
            Changed::All => {
                let gone = self.services.keys().map(|key| &**key).filter(|key| !items.contains_key(*key));
                gone.chain(items.keys().map(String::as_str)).collect()
            }
        };
        let is_ours = |service: &&Service| !service.spec.other_proxy && !service.spec.cluster_ips.is_empty();
        let wanted = keys.into_iter().map(|key| (key, items.get(key).filter(is_ours)));
        let differing = wanted.filter(|(key, service)| self.services.get(*key) != *service);
        differing.map(|(key, service)| (key.into(), service.cloned())).collect()
    }

    /// Takes the changes, and returns everything.
    pub fn replace(&mut self, zone: Option<String>, changes: &[Change]) -> (Ruleset, Sweep) {
        self.here.zone = zone;
        changes.iter().for_each(|change| self.store(change));
        let (mut rules, mut all) = (fixed(&self.here), Rendered::default());
        for key in self.services.keys() {
            self.render(key, &mut all);
            // At once, or a string for every element would leave the heap megabytes larger.
            std::mem::take(&mut all.objects).add_to(&mut rules);
        }
        all.needs.keys().for_each(|needed| needed.render(&self.here, &mut all.objects));
        all.objects.add_to(&mut rules);
        self.users = all.needs;
        (rules, Sweep::everything(all.udp, self.here.proxy.service_ranges.clone()))
    }

    /// Takes the changes, and returns what they come to.
    pub fn update(&mut self, changes: &[Change]) -> (Option<Update>, Sweep) {
        let touched = self.touched(changes);
        let (mut old, mut new) = (Rendered::default(), Rendered::default());
        touched.iter().for_each(|key| self.render(key, &mut old));
        changes.iter().for_each(|change| self.store(change));
        touched.iter().for_each(|key| self.render(key, &mut new));
        for shared in old.needs.keys().chain(new.needs.keys()).collect::<BTreeSet<_>>() {
            let count = |counts: &BTreeMap<Shared, usize>| counts.get(shared).copied().unwrap_or_default();
            let before = count(&self.users);
            let after = before + count(&new.needs) - count(&old.needs);
            if before == 0 {
                shared.render(&self.here, &mut new.objects);
            }
            if after == 0 {
                shared.render(&self.here, &mut old.objects);
                self.users.remove(shared);
            } else {
                self.users.insert(*shared, after);
            }
        }
        (old.objects.update_to(&new.objects), Sweep::between(old.udp, new.udp))
    }

    /// The Services that change, and those that may lose a frontend to them or gain one from them.
    fn touched(&self, changes: &[Change]) -> BTreeSet<Arc<str>> {
        let changing: BTreeSet<Arc<str>> = changes.iter().map(|(key, _)| key.clone()).collect();
        let mut touched = changing.clone();
        for (key, new) in changes {
            for claim in self.services.get(key).into_iter().chain(new).flat_map(|service| self.claims_of(key, service))
            {
                let rival = self.claimants(claim.frontend).find(|rival| !changing.contains(*rival));
                touched.extend(rival.cloned());
            }
        }
        touched
    }

    fn store(&mut self, (key, new): &Change) {
        if let Some(old) = self.services.remove(key) {
            self.claims_of(key, &old).iter().for_each(|claim| _ = self.claims.remove(claim));
        }
        if let Some(new) = new {
            self.claims.extend(self.claims_of(key, new));
            self.services.insert(key.clone(), new.clone());
        }
    }

    fn claims_of(&self, key: &Arc<str>, service: &Service) -> Vec<Claim> {
        let (all, created) = (frontends(&service.spec, &self.here), service.spec.created);
        all.into_iter().map(|(frontend, to)| Claim { frontend, kind: to.kind, created, key: key.clone() }).collect()
    }

    fn claimants(&self, frontend: Frontend) -> impl Iterator<Item = &Arc<str>> {
        let first = Claim { frontend, kind: Kind::ClusterIp, created: i64::MIN, key: Arc::default() };
        self.claims.range(first..).take_while(move |claim| claim.frontend == frontend).map(|claim| &claim.key)
    }

    fn render(&self, key: &Arc<str>, into: &mut Rendered) {
        let Some(service) = self.services.get(key) else { return };
        let (here, affinity_seconds, mut needs) = (&self.here, service.spec.affinity_seconds, BTreeSet::new());
        for (frontend, target) in frontends(&service.spec, here) {
            if self.claimants(frontend).next() != Some(key) {
                continue;
            }
            let route = route(here, service, frontend, target);
            Renderer { here, frontend, target, affinity_seconds, objects: &mut into.objects, needs: &mut needs }
                .render(&route);
            if frontend.protocol == Protocol::Udp {
                into.udp.insert(frontend, route.serving);
            }
        }
        needs.into_iter().for_each(|shared| *into.needs.entry(shared).or_default() += 1);
    }
}
