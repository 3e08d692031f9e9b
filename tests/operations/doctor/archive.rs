//! The support archive, on a node whose files and logs are full of secrets.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::cause;
use crate::harness::{BUSYBOX, assert_mentions};
use crate::world::pair;

const DATA: &str = "/var/lib/coracle";

/// As it is, and the part of its base64 that is the same wherever in a longer text it begins.
fn spellings(secret: &str) -> Vec<String> {
    let encoded = (0..3).map(|skip| STANDARD.encode(&secret.as_bytes()[skip..][..(secret.len() - skip) / 3 * 3]));
    encoded.chain([secret.to_owned()]).collect()
}

#[test]
fn a_support_archive_has_what_a_helper_needs_and_no_secret() {
    let cluster = pair();
    let server = cluster.host("server-1");
    let _objects = cause(&server, "true", "kubectl delete pod/planted secret/planted --ignore-not-found --now");
    cluster.apply(&format!(
        "{{apiVersion: v1, kind: Secret, metadata: {{name: planted}}, stringData: {{a: plum-of-a-secret}}}}\n---\n\
         {{apiVersion: v1, kind: Pod, metadata: {{name: planted, annotations: {{a: quince-in-a-note}}}}, \
         spec: {{nodeName: server-1, containers: [{{name: a, image: '{BUSYBOX}', command: [sleep, '9999'], \
         env: [{{name: A, value: fig-in-a-pod}}], envFrom: [{{secretRef: {{name: planted}}}}]}}]}}}}"
    ));
    let (settings, registries) = ("/etc/coracle/config.yaml.d/planted.yaml", "/etc/coracle/registries.yaml");
    let log = format!("{DATA}/logs/planted.log");
    let undo = format!(
        "rm -f {settings} {registries} {log} /run/support.tar.gz; [ ! -e /run/kept ] || mv /run/kept {registries}"
    );
    let _files = cause(&server, &format!("[ ! -e {registries} ] || mv {registries} /run/kept"), &undo);
    server.write(
        settings,
        "datastore-endpoint: postgres://k:lime%2Fof-a-database@127.0.0.1:1/k\netcd-s3-access-key: kiwi-of-a-bucket\n\
         etcd-s3-secret-key: mango-of-a-bucket\nagent-token: pear-of-agents\n\
         kube-apiserver-arg: [oidc-client-secret=date-in-an-argument]\n",
    );
    server.write(registries, "configs:\n  r.test:\n    auth: {username: me, password: melon-of-a-registry}\n");

    let token = server.read(&format!("{DATA}/server/token")).trim().to_owned();
    let bootstrap = server.sh("coracle token create --ttl 5m").trim().to_owned();
    let key = server.read(&format!("{DATA}/server/tls/server-ca.key"));
    let node_password = server.read("/etc/rancher/node/password");
    let known = [
        token.rsplit(':').next().unwrap(),
        node_password.trim(),
        "lime/of-a-database",
        "kiwi-of-a-bucket",
        "mango-of-a-bucket",
        "pear-of-agents",
        "melon-of-a-registry",
        "fig-in-a-pod",
    ];
    // Programs quote what they were given, and the kubelet and a verbose API quote whole objects.
    let quoted = known.map(|secret| format!("saw {secret} and {}\n", STANDARD.encode(format!("me:{secret}")))).concat();
    let secret = cluster.kubectl(&["get", "secret", "planted", "-o", "jsonpath={@}"]);
    let dumps =
        format!("{token}\n{bootstrap}\n{key}{}\n\"Response Body\" body={secret}\nthe end\n", STANDARD.encode(&key));
    server.write(&log, quoted + &dumps);

    let _ = server.try_sh("cd /run; coracle doctor --archive support.tar.gz");
    assert_eq!(server.sh("stat -c %a /run/support.tar.gz"), "600\n");
    assert_mentions(&server.try_sh("coracle doctor --archive /run/support.tar.gz").unwrap_err(), &["name a new file"]);
    let unpacked =
        server.sh("tar -xzf /run/support.tar.gz --to-command 'printf \"\\001%s\\n\" \"$TAR_FILENAME\"; cat'");
    let files: BTreeMap<_, _> = unpacked.split('\u{1}').filter_map(|file| file.split_once('\n')).collect();
    let needed = [
        ("findings.json", "\"checked\""),
        ("status.json", "kube-apiserver"),
        ("settings.json", "planted.yaml"),
        ("versions.json", "kernel"),
        ("nodes.json", "agent-1"),
        ("pods.json", "planted"),
        ("network/addresses.json", "eth0"),
        ("network/routes.json", "flannel.1"),
        ("network/nftables.txt", "table inet coracle"),
        ("logs/containerd.log", "level=info"),
        ("logs/kubelet.log", "server-1"),
        ("logs/planted.log", "the end"),
    ];
    for (name, word) in needed {
        assert_mentions(files[&*format!("coracle-support/{name}")], &[word]);
    }
    let others = ["plum-of-a-secret", "quince-in-a-note", "date-in-an-argument", "lime%2Fof-a-database"];
    let key_lines = key.lines().filter(|line| !line.starts_with("-----") && line.len() > 16);
    for secret in known.into_iter().chain(others).chain(key_lines).chain(bootstrap.rsplit('.').next()) {
        for (spelling, (name, text)) in
            spellings(secret).iter().flat_map(|one| files.iter().map(move |file| (one, file)))
        {
            assert!(!text.contains(spelling), "{name} holds {secret}, as {spelling}");
        }
    }
}
