//! What the router should have, and the messages that bring it there.

use std::collections::BTreeMap;

use super::Ports;
use crate::feed::Feed;
use crate::table::{Backend, Certificates, Routes};

#[derive(Default)]
pub struct Changes {
    pub routes: Option<Routes>,
    pub certificates: Option<Certificates>,
    pub backends: BTreeMap<String, Option<Backend>>,
    pub ports: Option<Ports>,
}

impl Changes {
    pub fn add(&mut self, later: Self) {
        self.routes = later.routes.or(self.routes.take());
        self.certificates = later.certificates.or(self.certificates.take());
        self.backends.extend(later.backends);
        self.ports = later.ports.or(self.ports);
    }
}

#[derive(Default)]
pub struct State {
    routes: Routes,
    certificates: Certificates,
    backends: BTreeMap<String, Backend>,
    pub ports: Ports,
}

impl State {
    /// Returns what a router that had the old state must be told.
    pub fn apply(&mut self, changes: Changes) -> Vec<Feed> {
        let mut feed = Vec::new();
        if let Some(routes) = changes.routes {
            feed.extend(differences(&self.routes.hosts, &routes.hosts, Feed::Host));
            feed.extend((routes.default != self.routes.default).then(|| Feed::Default(routes.default.clone())));
            self.routes = routes;
        }
        if let Some(certificates) = changes.certificates {
            feed.extend(differences(&self.certificates, &certificates, Feed::Certificate));
            self.certificates = certificates;
        }
        for (name, backend) in changes.backends {
            let before = match &backend {
                Some(backend) => self.backends.insert(name.clone(), backend.clone()),
                None => self.backends.remove(&name),
            };
            feed.extend((before != backend).then_some(Feed::Backend(name, backend)));
        }
        self.ports = changes.ports.unwrap_or(self.ports);
        feed
    }

    pub fn whole(&self) -> Vec<Feed> {
        let mut feed = differences(&BTreeMap::new(), &self.routes.hosts, Feed::Host);
        feed.push(Feed::Default(self.routes.default.clone()));
        feed.extend(differences(&BTreeMap::new(), &self.certificates, Feed::Certificate));
        feed.extend(differences(&BTreeMap::new(), &self.backends, Feed::Backend));
        feed
    }
}

fn differences<T: Clone + PartialEq>(
    old: &BTreeMap<String, T>,
    new: &BTreeMap<String, T>,
    message: fn(String, Option<T>) -> Feed,
) -> Vec<Feed> {
    let gone = old.keys().filter(|key| !new.contains_key(*key));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value)).map(|(key, _)| key);
    gone.chain(changed).map(|key| message(key.clone(), new.get(key).cloned())).collect()
}
