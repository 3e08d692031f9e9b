//! From one Kubernetes minor to the next and back, as docs/upgrading.md has it.

use serde_json::{Value, json};

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

const OLD: &str = "1.33";
const NEW: &str = "1.34";

/// Each request adds a line to a file on the volume and is answered with their number, so the client's log shows any
/// request that failed and any write that was lost.
fn start_workload(cluster: &Sandbox) {
    cluster.load(busybox_image());
    cluster.apply(&format!(
        r#"
apiVersion: apps/v1
kind: StatefulSet
metadata: {{name: counter}}
spec:
  serviceName: counter
  selector: {{matchLabels: {{app: counter}}}}
  template:
    metadata: {{labels: {{app: counter}}}}
    spec:
      nodeSelector: {{kubernetes.io/hostname: agent-1}}
      terminationGracePeriodSeconds: 0
      containers:
      - name: counter
        image: {BUSYBOX}
        resources: {{requests: {{cpu: 10m, memory: 8Mi}}}}
        readinessProbe: {{tcpSocket: {{port: 8080}}, periodSeconds: 2, timeoutSeconds: 20}}
        volumeMounts: [{{name: data, mountPath: /data}}]
        command:
        - sh
        - -ec
        - |
          mkdir -p /tmp/cgi-bin
          printf '#!/bin/sh\necho >>/data/lines; echo Content-Type: text/plain; echo; wc -l </data/lines\n' >/tmp/cgi-bin/next
          chmod +x /tmp/cgi-bin/next
          exec httpd -f -p 8080 -h /tmp
  volumeClaimTemplates:
  - metadata: {{name: data}}
    spec: {{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Mi}}}}}}
---
apiVersion: v1
kind: Service
metadata: {{name: counter}}
spec:
  selector: {{app: counter}}
  # As the docs advise for one replica: a kubelet that restarts may call it not ready until its next probe.
  publishNotReadyAddresses: true
  ports: [{{port: 80, targetPort: 8080}}]
