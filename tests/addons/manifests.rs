//! The manifests directory and the static files.

use serde_json::Value;

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::world;

const DIRECTORY: &str = "/var/lib/coracle/server/manifests";

fn put(server: &Host<'_>, name: &str, content: impl AsRef<[u8]>) {
    server.write(&format!("{DIRECTORY}/{name}"), content);
}

fn within(server: &Host<'_>, script: &str) -> String {
    server.sh(&format!("cd {DIRECTORY} && {script}"))
}

fn namespace(name: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}\n")
}

fn maps(namespace: &str, names: &str) -> String {
    let map =
        |name| format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}, namespace: {namespace}}}\n");
    names.split(' ').map(map).collect()
}

/// Each ConfigMap as `name=addon`.
fn owners(cluster: &Sandbox, namespace: &str) -> Result<String, String> {
    let path = r"{range .items[*]}{.metadata.name}={.metadata.annotations.objectset\.rio\.cattle\.io/owner-name} {end}";
    let output = format!("-ojsonpath={path}");
    let listed =
        cluster.try_kubectl(&["get", "configmaps", "-n", namespace, "-lobjectset.rio.cattle.io/hash", &output])?;
    Ok(listed.trim().to_owned())
}

#[track_caller]
fn await_owners(cluster: &Sandbox, namespace: &str, expected: &str) {
    eventually(expected, PATIENCE, || {
        owners(cluster, namespace).and_then(|now| if now == expected { Ok(()) } else { Err(now) })
    });
}

#[track_caller]
fn await_event(cluster: &Sandbox, addon: &str, text: &str) -> String {
    let selector = format!("--field-selector=involvedObject.kind=Addon,involvedObject.name={addon}");
    eventually(text, PATIENCE, || {
        let events = cluster.try_kubectl(&["get", "events", "-n", "kube-system", &selector])?;
        holds(&events, text).map(|()| events)
    })
}

#[track_caller]
fn await_addon(cluster: &Sandbox, server: &Host<'_>, name: &str) -> Value {
    let checksum = &within(server, &format!("sha256sum {name}.yaml"))[..64];
    eventually(&format!("the Addon {name}"), PATIENCE, || {
        let addon = cluster.try_kubectl(&["get", "addon", "-n", "kube-system", name, "-ojson"])?;
        let addon: Value = serde_json::from_str(&addon).unwrap();
        if addon["spec"]["checksum"] == checksum { Ok(addon) } else { Err(addon.to_string()) }
    })
}

const CRD: &str = "---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.manifests.test}
spec:
  group: manifests.test
  scope: Namespaced
  names: {kind: Gadget, plural: gadgets}
  versions:
  - &first
    name: v1
    served: yes
    storage: yes
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: yes}}
  - {<<: *first, name: v2, storage: no}
";

