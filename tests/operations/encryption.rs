//! What `coracle secrets-encrypt` does without waiting for a reload. The drills go through whole rotations.

use crate::harness::{Host, PATIENCE, assert_mentions, eventually, holds};
use crate::world::{pair, trio};

const CRED: &str = "/var/lib/coracle/server/cred";

fn is_stored_as(host: &Host, prefix: &str) {
    let get =
        "etcdctl --endpoints https://127.0.0.1:2379 --cacert server-ca.crt --cert client.crt --key client.key get";
    let raw = host.sh(&format!("cd {CRED}/../tls/etcd; {get} /registry/secrets/default/at-rest | tr -cd '[:print:]'"));
    assert!(raw.contains(prefix) && !raw.contains("swordfish"), "{raw}");
}

#[test]
fn servers_agree_on_the_key_that_the_datastore_shows_and_refuse_what_is_out_of_turn() {
    let cluster = trio();
    let (first, second) = (cluster.host("server-1"), cluster.host("server-2"));
    first.sh("coracle kubectl create secret generic at-rest --from-literal=word=swordfish");
    is_stored_as(&second, "k8s:enc:aescbc:v1:aescbckey:");
    let expected = "Encryption Status: Enabled\nCurrent Rotation Stage: start\nServer Encryption Hashes: All hashes match\n\n\
                    Active  Key Type  Name\n------  --------  ----\n *      AES-CBC   aescbckey";
    eventually("all servers to report", PATIENCE, || {
        holds(&second.try_sh("coracle secrets-encrypt status")?, expected)
    });
    let json: serde_json::Value = serde_json::from_str(&first.sh("coracle secrets-encrypt status -o json")).unwrap();
    assert_eq!(
        json,
        serde_json::json!({"stage": "start", "activekey": "AES-CBC aescbckey", "enable": true, "hashmatch": true})
    );
    let state = first.read(&format!("{CRED}/encryption-state.json"));
    eventually("the annotation", PATIENCE, || {
        holds(&cluster.try_kubectl(&["get", "node/server-3", "-oyaml"])?, state.trim())
    });

    let refusal = |words: &str| first.try_sh(&format!("coracle secrets-encrypt {words}")).unwrap_err();
    assert_mentions(&refusal("rotate"), &["incorrect stage", "prepare"]);
    assert_mentions(&refusal("reencrypt"), &["incorrect stage"]);
    assert_mentions(&refusal("excuse server-2"), &["server-2 is running"]);
    assert_mentions(&refusal("excuse nobody"), &["no server"]);
    assert_mentions(&refusal("disable --token wrong"), &["rejects the token"]);
    assert_mentions(&second.sh("coracle secrets-encrypt reencrypt --force --skip --wait"), &["reencryption finished"]);
    assert_eq!(first.read(&format!("{CRED}/encryption-state.json")), state);
    first.sh("coracle kubectl delete secret at-rest");
}

#[test]
fn a_cluster_without_keys_says_how_to_get_one() {
    let cluster = pair();
    let server = cluster.host("server-1");
    assert_mentions(&server.sh("coracle secrets-encrypt status"), &["Disabled, no configuration file found"]);
    assert_mentions(&server.try_sh("coracle secrets-encrypt rotate-keys").unwrap_err(), &["secrets-encrypt enable"]);
    server.sh(&format!("coracle secrets-encrypt disable && test ! -e {CRED}/encryption-config.json"));
}
