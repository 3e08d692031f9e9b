//! The whole way there and back, on any datastore.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::k3s::{self, DATA, K3s, OLD_KUBECONFIG, Store};
use super::objects::{self, CHART, object};
use crate::harness::{Background, Host, Outcome, PATIENCE, Sandbox, assert_mentions, eventually, holds};

const OBJECTS: usize = 2200;
const DELETED: Range<usize> = 100..200;

/// Those of k3s's objects that are to go. All others must stay.
const RETIRED: [&str; 15] = [
    "Addon kube-system/",
    "ClusterRole /k3s-cloud-controller-manager",
    "ClusterRole /local-path-provisioner-role",
    "ClusterRole /system:coredns",
    "ClusterRole /system:k3s-controller",
    "ClusterRoleBinding /k3s-cloud-controller-manager",
    "ClusterRoleBinding /system:k3s-controller",
    "ConfigMap kube-system/coredns ",
    "DaemonSet kube-system/svclb-",
    "Deployment kube-system/",
    "Pod kube-system/svclb-",
    "Service kube-system/",
    "ServiceAccount kube-system/coredns",
    "ServiceAccount kube-system/local-path-provisioner-service-account",
    "APIService /v1beta1.metrics.k8s.io",
];
/// What the controllers of a running cluster write to. It keeps its uid, and all else its every field.
const LIVING: [&str; 18] = [
    "Addon kube-system/traefik",
    "ClusterRole /admin ",
    "ClusterRole /edit ",
    "ClusterRole /view ",
    "ConfigMap kube-system/extension-apiserver-authentication",
    "CustomResourceDefinition /helmchart",
    "Deployment shop/",
    "Endpoints default/kubernetes",
    "EndpointSlice default/kubernetes",
    "HelmChart kube-system/traefik",
    "Lease kube-system/apiserver-",
    "Node /",
    "PersistentVolume /",
    "PersistentVolumeClaim shop/",
    "Secret kube-system/sh.helm.release.v1.traefik",
    "Service shop/",
    "ServiceCIDR /kubernetes",
    "ConfigMap kube-system/traefik",
];

type Objects = BTreeMap<String, Value>;

/// The API on a host, by the kubeconfig that k3s wrote.
struct Admin<'a>(&'a Host<'a>);

impl Admin<'_> {
    fn try_kubectl(&self, words: &str) -> Outcome {
        self.0.try_sh(&format!("export KUBECONFIG={OLD_KUBECONFIG} KUBECACHEDIR=/run/kubectl; kubectl {words}"))
    }

    #[track_caller]
    fn kubectl(&self, words: &str) -> String {
        self.try_kubectl(words).unwrap()
    }

    #[track_caller]
    fn await_text(&self, words: &str, text: &str) {
        eventually(words, PATIENCE, || holds(&self.try_kubectl(words)?, text));
    }

    /// Returns them as they are stored.
    fn create(&self, items: Vec<Value>) -> Vec<Value> {
        self.0.write("/run/list.json", json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        let made = self.kubectl("create --validate=false -o json -f /run/list.json");
        let made = serde_json::Deserializer::from_str(&made).into_iter::<Value>().map(Result::unwrap);
        made.flat_map(|one| one["items"].as_array().cloned().unwrap_or(vec![one])).collect()
    }

    /// Does the same to many of the bulk, far quicker than kubectl.
    fn bulk(&self, method: &str, numbers: Range<usize>) {
        let request = |number| {
            let (path, mut object) = objects::bulk(number);
            let name = if method == "POST" { String::new() } else { format!("/n{number}") };
            object["metadata"]["labels"] = json!({"by": method});
            let (form, body) = match method {
                "POST" => ("json", object),
                "PATCH" => ("merge-patch+json", json!({"metadata": object["metadata"]})),
                _ => ("json", json!({})),
            };
            format!(
                "url https://127.0.0.1:6443/{path}{name}\nrequest {method}\nheader \"content-type: application/{form}\"\n\
                 data {:?}\nfail\noutput /dev/null\ncacert server-ca.crt\ncert client-admin.crt\nkey client-admin.key\n",
                body.to_string()
            )
        };
        self.0.write("/run/requests", Vec::from_iter(numbers.map(request)).join("next\n"));
        self.0.sh(&format!("cd {DATA}/server/tls; curl -sS --fail-early --parallel --parallel-max 8 -K /run/requests"));
    }

    /// By `KIND NAMESPACE/NAME `.
    fn everything(&self) -> Objects {
        let kinds =
            "kubectl api-resources --verbs=list -o name | grep -Ev '^componentstatuses|^events\\.|metrics.k8s.io'";
        let all = self.kubectl(&format!("get -A -o json --show-managed-fields --chunk-size=0 $({kinds} | paste -sd,)"));
        let all: Value = serde_json::from_str(&all).unwrap();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let name = |it: &Value| {
            format!("{} {}/{} ", text(&it["kind"]), text(&it["metadata"]["namespace"]), text(&it["metadata"]["name"]))
        };
        all["items"].as_array().unwrap().iter().map(|object| (name(object), object.clone())).collect()
    }

    /// Of a new write.
    fn revision(&self, name: &str) -> u64 {
        let made = self.kubectl(&format!("-n bulk create configmap {name} -o jsonpath={{.metadata.resourceVersion}}"));
        made.parse().unwrap()
    }
}

