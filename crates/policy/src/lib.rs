//! NetworkPolicy: nftables rules for the pods of this node, and a CNI plugin that starts no pod before its rules.

mod admit;
mod bridge;
mod conntrack;
mod decide;
mod dns_advice;
mod engine;
mod members;
mod plan;
mod plugin;
mod pod;
mod render;
mod routers;
mod saved;
mod selector;
mod spans;
mod spec;
mod stand_in;
#[cfg(test)]
mod tests;
mod watches;

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_nftables::Part;
use coracle_supervise::{Backoff, Supervisor, Tier};
use coracle_watch::{Node, View};
pub use dns_advice::advise_on_dns;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Namespace;
pub use plugin::{PLUGIN_NAME, install_plugin, plugin_entry, plugin_main};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, watch};

/// The name of our part of the table.
pub const PART: &str = "np";

#[derive(Clone, Debug)]
pub struct Policy {
    pub node_name: String,
    pub node_ips: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
    /// The addresses of the DNS Service, if this node runs the built-in DNS.
    pub dns: Option<Vec<IpAddr>>,
    /// The group that the built-in ingress runs as, if the pods' network is ours. Otherwise it counts as its node.
    pub router_group: Option<u32>,
    /// It must last across reboots.
    pub state_dir: PathBuf,
    /// Where the plugin calls.
    pub socket: PathBuf,
}

#[derive(Clone, Debug)]
pub struct PolicyHandle(watch::Receiver<bool>);

impl Policy {
    /// `client` must be able to get, list and watch pods, namespaces and network policies.
    pub fn start(self, supervisor: &Supervisor, part: Part, client: kube::Client, nodes: View<Node>) -> PolicyHandle {
        self.start_with(supervisor, part, client, nodes, bridge::SYSCTLS.into())
    }

    fn start_with(
        self,
        supervisor: &Supervisor,
        part: Part,
        client: kube::Client,
        nodes: View<Node>,
        sysctls: PathBuf,
    ) -> PolicyHandle {
        let (ready, handle) = watch::channel(false);
        let (orders, inbox) = mpsc::channel(16);
        let watches = watches::Watches::start(supervisor, client.clone(), nodes);
        let door = admit::Door { client, specs: watches.specs.clone(), orders };
        let (socket, retrier) = (self.socket.clone(), supervisor.clone());
        supervisor.background(Tier::Client, async move {
            let listen = || std::future::ready(listen(&socket));
            door.serve(retrier.retry("the network policy plugin's socket", Backoff::REMOTE, listen).await).await;
        });
        let mut engine = engine::Engine::new(self, supervisor.clone(), part, watches, sysctls);
        supervisor.service(Tier::Client, |stop| async move {
            stop.run_until_cancelled(engine.run(inbox, ready)).await;
            engine.save().await;
        });
        PolicyHandle(handle)
    }
}

impl PolicyHandle {
    /// Returns once the kernel has the rules of the cluster's policies, or of the last known ones.
    pub async fn ready(&self) {
        if self.0.clone().wait_for(|ready| *ready).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Removes the rules and the last known policies of an earlier run.
pub async fn turn_off(part: Part, state_dir: &Path) -> io::Result<()> {
    coracle_host::fs::remove(&saved::path(state_dir))?;
    part.remove().await.map_err(io::Error::other)
}

fn listen(socket: &Path) -> io::Result<UnixListener> {
    if let Some(dir) = socket.parent() {
        std::fs::create_dir_all(dir).map_err(|error| coracle_host::fs::context("create", dir, error))?;
    }
    UnixListener::from_std(coracle_host::socket::bind_private(socket)?)
}

fn namespace_labels(namespace: Namespace) -> selector::Labels {
    namespace.metadata.labels.unwrap_or_default()
}

/// In order, each once.
fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
