//! Pods run on other runtimes: beneath the managed containerd, and in place of it.

#[path = "../operations/registries/depot.rs"]
mod depot;

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use self::depot::{Depots, PASSWORD};
use crate::harness::{BUSYBOX, Background, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

const SETTINGS: &str = "/etc/coracle/config.yaml.d/runtimes.yaml";
const ETC: &str = "/var/lib/coracle/agent/etc/containerd";
const OWN: &str = "/run/own/containerd.sock";

#[test]
fn pods_run_on_found_and_templated_runtimes_and_then_on_the_users_own() {
    let cluster = Sandbox::up("runtimes", &["--agents=1"]);
    cluster.load(busybox_image());
    let agent = cluster.host("agent-1");
    beneath_the_managed_containerd(&cluster, &agent);
    on_the_users_containerd(&cluster, &agent);
}

/// Debian 12's crun is too old for containerd 1.7.
fn crun_directory() -> PathBuf {
    let prefix = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("crun");
    if !prefix.join("bin/crun").exists() {
        let mut install = Command::new("micromamba");
        install.args(["create", "-qy", "-c", "conda-forge", "crun", "-p"]).arg(&prefix);
        let output = install.output().expect("micromamba, which scripts/test installs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    prefix.join("bin")
}

fn launch(cluster: &Sandbox, name: &str, class: Option<&str>, container: serde_json::Value) {
    let spec = json!({
        "nodeName": "agent-1", "runtimeClassName": class, "containers": [container],
        "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 1,
    });
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string();
    eventually(name, PATIENCE, || cluster.try_apply(&pod));
}

fn sleeper() -> serde_json::Value {
    json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "3600"]})
}

/// The id of its container, once a command has run there through the tunnel.
#[track_caller]
fn await_running(cluster: &Sandbox, pod: &str) -> String {
    eventually(pod, PATIENCE, || {
        let events = |error| format!("{error}\n{}", cluster.kubectl(&["events", "--for", &format!("pod/{pod}")]));
        holds(&cluster.try_kubectl(&["exec", pod, "--", "ip", "address"]).map_err(events)?, "inet 10.42.")?;
        let id = cluster.field(&format!("pod/{pod}"), ".status.containerStatuses[0].containerID");
        id.trim().strip_prefix("containerd://").map(str::to_owned).ok_or(id.clone())
    })
}

fn beneath_the_managed_containerd(cluster: &Sandbox, agent: &Host) {
    let home = cluster.scratch().join("depots");
    let (depots, registry, files) =
        (Depots::new(agent, home.clone()), format!("{}:5001", agent.address()), home.display());
    let _private = depots.start("mirror", 5001, true, &["private"]);
    let tls = format!("{{ca_file: {files}/crt, cert_file: {files}/crt, key_file: {files}/key}}");
    agent.write("/etc/coracle/registries.yaml", format!("configs: {{'{registry}': {{tls: {tls}}}}}"));
    let api = "credentialprovider.kubelet.k8s.io/v1";
    let auth = json!({registry.as_str(): {"username": "007", "password": PASSWORD}});
    let reply =
        json!({"apiVersion": api, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry", "auth": auth});
    agent.write(&format!("{files}/bin/plugin"), format!("#!/bin/sh\ncat >/dev/null\ncat <<'END'\n{reply}\nEND\n"));
    agent.sh(&format!("chmod +x {files}/bin/plugin"));
    let provider =
        json!({"name": "plugin", "apiVersion": api, "matchImages": [registry], "defaultCacheDuration": "1m"});
    let providers =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    agent.write(&format!("{files}/providers.yaml"), providers.to_string());
    agent.write(
        SETTINGS,
        format!(
            "default-runtime: crun\nselinux: true\nimage-credential-provider-bin-dir: {files}/bin\n\
             image-credential-provider-config: {files}/providers.yaml\n"
        ),
    );
    agent.write(
        &format!("{ETC}/config-v3.toml.tmpl"),
        r#"{{ template "base" . }}
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'custom']
  runtime_type = "io.containerd.runc.v2"
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'custom'.options]
  Root = "/run/custom"
  SystemdCgroup = {{ .SystemdCgroup }}
"#,
    );
    agent.write(
        &format!("{ETC}/config-v3.toml.d/a.toml"),
        "plugins.'io.containerd.cri.v1.images'.snapshotter = 'native'",
    );
    agent.stop();
    agent.start_with(&["--env", &format!("PATH={}:{}", crun_directory().display(), agent.sh("echo $PATH").trim())]);

    cluster.apply("apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: {name: custom}\nhandler: custom");
    launch(cluster, "by-class", Some("crun"), sleeper());
    launch(cluster, "templated", Some("custom"), sleeper());
    launch(cluster, "by-default", None, sleeper());
    launch(cluster, "private", None, json!({"name": "main", "image": format!("{registry}/private:1")}));
    // crun keeps a container's state in `status`, and runc in `state.json`.
    for pod in ["by-class", "by-default"] {
        agent.read(&format!("/run/containerd/runc/k8s.io/{}/status", await_running(cluster, pod)));
    }
    let id = await_running(cluster, "templated");
    agent.read(&format!("/run/custom/k8s.io/{id}/state.json"));
    assert_mentions(&agent.run(&["coracle", "ctr", "snapshots", "--snapshotter=native", "list"]), &[&id]);
    eventually("the private image", PATIENCE, || holds(&cluster.try_kubectl(&["logs", "private"])?, "mirror private"));
    assert!(depots.asked.lock().contains(&("mirror".to_owned(), true)));
    assert_eq!(
        agent.status().to_string().contains("the kernel has SELinux off"),
        agent.try_sh("test -e /sys/fs/selinux/enforce").is_err()
    );
    cluster.kubectl(&["delete", "pods", "by-class", "templated", "private"]);
}

