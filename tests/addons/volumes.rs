//! Local volumes.

use serde_json::{Value, json};

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::{disturb, world};

const STORAGE: &str = "/var/lib/coracle/storage";
const AGENT: &str = "/var/lib/coracle/agent";

/// A test's namespace.
struct Space<'a>(&'a Sandbox, &'static str);

impl<'a> Space<'a> {
    fn new(cluster: &'a Sandbox, name: &'static str) -> Self {
        cluster.kubectl(&["create", "namespace", name]);
        Self(cluster, name)
    }

    #[track_caller]
    fn kubectl(&self, words: &str) -> String {
        self.0.kubectl(&["-n", self.1].into_iter().chain(words.split(' ')).collect::<Vec<_>>())
    }

    /// `node` stands in for the scheduler's choice, which saves a pod.
    fn claim(&self, name: &str, node: Option<&str>, mut spec: Value) -> Value {
        spec["resources"] = json!({"requests": {"storage": "1Gi"}});
        spec.as_object_mut().unwrap().entry("accessModes").or_insert(json!(["ReadWriteOnce"]));
        let annotations = node.map(|node| json!({"volume.kubernetes.io/selected-node": node}));
        let metadata = json!({"namespace": self.1, "name": name, "annotations": annotations});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
    }

    /// Unprivileged. It adds a line to `/data/log` at each start.
    fn pod(&self, claim: &str, hostname: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": self.1, "name": claim}, "spec": {
            "nodeSelector": {"kubernetes.io/hostname": hostname},
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "securityContext": {"runAsUser": 1000},
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
            "containers": [{
                "name": "main", "image": BUSYBOX, "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                "command": ["sh", "-ec", "echo started >>/data/log; sync /data/log /data; exec sleep 86400"],
            }],
        }})
    }

    #[track_caller]
    fn apply(&self, items: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        // A new namespace takes pods only once it has its service account.
        eventually("the objects to be taken", PATIENCE, || self.0.try_apply(&list));
    }

    /// The claim's volume, once it is bound.
    #[track_caller]
    fn volume(&self, claim: &str) -> Volume {
        self.kubectl(&format!("wait pvc/{claim} --for=jsonpath={{.status.phase}}=Bound --timeout=180s"));
        let name = self.kubectl(&format!("get pvc/{claim} -o jsonpath={{.spec.volumeName}}"));
        let spec = self.0.get(&["pv", &name])["spec"].take();
        let path = spec["local"]["path"].as_str().or(spec["hostPath"]["path"].as_str()).unwrap().to_owned();
        Volume { name, path, spec }
    }

    #[track_caller]
    fn await_events(&self, texts: &[&str]) {
        await_events(self.0, &["-n", self.1], texts);
    }
}

struct Volume {
    name: String,
    path: String,
    spec: Value,
}

#[track_caller]
fn await_events(cluster: &Sandbox, scope: &[&str], texts: &[&str]) {
    eventually("Events", PATIENCE, || {
        let events = cluster.kubectl(&[&["get", "events", "-o", "jsonpath={.items[*].message}"], scope].concat());
        texts.iter().try_for_each(|text| holds(&events, text))
    });
}

#[track_caller]
fn await_gone(cluster: &Sandbox, object: &str) {
    eventually(&format!("{object} to go"), PATIENCE, || {
        let found = cluster.try_kubectl(&["get", object, "--ignore-not-found", "-o", "yaml"])?;
        if found.is_empty() { Ok(()) } else { Err(found) }
    });
}

#[track_caller]
fn await_starts(host: &Host<'_>, volume: &Volume, count: usize) {
    let log = || host.try_run(&["cat", &format!("{}/log", volume.path)]);
    eventually("the pod to write", PATIENCE, || holds(&log()?.replace('\n', ""), &"started".repeat(count)));
}

fn class(name: &str, mut class: Value) -> Value {
    class["apiVersion"] = json!("storage.k8s.io/v1");
    class["kind"] = json!("StorageClass");
    class["metadata"]["name"] = json!(name);
    class["provisioner"] = json!("rancher.io/local-path");
    class.as_object_mut().unwrap().entry("volumeBindingMode").or_insert(json!("WaitForFirstConsumer"));
    class
}

/// A volume as k3s's provisioner made it, whose claim has gone.
fn left_by_k3s(name: &str, node: &str, path: &str) -> Value {
    let host = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    json!({
        "apiVersion": "v1", "kind": "PersistentVolume",
        "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": "rancher.io/local-path"}},
        "spec": {
            "storageClassName": "local-path", "persistentVolumeReclaimPolicy": "Delete",
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": "default", "name": "gone", "uid": "00000000-0000-0000-0000-000000000000"},
            "hostPath": {"path": path, "type": "DirectoryOrCreate"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [host]}]}},
        },
    })
}

