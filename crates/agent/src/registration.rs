//! This machine's Node object: what we add to it, and whether it is well.

use std::net::IpAddr;

use coracle_config::{Args, EgressMode, ExtraArgs};
use coracle_supervise::Tier;
use coracle_watch::{Items, Node, View};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::Joined;
use crate::marks::{Marker, Marks};
use crate::servers::Api;

impl Joined<'_> {
    /// By these k3s's marks a server knows to expect a tunnel, and whether pods can be reached through it. The
    /// cloud controller takes the Node's addresses from them.
    pub(crate) fn annotate(&self, api: &Api, own: View<Node>) {
        let node = &self.settings.node;
        let reaches_pods = matches!(self.egress_mode(), EgressMode::Pod | EgressMode::Cluster);
        let name = self.identity.name.to_string();
        let patch = json!({"metadata": {
            "labels": {"egress.k3s.io/cluster": reaches_pods.then_some("true")},
            "annotations": {
                "k3s.io/hostname": name,
                coracle_watch::DNS_ANNOTATION: self.cluster.has_built_in_dns().then_some("true"),
                "k3s.io/internal-ip": list(&internal_addresses(&node.kubelet_args, &self.addresses)),
                "k3s.io/external-ip": list(&node.external_ips),
                "k3s.io/internal-dns": list(&node.internal_dns),
                "k3s.io/external-dns": list(&node.external_dns),
            },
        }});
        let marker = Marker {
            now: Marks::of(node),
            nodes: kube::Api::all(api.as_kubelet.clone()),
            supervisor: api.supervisor.clone(),
            board: self.supervisor.board().clone(),
        };
        self.supervisor.task("annotating this node", move || {
            keep_annotated(marker.clone(), name.clone(), patch.clone(), own.clone())
        });
    }

    /// Returns when the Node is Ready. From then on `status` says whenever it is not.
    pub(crate) async fn follow_readiness(&self, mut own: View<Node>) {
        let (board, boot, needs_network) =
            (self.supervisor.board().clone(), coracle_host::boot_id(), self.has_own_cni());
        // The user installs an external cloud controller into a cluster that has started.
        let has_cloud = !self.cluster.disable_cloud_controller;
        let (ready, was_ready) = oneshot::channel();
        self.supervisor.background(Tier::Client, async move {
            let mut ready = Some(ready);
            loop {
                let was_ready = ready.is_none();
                let obstacle = |nodes: &Items<Node>| obstacle(nodes.values().next(), &boot, was_ready, has_cloud);
                let wait = board.wait("the node to be Ready");
                let cleared = own.wait_for(|nodes| {
                    let Some(cause) = obstacle(nodes) else { return Some(()) };
                    // The user installs their network into a cluster that has started, so that cannot be waited for.
                    if needs_network && cause.contains("NetworkPluginNotReady") {
                        ready.take().map(|ready| ready.send(()));
                    }
                    wait.because(cause);
                    None
                });
                cleared.await;
                drop(wait);
                ready.take().map(|ready| ready.send(()));
                own.wait_for(|nodes| self::obstacle(nodes.values().next(), &boot, true, has_cloud)).await;
            }
        });
        let _ = was_ready.await;
    }
}

fn list(items: &[impl ToString]) -> Option<String> {
    items.iter().map(ToString::to_string).reduce(|list, next| format!("{list},{next}"))
}

/// What `--kubelet-arg node-ip` names goes before our choice, as it does without a cloud controller.
fn internal_addresses(kubelet_args: &ExtraArgs, chosen: &[IpAddr]) -> Vec<IpAddr> {
    let args = kubelet_args.merge(Args::new());
    let given = args.get("node-ip").unwrap_or_default().split(',').filter_map(|text| text.trim().parse().ok());
    let given: Vec<IpAddr> = given.filter(|address: &IpAddr| !address.is_unspecified()).collect();
    if given.is_empty() { chosen.to_vec() } else { given }
}

fn obstacle(node: Option<&Node>, boot: &str, was_ready: bool, has_cloud: bool) -> Option<String> {
    match node {
        None if was_ready => Some("its Node was deleted; restart Coracle to register it again".to_owned()),
        None => Some("the kubelet has not registered it; see logs/kubelet.log in the data directory".to_owned()),
        Some(node) if node.boot_id != boot => Some("the kubelet has not reported since the machine started".to_owned()),
        Some(node) if has_cloud && node.awaits_cloud => {
            Some("the cloud controller has yet to remove its taint; `coracle status` on a server says why".to_owned())
        }
        Some(node) => node.not_ready.clone(),
    }
}

async fn keep_annotated(marker: Marker, name: String, patch: Value, mut own: View<Node>) -> Result<(), String> {
    let mut done = String::new();
    loop {
        let node = own.wait_for(|nodes| nodes.values().find(|node| node.uid != done).cloned()).await;
        let mut patch = patch.clone();
        if !node.has_marks {
            patch["metadata"]["annotations"][coracle_watch::MARKS_ANNOTATION] = marker.now.presumed().text().into();
        }
        let patched = marker.nodes.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(&patch)).await;
        marker.apply(&name, patched.map_err(coracle_watch::describe)?.metadata).await?;
        done = node.uid;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_own_node_ip_goes_before_ours_unless_it_only_names_a_family() {
        let chosen = [IpAddr::from([192, 0, 2, 1])];
        let with = |arg| list(&internal_addresses(&ExtraArgs::parse([arg]).unwrap(), &chosen)).unwrap();
        assert_eq!(with("node-ip=192.0.2.2,2001:db8::2"), "192.0.2.2,2001:db8::2");
        assert_eq!([with("node-ip=::"), with("v=2")], ["192.0.2.1"; 2]);
    }
}