"#
    ));
    cluster.kubectl(&["rollout", "status", "statefulset/counter", "--timeout=180s"]);
    cluster.apply(&format!(
        r#"
apiVersion: v1
kind: Pod
metadata: {{name: client}}
spec:
  nodeName: server-1
  terminationGracePeriodSeconds: 0
  containers:
  - name: client
    image: {BUSYBOX}
    command:
    - sh
    - -c
    - |
      next() {{ wget -qO- http://counter/cgi-bin/next 2>&1; }}
      until next >/dev/null; do sleep 1; done
      while sleep 0.2; do next || echo "failed at $(date +%T)"; done
"#
    ));
    served(cluster, 0);
}

/// Waits until the client has had more than `before` answers, and returns how many.
#[track_caller]
fn served(cluster: &Sandbox, before: usize) -> usize {
    let log = eventually("the client to go on", PATIENCE, || {
        let log = cluster.try_kubectl(&["logs", "client"])?;
        if log.lines().count() > before + 5 { Ok(log) } else { Err(log) }
    });
    let failures: Vec<_> = log.lines().filter(|line| line.trim().parse::<usize>().is_err()).collect();
    assert!(failures.is_empty(), "the client saw failures: {failures:#?}");
    let answers: Vec<usize> = log.lines().map(|line| line.trim().parse().unwrap()).collect();
    assert!(answers.windows(2).all(|pair| pair[0] + 1 == pair[1]), "a write was lost: {answers:?}");
    answers.len()
}

fn restart(host: &Host, flags: &[&str]) {
    host.stop();
    host.start_with(&[&["--"], flags].concat());
}

fn move_to(host: &Host, minor: &str) {
    restart(host, &["--kubernetes-version", minor]);
    assert_mentions(&host.sh("coracle status"), &[&format!("Kubernetes {minor}.")]);
}

/// Leaves coracle stopped.
#[track_caller]
fn refused(host: &Host, flags: &[&str], words: &[&str]) {
    host.stop();
    assert_mentions(&host.try_start(&[&["--"], flags].concat()).unwrap_err(), words);
}

#[track_caller]
fn await_versions(server: &Host, minor: &str, to_go: Value) {
    eventually("status to tell the versions", PATIENCE, || {
        let versions = server.status()["versions"].take();
        let found = json!([versions["cluster"], versions["serversToGo"], versions["nodesToGo"]]);
        if found == json!([minor, to_go[0], to_go[1]]) { Ok(()) } else { Err(versions.to_string()) }
    });
}

/// By what the programs say of themselves.
#[track_caller]
fn await_all_on(cluster: &Sandbox, minor: &str) {
    await_versions(&cluster.host("server-1"), minor, json!([{}, {}]));
    assert_mentions(&cluster.kubectl(&["get", "--raw", "/version"]), &[&format!("\"v{minor}.")]);
    let kubelets = cluster.field("nodes", ".items[*].status.nodeInfo.kubeletVersion");
    assert!(kubelets.split(' ').all(|version| version.starts_with(&format!("v{minor}."))), "{kubelets}");
}

fn way_back(server: &Host) -> String {
    let location = eventually("a snapshot in status", PATIENCE, || {
        server.status()["versions"]["snapshot"]["location"].as_str().map(str::to_owned).ok_or_else(String::new)
    });
    assert_mentions(&location, &["before-kubernetes-1.34-server-1-"]);
    location
}

fn snapshots_before(server: &Host) -> usize {
    server.sh("coracle snapshot list").matches("before-kubernetes").count()
}

#[test]
fn a_stateful_workload_serves_through_an_upgrade_and_a_rollback() {
    let options =
        ["--agents=1", "--server-arg=--kubernetes-version=1.33", "--agent-arg=--node-taint=born=1:PreferNoSchedule"];
    let cluster = Sandbox::up("upgrade", &options);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    await_all_on(&cluster, OLD);
    start_workload(&cluster);
    let containers = cluster.containers();

    // Too early for the agent. Without the setting neither moves, and the taint it registered with can go.
    refused(&agent, &["--kubernetes-version", NEW], &["upgrade every server first"]);
    agent.start_with(&["--"]);
    eventually("the taint to go", PATIENCE, || {
        let taints = cluster.field("node/agent-1", ".spec.taints");
        if taints.contains("born") { Err(taints) } else { Ok(()) }
    });
    restart(&server, &[]);
    await_all_on(&cluster, OLD);

    // Neither missing programs nor a snapshot that fails costs anything.
    server.sh("mkdir /run/old; cp -rs $CORACLE_COMPONENTS_DIR/. /run/old; rm /run/old/bin/kube*; touch /run/file");
    restart(&server, &["--kubernetes-version", NEW, "--components-dir=/run/old"]);
    assert_mentions(&server.sh("coracle status"), &["stays on Kubernetes 1.33", "/run/old/kubernetes-1.34"]);
    server.sh("mkdir /run/full; mount -t tmpfs -o size=4k tmpfs /run/full");
    refused(&server, &["--kubernetes-version", NEW, "--etcd-snapshot-dir=/run/full"], &["stays on Kubernetes 1.33"]);

    move_to(&server, NEW);
    await_versions(&server, NEW, json!([{}, {"agent-1": OLD}]));
    let snapshot = way_back(&server);
    assert_mentions(&server.sh("coracle status"), &["midway to Kubernetes 1.34", "agent-1 (1.33)", &snapshot]);
    assert_mentions(&server.logs(), &[&snapshot]);
    let (count, listed) = (served(&cluster, 0), snapshots_before(&server));
    restart(&agent, &[]);
    assert_mentions(&agent.sh("coracle status"), &["Kubernetes 1.33."]);
    move_to(&agent, NEW);
    await_all_on(&cluster, NEW);
    let count = served(&cluster, count);
    cluster.kubectl(&["create", "configmap", "since-the-upgrade"]);

    refused(&server, &["--kubernetes-version", OLD], &["coracle snapshot restore"]);
    server.start_with(&["--", "--etcd-snapshot-retention=1", "--etcd-snapshot-schedule-cron=@every 1s"]);
    server.await_word("Saved a snapshot of revision");
    assert_eq!((way_back(&server), snapshots_before(&server)), (snapshot.clone(), listed));

    move_to(&agent, OLD);
    server.stop();
    assert_mentions(&server.sh(&format!("coracle snapshot restore --force {snapshot}")), &["of Kubernetes 1.33"]);
    for flags in ["--cluster-cidr=10.52.0.0/16", "--cluster-dns=10.43.0.11"] {
        refused(&server, &[flags], &["this cluster was made with"]);
    }
    move_to(&server, OLD);
    await_all_on(&cluster, OLD);
    assert_mentions(&cluster.try_kubectl(&["get", "configmap/since-the-upgrade"]).unwrap_err(), &["not found"]);
    served(&cluster, served(&cluster, count));
    assert_eq!(cluster.containers(), containers);

    // The old minor still starts pods, on the same volume.
    cluster.kubectl(&["delete", "pod", "client", "counter-0"]);
    let lines = eventually("the new pod", PATIENCE, || {
        cluster.try_kubectl(&["exec", "counter-0", "--", "sh", "-c", "wc -l </data/lines"])
    });
    assert!(lines.trim().parse::<usize>().unwrap() > count);
}

#[test]
fn three_servers_on_etcd_upgrade_one_at_a_time_and_go_back() {
    let cluster = Sandbox::bare("upgrade-etcd", &["--servers=3", "--agents=1"]);
    let [first, second, third, agent] = ["server-1", "server-2", "server-3", "agent-1"].map(|name| cluster.host(name));
    first.start_with(&["--", "--kubernetes-version", OLD]);
    [&second, &third, &agent].into_iter().for_each(Host::start);
    await_all_on(&cluster, OLD);
    start_workload(&cluster);
    let containers = cluster.containers();

    move_to(&first, NEW);
    let snapshot = way_back(&first);
    move_to(&second, NEW);
    await_versions(&third, NEW, json!([{"server-3": OLD}, {"agent-1": OLD}]));
    third.stop();
    refused(&agent, &["--kubernetes-version", NEW], &["the server server-3 is on 1.33"]);
    agent.start_with(&["--"]);
    move_to(&third, NEW);
    move_to(&agent, NEW);
    await_all_on(&cluster, NEW);
    assert_eq!((way_back(&third), snapshots_before(&second)), (snapshot.clone(), 0));
    let count = served(&cluster, 0);

    move_to(&agent, OLD);
    [&third, &second, &first].into_iter().for_each(Host::stop);
    first.sh(&format!("coracle snapshot restore --force {snapshot}"));
    move_to(&first, OLD);
    for server in [&second, &third] {
        server.sh("mv /var/lib/coracle/server/db/etcd /var/lib/coracle/server/db/etcd.old");
    }
    move_to(&second, OLD);
    // Without the setting it follows the cluster back.
    third.start_with(&["--"]);
    await_all_on(&cluster, OLD);
    served(&cluster, served(&cluster, count));
    assert_eq!(cluster.containers(), containers);
}

/// A snapshot without the cluster's record is what an earlier release left.
#[test]
fn a_cluster_that_recorded_nothing_is_known_by_its_objects() {
    let cluster = Sandbox::up("upgrade-unrecorded", &["--server-arg=--cluster-init"]);
    let server = cluster.host("server-1");
    let tls = "/var/lib/coracle/server/tls/etcd";
    let etcdctl = format!(
        "$CORACLE_COMPONENTS_DIR/bin/etcdctl --endpoints https://127.0.0.1:2379 --cacert {tls}/server-ca.crt \
         --cert {tls}/client.crt --key {tls}/client.key"
    );
    assert_eq!(server.sh(&format!("{etcdctl} del /coracle/cluster")).trim(), "1");
    server.stop();
    server.sh("cd /var/lib/coracle; rm server/version.json agent/version.json server/etc/ranges");

    let cases = [
        ("--kubernetes-version=1.33", "1.34 has had this cluster's data"),
        ("--cluster-cidr=10.52.0.0/16", "the node server-1 has 10.42.0.0/24"),
        ("--service-cidr=10.53.0.0/16", "was made with 10.43.0.0/16"),
        ("--cluster-dns=10.43.0.11", "was made with 10.43.0.10"),
        ("--kube-controller-manager-arg=node-cidr-mask-size=25", "node-cidr-mask-size=24"),
    ];
    for (flag, words) in cases {
        refused(&server, &[flag], &[words]);
    }
    server.start_with(&["--"]);
    await_all_on(&cluster, NEW);
    eventually("the snapshot", PATIENCE, || holds(&server.sh("coracle status"), "/before-coracle-"));

    // Moving by hand stays possible.
    refused(&server, &["--cluster-dns=10.43.0.11"], &["delete /var/lib/coracle/server/etc/ranges"]);
    server.sh("rm /var/lib/coracle/server/etc/ranges");
    server.start();
    restart(&server, &["--cluster-dns=10.43.0.11"]);
}