fn give_up(cluster: &Sandbox, volume: &str) {
    cluster.kubectl(&["patch", "pv", volume, "-p", r#"{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}"#]);
    cluster.kubectl(&["delete", "pv", volume, "--timeout=180s"]);
}

#[test]
fn a_claim_gets_a_directory_that_outlives_its_pod_and_goes_with_the_claim() {
    let cluster = world();
    let (space, node) = (Space::new(&cluster, "volumes-life"), cluster.host("agent-1"));
    space.apply(&[space.claim("data", None, json!({})), space.pod("data", "agent-1")]);
    let volume = space.volume("data");
    assert_eq!(volume.spec["local"]["path"], format!("{STORAGE}/{}_volumes-life_data", volume.name));
    assert_eq!(node.run(&["stat", "-c", "%a", STORAGE, &volume.path]).trim(), "700\n777");
    await_starts(&node, &volume, 1);
    space.kubectl("delete pod data");
    space.apply(&[space.pod("data", "agent-1")]);
    await_starts(&node, &volume, 2);

    node.sh(&format!("mkdir /var/lib/linked; touch /var/lib/linked/file; ln -s /var/lib/linked {}/link", volume.path));
    // The volume goes first here, and must still take its directory along.
    space.kubectl(&format!("delete pv/{} pod/data pvc/data --wait=false", volume.name));
    await_gone(&cluster, &format!("pv/{}", volume.name));
    node.sh(&format!("test ! -e {}; test -e /var/lib/linked/file", volume.path));
}

#[test]
fn another_class_retains_its_host_paths_and_what_cannot_be_done_is_an_event() {
    let cluster = world();
    let (space, node) = (Space::new(&cluster, "volumes-classes"), Some("agent-2"));
    let pattern = json!({"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}", "nodePath": STORAGE});
    space.apply(&[
        class("volumes-kept", json!({"reclaimPolicy": "Retain", "parameters": pattern})),
        class("volumes-at-once", json!({"volumeBindingMode": "Immediate"})),
        space.claim("kept", None, json!({"storageClassName": "volumes-kept"})),
        space.pod("kept", "agent-2"),
        space.claim("at-once", None, json!({"storageClassName": "volumes-at-once"})),
        space.claim("many", node, json!({"accessModes": ["ReadWriteMany"]})),
        space.claim("block", node, json!({"volumeMode": "Block"})),
        space.claim("picky", node, json!({"selector": {"matchLabels": {"a": "b"}}})),
        space.claim("copy", node, json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "kept"}})),
    ]);
    space.await_events(&["Immediate", "be ReadWriteMany", "be Block", "claim's selector", "claim's dataSource"]);
    let (volume, node) = (space.volume("kept"), cluster.host("agent-2"));
    assert_eq!(volume.spec["hostPath"]["path"], format!("{STORAGE}/volumes-classes/kept"));
    await_starts(&node, &volume, 1);

    space.kubectl("delete pod,pvc --all");
    space.kubectl(&format!("wait pv/{} --for=jsonpath={{.status.phase}}=Released --timeout=180s", volume.name));
    space.kubectl(&format!("delete pv/{} sc/volumes-kept sc/volumes-at-once --timeout=180s", volume.name));
    node.run(&["test", "-s", &format!("{}/log", volume.path)]);
}

#[test]
fn the_volumes_of_k3s_are_removed_but_nothing_outside_the_storage_directory() {
    let cluster = world();
    let (node, old) = (cluster.host("agent-1"), format!("{STORAGE}/pvc-old_default_gone"));
    node.sh(&format!("mkdir -p {old}/sub /var/lib/pvc-astray/sub"));
    for (name, path) in [("pvc-old", old.as_str()), ("pvc-astray", "/var/lib/pvc-astray"), ("storage", STORAGE)] {
        cluster.apply(&left_by_k3s(name, "agent-1", path).to_string());
    }
    await_gone(&cluster, "pv/pvc-old");
    await_events(&cluster, &[], &["pvc-astray: it is outside the storage", "storage: that is no directory inside"]);
    give_up(&cluster, "storage");
    node.sh(&format!("test ! -e {old}; test -d {STORAGE}; rmdir /var/lib/pvc-astray/sub /var/lib/pvc-astray"));
    await_gone(&cluster, "pv/pvc-astray");
}