#[test]
fn files_are_applied_in_the_order_of_need_and_what_leaves_them_is_pruned() {
    let (cluster, ns) = (world(), "manifests-order");
    let server = cluster.host("server-1");
    let gadget = |version: &str, name: &str, spec: &str| {
        let metadata = format!("{{name: {name}, namespace: {ns}}}");
        format!("---\napiVersion: manifests.test/{version}\nkind: Gadget\nmetadata: {metadata}\nspec: {spec}\n")
    };
    let secret = |data: &str| {
        format!("---\n{{apiVersion: v1, kind: Secret, metadata: {{name: s, namespace: {ns}}}, stringData: {data}}}\n")
    };
    // Its namespace comes with a later file. It is saved as PowerShell would.
    let early = format!("\u{feff}{}", maps(ns, "early")).replace('\n', "\r\n");
    put(&server, "order/new/early.yml", early.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let basis = format!("{CRD}{}", namespace(ns));
    let gadgets = gadget("v1", "kept", "{mode: 0644, old: 1}") + &gadget("v1", "dropped", "{}");
    put(&server, "order.yaml", gadgets + &maps(ns, "dropped moved") + &secret("{a: a, b: b}") + &basis);

    let addon = await_addon(&cluster, &server, "order");
    assert_eq!(addon["spec"]["source"], format!("{DIRECTORY}/order.yaml"));
    let kinds =
        |addon: &Value| addon["metadata"]["annotations"]["addon.k3s.cattle.io/gvks"].as_str().unwrap().to_owned();
    assert_mentions(&kinds(&addon), &["/v1, Kind=ConfigMap;", "manifests.test/v1, Kind=Gadget"]);
    await_owners(&cluster, ns, "dropped=order early=early moved=order");
    let before = cluster.get(&["-n", ns, "gadget/kept", "configmap/moved"]);
    assert_eq!(before["items"][0]["spec"]["mode"], 420);

    within(&server, "rm -r order");
    // The object is in both files for a moment, and the one that it leaves is applied last.
    put(&server, "order-next.yaml", maps(ns, "moved"));
    await_owners(&cluster, ns, "dropped=order early=early moved=order-next");
    put(
        &server,
        "order.yaml",
        gadget("v1", "dropped", "{}") + &maps(ns, "moved") + &gadget("v1", "kept", "{}") + &basis,
    );
    await_owners(&cluster, ns, "dropped=order early=early moved=order");
    put(&server, "order.yaml", gadget("v2", "kept", "{mode: 1}") + &secret("{a: a}") + &basis);
    await_owners(&cluster, ns, "early=early moved=order-next");

    let after = cluster.get(&["-n", ns, "gadget/kept", "configmap/moved", "secret/s"]);
    for index in 0..2 {
        assert_eq!(after["items"][index]["metadata"]["uid"], before["items"][index]["metadata"]["uid"]);
    }
    assert_eq!(after["items"][0]["spec"].to_string(), r#"{"mode":1}"#);
    assert_eq!(after["items"][2]["data"].to_string(), r#"{"a":"YQ=="}"#);
    assert_eq!(cluster.kubectl(&["get", "gadgets", "-n", ns, "-oname"]).trim(), "gadget.manifests.test/kept");
    assert!(!kinds(&await_addon(&cluster, &server, "order")).contains("ConfigMap"));
}

#[test]
fn a_bad_or_half_written_file_is_reported_and_prunes_nothing() {
    let (cluster, ns) = (world(), "manifests-bad");
    let server = cluster.host("server-1");
    put(&server, "bad-home.yaml", namespace(ns));
    for name in ["broken", "control", "emptied", "refused", "skipped", "slow"] {
        put(&server, &format!("bad/{name}.yaml"), maps(ns, name));
    }
    put(&server, "bad/twin.a.yaml", maps(ns, "twin-a"));
    put(&server, "bad/twin.b.yaml", maps(ns, "twin-b"));
    let rest = "emptied=emptied refused=refused skipped=skipped slow=slow twin-a=twin twin-b=twin";
    await_owners(&cluster, ns, &format!("broken=broken control=control {rest}"));

    put(&server, "bad/broken.yaml", maps(ns, "other") + "data:\n\ta: b\n");
    within(&server, ": >bad/emptied.yaml && touch bad/skipped.yaml.skip");
    put(&server, "bad/skipped.yaml", maps(ns, "other"));
    let secret =
        format!("{{apiVersion: v1, kind: Secret, metadata: {{name: s, namespace: {ns}}}, immutable: hunter2}}");
    put(&server, "bad/refused.yaml", secret);
    let script = format!("exec >{DIRECTORY}/bad/slow.yaml; printf %s \"$0\"; until [ -e $1 ]; do sleep 0.2; done");
    let (first_half, signal) = (maps(ns, "whole"), "/run/manifests-slow");
    let mut writer = server.spawn(&["sh", "-c", &script, &first_half, signal]);
    eventually("the first half", PATIENCE, || server.try_sh(&format!("grep whole {DIRECTORY}/bad/slow.yaml")));
    // It changes last, so when its object goes, the others' would have.
    put(&server, "bad/control.yaml", "{apiVersion: v1, kind: List, items: []}");
    await_owners(&cluster, ns, &format!("broken=broken {rest}"));

    await_event(&cluster, "broken", "bad/broken.yaml: line 6: this line is indented with a tab");
    await_event(&cluster, "emptied", "it is empty");
    await_event(&cluster, "slow", "open for writing");
    await_event(&cluster, "twin", "twin.a.yaml has the same name");
    let events = await_event(&cluster, "refused", "line 1: Secret s: the API refused it");
    let status = server.status().to_string();
    assert_mentions(&status, &["bad/broken.yaml: line 6"]);
    assert!(!format!("{events}{status}{}", server.logs()).contains("hunter2"));
    assert_eq!(owners(&cluster, ns), Ok(format!("broken=broken {rest}")));

    server.run(&["touch", signal]);
    writer.wait();
    eventually("the closed file", PATIENCE, || holds(&owners(&cluster, ns)?, "whole=slow"));
    within(&server, "rm -r bad");
    eventually("the warnings to go", PATIENCE, || match server.status().to_string() {
        status if status.contains("manifests/bad/") => Err(status),
        _ => Ok(()),
    });
}

#[test]
fn a_file_prunes_what_k3s_applied_from_it_but_no_namespace_that_is_in_use() {
    let (cluster, ns) = (world(), "manifests-k3s");
    let server = cluster.host("server-1");
    put(&server, "k3s-home.yaml", namespace(ns));
    await_addon(&cluster, &server, "k3s-home");
    let hash = &server.sh("printf 'k3s.cattle.io/v1, Kind=Addon%s%s' inherited kube-system | sha1sum")[..40];
    let labelled = |name: &str, labels: &str| {
        format!(
            "---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n  namespace: {ns}\n  \
             labels: {{objectset.rio.cattle.io/hash: '{hash}', {labels}}}\n  \
             annotations: {{objectset.rio.cattle.io/owner-name: inherited}}\n"
        )
    };
    let addon = "---\napiVersion: k3s.cattle.io/v1\nkind: Addon\nmetadata:\n  name: inherited\n  namespace: kube-system\n  \
                 annotations: {addon.k3s.cattle.io/gvks: '/v1, Kind=ConfigMap'}\n\
                 spec: {source: /var/lib/rancher/k3s/server/manifests/inherited.yaml, checksum: old}\n";
    cluster.apply(&(labelled("old", "") + &labelled("protected", "objectset.rio.cattle.io/prune: 'false'") + addon));
    put(&server, "inherited.yaml", maps(ns, "new"));
    put(&server, "k3s-home.yaml", maps(ns, "home"));
    await_owners(&cluster, ns, "home=k3s-home new=inherited protected=inherited");
    await_event(&cluster, "k3s-home", "Namespace manifests-k3s is not deleted");
    within(&server, "rm k3s-home.yaml");
}

#[test]
fn static_files_are_served_to_anyone_and_nothing_else_is() {
    let cluster = world();
    let server = cluster.host("server-1");
    server.write("/var/lib/coracle/server/static/manifests/a.tgz", "a chart");
    server.sh("ln -s ../../token /var/lib/coracle/server/static/manifests/out");
    let fetch = |path: &str| {
        let url = format!("https://{}:6443/static/{path}", server.address());
        cluster.host("agent-1").try_run(&["curl", "-fksS", "--path-as-is", &url])
    };
    assert_eq!(fetch("manifests/a.tgz").unwrap(), "a chart");
    for path in ["../token", "manifests/out", "manifests/"] {
        assert_mentions(&fetch(path).unwrap_err(), &["404"]);
    }
}

pub fn before_off(cluster: &Sandbox) {
    let (server, ns) = (cluster.host("server-1"), "manifests-off");
    cluster.apply(&namespace(ns));
    put(&server, "unwanted.yaml", maps(ns, "unwanted"));
    put(&server, "traefik.yaml", maps(ns, "deleted own"));
    await_addon(cluster, &server, "unwanted");
    await_addon(cluster, &server, "traefik");
    cluster.kubectl(&["delete", "configmap", "-n", ns, "deleted"]);
}

pub fn after_off(cluster: &Sandbox) {
    await_owners(cluster, "manifests-off", "deleted=traefik own=traefik");
    await_event(cluster, "unwanted", "DeletingManifest");
    assert_mentions(
        &cluster.try_kubectl(&["get", "addon", "-n", "kube-system", "unwanted"]).unwrap_err(),
        &["NotFound"],
    );
    within(&cluster.host("server-1"), "test -s unwanted.yaml && test -s traefik.yaml");
}

pub fn before_loss(cluster: &Sandbox) {
    let (first, third, ns) = (cluster.host("server-1"), cluster.host("server-3"), "manifests-ha");
    cluster.apply(&namespace(ns));
    put(&first, "shared.yaml", maps(ns, "first"));
    await_addon(cluster, &first, "shared");
    within(&first, "touch shared.yaml.skip");
    put(&first, "marker.yaml", namespace(ns));
    await_addon(cluster, &first, "marker");
    put(&third, "shared.yaml", maps(ns, "dropped third"));
    await_addon(cluster, &third, "shared");
    // The older copy is read afresh, as at a restart.
    within(&first, "rm shared.yaml.skip");
    await_event(cluster, "shared", "the copy on server-3 is newer");
    await_addon(cluster, &third, "shared");
}

/// A server prunes what its own copy had, and leaves what only another's has.
pub fn after_loss(cluster: &Sandbox) {
    let ns = "manifests-ha";
    put(&cluster.host("server-3"), "shared.yaml", maps(ns, "third"));
    put(&cluster.host("server-2"), "alone.yaml", maps(ns, "second"));
    await_owners(cluster, ns, "first=shared second=alone third=shared");
}
