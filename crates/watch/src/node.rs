//! What Coracle reads of a Node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_supervise::Supervisor;
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher;
use serde::{Deserialize, Serialize};

use crate::View;

pub const FLANNEL_PREFIX: &str = "flannel.alpha.coreos.com/";
/// `true` on a Node whose agent runs the built-in DNS.
pub const DNS_ANNOTATION: &str = "coracle.io/serves-dns";
/// Those of [`INGRESS_PORTS`] that the built-in ingress holds on a Node, with commas between them.
pub const INGRESS_ANNOTATION: &str = "coracle.io/ingress-ports";
/// Why it does not hold them all, though it should.
pub const INGRESS_OBSTACLE_ANNOTATION: &str = "coracle.io/ingress-obstacle";
/// `--node-label` and `--node-taint` as they were last applied.
pub const MARKS_ANNOTATION: &str = "coracle.io/applied-marks";
pub const INGRESS_PORTS: [u16; 2] = [80, 443];
/// A kubelet that is told of a cloud controller registers with it.
pub const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The names of its fields are those of the [digest](crate::node_digest), which agents of other releases read too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub uid: String,
    pub internal_addresses: Vec<IpAddr>,
    pub external_addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// `None` until a kubelet has reported.
    pub kubelet_port: Option<u16>,
    pub boot_id: String,
    /// The N of its kubelet's version 1.N.
    pub kubelet_minor: Option<u16>,
    /// It has [`MARKS_ANNOTATION`].
    pub has_marks: bool,
    /// Why pods cannot be scheduled here yet, as Kubernetes says it. `None` when they can.
    pub not_ready: Option<String>,
    /// It has [`UNINITIALIZED_TAINT`].
    pub awaits_cloud: bool,
    /// It is run by an agent, which opens tunnels, and not by a kubelet alone.
    pub has_agent: bool,
    /// Its agent lets servers reach pods through those tunnels.
    pub carries_egress: bool,
    pub zone: Option<String>,
    /// The label `kubernetes.io/hostname`, which need not be its name.
    pub hostname: Option<String>,
    /// The annotations under [`FLANNEL_PREFIX`], by the rest of their names.
    pub flannel: BTreeMap<String, String>,
    /// The built-in DNS answers at its internal addresses.
    pub serves_dns: bool,
    /// From [`INGRESS_ANNOTATION`], in order.
    pub ingress_ports: Vec<u16>,
    pub ingress_obstacle: Option<String>,
}

/// All Nodes, or only the one with this name.
pub fn watch_nodes(supervisor: &Supervisor, client: kube::Client, only: Option<&str>) -> View<Node> {
    let field_selector = only.map(|name| format!("metadata.name={name}"));
    View::start(
        supervisor,
        kube::Api::all(client),
        watcher::Config { field_selector, ..Default::default() },
        Node::slim,
    )
}

impl Node {
    pub(crate) fn slim(node: core::Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let addresses = |kind: &str| -> Vec<IpAddr> {
            let of_kind = status.addresses.iter().flatten().filter(|address| address.type_ == kind);
            of_kind.filter_map(|address| address.address.parse().ok()).collect()
        };
        let port = status.daemon_endpoints.as_ref().and_then(|endpoints| endpoints.kubelet_endpoint.as_ref());
        let (annotations, mut labels) =
            (node.metadata.annotations.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
        let flannel = annotations.iter().filter_map(|(name, value)| Some((name.strip_prefix(FLANNEL_PREFIX)?, value)));
        Self {
            uid: node.metadata.uid.unwrap_or_default(),
            internal_addresses: addresses("InternalIP"),
            external_addresses: addresses("ExternalIP"),
            pod_ranges: spec.pod_cidrs.iter().flatten().filter_map(|range| range.parse().ok()).collect(),
            kubelet_port: port.and_then(|endpoint| u16::try_from(endpoint.port).ok()).filter(|port| *port != 0),
            boot_id: status.node_info.as_ref().map(|info| info.boot_id.clone()).unwrap_or_default(),
            kubelet_minor: status.node_info.as_ref().and_then(|it| it.kubelet_version.split('.').nth(1)?.parse().ok()),
            has_marks: annotations.contains_key(MARKS_ANNOTATION),
            not_ready: not_ready(&spec, &status),
            awaits_cloud: spec.taints.iter().flatten().any(|taint| taint.key == UNINITIALIZED_TAINT),
            has_agent: annotations.contains_key("k3s.io/hostname"),
            carries_egress: labels.contains_key("egress.k3s.io/cluster"),
            hostname: labels.remove("kubernetes.io/hostname"),
            zone: labels.remove("topology.kubernetes.io/zone"),
            flannel: flannel.map(|(name, value)| (name.to_owned(), value.clone())).collect(),
            ingress_ports: ingress_ports(annotations.get(INGRESS_ANNOTATION).map_or("", String::as_str)),
            ingress_obstacle: annotations.get(INGRESS_OBSTACLE_ANNOTATION).map(|why| why.chars().take(400).collect()),
            serves_dns: annotations.get(DNS_ANNOTATION).is_some_and(|value| value == "true"),
        }
    }
}

fn ingress_ports(list: &str) -> Vec<u16> {
    INGRESS_PORTS.into_iter().filter(|port| list.split(',').any(|listed| listed.parse() == Ok(*port))).collect()
}

fn not_ready(spec: &core::NodeSpec, status: &core::NodeStatus) -> Option<String> {
    match status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready") {
        None => Some("the kubelet has not reported yet".to_owned()),
        Some(ready) if ready.status != "True" => Some(ready.message.clone().unwrap_or_default()),
        Some(_) => {
            let mut keys = spec.taints.iter().flatten().map(|taint| taint.key.as_str());
            let lingering =
                keys.find(|key| matches!(*key, "node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable"));
            lingering.map(|key| format!("the controller manager has yet to remove the taint {key}"))
        }
    }
}
