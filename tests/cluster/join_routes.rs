//! The supervisor's routes, called with curl and openssl as the wire format describes them.

use serde_json::{Value, json};

use crate::harness::{PATIENCE, assert_mentions, eventually, shared};

const AGENT: &str = "-u node:$PASSWORD";

/// The status and the body.
fn call(path: &str, options: &str) -> (u16, String) {
    let reply = shared().host("server-1").sh(&format!(
        "cd /var/lib/coracle; PASSWORD=$(cut -d: -f4 server/token)
         curl -sS -w '%{{http_code}}' --cacert server/tls/server-ca.crt {options} https://127.0.0.1:6443{path}"
    ));
    let (body, code) = reply.split_at(reply.len() - 3);
    (code.parse().unwrap(), body.to_owned())
}

fn as_node(name: &str, password: &str) -> String {
    format!("{AGENT} -H 'K3s-Node-Name: {name}' -H 'K3s-Node-Password: {password}'")
}

fn describe(name: &str, pem: &str) -> String {
    let (host, path) = (shared().host("server-1"), format!("/run/{name}.pem"));
    host.write(&path, pem);
    host.run(&["openssl", "x509", "-in", &path, "-noout", "-text", "-pubkey"])
}

#[test]
fn anyone_gets_the_ca_and_only_members_get_the_rest() {
    let ca = shared().host("server-1").read("/var/lib/coracle/server/tls/server-ca.crt");
    assert_eq!(call("/cacerts", ""), (200, ca.clone()));
    assert_eq!(call("/ping", ""), (200, "pong".into()));
    assert_eq!(call("/v1-k3s/server-ca.crt", AGENT), (200, ca));
    assert_eq!(
        call("/v1-k3s/readyz", "--cert agent/client-kubelet.crt --key agent/client-kubelet.key"),
        (200, "ok".into())
    );
    let account = format!("-H 'Authorization: Bearer {}'", shared().kubectl(&["create", "token", "default"]).trim());
    for (credential, code) in [
        ("", 403),
        ("-u node:wrong", 401),
        ("-u server:$PASSWORD", 403),
        ("-H 'Authorization: Bearer x'", 401),
        (&account, 403),
    ] {
        let (status, body) = call("/v1-k3s/config", credential);
        assert_eq!(
            (status, &serde_json::from_str::<Value>(&body).unwrap()["kind"]),
            (code, &json!("Status")),
            "{credential}"
        );
    }
}

#[test]
fn a_bootstrap_token_is_a_credential() {
    let fields = ["token-id=abc123", "token-secret=0123456789abcdef", "usage-bootstrap-authentication=true"];
    let literals = fields.map(|field| format!("--from-literal={field}"));
    let create = [
        "-n",
        "kube-system",
        "create",
        "secret",
        "generic",
        "bootstrap-token-abc123",
        "--type=bootstrap.kubernetes.io/token",
    ];
    shared().kubectl(&[&create[..], &literals.each_ref().map(String::as_str)].concat());
    eventually("the token to count", PATIENCE, || {
        match call("/v1-k3s/config", "-H 'Authorization: Bearer abc123.0123456789abcdef'") {
            (200, _) => Ok(()),
            (_, body) => Err(body),
        }
    });
}

#[test]
fn the_configuration_is_spelled_as_k3s_spells_it() {
    let config: Value = serde_json::from_str(&call("/v1-k3s/config", AGENT).1).unwrap();
    let expected = json!({
        "HTTPSPort": 6443,
        "SupervisorPort": 6443,
        "ClusterIPRange": {"IP": "10.42.0.0", "Mask": "//8AAA=="},
        "ServiceIPRanges": [{"IP": "10.43.0.0", "Mask": "//8AAA=="}],
        "ClusterDNS": "10.43.0.10",
        "ClusterDNSs": ["10.43.0.10"],
        "ServiceNodePortRange": {"Base": 30000, "Size": 2768},
        "ClusterDomain": "cluster.local",
        "FlannelBackend": "vxlan",
        "EgressSelectorMode": "agent",
        "DisableKubeProxy": false,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&config[key], value, "{key}");
    }
    assert_eq!(call("/v1-k3s/apiservers", AGENT).1, format!("[\"{}:6443\"]", shared().host("server-1").address()));
}

#[test]
fn only_the_key_of_a_request_is_signed_and_no_name_of_the_api() {
    let host = shared().host("server-1");
    let key = host.sh(
        "cd /run; openssl ecparam -name prime256v1 -genkey -noout -out greedy.key; openssl pkey -in greedy.key -pubout
         openssl req -new -key greedy.key -subj /O=system:masters/CN=root -addext basicConstraints=CA:TRUE \
           -addext subjectAltName=DNS:kubernetes -outform DER -out greedy.der",
    );
    let claimed = format!("-H 'K3s-Node-IP: 192.0.2.77,10.43.0.1,{}' --data-binary @/run/greedy.der", host.address());
    let ask = |leaf: &str| {
        let (code, pem) = call(&format!("/v1-k3s/{leaf}.crt"), &format!("{} {claimed}", as_node("Greedy", "one")));
        assert!(code == 200 && !pem.contains("PRIVATE KEY"), "{code} {pem}");
        let text = describe("greedy", &pem);
        assert!(text.contains(&key), "{text}");
        for granted in ["masters", "CA:TRUE", "DNS:kubernetes", "10.43.0.1", &host.address().to_string()] {
            assert!(!text.contains(granted), "{granted} in {text}");
        }
        text
    };
    assert_mentions(&ask("client-kubelet"), &["O = system:nodes, CN = system:node:greedy"]);
    assert_mentions(&ask("serving-kubelet"), &["DNS:greedy", "192.0.2.77"]);
    assert_mentions(&ask("client-kube-proxy"), &["CN = system:kube-proxy"]);
    assert_mentions(&ask("client-k3s-controller"), &["CN = system:k3s-controller"]);
    assert_eq!(call("/v1-k3s/serving-kubelet.crt", &as_node("kubernetes.default.svc", "one")).0, 400);
}

#[test]
fn a_name_belongs_to_its_first_password_until_its_node_is_deleted() {
    let (cluster, route) = (shared(), "/v1-k3s/client-kubelet.crt");
    assert_eq!(call(route, AGENT).0, 400);
    assert_eq!(call(route, &as_node("server-1", "guess")).0, 403);
    let own_certificate = "--cert agent/client-kubelet.crt --key agent/client-kubelet.key";
    assert_eq!(call(route, &format!("{} {own_certificate}", as_node("other", "one"))).0, 400);

    cluster.apply("{apiVersion: v1, kind: Node, metadata: {name: older}, spec: {unschedulable: true}}");
    let (code, pem) = call(route, &as_node("older", "one"));
    assert!(code == 200 && pem.contains("PRIVATE KEY"), "an agent that sends no request gets a key");
    let secret = cluster.get(&["-n", "kube-system", "secret/older.node-password.k3s"]);
    assert_eq!((&secret["type"], &secret["immutable"]), (&json!("k3s.cattle.io/node-password"), &json!(true)));
    assert_eq!(call(route, &as_node("older", "two")).0, 403);
    assert_eq!(call(route, &as_node("older", "one")).0, 200);
    cluster.kubectl(&["delete", "node/older"]);
    eventually("the name to be free", PATIENCE, || match call(route, &as_node("older", "two")) {
        (200, _) => Ok(()),
        (_, body) => Err(body),
    });
}
