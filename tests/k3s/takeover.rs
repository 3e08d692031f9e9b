//! `coracle migrate` on an agent: its checks, its interruption, and its way back.

use serde_json::json;

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually};

const K3S: &str = "/var/lib/rancher/k3s";
const UNIT: &str = "/etc/systemd/system/k3s-agent.service";
const CONFIG: &str = "/etc/coracle/config.yaml";

/// As k3s's install script leaves it.
fn install_k3s(host: &Host, flags: &[&str], variables: &str, version: &str) {
    let flags: String = flags.iter().map(|flag| format!("\t'{flag}' \\\n")).collect();
    let files = format!("EnvironmentFile=-/etc/default/%N\nEnvironmentFile=-{UNIT}.env");
    host.write(UNIT, format!("[Service]\n{files}\nExecStart=/opt/bin/k3s \\\n    agent \\\n{flags}\n"));
    host.write(&format!("{UNIT}.env"), variables);
    host.write("/opt/bin/k3s", format!("#!/bin/sh\necho 'k3s version v{version}+k3s1 (0a1b2c3d)'\n"));
    host.sh("chmod +x /opt/bin/k3s");
}

/// Names, modes, times and contents.
fn fingerprint(host: &Host, dirs: &str) -> String {
    let list = r"-type f -printf '%p %m %T@ ' -exec cksum {} \; -o -printf '%p %m\n'";
    host.sh(&format!("find {dirs} {list} 2>&1 | sort"))
}

fn migrate(host: &Host, flags: &str) -> Result<String, String> {
    host.try_sh(&format!("coracle migrate {flags} 2>&1"))
}

#[test]
fn a_migration_checks_first_and_survives_a_kill_at_any_step() {
    let sandbox = Sandbox::bare("takeover", &[]);
    let host = sandbox.host("server-1");
    assert_mentions(&migrate(&host, "").unwrap_err(), &["found no service of k3s"]);
    let variables = "K3S_URL='https://127.0.0.1:1'\nGOGC=50\n";
    install_k3s(&host, &["--node-label", "a=b", "--no-flannel", "--disable-selinux"], variables, "1.29.3");
    host.write("/etc/rancher/k3s/config.yaml", "token: 0x7e57ab1e\nnode-name: 1e3\n");
    host.write(&format!("{K3S}/agent/server-ca.crt"), "an authority");
    host.sh(&format!(
        "cd {K3S}/agent; chmod 700 .; mkdir -p containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/1/fs; cd containerd/*/*/1/fs
         seq 3000 | xargs touch; mknod whiteout c 0 0"
    ));
    let everything = "/etc/rancher /etc/coracle /etc/systemd/system /var/lib -path '*/fs/*' -o";
    let before = fingerprint(&host, everything);
    assert_mentions(&migrate(&host, "").unwrap_err(), &["first upgrade k3s", "--no-flannel", "--flannel-backend=none"]);
    let flags = "--k3s-version 1.34 --without no-flannel";
    assert_mentions(
        &migrate(&host, &format!("{flags} --without datastore-endpoint")).unwrap_err(),
        &["cannot be left out"],
    );
    let listing = migrate(&host, &format!("--dry-run {flags}")).unwrap();
    assert_mentions(
        &listing,
        &["containerd's images", "--disable-selinux", "GOGC", "unquoted token", "ran it as 1000"],
    );
    assert!(!listing.contains("7e57ab1e") && !listing.contains("2119674654"), "{listing}");
    assert_eq!(fingerprint(&host, everything), before);

    host.write("/opt/docker/docker", "#!/bin/sh\necho 0a1b2c3d\n");
    host.sh("chmod +x /opt/docker/docker; mkdir -p /run/k3s/cri-dockerd");
    let with_docker = host.try_sh(&format!("PATH=/opt/docker:$PATH coracle migrate --dry-run {flags} 2>&1"));
    assert_mentions(&with_docker.unwrap_err(), &["Docker still runs k3s's pods"]);
    host.sh("rmdir /run/k3s/cri-dockerd");

    let theirs = "/etc/rancher/k3s /etc/systemd/system /var/lib/rancher -path '*/fs/*' -o";
    let (before, mut interrupted) = (fingerprint(&host, theirs), 0);
    for (step, next) in ["Writing the settings", "Disabling", "Stopping the pods", "Copying files", "to disk"]
        .into_iter()
        .flat_map(|step| [(step, flags), (step, "--undo")])
    {
        host.sh(&format!(
            "cd /run; rm -f steps; mkfifo steps; coracle migrate {flags} >steps & pid=$!
             {{ grep -qm1 '{step}'; kill -9 $pid || true; wait $pid || true; }} <steps"
        ));
        if host.try_sh("test -e /var/lib/coracle/half-migrated").is_ok() {
            assert_mentions(&host.try_sh("coracle agent").unwrap_err(), &["half migrated"]);
            interrupted += 1;
        }
        migrate(&host, next).unwrap();
        if next == flags {
            assert_mentions(
                &host.read(CONFIG),
                &["token: \"2119674654\"", "node-name: \"1000\"", "a=b", "127.0.0.1:1"],
            );
            assert_eq!(host.sh("find /var/lib/coracle/agent -path '*/fs/*' -links +1 | wc -l").trim(), "3001");
            assert_mentions(&host.read(&format!("{UNIT}.d/zz-coracle.conf")), &["AssertPathExists=!"]);
            assert_mentions(&migrate(&host, "").unwrap(), &["already migrated"]);
            migrate(&host, "--undo").unwrap();
        }
        assert_eq!(fingerprint(&host, theirs), before, "after a kill at {step:?}");
        host.sh(
            "test ! -e /etc/coracle/config.yaml; test ! -e /var/lib/coracle/agent; rm -r /var/lib/coracle/undone-*",
        );
    }
    assert!(interrupted > 0);

    migrate(&host, flags).unwrap();
    host.sh(&format!(
        "sed -i 's/^token: .*/token: rotated/' {CONFIG}; sed -i 's/1.34/1.35/' /var/lib/coracle/agent/version.json"
    ));
    assert_mentions(&migrate(&host, "--undo").unwrap_err(), &["Kubernetes 1.35"]);
    host.sh("sed -i 's/1.35/1.34/' /var/lib/coracle/agent/version.json");
    host.write("/var/lib/coracle/data/ledger", "not Coracle's");
    migrate(&host, "--undo").unwrap();
    assert_eq!(host.read("/var/lib/coracle/data/ledger"), "not Coracle's");
    assert_mentions(&host.read("/etc/rancher/k3s/config.yaml.d/zz-coracle.yaml"), &["token-file", "k3s/agent/token"]);
    assert_eq!(host.read(&format!("{K3S}/agent/token")).trim(), "rotated");

    host.write(CONFIG, "debug: true\n");
    assert_mentions(&migrate(&host, flags).unwrap_err(), &["Coracle has settings"]);
}

