//! Starts the service proxy that the settings name. The other one's rules go only once the new ones are in place.

use std::time::Duration;

use anyhow::Result;
use coracle_components::Program;
use coracle_config::ServiceProxy;
use coracle_join::NodeLeaf;
use coracle_network::KubeProxy;
use coracle_proxy::Proxy;
use coracle_watch::{DNS_SERVICE, Items, Service, View};

use crate::Joined;
use crate::networking::Shared;

const PART: &str = "svc";
/// A server that cannot make the DNS Service says why. That must not keep nodes from running pods.
const DNS_PATIENCE: Duration = Duration::from_secs(30);

impl Joined<'_> {
    pub(crate) fn has_built_in_proxy(&self) -> bool {
        !self.cluster.disable_kube_proxy
            && self.settings.node.service_proxy == ServiceProxy::BuiltIn
            && !self.has_old_nft
    }

    /// Returns when a pod would reach its Services, DNS among them.
    pub(crate) async fn start_proxy(&self, shared: &Shared) -> Result<()> {
        let (board, part) = (self.supervisor.board(), shared.table.part(PART));
        let built_in = shared.services.clone().filter(|_| self.has_built_in_proxy()).map(|services| {
            let proxy = Proxy {
                node_name: self.identity.name.to_string(),
                node_ips: self.addresses.clone(),
                external_ips: self.settings.node.external_ips.clone(),
                cluster_ranges: self.cluster.pod_ranges(),
                service_ranges: self.cluster.service_ranges(),
            };
            proxy.start(self.supervisor, part.clone(), services, shared.nodes.clone())
        });
        let wait = board.wait("the kubelet to register the node");
        shared.nodes.clone().wait_for(|nodes| nodes.get(self.identity.name.as_str()).map(drop)).await;
        drop(wait);
        if let Some(services) = shared.services.clone().filter(|_| self.cluster.has_built_in_dns()) {
            self.await_dns_endpoint(services).await;
        }
        let _wait = board.wait("the service proxy to write its rules");
        if let Some(proxy) = built_in {
            proxy.caught_up().await;
            let nft = self.components.path(Program::Nft);
            self.supervisor.task("removing kube-proxy's rules", move || {
                let nft = nft.clone();
                async move { coracle_network::remove_kube_proxy_rules(&nft).await }
            });
            return Ok(());
        }
        if !self.cluster.disable_kube_proxy {
            self.start_kube_proxy().await?;
        }
        Ok(part.remove().await?)
    }

    async fn await_dns_endpoint(&self, mut services: View<Service>) {
        let _wait = self.supervisor.board().wait("a server to enter this node in the kube-dns Service");
        let addresses = self.cluster.dns_addresses();
        let is_settled = |services: &Items<Service>| match services.get(DNS_SERVICE) {
            Some(dns) if dns.spec.built_in => {
                let mut endpoints = dns.slices.iter().flat_map(|slice| &slice.endpoints);
                endpoints.any(|endpoint| {
                    endpoint.node.as_deref() == Some(self.identity.name.as_str())
                        && self.addresses.contains(&endpoint.address)
                })
            }
            Some(_) => true,
            None => services.values().any(|other| other.spec.cluster_ips.iter().any(|ip| addresses.contains(ip))),
        };
        if tokio::time::timeout(DNS_PATIENCE, services.wait_for(|all| is_settled(all).then_some(()))).await.is_err() {
            tracing::warn!("This node is not in the kube-dns Service yet; `coracle status` on a server says why");
        }
    }

    async fn start_kube_proxy(&self) -> Result<()> {
        if self.settings.node.service_proxy == ServiceProxy::BuiltIn {
            let fix = "install nftables 1.0.6 or later, or give --service-proxy kube-proxy";
            let warning = format!("kube-proxy runs, since this nft is too old for the built-in service proxy; {fix}");
            self.supervisor.board().warn("old nft", warning);
        }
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
        proxy.first_sync().await;
        Ok(())
    }
}
