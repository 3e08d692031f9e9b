//! The node role: join, then containerd, the kubelet, the pod network and the tunnels.

mod addons;
mod check;
mod compatibility;
mod joining;
mod marks;
mod minor;
mod moving;
mod networking;
mod own_runtime;
mod proxying;
mod registration;
mod servers;
mod standing;
mod workloads;

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
pub use check::{check_agent, check_containerd, check_node, check_runtime};
pub use compatibility::crictl_config;
use coracle_components::{Components, Program};
use coracle_config::{AgentSettings, ServerUrl, ServiceProxy};
use coracle_join::{ClusterConfig, NodeFiles, NodeIdentity};
use coracle_supervise::Supervisor;
use futures::FutureExt;
use futures::future::BoxFuture;
pub use minor::choose_minor;

const SYSTEM_DIRS: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// The server that this node is part of.
#[derive(Clone, Copy, Debug)]
pub struct LocalServer {
    /// Where this machine reaches the API: its gateway, or its balancer if it has no API of its own.
    pub api: SocketAddr,
    /// Its address among the API's endpoints. It needs no tunnel to reach its own node.
    pub advertised: SocketAddr,
    /// It runs a member of managed etcd, and so holds etcd's ports.
    pub is_etcd_member: bool,
}

/// What the parts of a joined node are made from.
struct Joined<'a> {
    settings: &'a AgentSettings,
    local: Option<LocalServer>,
    components: &'a Components,
    supervisor: &'a Supervisor,
    /// The endpoint that won the race.
    server: ServerUrl,
    cluster: ClusterConfig,
    /// A plain upstream control plane, for which only the runtime and the kubelet run.
    is_plain: bool,
    /// No server has answered, so it starts from what it knew last.
    is_alone: bool,
    has_old_nft: bool,
    identity: NodeIdentity,
    addresses: Vec<IpAddr>,
    files: NodeFiles,
    known: servers::Known,
    /// Has the node join again before a certificate is due.
    rejoin: std::sync::Arc<tokio::sync::Notify>,
}

/// What a node with these settings runs.
pub fn programs(node: &coracle_config::Node) -> Vec<Program> {
    let is_used = |program: &Program| *program != Program::KubeProxy || node.service_proxy == ServiceProxy::KubeProxy;
    Program::NODE.iter().copied().filter(is_used).collect()
}

/// Whether kube-proxy has to stand in for the built-in proxy, whatever the settings say.
pub fn has_old_nft(components: &Components) -> bool {
    coracle_proxy::nft_is_too_old(&components.path(Program::Nft))
}

/// Returns when the node is Ready and a pod on it would find its Services. The supervisor carries on from there.
pub fn start<'a>(
    settings: &'a AgentSettings,
    local: Option<LocalServer>,
    components: &'a Components,
    supervisor: &'a Supervisor,
) -> BoxFuture<'a, Result<()>> {
    // Boxed so that this crate compiles it, in parallel with the others, and not the binary.
    async move { joining::join(settings, local, local.is_none(), components, supervisor).await?.run().await }.boxed()
}

/// As [`start`], for a server's own node while that server does not answer yet. If the node has joined before, its
/// runtime and its kubelet start from what it knew last.
pub fn start_ahead<'a>(
    settings: &'a AgentSettings,
    local: LocalServer,
    components: &'a Components,
    supervisor: &'a Supervisor,
) -> BoxFuture<'a, Result<()>> {
    async move { joining::join(settings, Some(local), true, components, supervisor).await?.run().await }.boxed()
}

impl Joined<'_> {
    async fn run(&self) -> Result<()> {
        let api = self.reach_api()?;
        let own =
            coracle_watch::watch_nodes(self.supervisor, api.as_kubelet.clone(), Some(self.identity.name.as_str()));
        self.follow_addresses();
        self.provide_k3s_paths()?;
        self.gate_pods()?;
        let mut tunnels = None;
        let workloads = self.start_workloads(&api, |kubelet| {
            tunnels = self.start_tunnels(&api, kubelet)?;
            Ok(())
        });
        if self.is_plain {
            workloads.await?;
        } else {
            self.follow_standing(api.supervisor.clone());
            self.annotate(&api, own.clone());
            let nodes = coracle_watch::follow_nodes(self.supervisor, api.as_proxy.clone());
            tokio::try_join!(workloads, self.start_networking(&api, nodes))?;
        }
        if let Some(mut tunnels) = tunnels.filter(|_| self.local.is_none()) {
            tunnels.first_connection().await;
        }
        self.follow_readiness(own).await;
        Ok(())
    }

    /// Ours come first: containerd must find the shim and runc that belong to it.
    fn search_path(&self) -> Result<OsString> {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let system = SYSTEM_DIRS.map(Into::into);
        let dirs = self.components.bin_dirs().into_iter().chain(std::env::split_paths(&inherited)).chain(system);
        std::env::join_paths(dirs.filter(|dir| dir.is_absolute()))
            .context("a directory of programs has a colon in its path; move it")
    }

    fn has_own_cni(&self) -> bool {
        self.cluster.flannel_backend == "none"
    }

    /// For the Kubernetes programs, which only ever talk to the cluster.
    fn no_proxy(&self) -> Vec<(String, OsString)> {
        let servers = self.settings.join.servers.iter().map(ServerUrl::host);
        coracle_host::proxy::bypass(
            &self.cluster.cluster_domain,
            servers.chain(coracle_host::proxy::EVERY_ADDRESS.map(String::from)),
        )
    }
}
