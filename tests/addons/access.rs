//! What a join token leads to, and what each add-on may do.

use crate::world::world;

const AGENT: &str = "/var/lib/coracle/agent";

#[test]
fn no_credential_of_a_node_reads_secrets_at_large_or_writes_volumes() {
    let cluster = world();
    let agent = cluster.host("agent-1");
    cluster.kubectl(&["create", "secret", "generic", "private", "--from-literal=word=hidden"]);
    let (api, token) = (format!("https://{}:6443", cluster.host("server-1").address()), "abcdef.0123456789abcdef");
    cluster.host("server-1").run(&["coracle", "token", "create", token]);
    let certificates = ["client-kubelet", "client-kube-proxy", "client-k3s-controller"];
    let [kubelet, proxy, controller] =
        certificates.map(|name| format!("--cert {AGENT}/{name}.crt --key {AGENT}/{name}.key"));
    let bearer = format!("-H 'Authorization: Bearer {token}'");
    let code = |credential: &str, path: &str, more: &str| {
        let curl = format!("curl --noproxy '*' -so /dev/null -w '%{{http_code}}' --cacert {AGENT}/server-ca.crt");
        agent.sh(&format!("{curl} {credential} {more} {api}{path}")).trim().to_owned()
    };
    let volume = r#"-H 'Content-Type: application/json' -d '{"metadata":{"name":"mine"}}'"#;
    for credential in [&kubelet, &proxy, &controller, &bearer] {
        assert_eq!(code(credential, "/api/v1/nodes/agent-1", ""), "200", "{credential} must be a real credential");
        assert_eq!(code(credential, "/api/v1/secrets", ""), "403");
        assert_eq!(code(credential, "/api/v1/namespaces/default/secrets/private", ""), "403");
        assert_eq!(code(credential, "/api/v1/persistentvolumes", volume), "403");
        assert_eq!(code(credential, "/api/v1/secrets", "-H 'Impersonate-User: system:coracle:ingress'"), "403");
        let expected = if *credential == kubelet { "200" } else { "403" };
        assert_eq!(code(credential, "/v1-coracle/node/ingress", ""), expected);
        if *credential != proxy {
            let expected = if *credential == bearer { "401" } else { "403" };
            assert_eq!(code(credential, "/v1-coracle/nodes", ""), expected);
        }
    }
    let first_line =
        format!("curl --noproxy '*' -sN -m 3 --cacert {AGENT}/server-ca.crt {proxy} {api}/v1-coracle/nodes | head -1");
    let digest: serde_json::Value = serde_json::from_str(&agent.sh(&first_line)).unwrap();
    assert_eq!(digest["all"]["agent-1"]["pod_ranges"], cluster.get(&["node/agent-1"])["spec"]["podCIDRs"]);
}
