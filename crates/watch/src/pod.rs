//! What Coracle reads of a Pod.

use std::net::IpAddr;

use coracle_supervise::Supervisor;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher;

use crate::View;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Empty until the pod is scheduled.
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub host_network: bool,
    /// The TCP ports that its containers declare.
    pub tcp_ports: Vec<u16>,
}

/// The pods of all nodes, or of one. Finished pods are left out, since their addresses go to others.
pub fn watch_pods(supervisor: &Supervisor, client: kube::Client, on_node: Option<&str>) -> View<Pod> {
    let on_node = on_node.map(|name| format!(",spec.nodeName={name}")).unwrap_or_default();
    let field_selector = Some(format!("status.phase!=Succeeded,status.phase!=Failed{on_node}"));
    View::start(supervisor, kube::Api::all(client), watcher::Config { field_selector, ..Default::default() }, Pod::slim)
}

impl Pod {
    fn slim(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let tcp_ports = containers
            .flat_map(|container| container.ports.iter().flatten())
            .filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| u16::try_from(port.container_port).ok())
            .collect();
        Self {
            node: spec.node_name.unwrap_or_default(),
            addresses: status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok()).collect(),
            host_network: spec.host_network.unwrap_or_default(),
            tcp_ports,
        }
    }
}
