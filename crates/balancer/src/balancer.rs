//! Starts a balancer, and holds what its monitor and its relays share.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use coracle_supervise::{Board, Supervisor, Tier};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::choice::{Choice, Names};
use crate::{Probe, Servers, monitor, relay};

/// A bound socket, from `std` or from `tokio`.
#[derive(Debug)]
pub struct Listener(io::Result<TcpListener>);

impl From<TcpListener> for Listener {
    fn from(listener: TcpListener) -> Self {
        Self(Ok(listener))
    }
}

impl From<std::net::TcpListener> for Listener {
    fn from(listener: std::net::TcpListener) -> Self {
        Self(listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)))
    }
}

/// Runs until its supervisor stops, whether or not this handle is kept.
#[derive(Clone, Debug)]
pub struct Balancer(Arc<Shared>);

impl Balancer {
    /// `name` starts its log lines and its warning, such as "API balancer".
    pub fn start(
        supervisor: &Supervisor,
        name: &str,
        listener: impl Into<Listener>,
        mut servers: watch::Receiver<Servers>,
        probe: Arc<dyn Probe>,
    ) -> Self {
        let shared = Arc::new(Shared::new(name, supervisor.board().clone(), &servers.borrow_and_update()));
        // The last tier to stop: whatever stops earlier may still need its servers.
        supervisor.background(Tier::Storage, monitor::run(shared.clone(), servers, probe));
        match listener.into().0 {
            Ok(listener) => supervisor.background(Tier::Storage, relay::serve(shared.clone(), listener)),
            Err(error) => shared.board.warn(&format!("{name} socket"), format!("{name} cannot listen: {error}")),
        }
        Self(shared)
    }

    /// Where new connections go first. `None` until a server is listed.
    pub fn current(&self) -> Option<String> {
        self.0.choice.lock().current().cloned()
    }

    /// True while no server answers.
    pub fn outage(&self) -> watch::Receiver<bool> {
        self.0.outage.subscribe()
    }
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub name: String,
    pub board: Board,
    pub choice: Mutex<Choice>,
    /// Asks the monitor for a round of probes ahead of time.
    pub doubt: Notify,
    pub outage: watch::Sender<bool>,
    /// Each open connection holds its server's token.
    connections: Mutex<BTreeMap<String, Arc<CancellationToken>>>,
}

impl Shared {
    pub fn new(name: &str, board: Board, servers: &Servers) -> Self {
        let mut choice = Choice::new(fastrand::Rng::new());
        choice.list(servers);
        let (doubt, outage, connections) = Default::default();
        Self { name: name.to_owned(), board, choice: Mutex::new(choice), doubt, outage, connections }
    }

    /// Counts a connection to `server` while the token is held. It is cancelled when the connection must end.
    pub fn attach(&self, server: &str) -> Arc<CancellationToken> {
        self.connections.lock().entry(server.to_owned()).or_default().clone()
    }

    pub fn busy(&self) -> Names {
        let mut connections = self.connections.lock();
        connections.retain(|_, token| Arc::strong_count(token) > 1);
        connections.keys().cloned().collect()
    }

    pub fn close(&self, server: &str) {
        if let Some(token) = self.connections.lock().remove(server) {
            token.cancel();
        }
    }
}