/// Coracle stands in for k3s: it has the same layout and paths, and leaves its pods running too.
#[test]
fn an_agent_keeps_its_node_and_its_images_there_and_back() {
    let sandbox = Sandbox::bare("takeover-agent", &["--agents", "1", "--server-arg=--disable-agent"]);
    let (server, agent) = (sandbox.host("server-1"), sandbox.host("agent-1"));
    server.start();
    let as_k3s = ["--", "--data-dir", K3S, "--node-name", "83"];
    agent.start_with(&as_k3s);
    sandbox.load(busybox_image());
    let script = "trap exit TERM; sleep 86400 & wait";
    let container = json!({"name": "idle", "image": BUSYBOX, "command": ["sh", "-c", script]});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "idle"}, "spec": {"containers": [container]}});
    sandbox.apply(&pod.to_string());
    sandbox.running_pod("idle");
    let node = || sandbox.kubectl(&["get", "nodes", "-o", "jsonpath={.items[*].metadata.uid}"]);
    let state = "jsonpath={.status.containerStatuses[0]['containerID','ready']}";
    let mut last = sandbox.kubectl(&["get", "pod", "idle", "-o", state]);
    let mut await_restart = || {
        last = eventually("the pod to run again", PATIENCE, || {
            let now = sandbox.try_kubectl(&["get", "pod", "idle", "-o", state])?;
            if now.split(' ').next() == last.split(' ').next() || !now.ends_with("true") {
                return Err(now);
            }
            sandbox.try_kubectl(&["exec", "idle", "--", "true"]).map(|_| now)
        });
    };
    let dns = agent.sh("pgrep -f '^coracle packet-server dns'");
    let (uid, token) = (node(), server.read("/var/lib/coracle/server/token"));
    let variables = format!("K3S_URL='https://{}:6443'\nK3S_TOKEN='{}'\n", server.address(), token.trim());
    install_k3s(&agent, &[], &variables, "1.34.1");
    agent.write("/etc/rancher/k3s/config.yaml", "node-name: 0123\n");
    assert_mentions(&migrate(&agent, "").unwrap_err(), &["stop k3s first with `systemctl stop k3s-agent.service`"]);

    agent.stop();
    // k3s has no such process.
    agent.sh(&format!("kill {dns}"));
    // Those of containers that run are not at rest.
    let theirs = format!("{K3S}/agent -path '*/io.containerd.runtime*' -prune -o -path '*/work' -prune -o");
    let before = fingerprint(&agent, &theirs);
    let said = migrate(&agent, "").unwrap();
    assert!(said.contains("run `coracle agent`") && !said.contains(token.trim()), "{said}");
    agent.sh("if grep -e /run/k3s/ -e /run/netns/cni /proc/mounts; then exit 1; fi; test ! -e /sys/class/net/cni0");
    agent.start_with(&["--"]);
    await_restart();
    assert_eq!((node(), fingerprint(&agent, &theirs)), (uid.clone(), before));

    migrate(&agent, "--undo").unwrap();
    assert_eq!(agent.coracle_pid(), None);
    agent.start_with(&as_k3s);
    await_restart();
    assert_eq!(node(), uid);
}
