//! Whole changes of the keys for Secrets. kube-apiserver looks for new keys once a minute, which sets the pace.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::harness::{Host, Sandbox, assert_mentions, eventually, holds};

const PATIENCE: Duration = Duration::from_secs(600);
const SERVER: &str = "/var/lib/coracle/server";
const ETCD: &str = "--endpoints https://127.0.0.1:2379 --cacert tls/etcd/server-ca.crt --cert tls/etcd/client.crt \
                    --key tls/etcd/client.key";
const STORE: &str = "--endpoints unix://kine.sock";
const FROZEN: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: frozen}
webhooks:
- name: frozen.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {namespace: default, name: absent}}
  objectSelector: {matchLabels: {frozen: "true"}}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [secrets]}]
"#;

#[track_caller]
fn command(host: &Host, words: &str) -> String {
    host.sh(&format!("coracle secrets-encrypt {words}"))
}

#[track_caller]
fn await_status(host: &Host, text: &str) {
    eventually(text, PATIENCE, || holds(&host.try_sh("coracle secrets-encrypt status")?, text));
}

#[track_caller]
fn finish(host: &Host) {
    eventually("the last step", PATIENCE, || {
        let status = host.try_sh("coracle secrets-encrypt status")?;
        if status.contains("Still To Do") { Err(status) } else { Ok(()) }
    });
}

/// Every Secret in the datastore itself is under the active key, or with `None` in plain text.
#[track_caller]
fn all_are_stored_under(host: &Host, datastore: &str, cipher: Option<&str>) -> String {
    use base64::Engine;
    let status: serde_json::Value = serde_json::from_str(&command(host, "status -o json")).unwrap();
    let name = status["activekey"].as_str().unwrap().rsplit(' ').next().unwrap().to_owned();
    let prefix = cipher.map_or("k8s\0".to_owned(), |cipher| format!("k8s:enc:{cipher}:v1:{name}:"));
    let raw = host.sh(&format!("cd {SERVER}; etcdctl {datastore} get --prefix /registry/secrets/ -w json"));
    let raw: serde_json::Value = serde_json::from_str(&raw).unwrap();
    for entry in raw["kvs"].as_array().unwrap() {
        let value = base64::engine::general_purpose::STANDARD.decode(entry["value"].as_str().unwrap()).unwrap();
        assert!(value.starts_with(prefix.as_bytes()), "{prefix}: {}", String::from_utf8_lossy(&value));
    }
    reads_back(host);
    name
}

#[track_caller]
fn reads_back(host: &Host) {
    assert_eq!(host.sh("coracle kubectl get secret precious -o jsonpath={.data.word} | base64 -d"), "swordfish");
}

fn make_secrets(host: &Host) {
    host.sh("coracle kubectl create secret generic precious --from-literal=word=swordfish");
    // More than a page.
    let secret = r#"{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s%s"}, "immutable": true}\n"#;
    host.sh(&format!("printf '{secret}' $(seq 70) | coracle kubectl create --validate=false -f -"));
}

fn restart(host: &Host) {
    host.stop();
    host.start();
}

struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_rotation_outlives_the_server_that_began_it_and_no_client_notices() {
    let cluster = Sandbox::up("drill-rotate-keys", &["--servers=3", "--server-arg=--secrets-encryption"]);
    let [first, second, third] = ["server-1", "server-2", "server-3"].map(|name| cluster.host(name));
    make_secrets(&first);
    let old = all_are_stored_under(&second, ETCD, Some("aescbc"));
    // A leader's death fails the writes in flight, whatever the keys. etcdctl refuses if another leads already.
    let id = second.sh(&format!("cd {SERVER}; etcdctl {ETCD} endpoint status | cut -d, -f2"));
    if let Err(complaint) = first.try_sh(&format!("cd {SERVER}; etcdctl {ETCD} move-leader {}", id.trim())) {
        assert_mentions(&complaint, &["no leader endpoint"]);
    }
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _over = Raise(&over);
        scope.spawn(|| {
            for round in (0..).take_while(|_| !over.load(Ordering::Relaxed)) {
                let (writer, reader) = if round % 2 == 0 { (&second, &third) } else { (&third, &second) };
                writer.sh(&format!("coracle kubectl create secret generic r{round} --from-literal=n={round}"));
                let read = format!("coracle kubectl get secret r{round} -o jsonpath={{.data.n}} | base64 -d");
                assert_eq!(reader.sh(&read), round.to_string());
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        command(&first, "rotate-keys --provider secretbox");
        command(&second, "rotate-keys --provider secretbox");
        // At once: a server that has loaded the promoted key does not hold the last step back.
        first.kill();
        await_status(&second, "Lagging: server-1: it is starting, off or cut off");
        assert_mentions(&command(&third, "status"), &["reencrypt_active", &format!(" {old}\n")]);
        eventually("the excuse", PATIENCE, || third.try_sh("coracle secrets-encrypt excuse server-1"));
        await_status(&third, "reencrypt_finished");
    });
    first.start();
    assert_ne!(all_are_stored_under(&first, ETCD, Some("secretbox")), old);
    let config = first.read(&format!("{SERVER}/cred/encryption-config.json"));
    let key = config.split("\"secret\":\"").nth(1).unwrap().split('"').next().unwrap();
    assert!(!config.contains("aescbc"));
    for host in [&second, &third] {
        assert_eq!(host.read(&format!("{SERVER}/cred/encryption-config.json")), config);
        let logs = host.logs();
        assert!(!logs.contains(key) && !logs.contains("Restarting kube-apiserver"));
    }
}

#[test]
fn the_classic_procedures_work_with_their_restarts_and_snapshots_of_any_stage_restore() {
    // The option only has the sandbox bring etcdctl.
    let cluster = Sandbox::bare("drill-classic-keys", &["--server-arg=--cluster-init"]);
    let host = cluster.host("server-1");
    host.start_with(&["--", "--disable-agent"]);
    make_secrets(&host);
    let save = |name: &str| host.sh(&format!("coracle snapshot save --name {name}"));
    save("plain");
    command(&host, "enable");
    finish(&host);
    let old = all_are_stored_under(&host, STORE, Some("aescbc"));

    host.sh("coracle kubectl label secret precious frozen=true");
    host.write("/tmp/frozen.yaml", FROZEN);
    host.sh("coracle kubectl apply -f /tmp/frozen.yaml");
    for stage in ["prepare", "rotate"] {
        command(&host, stage);
        await_status(&host, &format!("Stage: {stage}"));
        restart(&host);
    }
    command(&host, "reencrypt");
    await_status(&host, "the Secret default/precious (1 in all) to be rewritten");
    save("during");
    host.sh("coracle kubectl delete -f /tmp/frozen.yaml");
    assert_mentions(&command(&host, "status --wait"), &["reencrypt_finished"]);
    assert_ne!(all_are_stored_under(&host, STORE, Some("aescbc")), old);
    restart(&host);
    save("after");

    for (verb, shown, cipher) in [("disable", "Disabled", None), ("enable", "Enabled", Some("aescbc"))] {
        command(&host, verb);
        await_status(&host, shown);
        restart(&host);
        command(&host, "reencrypt --force --skip --wait");
        all_are_stored_under(&host, STORE, cipher);
    }
    for name in ["during", "after", "plain"] {
        host.stop();
        host.sh(&format!("coracle snapshot restore --force {SERVER}/db/snapshots/{name}-*"));
        host.start();
        reads_back(&host);
    }
}

#[test]
fn servers_that_began_without_encryption_take_it_up_one_at_a_time() {
    let cluster = Sandbox::up("drill-first-key", &["--servers=2"]);
    let (first, second) = (cluster.host("server-1"), cluster.host("server-2"));
    make_secrets(&first);
    command(&second, "enable");
    finish(&second);
    all_are_stored_under(&first, ETCD, Some("aescbc"));
    // The keys and the token change side by side, and neither undoes the other. A command may come with the old token.
    let prepare = "coracle secrets-encrypt prepare";
    first.sh(&format!("({prepare} || {prepare}) & coracle token rotate && wait $!"));
    await_status(&second, "Stage: prepare");
    reads_back(&second);
}
