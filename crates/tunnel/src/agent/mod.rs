//! The node's end: one tunnel to every server.

pub(crate) mod allow;
mod answer;
mod keeper;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use coracle_config::EgressMode;
use coracle_supervise::{Board, Supervisor, Tier};
use coracle_watch::watch_pods;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use allow::Rules;
use answer::Answerer;
use keeper::Keeper;

pub struct TunnelClient {
    /// The servers' supervisor addresses. An empty set changes nothing.
    pub servers: watch::Receiver<BTreeSet<SocketAddr>>,
    /// Trusts the server CA and presents the kubelet's client certificate.
    pub tls: rustls::ClientConfig,
    pub node: String,
    pub node_addresses: Vec<IpAddr>,
    /// Where the kubelet listens; the address may be unspecified.
    pub kubelet: SocketAddr,
    pub mode: EgressMode,
    pub cluster_ranges: Vec<IpNet>,
    /// With the kubelet's identity. Used only in mode `pod`, to watch this node's pods.
    pub client: kube::Client,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Untried,
    Open,
    Failed(String),
}

pub(crate) type Healths = BTreeMap<SocketAddr, Health>;

/// The tunnels stay open until the supervisor stops, whether or not this is kept.
#[derive(Clone)]
pub struct Tunnels {
    pub(crate) healths: watch::Receiver<Healths>,
    board: Board,
}

impl TunnelClient {
    pub fn start(self, supervisor: &Supervisor) -> Tunnels {
        self.start_except(None, supervisor)
    }

    /// A server's node needs no tunnel to its `own` address. A list of that alone is not an empty one.
    pub fn start_except(self, own: Option<IpAddr>, supervisor: &Supervisor) -> Tunnels {
        let Self { servers, mut tls, node, node_addresses, kubelet, mode, cluster_ranges, client } = self;
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        let tls = TlsConnector::from(Arc::new(tls));
        let pods = (mode == EgressMode::Pod).then(|| watch_pods(supervisor, client, Some(&node)));
        let answerer = Arc::new(Answerer::new(Rules { mode, kubelet, node_addresses, cluster_ranges }, pods));
        let (healths, board) = (watch::Sender::new(Healths::new()), supervisor.board().clone());
        let tunnels = Tunnels { healths: healths.subscribe(), board: board.clone() };
        let follow = follow(servers, own, healths.clone(), move |server, stop| {
            let (tls, answerer, healths, board) = (tls.clone(), answerer.clone(), healths.clone(), board.clone());
            Keeper { server, tls, answerer, healths, board, stop }
        });
        supervisor.background(Tier::Client, follow);
        tunnels
    }
}

impl Tunnels {
    /// Returns once any one server has a tunnel.
    pub async fn first_connection(&mut self) {
        let wait = self.board.wait("a tunnel to a server");
        loop {
            let healths = self.healths.borrow_and_update().clone();
            let mut causes = Vec::new();
            for (server, health) in healths {
                match health {
                    Health::Open => return,
                    Health::Failed(cause) => causes.push(format!("{server}: {cause}")),
                    Health::Untried => {}
                }
            }
            if !causes.is_empty() {
                wait.because(causes.join("; "));
            }
            if self.healths.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }
}

async fn follow(
    mut servers: watch::Receiver<BTreeSet<SocketAddr>>,
    own: Option<IpAddr>,
    healths: watch::Sender<Healths>,
    keeper: impl Fn(SocketAddr, CancellationToken) -> Keeper,
) {
    let (mut running, mut listed, mut changes) = (BTreeMap::new(), BTreeSet::new(), healths.subscribe());
    loop {
        let latest = servers.borrow_and_update().clone();
        // When every server is restarting, the old addresses are the way back.
        if !latest.is_empty() {
            listed = latest.into_iter().filter(|server| Some(server.ip()) != own).collect();
        }
        let planned = plan(&changes.borrow_and_update(), &listed);
        for change in planned {
            match change {
                Change::Open(server) => {
                    let stop = CancellationToken::new();
                    healths.send_modify(|healths| _ = healths.insert(server, Health::Untried));
                    tokio::spawn(keeper(server, stop.clone()).run());
                    running.insert(server, stop.drop_guard());
                }
                Change::Close(server) => {
                    running.remove(&server);
                    healths.send_modify(|healths| _ = healths.remove(&server));
                }
            }
        }
        tokio::select! {
            Ok(()) = servers.changed() => {}
            _ = changes.changed() => {}
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Open(SocketAddr),
    Close(SocketAddr),
}

/// A working tunnel closes only when every listed server has been tried and one has answered.
pub(crate) fn plan(healths: &Healths, listed: &BTreeSet<SocketAddr>) -> Vec<Change> {
    let of_listed = || listed.iter().map(|server| healths.get(server).unwrap_or(&Health::Untried));
    let replaced = of_listed().any(|it| *it == Health::Open) && of_listed().all(|it| *it != Health::Untried);
    let open = listed.iter().filter(|server| !healths.contains_key(server)).copied().map(Change::Open);
    let close = healths.iter().filter(|(server, it)| !listed.contains(server) && (replaced || **it != Health::Open));
    open.chain(close.map(|(server, _)| Change::Close(*server))).collect()
}
