//! One server moves from SQLite to etcd, keeps snapshots there and in S3, and is reset to one.

#[path = "../store/snapshots/minio.rs"]
mod minio;

use serde_json::Value;

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, eventually};

const DB: &str = "/var/lib/coracle/server/db";

fn revision(host: &Host) -> i64 {
    let list: Value = serde_json::from_str(&host.sh("kubectl get --raw /api/v1/configmaps?limit=1")).unwrap();
    list["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

#[test]
fn a_cluster_moves_from_sqlite_to_etcd_and_is_reset_to_a_snapshot_in_s3() {
    let sandbox = Sandbox::bare("recovery", &[]);
    let (host, scratch) = (sandbox.host("server-1"), sandbox.scratch().display());
    let variables = minio::VARIABLES.map(|(name, value)| format!("{name}={value}")).join(" ");
    let serve = format!("{} server {scratch}/objects --address 127.0.0.1:9000", minio::program().display());
    let _s3 =
        host.spawn(&["sh", "-c", &format!("mkdir -p {scratch}/objects/bin; HOME={scratch} {variables} exec {serve}")]);
    host.write(
        "/etc/coracle/config.yaml",
        format!(
            "disable-agent: true\ndisable-scheduler: true\ndisable-controller-manager: true\nsecrets-encryption: true\n\
             etcd-s3: true\netcd-s3-endpoint: 127.0.0.1:9000\netcd-s3-insecure: true\netcd-s3-bucket: bin\n\
             etcd-s3-access-key: {}\netcd-s3-secret-key: {}\n",
            minio::KEY,
            minio::SECRET
        ),
    );
    let precious = || host.sh("kubectl get secret precious -o 'jsonpath={.data.word} {.metadata.resourceVersion}'");
    let refusal = |command: &str| host.try_sh(&format!("timeout 170 coracle {command}")).unwrap_err();
    host.start();
    host.sh("kubectl create secret generic precious --from-literal=word=swordfish");
    let (secret, on_sqlite) = (precious(), revision(&host));
    host.stop();
    assert_mentions(&refusal("server --cluster-reset"), &["finds no etcd data"]);

    host.start_with(&["--", "--cluster-init"]);
    assert_eq!((host.status()["datastore"]["kind"].as_str(), precious()), (Some("managed-etcd"), secret.clone()));
    assert!(revision(&host) >= on_sqlite);
    host.sh(&format!("test -s {DB}/state.db.migrated; test ! -e {DB}/state.db"));

    host.await_page("http://127.0.0.1:9000/minio/health/ready");
    let saved = eventually("S3", PATIENCE, || host.try_sh("coracle etcd-snapshot save --name first"));
    let name = saved.lines().next().unwrap().rsplit('/').next().unwrap();
    let remote = format!("--etcd-server https://{}:6443 --token-file /var/lib/coracle/server/token", host.address());
    for _ in 0..2 {
        assert_mentions(&host.sh(&format!("coracle etcd-snapshot save {remote}")), &["Saved on-demand-server-1-"]);
    }
    let pruned = host.sh(&format!("coracle etcd-snapshot prune --snapshot-retention 1 {remote}"));
    assert_eq!(pruned.matches("Deleted on-demand-").count(), 2, "{pruned}");
    let listed = host.sh(&format!("coracle etcd-snapshot ls {remote}"));
    assert_eq!(listed, host.sh("coracle etcd-snapshot l"));
    assert_mentions(&listed, &[&format!("file://{DB}/snapshots/{name}"), &format!("s3://bin/{name}")]);
    let last = listed.lines().last().unwrap().split(' ').next().unwrap();
    assert_mentions(
        &refusal(&format!("etcd-snapshot delete {last} ../state.db.migrated {remote}")),
        &["Nothing was deleted"],
    );
    assert_mentions(&refusal("etcd-snapshot save --etcd-token mistaken"), &["token"]);
    assert_eq!(host.sh(&format!("coracle etcd-snapshot delete {last}")).lines().count(), 2);
    host.sh(&format!("coracle etcd-snapshot delete {name} --s3=false {remote}"));
    assert_eq!(host.sh("coracle etcd-snapshot list").lines().count(), 2);
    host.sh("kubectl create configmap too-late");
    let before = revision(&host);

    let reset = format!("server --cluster-reset --cluster-reset-restore-path {name}");
    host.stop();
    assert_mentions(&refusal(&format!("{reset} --token mistaken")), &["not the one", "Nothing was changed"]);
    assert_eq!(host.sh(&format!("ls {DB} | grep -c 'etcd-old\\|reset-flag' || true")), "0\n");
    assert_mentions(
        &host.sh(&format!("coracle {reset}")),
        &["only member of etcd", "etcd-old-", "--secrets-encryption"],
    );
    assert_mentions(&refusal(&reset), &["has been reset already", "reset-flag"]);
    host.start_with(&["--"]);
    assert_eq!(precious(), secret);
    assert!(revision(&host) > before);
    assert_mentions(&host.try_sh("kubectl get configmap too-late").unwrap_err(), &["NotFound"]);
    let stale =
        host.sh(&format!("kubectl get --raw '/api/v1/configmaps?watch=1&timeoutSeconds=60&resourceVersion={before}'"));
    assert_mentions(&stale, &["Expired"]);
    host.sh(&format!("test -d {DB}/etcd-old-*/member/wal; test ! -e {DB}/reset-flag; test ! -e {DB}/etcd/seed"));
}
