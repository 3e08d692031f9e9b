//! The service proxy: it keeps the kernel translating Services' addresses to their endpoints'.
//!
//! `frontend` and `route` decide, `rules` renders, `model` finds the difference, and `worker` applies it.
//! No packet passes through this process, so Services work while it is away.

mod conntrack;
mod flows;
mod frontend;
mod health;
mod listener;
mod model;
mod route;
mod rules;
#[cfg(test)]
mod tests;
mod version;
mod worker;

use std::net::IpAddr;

use coracle_nftables::Part;
use coracle_supervise::Supervisor;
use coracle_watch::{Node, Service, View};
use ipnet::IpNet;
use tokio::sync::watch;
pub use version::nft_is_too_old;

use crate::route::Here;
use crate::worker::Worker;

/// The number of the request that `start` itself makes.
const FIRST_REQUEST: u64 = 1;

#[derive(Clone, Debug)]
pub struct Proxy {
    pub node_name: String,
    pub node_ips: Vec<IpAddr>,
    /// What is sent to these may arrive at any address of the node, translated on its way.
    pub external_ips: Vec<IpAddr>,
    /// Callers from these are pods.
    pub cluster_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
}

/// The proxy runs until the node stops, with or without this.
#[derive(Clone, Debug)]
pub struct RunningProxy {
    asked: watch::Sender<u64>,
    met: watch::Receiver<u64>,
}

impl Proxy {
    /// `part` is the one named `svc`. The kernel is left alone until both views have their first list.
    pub fn start(
        self,
        supervisor: &Supervisor,
        part: Part,
        services: View<Service>,
        nodes: View<Node>,
    ) -> RunningProxy {
        let (asked, met) = (watch::Sender::new(FIRST_REQUEST), watch::Sender::new(0));
        let running = RunningProxy { asked: asked.clone(), met: met.subscribe() };
        let (here, board) = (Here::new(self), supervisor.board().clone());
        let worker = Worker { here, board, part, services, nodes, asked: asked.subscribe(), met };
        supervisor.task("the service proxy", move || worker.clone().run());
        running
    }
}

impl RunningProxy {
    /// Returns once the first list is in the kernel.
    pub async fn ready(&self) {
        self.met(FIRST_REQUEST).await;
    }

    /// Returns once the kernel has everything that the views held at the call.
    pub async fn caught_up(&self) {
        let mut request = 0;
        self.asked.send_modify(|asked| {
            *asked += 1;
            request = *asked;
        });
        self.met(request).await;
    }

    async fn met(&self, request: u64) {
        if self.met.clone().wait_for(|met| *met >= request).await.is_err() {
            // The node is stopping.
            std::future::pending().await
        }
    }
}