pub fn take_over_and_give_back(store: Store) {
    let count = if store == Store::Etcd { "--servers=2" } else { "--servers=1" };
    // The sandbox starts nothing. The last option only has it bring etcdctl.
    let cluster = Sandbox::bare("migrate", &[count, "--agents=1", "--server-arg=--cluster-init"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let second = (store == Store::Etcd).then(|| cluster.host("server-2"));
    let servers = Vec::from_iter([&server].into_iter().chain(&second));
    let (mut k3s, admin) = (K3s::install(&server, store, &servers), Admin(&server));
    let mut member = second.as_ref().map(|host| K3s::install(host, store, &servers));
    member.iter_mut().for_each(K3s::start_store);
    k3s.start();
    fill(&k3s, &admin, &[&servers[..], &[&agent]].concat());
    let account_token = admin.kubectl("-n shop create token robot --duration 24h");
    let (revision, before) = (admin.revision("last-of-k3s"), admin.everything());
    assert!(before.len() > OBJECTS, "{}", before.len());
    assert_mentions(&server.try_sh("coracle migrate").unwrap_err(), &["stop k3s"]);
    k3s.kill();
    if let Some(member) = &mut member {
        assert_mentions(&server.try_sh("coracle migrate --dry-run").unwrap_err(), &["still runs at"]);
        member.kill();
        assert_mentions(&member.host.try_sh("coracle migrate").unwrap_err(), &["none runs Coracle yet"]);
    }

    let (whole, lasting) = (k3s.fingerprint("^$"), k3s.fingerprint(REWRITTEN));
    assert_mentions(&server.sh("coracle migrate --dry-run"), &["unquoted token", "Traefik stays", "coredns"]);
    assert_eq!(k3s.fingerprint("^$"), whole);
    server.sh("test ! -e /etc/coracle; test ! -e /var/lib/coracle");
    let mut nodes = vec![migrate(&server, "server")];
    assert!(admin.revision("first-of-coracle") > revision);
    let mut faults = differences(&before, &admin.everything());
    let review =
        format!("--kubeconfig /dev/null -s https://127.0.0.1:6443 --certificate-authority {DATA}/agent/server-ca.crt");
    let whoami = admin.kubectl(&format!("{review} --token {} auth whoami", account_token.trim()));
    assert_mentions(&whoami, &["system:serviceaccount:shop:robot"]);

    nodes.extend(second.as_ref().map(|host| migrate(host, "server")));
    let token = server.read(&format!("{DATA}/server/token"));
    k3s::install_node(
        &agent,
        "agent",
        &format!("K3S_TOKEN='{}'\nK3S_URL='https://{}:6443'\n", token.trim(), server.address()),
    );
    agent.write(&format!("{DATA}/agent/server-ca.crt"), server.read(&format!("{DATA}/agent/server-ca.crt")));
    nodes.push(migrate(&agent, "agent"));
    admin.await_text("get nodes -l from=unit -o name", "agent-1");
    packaged_components_have_given_way(&admin, &agent);
    let now = k3s.fingerprint(REWRITTEN);
    let changed =
        lasting.lines().filter(|line| !now.contains(line)).chain(now.lines().filter(|line| !lasting.contains(line)));
    faults.extend(changed.map(|line| format!("k3s's data has changed: {line}")));
    faults.iter().take(12).for_each(|fault| eprintln!("{fault}"));

    if second.is_some() {
        // The writes below show that the refusal has stopped nothing.
        assert_mentions(&server.try_sh("coracle migrate --undo").unwrap_err(), &["undo the other servers first"]);
    }
    admin.bulk("POST", OBJECTS..OBJECTS + 20);
    admin.bulk("PATCH", 300..320);
    admin.bulk("DELETE", 400..420);
    let (revision, newer) = (admin.revision("last-of-coracle"), admin.everything());
    for host in [&agent].into_iter().chain(&second) {
        host.sh("coracle migrate --undo");
    }
    server.sh("coracle migrate --undo");
    nodes.iter_mut().for_each(|node| _ = node.wait());
    k3s.start();
    assert!(admin.revision("k3s-again") > revision);
    k3s_has_it_all(&k3s, &admin, &newer);
    if let Some(second) = &second {
        second.sh(&format!("cd {DATA}/server/db; test ! -e etcd; test -e etcd-before-undo-1/member"));
        let members = k3s.etcdctl("member list").unwrap();
        assert_eq!(members.lines().count(), 1, "{members}");
        assert_mentions(
            &members,
            &[&server.read(&format!("{DATA}/server/db/etcd/name")), &format!("{}:2380", server.address())],
        );
    }
    k3s.kill();
    assert!(faults.is_empty(), "{} things differ, of which the first are shown above", faults.len());
}

/// The admin kubeconfig stays in its place, volumes are in use, and the unit gets a guard.
const REWRITTEN: &str = "k3s/k3s.yaml|k3s/storage/|service.d/";

fn fill(k3s: &K3s, admin: &Admin, nodes: &[&Host]) {
    let server = k3s.host;
    k3s.seal_bootstrap_data();
    let kinds = [("k3s.cattle.io", "Addon"), ("helm.cattle.io", "HelmChart"), ("example.test", "Widget")];
    let namespaces = ["bulk", "shop"].map(|name| object("v1", "Namespace", name, json!({})));
    admin.create(kinds.map(|(group, kind)| objects::definition(group, kind)).into_iter().chain(namespaces).collect());
    admin.kubectl("wait crd --all --for condition=Established --timeout 180s");
    server.sh(&format!(
        "cd /run; mkdir -p traefik/templates {DATA}/server/static/charts
         echo '{{apiVersion: v2, name: traefik, version: 34.2.1+up34.2.0}}' >traefik/Chart.yaml
         printf 'apiVersion: v1\\nkind: ConfigMap\\nmetadata:\\n  name: traefik\\n' >traefik/templates/all.yaml
         tar czf {DATA}/server/static/charts/{CHART} traefik
         HOME=/run helm --kubeconfig {OLD_KUBECONFIG} -n kube-system install --server-side=false traefik ./traefik"
    ));

    let mut all = objects::shop();
    for (number, node) in nodes.iter().enumerate() {
        all.extend([
            objects::node(node.name(), number, &node.address().to_string()),
            k3s.node_password_secret(node.name()),
        ]);
    }
    // First, while the DNS address is free.
    for (file, objects) in objects::manifests() {
        let text: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
        server.write(&format!("{DATA}/server/manifests/{file}"), text);
        all.splice(..0, objects::applied(file, objects));
    }
    let mut dependents = Vec::new();
    for made in admin.create(all) {
        if made["kind"] == "DaemonSet" {
            dependents.push(objects::pod_of(&made, server.name()));
        } else if made["kind"] == "PersistentVolumeClaim" {
            let path = objects::volume_path(made["metadata"]["name"].as_str().unwrap());
            server.write(&format!("{path}/index.html"), "written under k3s");
            dependents.push(objects::volume(&made, server.name()));
        }
    }
    admin.create(dependents);
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": server.address()}]}}});
    admin.kubectl(&format!("-n shop patch service data --subresource status --type merge -p '{status}'"));

    admin.bulk("POST", 0..OBJECTS - 200);
    admin.bulk("DELETE", DELETED.start..DELETED.end + 50);
    admin.bulk("POST", DELETED.end..DELETED.end + 50);
    admin.bulk("PATCH", 0..DELETED.start);
    admin.bulk("POST", OBJECTS - 200..OBJECTS);
    assert_mentions(&k3s.etcdctl("get /registry/secrets/bulk/n1").unwrap(), &["k8s:enc:aescbc:v1:aescbckey"]);
}

/// Returns once the node is ready.
fn migrate(host: &Host, role: &str) -> Background {
    assert_mentions(&host.sh("coracle migrate"), &["Migrated"]);
    let node = host.spawn(&["coracle", role]);
    eventually("the migrated node", PATIENCE, || host.try_sh("coracle status").map_err(|said| said + &node.output()));
    node
}

fn differences(before: &Objects, after: &Objects) -> Vec<String> {
    let mut faults = Vec::new();
    for (name, old) in before {
        let (is_among, new) = (|list: &[&str]| list.iter().any(|start| name.starts_with(start)), after.get(name));
        let of_retired = old["spec"]["parentRef"]["namespace"] == "kube-system";
        let is_sound = match is_among(&LIVING) {
            true => new.is_some_and(|new| new["metadata"]["uid"] == old["metadata"]["uid"]),
            false => is_among(&RETIRED) || of_retired || new == Some(old),
        };
        faults.extend((!is_sound).then(|| format!("{name}\n  was {old}\n  is  {}", new.unwrap_or(&Value::Null))));
    }
    faults.extend(after.keys().filter(|name| is_bulk(name) && !before.contains_key(*name)).cloned());
    faults
}

fn is_bulk(name: &str) -> bool {
    name.contains(" bulk/n")
}

fn packaged_components_have_given_way(admin: &Admin, agent: &Host) {
    let server = admin.0;
    eventually("k3s's components to go", PATIENCE, || {
        let left =
            admin.try_kubectl("-n kube-system get deployments,daemonsets,pods,addons,clusterrolebindings -o name")?;
        let left =
            Vec::from_iter(left.lines().filter(|it| !it.starts_with("clusterrolebinding") || it.contains("k3s-")));
        if left == ["addon.k3s.cattle.io/traefik"] { Ok(()) } else { Err(left.join(" ")) }
    });
    assert_eq!(agent.await_page(&format!("http://{}/", server.address())), "written under k3s");
    admin.await_text("-n shop get service data -o jsonpath={.status}", &format!("\"{}\"", server.address()));
    admin.await_text(
        "-n shop exec deployment/shop -- nslookup -type=a kubernetes.default.svc.cluster.local 10.43.0.10",
        "10.43.0.1\n",
    );
    admin.await_text("get apiservice v1beta1.metrics.k8s.io", "kube-system/coracle-metrics   True");

    admin.await_text("-n kube-system get helmchart traefik -o jsonpath={.status}", "revision 2 is deployed");
    assert_eq!(admin.kubectl("get ingressclasses -o name"), "");
    admin.await_text("get pv pvc-data -o jsonpath={.metadata.finalizers}", "coracle.io/local-volume");
    admin.kubectl("-n shop delete service/spare pvc/spare --timeout 180s");
    let gone = format!("test ! -e {}", objects::volume_path("spare"));
    eventually("the volume's directory to go", PATIENCE, || server.try_sh(&gone));
}

fn k3s_has_it_all(k3s: &K3s, admin: &Admin, newer: &Objects) {
    let back = admin.everything();
    let of_bulk = |all: &Objects| {
        let mut bulk: Objects = all.clone().into_iter().filter(|(name, _)| is_bulk(name)).collect();
        // kine numbers what is written back to it.
        bulk.values_mut().for_each(|object| object["metadata"]["resourceVersion"] = Value::Null);
        bulk
    };
    let (wanted, found) = (of_bulk(newer), of_bulk(&back));
    assert_eq!(wanted.len(), OBJECTS - DELETED.len());
    assert!(
        wanted == found,
        "{:?}",
        wanted.keys().chain(found.keys()).find(|name| wanted.get(*name) != found.get(*name))
    );
    assert_eq!(
        back["ConfigMap kube-system/traefik "]["metadata"]["uid"],
        newer["ConfigMap kube-system/traefik "]["metadata"]["uid"]
    );
    for event in ["n4".to_owned(), format!("n{}", OBJECTS + 4)] {
        assert_mentions(&k3s.etcdctl(&format!("get -w json /registry/events/bulk/{event}")).unwrap(), &["\"lease\":"]);
    }

    let volume = &back["PersistentVolume /pvc-data "];
    assert_eq!(volume["metadata"]["finalizers"], json!(["kubernetes.io/pv-protection"]));
    assert_eq!(volume["spec"], newer["PersistentVolume /pvc-data "]["spec"]);
    let ours =
        back.keys().find(|name| name.starts_with("EndpointSlice kube-system/") || name.contains("/coracle-metrics "));
    assert_eq!(ours, None);
    // Nothing of Coracle's has the names or the address that k3s's manifests need.
    let mut wanted = Vec::new();
    for (file, objects) in objects::manifests() {
        k3s.host.sh(&format!("test -s {DATA}/server/manifests/{file}"));
        wanted.extend(objects.into_iter().filter(|_| file.starts_with("coredns") || file.starts_with("metrics")));
    }
    admin.create(wanted);
}
