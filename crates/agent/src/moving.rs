//! What an agent does when its machine, or every server that it knows, gets another address.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use coracle_balancer::{Balancer, CALL_PORT, Calls, HttpsProbe, Probe};
use coracle_join::{ClusterConfig, NodeLeaf};
use coracle_network::Follower;
use coracle_pki::Chain;
use coracle_supervise::{Board, Tier};
use tokio::time::{sleep, timeout};

use crate::Joined;
use crate::servers::Known;

const TOPIC: &str = "server address";
/// Restarts of a server are shorter than this.
const QUIET_OUTAGE: Duration = Duration::from_secs(20);
const ANSWER: Duration = Duration::from_secs(2);

impl Joined<'_> {
    /// A server does this for its own node.
    pub(crate) fn follow_addresses(&self) {
        if self.local.is_some() {
            return;
        }
        let (node, current) = (self.settings.node.clone(), self.addresses.clone());
        Follower { node, current, service_ranges: self.cluster.service_ranges(), named: Vec::new() }
            .start(self.supervisor);
        self.inherit_address();
    }

    /// No node is certified for an address that is listed as a server's, as one that it has just left still is.
    fn inherit_address(&self) {
        let (mut servers, own, supervisor) = (self.known.subscribe(), self.addresses.clone(), self.supervisor.clone());
        let certificate = self.files.leaf(NodeLeaf::KubeletServing).certificate;
        self.supervisor.background(Tier::Client, async move {
            let is_own = |server: &SocketAddr| own.contains(&server.ip());
            while servers.wait_for(|all| all.iter().any(is_own)).await.is_ok()
                && servers.wait_for(|all| !all.iter().any(is_own)).await.is_ok()
            {
                let lacks =
                    |chain: Chain| own.iter().any(|address| !chain.first().names.contains(&address.to_string()));
                if Chain::load(&certificate).is_ok_and(lacks) {
                    tracing::info!(
                        "This node's address is no longer a server's; starting again to be certified for it"
                    );
                    return supervisor.start_over();
                }
            }
        });
    }

    /// While `balancer` has no server, listens for one that calls from a new address. `probe` tells ours from others.
    pub(crate) fn await_moved_servers(&self, balancer: &Balancer, probe: HttpsProbe) {
        let (known, cluster, board) = (self.known.clone(), self.cluster.clone(), self.supervisor.board().clone());
        let mut outage = balancer.outage();
        self.supervisor.background(Tier::Client, async move {
            while outage.wait_for(|is_out| *is_out).await.is_ok() {
                tokio::select! {
                    _ = async { tokio::join!(hear(&known, &cluster, &probe), advise(&board)) } => {}
                    _ = async { outage.wait_for(|is_out| !*is_out).await.is_ok() } => {}
                }
                board.clear(TOPIC);
            }
        });
    }
}

async fn hear(known: &Known, cluster: &ClusterConfig, probe: &HttpsProbe) {
    let calls = loop {
        match Calls::listen().await {
            Ok(calls) => break calls,
            Err(error) => tracing::debug!("Cannot listen on UDP port {CALL_PORT}: {error}"),
        }
        sleep(QUIET_OUTAGE).await;
    };
    loop {
        let caller: IpAddr = calls.next().await;
        let mut servers = known.subscribe().borrow().clone();
        let server = SocketAddr::new(caller, servers.first().map_or(cluster.supervisor_port, SocketAddr::port));
        if servers.insert(server) && timeout(ANSWER, probe.check(&server.to_string())).await == Ok(Ok(())) {
            tracing::info!("A server of this cluster has called from {caller}, and has proved itself there");
            known.learn(cluster, servers);
        }
    }
}

async fn advise(board: &Board) {
    sleep(QUIET_OUTAGE).await;
    board.warn(
        TOPIC,
        format!(
            "if the server has a new address, restart this node with that in --server, or point the name in --server \
             at it. A server that moves also calls its nodes, if they let UDP port {CALL_PORT} in"
        ),
    );
}