#[test]
fn a_volume_that_comes_back_released_keeps_the_data_of_a_later_claim() {
    let cluster = world();
    let (space, node) = (Space::new(&cluster, "volumes-restored"), cluster.host("agent-1"));
    let path = format!("{STORAGE}/pvc-rescued_default_gone");
    node.write(&format!("{path}/file"), "kept");
    let in_snapshot = left_by_k3s("pvc-rescued", "agent-1", &path);
    let mut rescued = in_snapshot.clone();
    rescued["spec"]["claimRef"] = Value::Null;
    rescued["spec"]["persistentVolumeReclaimPolicy"] = json!("Retain");
    rescued["spec"]["storageClassName"] = json!("volumes-none");
    space.apply(&[rescued, space.claim("later", None, json!({"storageClassName": "volumes-none"}))]);
    eventually("the node to know", PATIENCE, || {
        holds(&node.try_run(&["cat", &format!("{AGENT}/volumes.json")])?, &path)
    });

    space.kubectl("delete pvc/later pv/pvc-rescued --timeout=180s");
    space.apply(&[in_snapshot]);
    await_events(&cluster, &[], &["pvc-rescued_default_gone: another claim has used it"]);
    give_up(&cluster, "pvc-rescued");
    assert_eq!(node.read(&format!("{path}/file")), "kept");
}

#[test]
fn no_credential_of_a_node_writes_a_volume_or_gets_another_nodes_work() {
    let cluster = world();
    let (owner, other) = (cluster.host("agent-2"), cluster.host("agent-1"));
    // Its node refuses to remove it, so the job stays.
    owner.sh("mkdir /var/lib/pvc-standing");
    cluster.apply(&left_by_k3s("pvc-standing", "agent-2", "/var/lib/pvc-standing").to_string());
    let server = cluster.host("server-1").address();
    let ask = |host: &Host<'_>, credential: &str, path: &str, options: &str| {
        host.sh(&format!(
            "cd {AGENT}; curl -sS -w ' %{{http_code}}' --cacert server-ca.crt --cert client-{credential}.crt \
             --key client-{credential}.key {options} https://{server}:6443{path}"
        ))
    };
    let desk = "/v1-coracle/node/volumes";
    let job = eventually("the job", PATIENCE, || {
        let work = ask(&owner, "kubelet", desk, "");
        let work: Value = serde_json::from_str(work.trim().trim_end_matches(" 200")).map_err(|_| work.clone())?;
        let job = work["jobs"].as_array().unwrap().iter().find(|job| job["volume"] == "pvc-standing");
        job.cloned().ok_or(work.to_string())
    });
    let others = ask(&other, "kubelet", desk, "");
    assert!(others.trim().ends_with(" 200") && !others.contains("pvc-standing"), "{others}");
    let report = |job: &Value, progress: &str| format!("-d '{}'", json!({"job": job, "progress": progress}));
    for progress in ["ready", "done"] {
        assert_mentions(&ask(&other, "kubelet", desk, &report(&job, progress)), &["no such job", " 422"]);
    }
    let mut altered = job.clone();
    altered["step"] = json!("make");
    assert_mentions(&ask(&owner, "kubelet", desk, &report(&altered, "done")), &["no such job", " 422"]);

    let (all, one) = ("/api/v1/persistentvolumes", "/api/v1/persistentvolumes/pvc-standing");
    for credential in ["kubelet", "kube-proxy", "k3s-controller"] {
        for (method, path) in [("POST", all), ("PUT", one), ("PATCH", one), ("DELETE", one)] {
            assert_mentions(&ask(&owner, credential, path, &format!("-X {method}")), &["Forbidden", " 403"]);
        }
    }
    for credential in ["kube-proxy", "k3s-controller"] {
        assert_mentions(&ask(&owner, credential, desk, ""), &[" 403"]);
    }
    assert_eq!(cluster.field("pv/pvc-standing", ".metadata.deletionTimestamp"), "");
    give_up(&cluster, "pvc-standing");
}

