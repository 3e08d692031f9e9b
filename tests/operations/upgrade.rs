//! Settings that change at a restart, and those that must not. The drills go from one minor to another.

use serde_json::json;

use crate::harness::{PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::pair;

/// The labels and taints of agent-1 whose keys start with `t.`.
#[track_caller]
fn await_marks(cluster: &Sandbox, expected: &str) {
    eventually("the labels and taints", PATIENCE, || {
        let node = cluster.get(&["node/agent-1"]);
        let labels =
            node["metadata"]["labels"].as_object().unwrap().iter().map(|(key, value)| format!("{key}={value}"));
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let taints = taints.map(|taint| format!("{}:{}", taint["key"], taint["value"]));
        let mut marks: Vec<_> = labels
            .chain(taints)
            .filter_map(|mark| Some(mark.replace('"', "").strip_prefix("t.")?.to_owned()))
            .collect();
        marks.sort();
        if marks.join(" ") == expected { Ok(()) } else { Err(marks.join(" ")) }
    });
}

#[test]
fn changed_labels_and_taints_take_effect_and_those_of_others_stay() {
    let cluster = pair();
    let agent = cluster.host("agent-1");
    let restart = |flags: &[&str]| {
        agent.stop();
        agent.start_with(&[&["--"], flags].concat());
    };
    cluster.kubectl(&["label", "node", "agent-1", "t.admin=1"]);
    cluster.kubectl(&["taint", "node", "agent-1", "t.admin=1:NoSchedule"]);

    restart(&["--node-label=t.a=1,t.b=1", "--node-taint=t.a=1:NoSchedule,t.b=1:NoSchedule,t.admin=1:NoSchedule"]);
    await_marks(&cluster, "a:1 a=1 admin:1 admin=1 b:1 b=1");
    restart(&["--node-label=t.a=2", "--node-taint=t.a=2:NoSchedule"]);
    await_marks(&cluster, "a:2 a=2 admin:1 admin=1");

    // Naming the administrator's taint as its own did not make it the node's to remove.
    let advice = "kubectl taint node agent-1 t.admin=1:NoSchedule-";
    eventually("the warning", PATIENCE, || holds(&agent.status().to_string(), advice));
    cluster.kubectl(&advice.split(' ').skip(1).collect::<Vec<_>>());
    cluster.kubectl(&["label", "node", "agent-1", "t.admin-"]);
    restart(&[]);
    await_marks(&cluster, "");
    assert_eq!(agent.status()["warnings"], json!([]));
}

#[test]
fn a_new_cluster_is_on_the_newest_minor_and_keeps_its_ranges() {
    let cluster = pair();
    let (server, newest) = (cluster.host("server-1"), coracle_components::Minor::NEWEST);
    assert_mentions(&server.sh("coracle status"), &[&format!("the cluster is on Kubernetes {newest}")]);
    let flags =
        "--cluster-dns 10.43.0.11 --kube-controller-manager-arg node-cidr-mask-size=25 --kubernetes-version 1.34.3";
    let refusal = server.try_sh(&format!("timeout 100 coracle server {flags}")).unwrap_err();
    assert_mentions(&refusal, &["was made with 10.43.0.10", "was made with 24", "is not a minor of Kubernetes"]);
}

#[test]
fn a_minor_that_this_release_lacks_is_refused_with_the_way_forward() {
    let hosts = Sandbox::bare("minors", &[]);
    let (host, oldest) = (hosts.host("server-1"), coracle_components::Minor::OLDEST);
    let refusal = |flags: &str| host.try_sh(&format!("timeout 100 coracle server {flags}")).unwrap_err();
    assert_mentions(&refusal("--kubernetes-version 1.99"), &[&format!("this release of Coracle runs {oldest} to")]);
    let record = json!({"format": 1, "kubernetes": format!("1.{}", oldest.0 - 1), "coracle": "0.0.1"});
    host.write("/var/lib/coracle/server/version.json", record.to_string());
    assert_mentions(&refusal(""), &["no longer runs", &format!("give --kubernetes-version {oldest}")]);
}
