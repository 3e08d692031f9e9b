//! Starts the pod network and the service proxy.

use anyhow::Result;
use coracle_components::Program;
use coracle_join::NodeLeaf;
use coracle_network::{KubeProxy, PodNetwork};
use coracle_watch::{Node, View};

use crate::Joined;

impl Joined<'_> {
    pub(crate) async fn start_networking(&self, mut own: View<Node>) -> Result<()> {
        let network = PodNetwork {
            nft: self.components.path(Program::Nft),
            plugins: self.components.cni_dir(),
            layout: self.settings.layout.clone(),
            node_ips: self.addresses.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            service_ranges: self.cluster.service_ranges(),
            ipv6_masquerade: self.cluster.flannel_ipv6_masq,
            own_cni: self.has_own_cni(),
        };
        network.prepare().await?;
        if !self.has_own_cni() {
            let (own, board) = (own.clone(), self.supervisor.board().clone());
            self.supervisor.task("configuring the pod network", move || {
                follow_ranges(network.clone(), own.clone(), board.clone())
            });
        }
        if self.cluster.disable_kube_proxy {
            return Ok(());
        }
        let wait = self.supervisor.board().wait("the kubelet to register the node");
        own.wait_for(|nodes| nodes.values().next().map(drop)).await;
        drop(wait);
        if let Err(error) = coracle_network::ensure_protocol_names() {
            self.supervisor.board().warn("protocols", error.to_string());
        }
        let proxy = KubeProxy {
            program: self.components.path(Program::KubeProxy),
            search_path: self.search_path()?,
            kubeconfig: self.files.kubeconfig(NodeLeaf::KubeProxy),
            node_name: self.identity.name.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            logging: self.settings.logging.clone(),
            extra_args: self.settings.node.kube_proxy_args.clone(),
        };
        self.supervisor.spawn(proxy.process().envs(self.no_proxy()));
        let _wait = self.supervisor.board().wait("kube-proxy to write its rules");
        proxy.first_sync().await;
        Ok(())
    }
}

/// A Node that is deleted and registered again gets new ranges.
async fn follow_ranges(network: PodNetwork, mut own: View<Node>, board: coracle_supervise::Board) -> Result<()> {
    let mut wait = Some(board.wait("the controller manager to give this node a pod range"));
    let mut applied = Vec::new();
    loop {
        let is_news = |ranges: &&Vec<_>| !ranges.is_empty() && **ranges != applied;
        applied = own.wait_for(|nodes| nodes.values().map(|node| &node.pod_ranges).find(is_news).cloned()).await;
        network.configure_cni(&applied, network.link_mtu().await?).await?;
        wait.take();
    }
}