#[test]
fn data_survives_its_nodes_restart_and_work_waits_for_the_node() {
    let cluster = disturb();
    let (space, node) = (Space::new(&cluster, "volumes-down"), cluster.host("agent-2"));
    let label = |name: &str| space.kubectl(&format!("label node agent-2 --overwrite kubernetes.io/hostname={name}"));
    let configure = |data: Value| {
        let patch = json!({"data": data}).to_string();
        cluster.kubectl(&["patch", "-n", "kube-system", "configmap", "local-path-config", "-p", &patch]);
    };
    let usual = cluster.get(&["-n", "kube-system", "configmap", "local-path-config"])["data"]["config.json"].take();
    let moved = json!({"nodePathMap": [{"node": "agent-2", "paths": ["/var/lib/disk"]}]}).to_string();
    configure(json!({"config.json": moved, "teardown": "tar cf /old.tar $VOL_DIR"}));
    await_events(&cluster, &["-n", "kube-system"], &["the script teardown cannot be run"]);
    label("alias");
    let plain = |name| space.claim(name, Some("agent-2"), json!({}));
    space.apply(&[space.claim("data", None, json!({})), space.pod("data", "alias"), plain("doomed")]);
    let (data, doomed) = (space.volume("data"), space.volume("doomed"));
    await_starts(&node, &data, 1);
    assert!(data.path.starts_with("/var/lib/disk/"), "{}", data.path);
    space.kubectl("delete pod data");
    label("agent-2");
    configure(json!({"config.json": usual, "teardown": null}));
    space.apply(&[space.claim("lasting", None, json!({})), space.pod("lasting", "agent-2")]);
    let lasting = space.volume("lasting");
    await_starts(&node, &lasting, 1);

    node.kill();
    space.kubectl("delete pvc doomed data");
    space.apply(&[plain("early"), plain("fickle")]);
    space.await_events(&["_volumes-down_early", "_volumes-down_fickle", "waiting for node agent-2"]);
    await_events(&cluster, &[], &[&format!("to remove {}", doomed.path)]);
    let fickle = format!("pvc-{}", space.kubectl("get pvc/fickle -o jsonpath={.metadata.uid}"));
    space.kubectl("delete pvc fickle");

    node.start();
    await_starts(&node, &lasting, 2);
    node.run(&["test", "-d", &space.volume("early").path]);
    [&doomed.name, &data.name, &fickle].iter().for_each(|name| await_gone(&cluster, &format!("pv/{name}")));
    node.sh(&format!("rmdir /var/lib/disk; test ! -e {STORAGE}/{fickle}_volumes-down_fickle"));
    space.kubectl("delete pod,pvc --all --wait=false");
}

pub fn before_off(cluster: &Sandbox) {
    // No wait: a server is not ready without it.
    let mark = r".metadata.annotations.storageclass\.kubernetes\.io/is-default-class";
    assert_eq!(cluster.field("sc/local-path", mark), "true");
    let space = Space::new(cluster, "volumes");
    space.apply(&[space.claim("data", Some("server-1"), json!({}))]);
    let volume = space.volume("data");
    assert_eq!(volume.path, format!("/var/lib/disk/{}_volumes_data", volume.name));
    cluster.host("server-1").sh(&format!("printf kept >{}/file", volume.path));

    let default = json!({"metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}});
    space.apply(&[class("volumes-own", default)]);
    eventually("the class to give way", PATIENCE, || {
        if cluster.field("sc/local-path", mark).is_empty() { Ok(()) } else { Err("it is the default".into()) }
    });
}

pub fn after_off(cluster: &Sandbox) {
    let (space, server) = (Space(cluster, "volumes"), cluster.host("server-1"));
    await_gone(cluster, "sc/local-path");
    let volume = space.volume("data");
    eventually("our finalizer to go", PATIENCE, || {
        holds(
            &cluster.field(&format!("pv/{}", volume.name), ".metadata.finalizers"),
            r#"["kubernetes.io/pv-protection"]"#,
        )
    });
    // As the user's own provisioner of that name would find things, and do.
    space.apply(&[space.claim("theirs", Some("server-1"), json!({"storageClassName": "volumes-own"}))]);
    space.await_events(&["external provisioner"]);
    space.kubectl("delete pvc data");
    space.kubectl(&format!("delete pv {} --timeout=180s", volume.name));
    assert_eq!(server.read(&format!("{}/file", volume.path)), "kept");
    assert_eq!(space.kubectl("get pv -o name"), "");
}

pub fn before_loss(cluster: &Sandbox) {
    let space = Space::new(cluster, "volumes");
    space.apply(&[space.claim("before", Some("server-2"), json!({}))]);
    space.volume("before");
}

pub fn after_loss(cluster: &Sandbox) {
    let space = Space(cluster, "volumes");
    space.apply(&[space.claim("after", Some("server-3"), json!({}))]);
    cluster.host("server-3").run(&["test", "-d", &space.volume("after").path]);
    let before = space.volume("before");
    space.kubectl("delete pvc before");
    await_gone(cluster, &format!("pv/{}", before.name));
    cluster.host("server-2").run(&["test", "!", "-e", &before.path]);
}
