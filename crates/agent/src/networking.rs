//! Starts the overlay, the service proxy, policy and DNS, and lets the node turn Ready once they are all in place.

use std::time::Duration;

use anyhow::Result;
use coracle_components::Program;
use coracle_dns::{Dns, DnsHandle};
use coracle_network::{Attached, CniOptions, FirewallNeeds, Overlay, OverlayHandle, PodNetwork, Pods};
use coracle_nftables::Table;
use coracle_policy::{Policy, PolicyHandle};
use coracle_watch::{Node, Service, View};

use crate::Joined;
use crate::servers::Api;

/// An API that takes longer may be away for good, and static pods must not wait for it.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

/// What the parts share.
pub(crate) struct Shared {
    pub(crate) table: Table,
    pub(crate) nodes: View<Node>,
    /// `None` if no part of ours reads Services.
    pub(crate) services: Option<View<Service>>,
}

impl Joined<'_> {
    /// After a reboot, keeps the node from being Ready until its network is. With no server there is none to wait for.
    pub(crate) fn gate_pods(&self) -> Result<()> {
        let layout = self.settings.layout.clone();
        if self.is_alone || self.has_own_cni() {
            return Ok(coracle_network::release_pods(&layout)?);
        }
        coracle_network::hold_back_pods(&layout)?;
        self.supervisor.task("letting pods start without the whole network", move || {
            let layout = layout.clone();
            async move {
                tokio::time::sleep(LONGEST_HOLD).await;
                coracle_network::release_pods(&layout)
            }
        });
        Ok(())
    }

    pub(crate) async fn start_networking(&self, api: &Api, nodes: View<Node>) -> Result<()> {
        let (supervisor, nft) = (self.supervisor, self.components.path(Program::Nft));
        let reads_services = self.has_built_in_proxy() || self.cluster.has_built_in_dns();
        let services = reads_services.then(|| coracle_watch::watch_services(supervisor, api.as_proxy.clone()));
        let shared = Shared { table: Table::start(supervisor, nft.clone()), nodes, services };
        self.start_addons(api, &shared)?;
        let overlay = self.start_overlay(api, &shared).await?;
        let network = PodNetwork {
            plugins: self.components.cni_dir(),
            layout: self.settings.layout.clone(),
            node_ips: self.addresses.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            service_ranges: self.cluster.service_ranges(),
            own_cni: self.has_own_cni(),
        };
        network.prepare().await?;
        network.keep(supervisor);
        if !network.own_cni {
            Attached::new(network.layout.clone()).keep(supervisor, &shared.table, nft, self.search_path()?);
        }
        let (ranges, ipv6) = (&network.cluster_ranges, self.cluster.flannel_ipv6_masq);
        let masquerade = coracle_network::keep_masquerade(
            supervisor,
            &shared.table,
            ranges,
            ipv6,
            !network.own_cni,
            shared.nodes.clone(),
        );
        let (policy, dns) = (self.start_policy(api, &shared).await?, self.start_dns(api, &shared).await?);
        let plugin = policy.as_ref().map(|_| coracle_policy::plugin_entry(&self.policy_socket()));
        let options = CniOptions::new(self.settings.node.flannel_cni_conf.as_deref(), plugin)?;

        tokio::try_join!(
            self.start_proxy(&shared),
            self.awaiting("the masquerade rules", Some(masquerade.ready())),
            self.awaiting("the node's pod range, and the overlay", overlay.as_ref().map(OverlayHandle::ready)),
            self.awaiting("the network policies", policy.as_ref().map(PolicyHandle::ready)),
            self.awaiting("cluster DNS", dns.as_ref().map(DnsHandle::ready)),
        )?;
        if let Some(overlay) = overlay {
            supervisor.task("configuring the pod network", move || {
                keep_cni(network.clone(), overlay.clone(), options.clone())
            });
        }
        Ok(())
    }

    async fn awaiting(&self, what: &str, ready: Option<impl Future<Output = ()>>) -> Result<()> {
        if let Some(ready) = ready {
            let _wait = self.supervisor.board().wait(what);
            ready.await;
        }
        Ok(())
    }

    async fn start_overlay(&self, api: &Api, shared: &Shared) -> Result<Option<OverlayHandle>> {
        let node = &self.settings.node;
        if self.has_own_cni() {
            if node.flannel_conf.is_some() || node.flannel_cni_conf.is_some() {
                let unused = "--flannel-conf and --flannel-cni-conf do nothing with the servers' --flannel-backend none; remove them";
                self.supervisor.board().warn("flannel flags", unused);
            }
            Overlay::remove(self.supervisor, &shared.table, &self.settings.layout).await?;
            return Ok(None);
        }
        let overlay = Overlay {
            backend: self.cluster.flannel_backend.clone(),
            node_name: self.identity.name.to_string(),
            node_ips: self.addresses.clone(),
            external_ips: node.external_ips.clone(),
            use_external_ip: self.cluster.flannel_external_ip,
            iface: node.flannel_iface.clone(),
            conf: node.flannel_conf.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            layout: self.settings.layout.clone(),
        };
        let overlay = overlay.start(self.supervisor, &shared.table, shared.nodes.clone(), api.as_kubelet.clone())?;
        let needs = FirewallNeeds {
            node_name: self.identity.name.to_string(),
            node_ips: self.addresses.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            udp_ports: overlay.udp_ports().to_vec(),
            dns_port: self.cluster.has_built_in_dns().then_some(coracle_watch::DNS_PORT),
            api_port: self.local.map(|server| server.advertised.port()),
        };
        coracle_network::watch_firewall(self.supervisor, &shared.table, needs, shared.nodes.clone());
        Ok(Some(overlay))
    }

    async fn start_policy(&self, api: &Api, shared: &Shared) -> Result<Option<PolicyHandle>> {
        let (part, layout) = (shared.table.part(coracle_policy::PART), &self.settings.layout);
        if self.cluster.disable_network_policy {
            coracle_policy::turn_off(part, &layout.agent()).await?;
            return Ok(None);
        }
        if !self.has_own_cni() {
            coracle_policy::install_plugin(&layout.cni_bin())?;
        }
        let policy = Policy {
            node_name: self.identity.name.to_string(),
            node_ips: self.addresses.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            dns: self.cluster.has_built_in_dns().then(|| self.cluster.dns_addresses()),
            router_group: (!self.has_own_cni()).then_some(coracle_ingress::ROUTER_GROUP),
            state_dir: layout.agent(),
            socket: self.policy_socket(),
        };
        Ok(Some(policy.start(self.supervisor, part, api.as_controller.clone(), shared.nodes.clone())))
    }

    fn policy_socket(&self) -> std::path::PathBuf {
        self.settings.layout.run().join("policy.sock")
    }

    async fn start_dns(&self, api: &Api, shared: &Shared) -> Result<Option<DnsHandle>> {
        let Some(services) = shared.services.clone().filter(|_| self.cluster.has_built_in_dns()) else {
            Dns::stop(self.supervisor).await?;
            return Ok(None);
        };
        if self.has_own_cni() {
            coracle_policy::advise_on_dns(self.supervisor, api.as_controller.clone());
        }
        let dns = Dns {
            domain: self.cluster.cluster_domain.clone(),
            node_name: self.identity.name.to_string(),
            node_ips: self.addresses.clone(),
            cluster_ranges: self.cluster.pod_ranges(),
            dns_addresses: self.cluster.dns_addresses(),
            resolv_conf: self.settings.node.resolv_conf.clone(),
        };
        Ok(Some(dns.start(self.supervisor, services, shared.nodes.clone(), api.as_controller.clone())))
    }
}

