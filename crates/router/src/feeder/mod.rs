//! The supervisor's side: binds the ports, and feeds the router whatever changes.

mod figures;
mod state;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_host::ports;
use coracle_packet::{Link, PacketServer};
use coracle_supervise::{Backoff, Board, Supervisor, Tier};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::feed::{self, Feed};
use crate::table::{Backend, Certificates, Routes};
use crate::{HTTP_PORT, HTTPS_PORT, NAME, limits};
use state::{Changes, State};

const BIND_AGAIN_AFTER: Duration = Duration::from_secs(2);
const TOPIC: &str = "ingress process";

/// Which ports the router may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    pub http: bool,
    pub https: bool,
}

impl Default for Ports {
    fn default() -> Self {
        Self { http: true, https: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub http: PortState,
    pub https: PortState,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PortState {
    #[default]
    Pending,
    Off,
    Serving,
    /// Why not. It is tried again and again.
    Failed(String),
}

/// Dropping the last clone ends the feeding, and leaves the process serving.
#[derive(Clone)]
pub struct Router {
    server: PacketServer,
    draft: Arc<Mutex<Changes>>,
    published: Arc<Published>,
    status: watch::Receiver<Status>,
    feeding: CancellationToken,
    _last_clone: Arc<DropGuard>,
}

#[derive(Default)]
struct Published {
    changes: Mutex<Changes>,
    news: Notify,
}

impl Router {
    /// Starts or adopts no process before the first [`publish`](Self::publish). `resolvers` are cluster DNS.
    pub fn start(supervisor: &Supervisor, resolvers: Vec<SocketAddr>) -> Self {
        Self::start_with(supervisor, PacketServer::new(supervisor, NAME), resolvers)
    }

    pub(crate) fn start_with(supervisor: &Supervisor, server: PacketServer, resolvers: Vec<SocketAddr>) -> Self {
        figures::register(supervisor);
        let (server, published) = (server.draining_for(limits::DRAIN), Arc::<Published>::default());
        let ((report, status), feeding) = (watch::channel(Status::default()), CancellationToken::new());
        let board = supervisor.board().clone();
        let feeder = Feeder { board, resolvers, published: published.clone(), state: State::default(), report };
        let work = feeding.clone().run_until_cancelled_owned(feeder.run(server.clone()));
        supervisor.background(Tier::Client, async { _ = work.await });
        let _last_clone = Arc::new(feeding.clone().drop_guard());
        Self { server, draft: Arc::default(), published, status, feeding, _last_clone }
    }

    pub fn set_routes(&self, routes: Routes) {
        self.draft.lock().routes = Some(routes);
    }

    pub fn set_certificates(&self, certificates: Certificates) {
        self.draft.lock().certificates = Some(certificates);
    }

    pub fn set_backend(&self, name: &str, backend: Option<Backend>) {
        self.draft.lock().backends.insert(name.to_owned(), backend);
    }

    pub fn set_ports(&self, ports: Ports) {
        self.draft.lock().ports = Some(ports);
    }

    /// All that was set takes effect together. The first call replaces whatever a running process has.
    pub fn publish(&self) {
        self.published.changes.lock().add(std::mem::take(&mut self.draft.lock()));
        self.published.news.notify_one();
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Ends the process, and frees the ports.
    pub async fn stop(mut self) -> io::Result<()> {
        self.feeding.cancel();
        while self.status.changed().await.is_ok() {}
        self.server.stop().await
    }

    /// Ends the process of an earlier run, if there is one.
    pub async fn stop_earlier(supervisor: &Supervisor) -> io::Result<()> {
        PacketServer::new(supervisor, NAME).stop().await
    }
}

struct Feeder {
    board: Board,
    resolvers: Vec<SocketAddr>,
    published: Arc<Published>,
    state: State,
    report: watch::Sender<Status>,
}

impl Feeder {
    async fn run(mut self, server: PacketServer) {
        self.published.news.notified().await;
        let mut backoff = Backoff::REMOTE;
        loop {
            let error = match server.connect().await {
                Ok(mut link) => match self.feed_all(&link).await {
                    Ok(()) => {
                        self.board.clear(TOPIC);
                        backoff.reset();
                        let Err(error) = self.follow(&mut link).await;
                        tracing::warn!("Lost the ingress process: {error}");
                        continue;
                    }
                    Err(error) => error,
                },
                Err(error) => error,
            };
            let trouble = format!("cannot start the ingress process: {error}");
            let failed = PortState::Failed(trouble.clone());
            self.report.send_replace(Status { http: failed.clone(), https: failed });
            self.board.warn(TOPIC, trouble);
            backoff.sleep().await;
        }
    }

    fn take_changes(&mut self) -> Vec<Feed> {
        let changes = std::mem::take(&mut *self.published.changes.lock());
        self.state.apply(changes)
    }

    async fn feed_all(&mut self, link: &Link) -> io::Result<()> {
        self.take_changes();
        link.send(&Feed::Begin { resolvers: self.resolvers.clone() }).await?;
        send(link, self.state.whole()).await?;
        link.commit().await?;
        self.lend_ports(link).await
    }

    async fn follow(&mut self, link: &mut Link) -> io::Result<Infallible> {
        let mut bind_at = Instant::now() + BIND_AGAIN_AFTER;
        loop {
            let Status { http, https } = self.report.borrow().clone();
            let lacks_port = [http, https].iter().any(|port| matches!(port, PortState::Failed(_)));
            tokio::select! {
                () = self.published.news.notified() => {
                    let (ports, feed) = (self.state.ports, self.take_changes());
                    if !feed.is_empty() {
                        send(link, feed).await?;
                    }
                    if ports != self.state.ports {
                        self.lend_ports(link).await?;
                    }
                }
                counts = link.recv() => figures::add(&counts?),
                () = sleep_until(bind_at), if lacks_port => {
                    self.lend_ports(link).await?;
                    bind_at = Instant::now() + BIND_AGAIN_AFTER;
                }
            }
        }
    }

    async fn lend_ports(&self, link: &Link) -> io::Result<()> {
        let (before, wanted) = (self.report.borrow().clone(), self.state.ports);
        let http = lend(link, feed::HTTP, HTTP_PORT, wanted.http, before.http).await?;
        let now = Status { http, https: lend(link, feed::HTTPS, HTTPS_PORT, wanted.https, before.https).await? };
        self.report.send_if_modified(|status| std::mem::replace(status, now.clone()) != now);
        Ok(())
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        self.board.clear(TOPIC);
    }
}

async fn send(link: &Link, feed: Vec<Feed>) -> io::Result<()> {
    for message in feed {
        link.send(&message).await?;
    }
    link.send(&Feed::Commit).await
}

async fn lend(link: &Link, name: &str, port: u16, wanted: bool, before: PortState) -> io::Result<PortState> {
    match (wanted, link.held().contains_key(name)) {
        (true, true) => Ok(PortState::Serving),
        (false, false) => Ok(PortState::Off),
        (false, true) => link.take_back(name).await.map(|()| PortState::Off),
        (true, false) => match ports::listen(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))) {
            Ok(listener) => link.give(name, listener.into()).await.map(|()| PortState::Serving),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(taken(port, before).await),
            Err(error) => Ok(PortState::Failed(format!("cannot listen on port {port}: {error}"))),
        },
    }
}

/// Finding the holder reads the descriptors of every process, so it is done once.
async fn taken(port: u16, before: PortState) -> PortState {
    let ending = format!(" has port {port}");
    if matches!(&before, PortState::Failed(why) if why.ends_with(&ending)) {
        return before;
    }
    let holder = tokio::task::spawn_blocking(move || ports::holder(port)).await.ok().flatten();
    let holder = holder.map(|holder| format!("{} (process {})", holder.name(), holder.pid));
    PortState::Failed(holder.unwrap_or_else(|| "another program".to_owned()) + &ending)
}
