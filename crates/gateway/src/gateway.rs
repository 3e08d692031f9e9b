//! What all connections share, and the loop that accepts them.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::proxy::Upstream;
use crate::strangers::Strangers;
use crate::{Aggregated, Credentials, Limits, Policy, Revoked, Routes, connection, tls};

pub struct Config {
    pub policy: Policy,
    /// A change applies to the next handshake and the next request. Running streams go on.
    pub credentials: watch::Receiver<Arc<Credentials>>,
    /// kube-apiserver. Without one, whatever no route claims gets 503.
    pub upstream: Option<SocketAddr>,
    /// While this is false, requests for kube-apiserver are held for a short time.
    pub ready: watch::Receiver<bool>,
    pub limits: Limits,
}

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

pub(crate) struct Shared {
    pub config: Config,
    pub aggregated: Option<Aggregated>,
    pub revoked: Option<Revoked>,
    strangers: Arc<Strangers>,
    generation: ArcSwap<Generation>,
    renewing: Mutex<()>,
    held_with_certificate: Semaphore,
    held_without: Semaphore,
}

/// Everything that is made from one set of credentials, and replaced with it.
pub(crate) struct Generation {
    pub credentials: Arc<Credentials>,
    pub acceptor: TlsAcceptor,
    pub lanes: Option<Lanes>,
}

/// Callers of different standing never share a connection to kube-apiserver.
pub(crate) struct Lanes {
    /// The only one with the front-proxy certificate.
    pub certified: Upstream,
    /// For callers whose token kube-apiserver has accepted before.
    pub proven: Upstream,
    /// kube-apiserver ends an HTTP/2 connection on which a request is anonymous or fails to authenticate.
    pub unproven: Upstream,
}

/// One listener's part of the gateway.
pub(crate) struct Door {
    pub shared: Arc<Shared>,
    pub routes: Vec<Arc<dyn Routes>>,
    pub shutdown: CancellationToken,
}

impl Gateway {
    pub fn new(config: Config) -> Self {
        Self::with_aggregated(config, None)
    }

    pub fn with_aggregated(config: Config, aggregated: Option<Aggregated>) -> Self {
        Self::with_revocations(config, aggregated, None)
    }

    pub fn with_revocations(config: Config, aggregated: Option<Aggregated>, revoked: Option<Revoked>) -> Self {
        let credentials = config.credentials.borrow().clone();
        Self(Arc::new(Shared {
            strangers: Strangers::new(&config.limits),
            generation: ArcSwap::from_pointee(Generation::new(&config, credentials, aggregated.as_ref())),
            renewing: Mutex::new(()),
            held_with_certificate: Semaphore::new(config.limits.held_requests),
            held_without: Semaphore::new(config.limits.held_requests),
            config,
            aggregated,
            revoked,
        }))
    }

    /// Serves until `shutdown` is cancelled, and then gives running requests a moment to finish.
    /// Call it once for each listener.
    pub async fn serve(&self, listener: TcpListener, routes: Vec<Arc<dyn Routes>>, shutdown: CancellationToken) {
        let door = Arc::new(Door { shared: self.0.clone(), routes, shutdown });
        let connections = TaskTracker::new();
        let mut last_warning: Option<Instant> = None;
        while let Some(accepted) = door.shutdown.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((tcp, address)) => {
                    let seat = self.0.strangers.admit(address.ip());
                    connections.spawn(connection::run(door.clone(), tcp, address, seat));
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Most likely descriptors or memory have run out, so make room.
                Err(error) => {
                    if last_warning.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
                        tracing::warn!("cannot accept a connection: {error}; check the limit on open files");
                        last_warning = Some(Instant::now());
                    }
                    self.0.strangers.evict_one();
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

impl Shared {
    pub fn generation(&self) -> Arc<Generation> {
        let current = || {
            let generation = self.generation.load_full();
            Arc::ptr_eq(&generation.credentials, &self.config.credentials.borrow()).then_some(generation)
        };
        current().unwrap_or_else(|| {
            let _turn = self.renewing.lock();
            current().unwrap_or_else(|| {
                let credentials = self.config.credentials.borrow().clone();
                let generation = Arc::new(Generation::new(&self.config, credentials, self.aggregated.as_ref()));
                self.generation.store(generation.clone());
                generation
            })
        })
    }

    /// Whether kube-apiserver is ready, or gets so while a request may be held.
    pub async fn becomes_ready(&self, has_certificate: bool) -> bool {
        if *self.config.ready.borrow() {
            return true;
        }
        let held = if has_certificate { &self.held_with_certificate } else { &self.held_without };
        let Ok(_place) = held.try_acquire() else { return false };
        let mut ready = self.config.ready.clone();
        let turned_ready = async { ready.wait_for(|&ready| ready).await.is_ok() };
        tokio::time::timeout(self.config.limits.hold_time, turned_ready).await.unwrap_or(false)
    }
}

impl Generation {
    fn new(config: &Config, credentials: Arc<Credentials>, aggregated: Option<&Aggregated>) -> Self {
        let lanes = config.upstream.map(|address| Lanes {
            certified: Upstream::new(address, &tls::client(&credentials, Some(&credentials.front_proxy))),
            proven: Upstream::new(address, &tls::client(&credentials, None)),
            unproven: Upstream::new(address, &tls::client(&credentials, None)),
        });
        Self { acceptor: Arc::new(tls::server(&config.policy, &credentials, aggregated)).into(), lanes, credentials }
    }
}
