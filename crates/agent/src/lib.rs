//! The node role: join, then containerd, the kubelet and the pod network.

mod check;
mod networking;
mod workloads;

use std::ffi::OsString;
use std::net::IpAddr;

use anyhow::{Context, Result};
pub use check::check_node;
use coracle_components::Components;
use coracle_config::{AgentSettings, ServerUrl};
use coracle_host::net::Topology;
use coracle_join::{ClusterConfig, Enrolment, NodeFiles, NodeIdentity, NodeLeaf};
use coracle_pki::{kubeconfig, tls};
use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{Node, View};

/// What the parts of a joined node are made from.
struct Joined<'a> {
    settings: &'a AgentSettings,
    components: &'a Components,
    supervisor: &'a Supervisor,
    cluster: ClusterConfig,
    identity: NodeIdentity,
    addresses: Vec<IpAddr>,
    files: NodeFiles,
}

/// Returns when the node is Ready and a pod on it would find its Services. The supervisor carries on from there.
pub async fn start(settings: &AgentSettings, components: &Components, supervisor: &Supervisor) -> Result<()> {
    let server = settings.join.servers.first().context("give the address of a server with --server")?;
    let node = join(settings, server, components, supervisor).await?;
    let api = format!("https://{}", server.with_port(node.cluster.https_port).authority());
    for leaf in [NodeLeaf::KubeletClient, NodeLeaf::KubeProxy, NodeLeaf::Controller] {
        kubeconfig::write_referring(
            &node.files.kubeconfig(leaf),
            &api,
            &node.files.server_ca(),
            &node.files.leaf(leaf),
        )?;
    }
    let tls =
        tls::client(&coracle_host::fs::read(&node.files.server_ca())?, Some(node.files.leaf(NodeLeaf::KubeletClient)))?;
    let client: kube::Client = coracle_watch::api_client(api.parse()?, tls);
    let own = coracle_watch::watch_nodes(supervisor, client, Some(node.identity.name.as_str()));
    tokio::try_join!(node.start_workloads(), node.start_networking(own.clone()))?;
    node.wait_until_ready(own).await;
    Ok(())
}

async fn join<'a>(
    settings: &'a AgentSettings,
    server: &ServerUrl,
    components: &'a Components,
    supervisor: &'a Supervisor,
) -> Result<Joined<'a>> {
    coracle_host::fs::create_private_dir(&settings.layout.agent())?;
    let token = settings.join.token.as_ref().context("give the cluster's token with --token")?.expose().parse()?;
    let (identity, files) = (NodeIdentity::load(&settings.node, &settings.layout)?, NodeFiles::new(&settings.layout));
    let enrolment = Enrolment { server: server.clone(), token, identity: identity.clone(), files: files.clone() };
    let membership = enrolment.find_cluster(supervisor).await;
    let topology = Topology::read().await?;
    let addresses =
        coracle_network::claim_node_addresses(&settings.node.ips, &membership.config.service_ranges(), &topology)
            .await?;
    let certified = [&addresses[..], &settings.node.external_ips].concat();
    let due = enrolment.obtain_certificates(supervisor, &membership, &certified).await;
    let keeper = supervisor.clone();
    supervisor.background(Tier::Client, async move { enrolment.keep_certificates(&keeper, &certified, due).await });
    Ok(Joined { settings, components, supervisor, cluster: membership.config, identity, addresses, files })
}

impl Joined<'_> {
    async fn wait_until_ready(&self, mut own: View<Node>) {
        let (wait, boot) = (self.supervisor.board().wait("the node to be Ready"), coracle_host::boot_id());
        let obstacle = |node: Option<&Node>| match node {
            None => Some("the kubelet has not registered it; see logs/kubelet.log in the data directory".to_owned()),
            Some(node) if node.boot_id != boot => {
                Some("the kubelet has not reported since the machine started".to_owned())
            }
            Some(node) => node.not_ready.clone(),
        };
        own.wait_for(|nodes| obstacle(nodes.values().next()).map(|cause| wait.because(cause)).is_none().then_some(()))
            .await;
    }

    /// Ours come first: containerd must find the shim and runc that belong to it.
    fn search_path(&self) -> Result<OsString> {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let system = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(Into::into);
        let dirs = self.components.bin_dirs().into_iter().chain(std::env::split_paths(&inherited)).chain(system);
        std::env::join_paths(dirs.filter(|dir| dir.is_absolute()))
            .context("a directory of programs has a colon in its path; move it")
    }

    fn has_own_cni(&self) -> bool {
        self.cluster.flannel_backend == "none"
    }

    /// For the Kubernetes programs, which only ever talk to the cluster.
    fn no_proxy(&self) -> Vec<(String, OsString)> {
        coracle_host::proxy::bypass(&self.cluster.cluster_domain, coracle_host::proxy::EVERY_ADDRESS)
    }
}