/// The MTU follows the link, and a Node that is deleted and registered again gets new ranges.
async fn keep_cni(network: PodNetwork, overlay: OverlayHandle, options: CniOptions) -> Result<()> {
    let (mut changes, attached) = (overlay.pods(), Attached::new(network.layout.clone()));
    loop {
        let pods = changes.borrow_and_update().clone();
        let follow = async {
            if let Some(pods) = &pods {
                network.write_cni(pods, &options).await?;
                if options.uses_node_ranges() {
                    return remake_strays(&network, &attached, pods, &options).await;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            failure = follow => return failure,
            changed = changes.changed() => if changed.is_err() { return Ok(()) },
        }
    }
}

/// Pods of a range that the node has lost have no gateway. One that was being set up meanwhile shows only later.
async fn remake_strays(network: &PodNetwork, attached: &Attached, pods: &Pods, options: &CniOptions) -> Result<()> {
    /// A sandbox has its address before it has a process to end.
    const RETRY: Duration = Duration::from_secs(2);
    let mut records = attached.watch()?;
    loop {
        let strays = attached.outside(&pods.ranges)?;
        if strays.is_empty() {
            records.changed().await?;
            continue;
        }
        // Such a late one has also brought its gateway back.
        network.write_cni(pods, options).await?;
        let external = coracle_runtime::Cri::last_external(&network.layout);
        if external.is_none() {
            coracle_runtime::containerd_ready().await;
        }
        for stray in strays {
            let has_ended = match &external {
                // It refuses a sandbox that it does not know.
                Some(runtime) => runtime.stop_sandbox(&stray.sandbox).await.is_ok(),
                None => coracle_runtime::end_sandbox(&stray.sandbox).await?,
            };
            if has_ended {
                tracing::warn!("restarting the pod {}, whose address is outside the node's pod range", stray.pod);
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}
