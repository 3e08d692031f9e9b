//! The ports that a node's processes listen on.

use super::types::{AgentSettings, KUBELET_PORT, Node, ServiceProxy};
use crate::{Args, ExtraArgs};

/// A TCP port that Coracle or one of its children listens on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnPort {
    pub port: u16,
    /// Who listens, and the flag that moves it.
    pub purpose: &'static str,
}

impl AgentSettings {
    /// Those that are certain before the cluster's settings are known.
    pub fn ports(&self) -> Vec<OwnPort> {
        let balancer = (!self.join.disable_apiserver_lb, self.join.lb_server_port, "the balancer (--lb-server-port)");
        [in_use([balancer]), node_ports(&self.node, &self.runtime, false)].concat()
    }
}

pub(super) fn node_ports(node: &Node, runtime: &crate::Runtime, proxy: bool) -> Vec<OwnPort> {
    let (kubelet, kube_proxy) = (&node.kubelet_args, &node.kube_proxy_args);
    in_use([
        (true, moved(kubelet, "port", KUBELET_PORT), "the kubelet (--kubelet-arg port)"),
        (true, moved(kubelet, "healthz-port", 10248), "the kubelet's health check (--kubelet-arg healthz-port)"),
        (runtime.endpoint.is_none(), 10010, "containerd's streams"),
        (
            proxy && node.service_proxy == ServiceProxy::KubeProxy,
            moved(kube_proxy, "metrics-bind-address", 10249),
            "kube-proxy's metrics (--kube-proxy-arg metrics-bind-address)",
        ),
        (
            proxy,
            moved(kube_proxy, "healthz-bind-address", 10256),
            "the service proxy's health check (--kube-proxy-arg healthz-bind-address)",
        ),
    ])
}

/// The port after the user's arguments; zero for none.
pub(super) fn moved(args: &ExtraArgs, key: &str, usual: u16) -> u16 {
    let args = args.merge(Args::new());
    args.get(key).map_or(Some(usual), |value| value.rsplit(':').next()?.parse().ok()).unwrap_or(0)
}

pub(super) fn in_use(ports: impl IntoIterator<Item = (bool, u16, &'static str)>) -> Vec<OwnPort> {
    let used = ports.into_iter().filter(|(used, port, _)| *used && *port != 0);
    used.map(|(_, port, purpose)| OwnPort { port, purpose }).collect()
}
