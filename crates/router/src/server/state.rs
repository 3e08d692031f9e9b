//! What all connections share, and how the feed changes it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::sign::CertifiedKey;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::backend::Backend;
use super::routes::Table;
use super::seats::Seats;
use super::tls::{self, Tls};
use crate::feed::{Counts, Feed};
use crate::table::{self, Certificate, Path, Route};

const BETWEEN_COMPLAINTS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct State {
    pub table: RefCell<Table>,
    pub backends: RefCell<HashMap<String, Rc<Backend>>>,
    pub resolvers: RefCell<Vec<SocketAddr>>,
    pub tls: Tls,
    pub changed: Notify,
    pub seats: Rc<Seats>,
    pub retiring: CancellationToken,
    pub counts: Cell<Counts>,
    pub counted: Notify,
    complained: Cell<Option<Instant>>,
}

#[derive(Default)]
pub struct Staged {
    /// The resolvers, if this is all there is.
    whole: Option<Vec<SocketAddr>>,
    hosts: HashMap<String, Option<Vec<Path>>>,
    default: Option<Option<Route>>,
    backends: HashMap<String, Option<table::Backend>>,
    keys: HashMap<String, Option<Arc<CertifiedKey>>>,
    /// Many hosts may share one.
    parsed: HashMap<Certificate, Result<Arc<CertifiedKey>, String>>,
}

impl Staged {
    pub fn take(&mut self, feed: Feed) {
        match feed {
            Feed::Begin { resolvers } => *self = Self { whole: Some(resolvers), ..Self::default() },
            Feed::Host(host, paths) => drop(self.hosts.insert(host, paths)),
            Feed::Default(route) => self.default = Some(route),
            Feed::Backend(name, backend) => drop(self.backends.insert(name, backend)),
            Feed::Certificate(host, certificate) => {
                let parsed = certificate.map(|pem| self.parsed.entry(pem).or_insert_with_key(tls::parse).clone());
                if let Some(Err(error)) = &parsed {
                    tracing::warn!("Serving {host:?} without its certificate: {error}");
                }
                self.keys.insert(host, parsed.and_then(Result::ok));
            }
            Feed::SameCertificate { host, like } => {
                let key = self.keys.get(&like).cloned().flatten();
                self.keys.insert(host, key);
            }
            Feed::Commit => {}
        }
    }
}

impl State {
    /// Says whether everything was replaced. Connections to endpoints that stay are kept.
    pub fn commit(&self, staged: Staged) -> bool {
        let (mut table, mut backends) = (self.table.borrow_mut(), self.backends.borrow_mut());
        let is_whole = staged.whole.is_some();
        if let Some(resolvers) = staged.whole {
            self.resolvers.replace(resolvers);
            *table = Table::default();
            backends.retain(|name, _| staged.backends.contains_key(name));
        }
        staged.hosts.into_iter().for_each(|(host, paths)| table.set_host(host, paths));
        staged.default.into_iter().for_each(|route| table.set_default(route));
        for (name, wanted) in staged.backends {
            let before = backends.remove(&name);
            backends.extend(wanted.map(|wanted| (name, Rc::new(Backend::new(wanted, before.as_deref())))));
        }
        self.tls.update(is_whole, staged.keys);
        self.changed.notify_waiters();
        is_whole
    }

    pub fn count(&self, add: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts.get();
        if counts == Counts::default() {
            self.counted.notify_one();
        }
        add(&mut counts);
        self.counts.set(counts);
    }

    /// Callers can cause these at will, so most are left out of the log.
    pub fn complain(&self, complaint: fmt::Arguments<'_>) {
        if self.complained.get().is_none_or(|last| last.elapsed() >= BETWEEN_COMPLAINTS) {
            self.complained.set(Some(Instant::now()));
            tracing::warn!("{complaint}");
        }
    }
}
