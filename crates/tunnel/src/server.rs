//! The server's end: takes the tunnels that nodes open, and finds a node's when it is wanted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_gateway::{Body, Caller, Identity, Routes, body, status};
use coracle_supervise::{Supervisor, Tier};
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, request};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio_util::sync::CancellationToken;

use crate::CONNECT_PATH;
use crate::session::{self, Session};

/// A node has several only if it knows this server by several addresses.
const MOST_SESSIONS_PER_NODE: usize = 4;
/// How long a replaced session has to show that it is alive. Its streams hang until it is ended.
const REPLACED_PATIENCE: Duration = Duration::from_secs(2);
/// An agent that has missed this many pings has given its session up.
const STALE: Duration = Duration::from_secs(20);

pub struct TunnelServer(Arc<Registry>);

#[derive(Default)]
struct Registry {
    /// By node, the newest last.
    sessions: Mutex<HashMap<String, Vec<Session>>>,
    arrivals: Notify,
    stop: CancellationToken,
}

impl TunnelServer {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Arc::default()))
    }

    /// Ends every session when the supervisor stops. [`NodeDialer::start`](crate::NodeDialer::start) calls it.
    pub fn end_with(&self, supervisor: &Supervisor) {
        let stop = self.0.stop.clone();
        supervisor.service(Tier::Api, |stopping| async move {
            stopping.cancelled().await;
            stop.cancel();
        });
    }

    /// Whether the node has a tunnel on which something arrived this recently. Agents ping every 5 s.
    pub fn heard_within(&self, node: &str, time: Duration) -> bool {
        self.newest(node, time).is_some()
    }

    /// The session that new streams to this node take.
    pub fn session(&self, node: &str) -> Option<Session> {
        self.newest(node, STALE)
    }

    /// Resolves when any node opens a tunnel after this call.
    pub(crate) fn next_arrival(&self) -> Notified<'_> {
        self.0.arrivals.notified()
    }

    fn newest(&self, node: &str, heard_within: Duration) -> Option<Session> {
        self.0.sessions.lock().get(node)?.iter().rfind(|session| session.heard_within(heard_within)).cloned()
    }

    fn admit(&self, mut request: Request<Incoming>) -> Response<Body> {
        let identity = request.extensions().get::<Caller>().and_then(|caller| caller.identity.as_deref());
        let Some(node) = identity.and_then(Identity::node).map(str::to_owned) else {
            return status(StatusCode::FORBIDDEN, "only a kubelet's valid client certificate opens a tunnel");
        };
        if self.0.stop.is_cancelled() {
            return status(StatusCode::SERVICE_UNAVAILABLE, "this server is stopping");
        }
        let Some((response, link)) = session::accept(&mut request) else {
            return status(StatusCode::BAD_REQUEST, "a tunnel is a WebSocket; ask for that upgrade over HTTP/1.1");
        };
        let registry = self.0.clone();
        tokio::spawn(self.0.stop.clone().run_until_cancelled_owned(async move {
            let Ok(link) = link.await else { return };
            let place = registry.enter(node, link.session().clone());
            tracing::info!("Node {} opened its tunnel", place.node);
            let ended = link.serve().await;
            tracing::info!("A tunnel of node {} ended: {ended}", place.node);
        }));
        response.map(|()| body::empty())
    }
}

impl Routes for TunnelServer {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path() == CONNECT_PATH
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        Box::pin(std::future::ready(self.admit(request)))
    }
}

impl Registry {
    /// The new session takes all new streams. An old one that still answers keeps those it has: closing
    /// it would make an agent that knows this server by two addresses knock out its own tunnels in turn.
    fn enter(self: Arc<Self>, node: String, session: Session) -> Place {
        {
            let mut sessions = self.sessions.lock();
            let of_node = sessions.entry(node.clone()).or_default();
            if of_node.len() >= MOST_SESSIONS_PER_NODE {
                of_node.remove(0).close();
            }
            for replaced in of_node.iter() {
                replaced.challenge(REPLACED_PATIENCE);
            }
            of_node.push(session.clone());
        }
        self.arrivals.notify_waiters();
        Place { registry: self, node, session }
    }
}

/// Takes its own session off the list, and never another.
struct Place {
    registry: Arc<Registry>,
    node: String,
    session: Session,
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut sessions = self.registry.sessions.lock();
        if let Some(of_node) = sessions.get_mut(&self.node) {
            of_node.retain(|session| *session != self.session);
            if of_node.is_empty() {
                sessions.remove(&self.node);
            }
        }
    }
}
