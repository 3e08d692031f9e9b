//! The cloud controller.

use serde_json::{Value, json};

use crate::harness::{PATIENCE, Sandbox, eventually, holds};
use crate::world::world;

pub const WITHOUT_LEASE: &str = "--server-arg=--kube-cloud-controller-manager-arg=leader-elect=false";
pub const VERBOSE: &str = "--server-arg=--kube-cloud-controller-manager-arg=v=2";
const ROLE: &str = r".metadata.labels.node-role\.kubernetes\.io/control-plane";
const TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub fn addresses(cluster: &Sandbox, node: &str) -> String {
    let node = cluster.get(&["node", node]);
    let entry = |it: &Value| format!("{}={}", it["type"], it["address"]).replace('"', "");
    node["status"]["addresses"].as_array().unwrap().iter().map(entry).collect::<Vec<_>>().join(" ")
}

/// As a kubelet with `--cloud-provider=external` and its agent would.
fn register(cluster: &Sandbox, name: &str) {
    let node = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "annotations": {"k3s.io/internal-ip": "192.0.2.77"}},
        "spec": {"taints": [{"key": TAINT, "value": "true", "effect": "NoSchedule"}]},
    });
    eventually("the Node to be taken", PATIENCE, || cluster.try_apply(&node.to_string()));
}

#[test]
fn every_node_is_completed_under_the_cloud_controllers_own_narrow_identity() {
    let cluster = world();
    for name in ["server-1", "agent-1", "agent-2"] {
        let (host, node) = (cluster.host(name), cluster.get(&["node", name]));
        assert_eq!(node["spec"]["providerID"], format!("k3s://{name}"));
        assert_eq!(node["metadata"]["labels"]["node.kubernetes.io/instance-type"], "k3s");
        assert!(!node["spec"].to_string().contains(TAINT));
        assert!(host.command_line("kubelet").contains(&"--cloud-provider=external".to_owned()));
        let expected = format!("InternalIP={} InternalIP={} Hostname={name}", host.address(), host.address6());
        assert_eq!(addresses(&cluster, name), expected);
        assert_eq!(cluster.field(&format!("node/{name}"), ROLE), if name == "server-1" { "true" } else { "" });
    }
    let server = cluster.host("server-1");
    let as_cloud = "kubectl --kubeconfig /var/lib/coracle/server/cred/cloud-controller.kubeconfig auth can-i";
    server.sh(&format!("{as_cloud} patch nodes && ! {as_cloud} delete nodes && ! {as_cloud} get secrets"));

    let label = "kubectl --kubeconfig /var/lib/coracle/agent/kubelet.kubeconfig label node agent-1 \
                 node-role.kubernetes.io/control-plane=true";
    holds(&cluster.host("agent-1").try_sh(label).unwrap_err(), "is not allowed to modify labels").unwrap();
}

/// A Node as an earlier release left it, whose agent is then upgraded.
pub fn before_off(cluster: &Sandbox) {
    let old = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "old", "annotations": {"k3s.io/internal-ip": "192.0.2.78", "k3s.io/external-ip": "near"}},
    });
    cluster.apply(&old.to_string());
    eventually("a provider ID", PATIENCE, || holds(&cluster.field("node/old", ".spec.providerID"), "k3s://old"));
    assert_eq!(cluster.field("node/old", ".status.addresses"), "");
    cluster.kubectl(&["annotate", "node", "old", "alpha.kubernetes.io/provided-node-ip=192.0.2.78"]);
    eventually("an Event", PATIENCE, || holds(&cluster.kubectl(&["get", "events"]), "near, which is no ExternalIP"));
    cluster.kubectl(&["annotate", "node", "old", "k3s.io/external-ip-"]);
    eventually("addresses", PATIENCE, || holds(&cluster.field("node/old", ".status.addresses"), "192.0.2.78"));
    cluster.kubectl(&["delete", "node", "old"]);

    let settings = "kubelet-arg+: [cloud-provider=external]\n";
    cluster.host("server-1").write("/etc/coracle/config.yaml.d/external-cloud.yaml", settings);
}

/// The server has started though nothing keeps its Node, and what an external controller writes stays.
pub fn after_off(cluster: &Sandbox) {
    let server = cluster.host("server-1");
    assert!(server.command_line("kubelet").contains(&"--cloud-provider=external".to_owned()));
    let entry =
        json!([{"op": "add", "path": "/status/addresses/-", "value": {"type": "ExternalDNS", "address": "a.test"}}]);
    cluster.kubectl(&["patch", "node", "server-1", "--subresource=status", "--type=json", "-p", &entry.to_string()]);
    register(cluster, "theirs");
    let metrics = server.sh("kubectl get --raw /v1-coracle/metrics");
    assert!(metrics.contains("coracle_") && !metrics.contains("cloud_node_writes"), "{metrics}");
    holds(&cluster.field("node/theirs", ".spec.taints"), TAINT).unwrap();
    holds(&addresses(cluster, "server-1"), "ExternalDNS=a.test").unwrap();
    assert_eq!(cluster.field("node/server-1", ROLE), "true");
    cluster.kubectl(&["delete", "node", "theirs"]);
}

pub fn before_loss(cluster: &Sandbox) {
    for name in ["server-1", "server-2", "server-3"] {
        let roles = format!(r"{ROLE}}} {{.metadata.labels.node-role\.kubernetes\.io/etcd");
        eventually("the roles", PATIENCE, || holds(&cluster.field(&format!("node/{name}"), &roles), "true true"));
    }
    cluster.host("server-1").await_word("The cloud controller has changed the Node server-1");
    let leases = eventually("another part's Lease", PATIENCE, || {
        let leases = cluster.kubectl(&["-n", "kube-system", "get", "leases"]);
        holds(&leases, "coracle-servicelb").map(|()| leases)
    });
    assert!(!leases.contains("cloud-controller"), "{leases}");
}

pub fn after_loss(cluster: &Sandbox) {
    let server = cluster.host("server-2");
    eventually("an annotation", PATIENCE, || {
        server.try_sh("kubectl annotate node server-3 --overwrite --request-timeout 5s k3s.io/external-dns=new.test")
    });
    eventually("another server to follow it", PATIENCE, || {
        holds(
            &server.try_sh("kubectl get node server-3 --request-timeout 5s -o jsonpath={.status.addresses}")?,
            "new.test",
        )
    });
}
