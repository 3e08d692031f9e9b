//! The control plane's defaults, seen from outside.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::harness::{PATIENCE, assert_mentions, eventually, holds, shared};

const TLS: &str = "/var/lib/coracle/server/tls";

#[test]
fn only_the_gateway_and_the_nodes_own_ports_face_the_network() {
    let host = shared().host("server-1");
    let listening = host.sh("ss -Hltn | awk '{print $4}'");
    assert_mentions(&listening, &["*:6443", "127.0.0.1:6444", "127.0.0.1:10257", "127.0.0.1:10259", "127.0.0.1:10010"]);
    let public: Vec<&str> = listening.lines().filter(|address| !address.starts_with("127.0.0.1:")).collect();
    let dns = format!("{}:10053", host.address());
    assert!(public.iter().all(|address| ["*:6443", "*:10250", &dns].contains(address)), "{public:?}");
}

#[test]
fn no_program_serves_strangers_or_profiles() {
    let host = shared().host("server-1");
    let code = |port: u16, path: &str, identity: &str| {
        host.sh(&format!("cd {TLS}; curl -s -o /dev/null -w '%{{http_code}}' --cacert server-ca.crt {identity} https://127.0.0.1:{port}{path}"))
    };
    let admin = "--cert client-admin.crt --key client-admin.key";
    for (port, stranger) in [(6443, "401"), (6444, "401"), (10250, "401"), (10257, "403"), (10259, "403")] {
        assert_eq!(code(port, "/metrics", ""), stranger, "port {port}");
        assert_eq!(code(port, "/metrics", admin), "200", "port {port}");
    }
    for port in [6443, 10257, 10259] {
        assert_eq!(code(port, "/debug/pprof/", admin), "404", "port {port}");
    }
}

#[test]
fn the_node_is_untainted_and_may_only_touch_what_is_its_own() {
    let cluster = shared();
    let node = cluster.get(&["node/server-1"]);
    assert_eq!((&node["spec"]["podCIDR"], &node["spec"]["taints"]), (&json!("10.42.0.0/24"), &json!(null)));
    let as_node = |words: &str| {
        cluster
            .host("server-1")
            .try_sh(&format!("kubectl --kubeconfig /var/lib/coracle/agent/kubelet.kubeconfig {words}"))
    };
    assert_mentions(&as_node("get secrets -A").unwrap_err(), &["Forbidden", "system:node:server-1"]);
    assert_mentions(
        &as_node("label node server-1 node-restriction.kubernetes.io/x=y").unwrap_err(),
        &["not allowed to modify"],
    );
    assert_eq!(cluster.kubectl(&["get", "pods", "-n", "kube-system", "-o", "name"]), "");
}

