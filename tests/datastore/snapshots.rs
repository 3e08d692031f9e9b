//! A cluster is lost, and comes back from a snapshot and its token.

#[path = "../store/snapshots/minio.rs"]
mod minio;

use std::time::Duration;

use crate::harness::{Sandbox, assert_mentions, eventually};

const PATIENCE: Duration = Duration::from_secs(120);
const DATA: &str = "/var/lib/coracle";

#[test]
fn a_scheduled_snapshot_and_the_token_bring_a_cluster_back() {
    let sandbox = Sandbox::bare("snapshots", &[]);
    let host = sandbox.host("server-1");
    let scratch = sandbox.scratch().display();
    let flags = [
        "--",
        "--secrets-encryption",
        "--etcd-snapshot-schedule-cron=@every 2s",
        "--etcd-snapshot-retention=2",
        "--etcd-snapshot-dir=/var/lib/backups",
        "--etcd-s3",
        "--supervisor-metrics",
        "--etcd-s3-config-secret=s3",
    ];
    host.start_with(&flags);
    let variables = minio::VARIABLES.map(|(name, value)| format!("{name}={value}")).join(" ");
    let serve = format!("{} server {scratch}/objects --address 127.0.0.1:9000", minio::program().display());
    let _s3 = host.spawn(&[
        "sh",
        "-c",
        &format!("mkdir -p {scratch}/objects/bin && HOME={scratch} {variables} exec {serve}"),
    ]);
    host.await_word("the Secret kube-system/s3");

    host.sh("coracle kubectl create secret generic precious --from-literal=word=swordfish");
    host.sh(&format!(
        "coracle kubectl -n kube-system create secret generic s3 --from-literal=etcd-s3-endpoint=127.0.0.1:9000 \
         --from-literal=etcd-s3-insecure=true --from-literal=etcd-s3-bucket=bin --from-literal=etcd-s3-retention=0 \
         --from-literal=etcd-s3-access-key={} --from-literal=etcd-s3-secret-key={}",
        minio::KEY,
        minio::SECRET
    ));
    let account = host.sh("coracle kubectl create token default");
    host.sh(&format!("cp /etc/coracle/kubeconfig.yaml {DATA}/server/token {scratch}"));
    // The first that is copied may be from before the Secrets.
    let mut copied = std::collections::BTreeSet::new();
    eventually("two scheduled snapshots in S3", PATIENCE, || {
        let status = host.status();
        copied.extend(
            status["snapshots"]["location"].as_str().filter(|_| status["snapshots"]["inS3"] == true).map(String::from),
        );
        if copied.len() >= 2 { Ok(()) } else { Err(status.to_string()) }
    });
    let name = copied.last().unwrap().rsplit('/').next().unwrap().to_owned();
    let metrics = host.sh("coracle kubectl get --raw /metrics | grep ^coracle_snapshot");
    assert_mentions(
        &metrics,
        &["_last_success_timestamp_seconds 1", "_last_s3_timestamp_seconds 1", "_failures_total"],
    );
    // No flag is repeated.
    assert_mentions(
        &host.sh("coracle snapshot save"),
        &["/var/lib/backups/on-demand-server-1-", "s3://bin/on-demand-"],
    );
    assert_mentions(
        &host.sh("coracle snapshot list"),
        &["/var/lib/backups/etcd-snapshot-", &format!("s3://bin/{name}")],
    );
    let refusal = host.try_sh(&format!("coracle snapshot restore --force {name}")).unwrap_err();
    assert_mentions(&refusal, &["a server is using"]);
    host.sh("coracle kubectl create configmap too-late");
    assert!(!host.logs().contains(minio::SECRET));

    host.stop();
    assert!(host.sh("ls /var/lib/backups | grep -c etcd-snapshot").trim().parse::<u32>().unwrap() <= 3);
    host.sh(&format!(
        "coracle killall && rm -rf {DATA} /var/lib/backups /etc/coracle/kubeconfig.yaml /etc/rancher/node"
    ));
    let restore = format!(
        "AWS_ACCESS_KEY_ID={} AWS_SECRET_ACCESS_KEY={} coracle snapshot restore s3://bin/{name} --token-file {scratch}/token \
         --s3-endpoint 127.0.0.1:9000 --s3-insecure",
        minio::KEY,
        minio::SECRET
    );
    let is_back = || {
        host.start_with(&flags);
        let kubectl = format!("coracle kubectl --kubeconfig {scratch}/kubeconfig.yaml");
        assert_eq!(
            host.sh(&format!("{kubectl} get secret precious -o jsonpath={{.data.word}} | base64 -d")),
            "swordfish"
        );
        assert_mentions(&host.try_sh(&format!("{kubectl} get configmap too-late")).unwrap_err(), &["NotFound"]);
        let bare = "coracle kubectl --kubeconfig /dev/null --server https://127.0.0.1:6443 --insecure-skip-tls-verify";
        let who = host.sh(&format!("{bare} --token {} auth whoami", account.trim()));
        assert_mentions(&who, &["system:serviceaccount:default:default"]);
    };
    assert_mentions(&host.sh(&restore), &["Next: start `coracle server`", "--secrets-encryption"]);
    is_back();

    // In a longer run, the same over a cluster that someone started by mistake, with keys and a node of its own.
    if std::env::var("CORACLE_TEST_SCALE").map_or(true, |scale| scale == "1") {
        return;
    }
    host.stop();
    host.sh(&format!("coracle killall && rm -rf {DATA}"));
    host.start_with(&flags);
    host.stop();
    assert_mentions(&host.sh(&format!("{restore} --force")), &["The keys that were there"]);
    is_back();
}
