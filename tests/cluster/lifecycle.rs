//! Stops, crashes and restarts. One cluster goes through all of them, in a data directory with a space.

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually};

const DATA_DIR: &str = "/var/lib/my cluster";
const CHILDREN: [&str; 5] = ["containerd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"];

#[test]
fn pods_and_data_outlive_every_kind_of_stop() {
    let cluster = Sandbox::bare("lifecycle", &[&format!("--server-arg=--data-dir={DATA_DIR}")]);
    let host = cluster.host("server-1");
    host.sh("cd /sys/fs/cgroup; if [ -e memory.max ]; then echo 3G >memory.max; else echo 3G >memory/memory.limit_in_bytes; fi");
    host.start();
    memory_follows_the_cgroup(&cluster, &host);
    cluster.load(busybox_image());
    cluster.deploy_web("web", "");
    let url = format!("http://{}", cluster.service_host("web"));
    host.await_page(&url);
    let containers = cluster.containers();
    let undisturbed = || {
        eventually("exec", PATIENCE, || cluster.try_exec("web", "true"));
        assert_eq!(cluster.containers(), containers);
        assert_eq!(running(&host), CHILDREN.map(|name| &name[..name.len().min(15)]));
    };

    let calls = format!("for n in $(seq 3000); do curl -fsS -m 20 -o /dev/null {url} || date; sleep 0.1; done");
    let caller = host.spawn(&["sh", "-c", &calls]);

    a_second_server_is_refused(&host);
    each_killed_child_comes_back_alone(&host);
    undisturbed();

    let written = settings_files(&host);
    host.stop();
    assert_eq!(running(&host), [""; 0]);
    host.try_fetch(&url).expect("the Service answers while coracle is stopped");
    assert_mentions(&host.try_sh("coracle status").unwrap_err(), &["not running", DATA_DIR]);
    host.start();
    undisturbed();
    assert_eq!(settings_files(&host), written, "a second start rewrites nothing");

    host.sh(&format!("kill -9 {}", host.coracle_pid().unwrap()));
    host.try_fetch(&url).expect("the Service answers after coracle was killed");
    eventually("the sandbox to notice", PATIENCE, || host.coracle_pid().map_or(Ok(()), |pid| Err(pid.to_string())));
    host.start();
    undisturbed();

    assert_eq!(caller.output(), "", "no call to the Service failed");
    drop(caller);

    cluster.kubectl(&["create", "configmap", "last-write"]);
    host.kill();
    host.start();
    cluster.kubectl(&["get", "configmap/last-write"]);
    assert_eq!(host.await_page(&url), cluster.pod_of("web") + "\n");

    killall_leaves_only_data(&host);
    a_start_that_would_do_harm_is_refused(&host);
    host.start();
    host.await_page(&url);
}

/// The names of the supervised programs that run, as the kernel cuts them.
fn running(host: &Host) -> Vec<String> {
    host.sh("ps -eo comm= | grep -E '^(kube|containerd$)' | LC_ALL=C sort").lines().map(str::to_owned).collect()
}

fn settings_files(host: &Host) -> String {
    let state = r"\( -path ./logs -o -path ./run -o -path ./server/db -o -path ./agent/containerd \) -prune";
    host.sh(&format!(r"cd '{DATA_DIR}'; find . /etc/coracle {state} -o -type f,l -printf '%p %i %T@\n' | sort"))
}

fn memory_follows_the_cgroup(cluster: &Sandbox, host: &Host) {
    assert_eq!(cluster.field("node/server-1", ".status.allocatable.memory"), format!("{}Mi", 3 * 1024 - 100));
    for name in CHILDREN {
        let variables = host.read(&format!("/proc/{}/environ", host.process(name)["pid"]));
        assert_eq!(variables.contains("GOGC=40"), name != "containerd", "{name}");
    }
}

fn a_second_server_is_refused(host: &Host) {
    let refusal = host.try_run(&["coracle", "server", "--data-dir", DATA_DIR]).unwrap_err();
    assert_mentions(&refusal, &[&format!("another Coracle (process {})", host.coracle_pid().unwrap()), DATA_DIR]);
    assert!(!refusal.contains("port 6443"), "{refusal}");
}

fn each_killed_child_comes_back_alone(host: &Host) {
    let pids = || CHILDREN.map(|name| host.process(name)["pid"].as_u64());
    for (index, name) in CHILDREN.into_iter().enumerate() {
        let mut before = pids();
        host.sh(&format!("kill -9 {}", before[index].unwrap()));
        before[index] = eventually(name, PATIENCE, || {
            let child = host.process(name);
            if child["restarts"] == 1 && child["state"] == "running" {
                Ok(child["pid"].as_u64())
            } else {
                Err(child.to_string())
            }
        });
        host.await_ready();
        assert_eq!(pids(), before, "after killing {name}");
        assert_eq!(host.process(name)["lastExit"], "was killed by signal 9");
    }
}

fn a_start_that_would_do_harm_is_refused(host: &Host) {
    let refusal =
        |flags: &str| host.try_sh(&format!("timeout 100 coracle server --data-dir '{DATA_DIR}' {flags}")).unwrap_err();
    assert_mentions(&refusal("--service-cidr 10.50.0.0/16"), &["was made with 10.43.0.0/16"]);
    host.sh(&format!("cd '{DATA_DIR}/server'; mv db unmounted"));
    assert_mentions(&refusal(""), &["its datastore is empty"]);
    // A damaged token file is no obstacle.
    host.sh(&format!("cd '{DATA_DIR}/server'; rm -r db; mv unmounted db; echo junk >token"));
}

fn killall_leaves_only_data(host: &Host) {
    host.sh("nft add table inet foreign; coracle killall");
    let left = host.sh("ps -eo comm= | grep -E 'kube|containerd|httpd|pause' || true; ss -Hlntu 'sport = 10053'; grep -E 'kubelet/pods|/run/k3s|netns/cni' /proc/mounts || true");
    assert_eq!(left, "");
    let network = host.sh("nft list ruleset; ls /sys/class/net").to_lowercase();
    assert!(
        network.contains("foreign")
            && !["kube", "cni", "coracle", "veth", "flannel"].iter().any(|ours| network.contains(ours)),
        "{network}"
    );
}