#[test]
fn clients_are_told_the_public_port_and_never_the_loopback_one() {
    let cluster = shared();
    let public = format!("{}:6443", cluster.host("server-1").address());
    assert_mentions(&cluster.kubectl(&["get", "--raw", "/api"]), &[&public]);
    let discovery = cluster.kubectl(&["get", "--raw", "/.well-known/openid-configuration"]);
    assert_mentions(
        &discovery,
        &["\"https://kubernetes.default.svc.cluster.local\"", &format!("https://{public}/openid/v1/jwks")],
    );
    assert_eq!(cluster.field("service/kubernetes", ".spec.clusterIP} {.spec.ports[0].targetPort"), "10.43.0.1 6443");

    // Someone's edit is undone.
    let wrong = r#"{"subsets":[{"addresses":[{"ip":"198.18.255.9"}],"ports":[{"name":"https","port":1}]}]}"#;
    cluster.kubectl(&["patch", "endpoints/kubernetes", "--type=merge", "-p", wrong]);
    eventually("the endpoints", PATIENCE, || {
        holds(&cluster.kubectl(&["get", "endpoints/kubernetes"]), &format!(" {public} "))
    });
    assert_eq!(cluster.field("endpointslice/kubernetes", ".endpoints[*].addresses[*]}:{.ports[*].port"), public);
    assert_eq!(
        cluster.get(&["endpointslices", "-l", "kubernetes.io/service-name=kubernetes"])["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn tokens_have_both_audiences() {
    let token = shared().kubectl(&["create", "token", "default"]);
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    let claims: serde_json::Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!(claims["aud"], json!(["https://kubernetes.default.svc.cluster.local", "k3s"]));
}

#[test]
fn each_signer_uses_its_authority() {
    let (cluster, host) = (shared(), shared().host("server-1"));
    for (name, subject, usage, authority) in [
        ("kube-apiserver-client", "/CN=someone", "client auth", "client-ca"),
        ("kube-apiserver-client-kubelet", "/O=system:nodes/CN=system:node:x", "client auth", "client-ca"),
        (
            "kubelet-serving",
            "/O=system:nodes/CN=system:node:x -addext subjectAltName=DNS:x",
            "server auth",
            "server-ca",
        ),
    ] {
        let request = host.sh(&format!("openssl req -new -key {TLS}/client-admin.key -subj {subject}"));
        let spec = json!({"request": STANDARD.encode(request), "signerName": format!("kubernetes.io/{name}"), "usages": ["digital signature", usage]});
        let kind = "CertificateSigningRequest";
        cluster.apply(
            &json!({"apiVersion": "certificates.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
                .to_string(),
        );
        cluster.kubectl(&["certificate", "approve", name]);
        cluster.kubectl(&["wait", &format!("csr/{name}"), "--for=jsonpath={.status.certificate}", "--timeout=180s"]);
        host.write(
            "/run/signed.crt",
            STANDARD.decode(cluster.field(&format!("csr/{name}"), ".status.certificate")).unwrap(),
        );
        host.sh(&format!("openssl verify -CAfile {TLS}/{authority}.crt /run/signed.crt"));
    }
    assert_eq!(
        cluster.field("configmap/kube-root-ca.crt", r".data.ca\.crt"),
        host.read(&format!("{TLS}/server-ca.crt"))
    );
}

#[test]
fn a_lone_server_elects_no_leader_and_each_controller_has_its_own_account() {
    let cluster = shared();
    let leases = cluster.kubectl(&["get", "leases", "-n", "kube-system", "-o", "name"]);
    assert!(leases.lines().all(|lease| lease.contains("/apiserver-")), "{leases}");
    let accounts = cluster.kubectl(&["get", "serviceaccounts", "-n", "kube-system", "-o", "name"]);
    assert_mentions(&accounts, &["/deployment-controller", "/node-controller"]);
    assert!(!accounts.contains("/route-controller") && !accounts.contains("/service-controller"), "{accounts}");
}

#[test]
fn secrets_on_disk_are_private_and_where_k3s_keeps_them() {
    let host = shared().host("server-1");
    let modes = host.sh(
        "cd /var/lib/coracle; stat -c %a . server/tls server/cred | uniq
         stat -Lc %a /etc/coracle/kubeconfig.yaml /etc/rancher/node/password server/token server/node-token server/agent-token \
           server/cred/passwd server/cred/*.kubeconfig server/tls/*.key server/tls/etcd/*.key agent/*.key agent/*.crt agent/*.kubeconfig | uniq",
    );
    assert_eq!(modes, "700\n600\n");
    let hash = host.sh(&format!("sha256sum <{TLS}/server-ca.crt | cut -c-64"));
    let token = host.read("/var/lib/coracle/server/token");
    let password = token.trim().strip_prefix(&format!("K10{}::server:", hash.trim())).expect(&token);
    let exposed = host.sh("cat /proc/[0-9]*/cmdline /var/lib/coracle/logs/* 2>/dev/null || true") + &host.logs();
    assert!(!exposed.contains(password));
}

#[test]
fn the_bundled_clients_and_status_need_no_arguments() {
    let host = shared().host("server-1");
    assert_eq!(host.sh("env -i HOME=/run $(command -v coracle) kubectl get nodes -o name"), "node/server-1\n");
    assert_mentions(&host.sh("coracle ctr images list -q"), &["test.local/busybox:1", "pause"]);
    assert_mentions(&host.sh("coracle status"), &["This server is ready", "kube-apiserver", "kubelet"]);
    assert_mentions(&host.logs(), &["The cluster is ready", "coracle kubectl get nodes"]);
    assert!(host.logs().lines().count() < 20, "{}", host.logs());
}

#[test]
fn status_and_metrics_describe_sqlite() {
    let cluster = shared();
    let datastore = &cluster.host("server-1").status()["datastore"];
    assert_eq!(datastore["kind"], "sqlite");
    assert!(datastore["keys"].as_u64().is_some_and(|keys| keys > 100), "{datastore}");
    let metrics = cluster.kubectl(&["get", "--raw", "/v1-coracle/metrics"]);
    assert!(metrics.contains("\ncoracle_store_writable 1\n"), "{metrics}");
}
