//! Bundles that pull from a real registry, serve an agent, and replace one another under a running pod.

use std::process::Command;

use crate::harness::{PATIENCE, Sandbox, assert_mentions, busybox_image, coracle, eventually};

const IMAGE: &str = "localhost:5000/team/app:1";
const LOGIN: &str = r#"{"auths": {"localhost:5000": {"auth": "dXNlcjpzZWNyZXQ="}}}"#;
const REGISTRY: &str = "version: 0.1
storage: {filesystem: {rootdirectory: /var/lib/registry}}
http: {addr: 'localhost:5000'}
auth: {htpasswd: {realm: test, path: /etc/registry.users}}
";

/// Unpacked and not installed, since its package would start a service on the machine.
fn tools(sandbox: &Sandbox) -> String {
    let fetch = "apt-get download docker-registry || { apt-get update -qq; apt-get download docker-registry; }
        dpkg-deb -x docker-registry_*.deb .";
    assert!(Command::new("sh").args(["-ec", fetch]).current_dir(sandbox.scratch()).status().unwrap().success());
    sandbox.scratch().join("usr/bin").to_str().unwrap().to_owned()
}

#[test]
fn a_pulled_image_reaches_an_agent_whose_pod_outlives_a_change_of_bundle() {
    let sandbox = Sandbox::bare("bundles", &["--agents=1"]);
    let at = |name: &str| sandbox.scratch().join(name).to_str().unwrap().to_owned();
    let (server, agent, old, new) = (sandbox.host("server-1"), sandbox.host("agent-1"), at("old"), at("new"));

    server.write("/etc/registry.yaml", REGISTRY);
    server.write("/etc/registry.users", "user:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n");
    let _registry = server.spawn(&[&format!("{}/docker-registry", tools(&sandbox)), "serve", "/etc/registry.yaml"]);
    server.start();
    let archive = busybox_image().display();
    server.sh(&format!("coracle ctr images import {archive}; coracle ctr images tag test.local/busybox:1 {IMAGE}"));
    let push = format!("coracle ctr images push --user user:secret --plain-http {IMAGE}");
    eventually("the registry", PATIENCE, || server.try_sh(&push));

    // At another level its programs count as others. It also fills the cache, which hosts see.
    coracle(&["bundle", "-o", &new, "--compression", "2"]);
    let bundle = "env -u CORACLE_COMPONENTS_DIR DOCKER_CONFIG=/etc/login coracle bundle";
    let make = |options: &str| server.try_sh(&format!("{bundle} {options}"));
    assert_mentions(&make(&format!("-o {old} --pull {IMAGE}")).unwrap_err(), &["refuses access"]);
    server.write("/etc/login/config.json", LOGIN);
    assert_mentions(&make(&format!("-o {old} --pull {IMAGE}0")).unwrap_err(), &["does not have it"]);
    make(&format!("-o {old} --pull {IMAGE} --compression 1")).unwrap();

    agent.hide_upstream_programs();
    let token = server.read("/var/lib/coracle/server/token");
    let join = format!("agent --server https://{}:6443 --token {}", server.address(), token.trim());
    let _first = agent.spawn_offline(&old, &join);
    let overrides = r#"--overrides={"spec": {"nodeName": "agent-1", "terminationGracePeriodSeconds": 0}}"#;
    let run = ["run", "app", "--image", IMAGE, "--image-pull-policy=Never", overrides, "--", "sleep", "3600"];
    eventually("the pod to be accepted", PATIENCE, || sandbox.try_kubectl(&run));
    let exec =
        || eventually("the pod", PATIENCE, || sandbox.try_kubectl(&["exec", "app", "--", "cat", "/proc/1/stat"]));
    let started = || exec().split(' ').nth(21).unwrap().to_owned();
    let since = started();

    let replace = |from: &str| {
        agent.sh(&format!(
            "pid=$(pgrep -f '^{from} agent'); kill $pid; while [ -e /proc/$pid/exe ]; do sleep 0.1; done"
        ));
        agent.spawn_offline(&new, &join)
    };
    let copies = |program: &str| agent.sh(&format!("ls -d /var/lib/coracle/bundled/*/{program}-*")).lines().count();
    let _second = replace(&old);
    assert_eq!(started(), since);
    assert_eq!(["runc", "containerd-shim", "kubelet"].map(copies), [2, 2, 1]);

    sandbox.kubectl(&["delete", "pod", "app"]);
    eventually("the shim to end", PATIENCE, || agent.try_sh("! pgrep containerd-shim"));
    let _third = replace(&new);
    assert_eq!(["runc", "containerd-shim", "kubelet"].map(copies), [1, 1, 1]);
}
