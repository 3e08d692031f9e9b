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
            feed.extend(certificate_differences(&self.certificates, &certificates));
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
        feed.extend(certificate_differences(&BTreeMap::new(), &self.certificates));
        feed.extend(differences(&BTreeMap::new(), &self.backends, Feed::Backend));
        feed
    }
}

/// Text that hosts share is sent once.
fn certificate_differences(old: &Certificates, new: &Certificates) -> Vec<Feed> {
    let (mut feed, mut first) = (differences(old, new, Feed::Certificate), BTreeMap::new());
    for message in &mut feed {
        let Feed::Certificate(host, Some(pem)) = message else { continue };
        let like = first.entry((pem.chain.as_ptr(), pem.key.as_ptr())).or_insert_with(|| host.clone());
        if like != host {
            *message = Feed::SameCertificate { host: host.clone(), like: like.clone() };
        }
    }
    feed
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::Certificate;

    #[test]
    fn a_certificate_for_many_hosts_is_sent_once() {
        let [shared, own] = ["1", "2"].map(|text| Certificate { chain: text.into(), key: text.into() });
        let all = [("a".into(), shared.clone()), ("b".into(), own), ("c".into(), shared)].into();
        assert!(matches!(
            &certificate_differences(&Certificates::new(), &all)[..],
            [Feed::Certificate(..), Feed::Certificate(..), Feed::SameCertificate { host, like }]
                if host == "c" && like == "a"
        ));
    }
}