fn on_the_users_containerd(cluster: &Sandbox, agent: &Host) {
    let pid = agent.process("containerd")["pid"].clone();
    let environment = agent.read(&format!("/proc/{pid}/environ"));
    let path = environment.split('\0').find(|variable| variable.starts_with("PATH=")).unwrap();
    let program = agent.command_line("containerd").remove(0);
    let pause = agent.sh("coracle ctr images list -q | grep coracle/pause").trim().to_owned();
    agent.run(&["coracle", "ctr", "images", "export", "/run/images.tar", &pause, BUSYBOX]);
    let start = |conf_dir: &str| -> Background {
        let config = format!(
            r#"version = 2
            root = "{}/own"
            state = "/run/own"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [grpc]
            address = "{OWN}"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{pause}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            [plugins."io.containerd.grpc.v1.cri".containerd]
            snapshotter = "native"
            [plugins."io.containerd.grpc.v1.cri".cni]
            conf_dir = "{conf_dir}"
            bin_dir = "/var/lib/coracle/data/cni""#,
            cluster.scratch().display()
        );
        agent.write("/run/own.toml", config);
        let process = agent.spawn(&["env", path, &program, "--config=/run/own.toml"]);
        process.await_output("successfully booted");
        process
    };
    let ctr = |arguments: &str| agent.sh(&format!("coracle ctr --address {OWN} {arguments}"));
    let mut misled = start("/run/own/net.d");
    ctr("images import --snapshotter native /run/images.tar");
    ctr("--namespace other images import --snapshotter native /run/images.tar");
    ctr(&format!("--namespace other run --snapshotter native --detach --null-io {BUSYBOX} bystander sleep 3600"));

    agent.sh("cp /run/images.tar /var/lib/coracle/agent/images");
    agent.write(SETTINGS, format!("container-runtime-endpoint: unix://{OWN}\nsnapshotter: native\n"));
    agent.stop();
    agent.start_with(&["--no-wait"]);
    agent.await_word("would run twice");
    agent.run(&["coracle", "killall"]);
    agent.start_with(&["--no-wait"]);
    agent.await_word("set its CNI conf_dir to /var/lib/coracle/agent/etc/cni/net.d");
    assert_mentions(
        &agent.status().to_string(),
        &["do nothing: --snapshotter", "registries.yaml", "config-v3.toml.tmpl", "agent/images"],
    );
    assert!(agent.process("containerd").is_null());

    agent.sh("pid=$(ss -Hxlp src /run/own/containerd.sock | grep -o 'pid=[0-9]*'); kill ${pid#pid=}");
    misled.wait();
    let _own = start("/var/lib/coracle/agent/etc/cni/net.d");
    eventually("the pod to be the runtime's", PATIENCE, || {
        holds(&ctr("tasks list"), &await_running(cluster, "by-default"))
    });
    eventually("the advice to go", PATIENCE, || {
        let status = agent.status().to_string();
        if status.contains("conf_dir") { Err(status) } else { Ok(()) }
    });

    agent.run(&["coracle", "killall"]);
    assert_eq!(ctr("containers list --quiet").trim(), "");
    assert_mentions(&ctr("--namespace other tasks list"), &["bystander", "RUNNING"]);
    agent.run(&["coracle", "uninstall"]);
    assert_mentions(&ctr("--namespace other tasks list"), &["bystander", "RUNNING"]);
    assert_mentions(&ctr("images list --quiet"), &[BUSYBOX]);
}
