//! The metrics API.

use std::sync::OnceLock;

use serde_json::Value;

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::{disturb, world};

const API: &str = "/apis/metrics.k8s.io/v1beta1";
const API_SERVICE: &str = "apiservice/v1beta1.metrics.k8s.io";
const TLS: &str = "/var/lib/coracle/server/tls";

/// Its pod holds 8 MiB, and would use more CPU than it may.
fn workload() -> String {
    format!(
        "
apiVersion: v1
kind: Namespace
metadata: {{name: usage}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: busy, namespace: usage}}
spec:
  selector: {{matchLabels: {{app: busy}}}}
  template:
    metadata: {{labels: {{app: busy}}}}
    spec:
      nodeName: agent-1
      terminationGracePeriodSeconds: 0
      containers:
      - name: spin
        image: {BUSYBOX}
        command: [sh, -c, 'dd if=/dev/zero of=/dev/shm/held bs=1M count=8; while :; do :; done']
        resources: {{requests: {{memory: 4Mi}}, limits: {{cpu: 50m}}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{name: busy, namespace: usage}}
spec:
  scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: busy}}
  maxReplicas: 2
  metrics: [{{type: Resource, resource: {{name: memory, target: {{type: Utilization, averageUtilization: 100}}}}}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{name: viewer, namespace: usage}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}}
subjects: [{{kind: User, name: viewer}}]
"
    )
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn number(quantity: &str, unit: &str) -> u64 {
    quantity.strip_suffix(unit).unwrap().parse().unwrap()
}

#[test]
fn top_shows_what_a_pod_uses_and_the_autoscaler_acts_on_it() {
    let cluster = world();
    cluster.apply(&workload());
    let kubectl = |line: &str| cluster.try_kubectl(&words(line));
    let pod = eventually("the pod's figures", PATIENCE, || {
        let top = kubectl("top pods -n usage -l app=busy --as viewer --use-protocol-buffers --no-headers")?;
        match words(&top)[..] {
            [pod, cpu, memory, ..]
                if (10..=70).contains(&number(cpu, "m")) && (8..20).contains(&number(memory, "Mi")) =>
            {
                Ok(pod.to_owned())
            }
            _ => Err(top),
        }
    });

    let one: Value =
        serde_json::from_str(&kubectl(&format!("get --raw {API}/namespaces/usage/pods/{pod}")).unwrap()).unwrap();
    assert_eq!([&one["metadata"]["labels"]["app"], &one["containers"][0]["name"]], ["busy", "spin"]);
    let started = cluster.get(&["-n", "usage", "pod", &pod])["status"]["startTime"].take();
    assert!(one["timestamp"].as_str() > started.as_str(), "{one}");
    let list = |selector: &str| kubectl(&format!("get podmetrics -A {selector}"));
    assert_mentions(&list("-l app=busy").unwrap(), &["NAMESPACE", "CPU", "MEMORY", "WINDOW", &pod]);
    assert_mentions(&list("--field-selector metadata.namespace=usage").unwrap(), &[&pod]);
    for other in ["-l app!=busy", "--field-selector metadata.namespace!=usage"] {
        assert!(!list(other).unwrap().contains(&pod), "{other}");
    }
    assert_mentions(&list("--field-selector spec.nodeName=agent-1").unwrap_err(), &["not a known field selector"]);
    assert_mentions(&kubectl("get podmetrics -n usage absent").unwrap_err(), &["NotFound"]);
    assert_mentions(&kubectl("top pods -n default --as viewer").unwrap_err(), &["Forbidden"]);

    eventually("a second replica", PATIENCE, || {
        let status = cluster.get(&["-n", "usage", "hpa/busy"])["status"].take();
        let utilisation = status["currentMetrics"][0]["resource"]["current"]["averageUtilization"].as_u64();
        (status["desiredReplicas"] == 2 && utilisation >= Some(200)).then_some(()).ok_or(status.to_string())
    });
    cluster.kubectl(&words("delete namespace usage --wait=false"));
}

#[test]
fn the_api_describes_itself_and_has_figures_for_every_node() {
    let cluster = world();
    assert_eq!(availability(&cluster).unwrap()["status"], "True");
    let resources = cluster.kubectl(&words("api-resources --api-group metrics.k8s.io"));
    assert_mentions(&resources, &["NodeMetrics", "PodMetrics"]);
    await_nodes(&cluster.host("server-1"), &["server-1", "agent-1", "agent-2"]);
    let named = cluster.kubectl(&words("get nodemetrics -l kubernetes.io/hostname=agent-2 -o name"));
    assert_eq!(named.trim(), "nodemetrics.metrics.k8s.io/agent-2");
    for format in ["plaintext", "plaintext-openapiv2"] {
        let explain = ["explain", "podmetrics.containers", "-o", format];
        eventually("the schema", PATIENCE, || holds(&cluster.try_kubectl(&explain)?, "running containers"));
    }
}

