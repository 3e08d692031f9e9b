//! A backend's endpoints, and whose turn it is.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use coracle_gateway::Body;
use coracle_gateway::proxy::{Failure, Options, Upstream};
use http::Response;
use http::uri::Scheme;
use tokio::time::Instant;

use super::dial::{Dialer, is_forbidden_target};
use super::exchange::Content;
use super::forward::{Fault, Outgoing};
use super::kept::Kept;
use super::lookup;
use super::page::{self, Page};
use super::state::State;
use crate::limits;
use crate::table::{self, Protocol, Target};

/// How long the answer about a name is used, whatever it was. Cluster DNS has the cache.
const LOOK_UP_AGAIN_AFTER: Duration = Duration::from_secs(5);

pub struct Backend {
    protocol: Protocol,
    name: Option<Name>,
    endpoints: RefCell<Vec<Rc<Endpoint>>>,
    has_forbidden: Cell<bool>,
    turn: Cell<usize>,
}

struct Name {
    host: String,
    port: u16,
    good_until: Cell<Instant>,
    looking: tokio::sync::Mutex<()>,
}

/// Its connections close once it has left the table and the last request to it has ended.
pub struct Endpoint {
    pub address: SocketAddr,
    protocol: Protocol,
    /// For TLS.
    host: Option<String>,
    kept: Rc<Kept>,
    /// For all but plain HTTP/1.1 requests.
    upstream: OnceCell<Box<Upstream>>,
    shunned_until: Cell<Option<Instant>>,
}

impl Backend {
    pub fn new(wanted: table::Backend, before: Option<&Self>) -> Self {
        let (name, addresses) = match wanted.target {
            Target::Endpoints(addresses) => (None, addresses),
            Target::Name { host, port } => match host.parse() {
                Ok(address) => (None, vec![SocketAddr::new(address, port)]),
                Err(_) => {
                    (Some(Name { host, port, good_until: Instant::now().into(), looking: Default::default() }), vec![])
                }
            },
        };
        let before = before.filter(|before| before.protocol == wanted.protocol && before.name.is_none());
        let backend = Self {
            protocol: wanted.protocol,
            name,
            endpoints: before.map(|before| before.endpoints.clone()).unwrap_or_default(),
            has_forbidden: Cell::new(false),
            turn: Cell::new(before.map_or_else(|| fastrand::usize(..), |before| before.turn.get())),
        };
        backend.set_addresses(addresses);
        backend
    }

    fn set_addresses(&self, addresses: Vec<SocketAddr>) {
        let known: HashMap<_, _> = self.endpoints.take().into_iter().map(|known| (known.address, known)).collect();
        let new = |address| Endpoint {
            address,
            protocol: self.protocol,
            host: self.name.as_ref().map(|name| name.host.clone()),
            kept: Rc::default(),
            upstream: OnceCell::new(),
            shunned_until: Cell::new(None),
        };
        self.has_forbidden.set(addresses.iter().any(|address| is_forbidden_target(address.ip())));
        let allowed = addresses.into_iter().filter(|address| !is_forbidden_target(address.ip()));
        let endpoints = allowed.map(|address| known.get(&address).cloned().unwrap_or_else(|| Rc::new(new(address))));
        self.endpoints.replace(endpoints.collect());
    }

    pub fn needs_lookup(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.good_until.get() <= Instant::now())
    }

    /// While DNS gives no answer, the last addresses stay.
    pub async fn look_up(&self, state: &State) {
        let Some(name) = &self.name else { return };
        if name.looking.try_lock().is_err() && !self.endpoints.borrow().is_empty() {
            return;
        }
        let _turn = name.looking.lock().await;
        if self.needs_lookup() {
            let resolvers = state.resolvers.borrow().clone();
            match lookup::addresses(&resolvers, &name.host).await {
                Ok(found) => self.set_addresses(found.into_iter().map(|ip| SocketAddr::new(ip, name.port)).collect()),
                Err(error) => state.complain(format_args!("Cannot look up {:?}: {error}", name.host)),
            }
            name.good_until.set(Instant::now() + LOOK_UP_AGAIN_AFTER);
        }
    }

    /// Round robin. One that is shunned, or was the `last` to fail this request, comes after all others.
    pub fn pick(&self, excluded: &[SocketAddr], last: Option<SocketAddr>) -> Option<Rc<Endpoint>> {
        let (endpoints, turn) = (self.endpoints.borrow(), self.turn.get());
        let order = (0..endpoints.len()).map(|step| (turn % endpoints.len() + step) % endpoints.len());
        let mut possible = order.filter(|&index| !excluded.contains(&endpoints[index].address));
        let is_good = |&index: &usize| Some(endpoints[index].address) != last && !endpoints[index].is_shunned();
        let index = possible.clone().find(is_good).or_else(|| possible.next())?;
        self.turn.set(index + 1);
        Some(endpoints[index].clone())
    }

    pub fn why_empty(&self) -> Page {
        match (self.has_forbidden.get(), &self.name) {
            (true, _) => page::FORBIDDEN,
            (false, Some(_)) => page::UNRESOLVED,
            (false, None) => page::NO_ENDPOINT,
        }
    }
}

impl Endpoint {
    pub fn shun(&self) {
        self.shunned_until.set(Some(Instant::now() + limits::SHUNNED));
    }

    fn is_shunned(&self) -> bool {
        self.shunned_until.get().is_some_and(|until| until > Instant::now())
    }

    pub async fn send(&self, outgoing: &Outgoing, body: Body, may_reuse: bool) -> Result<Response<Content>, Fault> {
        if self.protocol == Protocol::Http1 && outgoing.upgrade.is_none() {
            return self.kept.send(self.address, &outgoing.head, body, may_reuse).await;
        }
        // Boxed so that the futures of plain requests stay small.
        match Box::pin(self.send_by_upstream(outgoing, body)).await {
            Ok(response) => Ok(response.map(Content::Other)),
            Err(Failure::NotDelivered(error)) => Err(Fault::Unreachable(error)),
            Err(Failure::NoAnswer(error)) => Err(Fault::Broken(error)),
        }
    }

    async fn send_by_upstream(&self, outgoing: &Outgoing, body: Body) -> Result<Response<Body>, Failure> {
        let upstream = self.upstream.get_or_init(|| {
            let scheme = if self.protocol == Protocol::Https { Scheme::HTTPS } else { Scheme::HTTP };
            // gRPC servers hang up on a client that pings them often.
            let options = Options { scheme, authority: None, pings: false, idle: Some(limits::KEPT) };
            Box::new(Upstream::with(Arc::new(Dialer::new(self.address, self.protocol, self.host.as_deref())), options))
        });
        match outgoing.upgrade.clone() {
            Some((upgrade, stop)) => upstream.upgrade(outgoing.head.clone(), body, upgrade, stop).await,
            None => upstream.send(outgoing.head.clone(), body).await,
        }
    }
}
