//! The load balancer's half on a node.

use std::collections::BTreeMap;

use anyhow::Result;
use coracle_cloud::{Port, PortReporter};
use coracle_config::{ETCD_CLIENT_PORT, ETCD_METRICS_PORT, ETCD_PEER_PORT};
use coracle_watch::DNS_PORT;
use coracle_watch::Protocol::{Tcp, Udp};

use super::Context;
use crate::Joined;

pub(super) fn start(context: &Context<'_>) -> Result<()> {
    let Context { node, api, shared, .. } = context;
    // Also while the load balancer is off: a node does not hear when the servers turn it on.
    if node.cluster.is_from_coracle() {
        let own_watch = || coracle_watch::watch_services(node.supervisor, api.as_proxy.clone());
        let reporter = PortReporter {
            supervisor: node.supervisor.clone(),
            client: api.as_kubelet.clone(),
            node: node.identity.name.to_string(),
            services: shared.services.clone().unwrap_or_else(own_watch),
            reserved: own_ports(node),
        };
        reporter.start();
    }
    Ok(())
}

/// The API's are held on agents too, which may share a public address with a server.
fn own_ports(node: &Joined<'_>) -> BTreeMap<Port, String> {
    let (cluster, backend) = (&node.cluster, node.cluster.flannel_backend.as_str());
    let is_member = node.local.is_some_and(|server| server.is_etcd_member);
    let ports = [
        (true, Port(Tcp, cluster.supervisor_port), "the supervisor"),
        (true, Port(Tcp, cluster.https_port), "the API"),
        (true, Port(Tcp, node.local.map_or(cluster.https_port, |server| server.advertised.port())), "the API"),
        (is_member, Port(Tcp, ETCD_CLIENT_PORT), "etcd"),
        (is_member, Port(Tcp, ETCD_PEER_PORT), "etcd"),
        (is_member, Port(Tcp, ETCD_METRICS_PORT), "etcd"),
        (!cluster.disable_kube_proxy, Port(Tcp, 10256), "the service proxy's health check"),
        (cluster.has_built_in_dns(), Port(Tcp, DNS_PORT), "cluster DNS"),
        (cluster.has_built_in_dns(), Port(Udp, DNS_PORT), "cluster DNS"),
        (backend == "vxlan", Port(Udp, 8472), "the overlay"),
        (backend == "wireguard-native", Port(Udp, 51820), "the overlay"),
        (backend == "wireguard-native", Port(Udp, 51821), "the overlay"),
    ];
    let children = node.settings.ports().into_iter().map(|own| (true, Port(Tcp, own.port), own.purpose));
    let used = children.chain(ports).filter(|(is_used, ..)| *is_used);
    used.map(|(_, port, purpose)| (port, format!("Coracle for {purpose}"))).collect()
}