#[test]
fn only_kube_apiserver_names_users_and_the_reader_of_kubelets_may_do_little() {
    let cluster = world();
    let server = cluster.host("server-1");
    let ask = |certificate: Option<&str>, group: &str| {
        let shown =
            certificate.map(|stem| format!("--cert {TLS}/{stem}.crt --key {TLS}/{stem}.key")).unwrap_or_default();
        let host = "coracle-metrics.kube-system.svc:6443";
        server.sh(&format!(
            "curl -sS -o /dev/null -w '%{{http_code}}' --cacert {TLS}/request-header-ca.crt --resolve {host}:127.0.0.1 \
             {shown} -H 'X-Remote-User: anybody' -H 'X-Remote-Group: {group}' https://{host}{API}/nodes"
        ))
    };
    assert_eq!(ask(Some("client-auth-proxy"), "system:masters"), "200");
    assert_eq!(ask(Some("client-auth-proxy"), "guests"), "403");
    assert_eq!(ask(Some("client-scheduler"), "system:masters"), "403");
    assert_eq!(ask(None, "system:masters"), "401");

    let may = |what: &str| {
        cluster.try_kubectl(&words(&format!("auth can-i get {what} --as system:coracle:metrics-reader"))).is_ok()
    };
    let rights = ["nodes --subresource metrics", "nodes --subresource proxy", "nodes", "pods"];
    assert_eq!(rights.map(may), [true, false, false, false]);
}

#[test]
fn a_users_own_metrics_server_is_left_alone() {
    let cluster = disturb();
    let theirs = r#"{"spec":{"service":{"name":"metrics-server"}}}"#;
    cluster.kubectl(&["patch", API_SERVICE, "--type=merge", "-p", theirs]);
    eventually("our objects to go", PATIENCE, || {
        none_of(&cluster, "-n kube-system services,endpointslices", "metrics")
    });
    assert_eq!(cluster.field(API_SERVICE, ".spec.service.name"), "metrics-server");
    cluster.kubectl(&["delete", API_SERVICE, "--wait=false"]);
    await_nodes(&cluster.host("server-1"), &["server-1"]);
}

fn availability(cluster: &Sandbox) -> Result<Value, String> {
    let condition = cluster.try_kubectl(&["get", API_SERVICE, "-o", "jsonpath={.status.conditions[0]}"])?;
    serde_json::from_str(&condition).map_err(|error| error.to_string())
}

fn await_nodes(server: &Host, nodes: &[&str]) {
    eventually("the nodes' figures", PATIENCE, || {
        let listed = server.try_sh("kubectl top nodes | grep -v unknown")?;
        nodes.iter().try_for_each(|node| holds(&listed, node))
    });
}

fn none_of(cluster: &Sandbox, kinds: &str, word: &str) -> Result<(), String> {
    let names = cluster.try_kubectl(&words(&format!("get -o name {kinds}")))?;
    if names.contains(word) { Err(names) } else { Ok(()) }
}

pub fn before_off(cluster: &Sandbox) {
    assert_eq!(availability(cluster).unwrap()["status"], "True");
    await_nodes(&cluster.host("server-1"), &["server-1"]);
}

pub fn after_off(cluster: &Sandbox) {
    let kinds = "-n kube-system apiservices,services,endpointslices,clusterroles,clusterrolebindings";
    assert_eq!(none_of(cluster, kinds, "metrics"), Ok(()));
    cluster.kubectl(&["api-resources"]);
}

static BEFORE_LOSS: OnceLock<Value> = OnceLock::new();

pub fn before_loss(cluster: &Sandbox) {
    BEFORE_LOSS.set(availability(cluster).unwrap()).unwrap();
}

/// The condition keeps its time, so it has never changed.
pub fn after_loss(cluster: &Sandbox) {
    let (lost, second) = (cluster.host("server-1").address(), cluster.host("server-2"));
    await_nodes(&second, &["server-2", "server-3"]);
    eventually("the lost server's endpoint to go", PATIENCE, || {
        let path = "{.items[*].endpoints[*].addresses[*]}";
        let listed = second.try_sh(&format!(
            "kubectl get endpointslices -n kube-system -l kubernetes.io/service-name=coracle-metrics -o 'jsonpath={path}'"
        ))?;
        (words(&listed).len() == 2 && !words(&listed).contains(&&*lost.to_string())).then_some(()).ok_or(listed)
    });
    let now = second.sh(&format!("kubectl get {API_SERVICE} -o 'jsonpath={{.status.conditions[0]}}'"));
    assert_eq!(serde_json::from_str::<Value>(&now).ok().as_ref(), BEFORE_LOSS.get());
}
