//! Installing and uninstalling. A sandbox host has no systemd; `scripts/try-vm` tries the real one.

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually};

/// Answers as a systemd whose service starts at once, or fails if /var/lib/mock/fails exists.
const SYSTEMCTL: &str = r#"#!/bin/sh
cd /var/lib/mock
[ "$1" != restart ] || echo restart >>restarts
[ "$1" = show ] && [ -e restarts ] || exit 0
echo "InvocationID=$(wc -l <restarts)"
if [ -e fails ]; then printf 'ActiveState=activating\nSubState=start\nStatusText=Failing: kubelet exited\n'
else printf 'ActiveState=active\nSubState=running\n'; fi
"#;

/// All that a node could leave behind.
fn survey(host: &Host) -> Vec<String> {
    let script =
        "find /etc /opt /run /var/lib /var/log /usr/libexec -xdev ! -path '/run/sandbox/*' ! -path '/run/mount*'
        find /sys/fs/cgroup -type d; cut -d' ' -f5 /proc/self/mountinfo; ps -eo comm= | grep -vxE 'ps|grep|sh'
        ip -o link | cut -d: -f2; ip route; nft list tables; iptables-save | grep -e '^-A' || true";
    host.sh(script).lines().map(Into::into).collect()
}

/// Lines with '+' are new, and those with '-' have gone.
fn changes(before: &[String], after: &[String]) -> Vec<String> {
    let only = |sign, a: &[String], b: &[String]| {
        a.iter().filter(|line| !b.contains(line)).map(|line| format!("{sign}{line}")).collect::<Vec<_>>()
    };
    [only('+', after, before), only('-', before, after)].concat()
}

#[test]
fn installing_twice_is_harmless_and_uninstalling_undoes_it() {
    let sandbox = Sandbox::bare("install", &[]);
    let host = sandbox.host("server-1");
    // A host shares /usr/local with the machine.
    host.sh("mkdir /var/lib/bin /var/lib/mock /etc/coracle && mount --bind /var/lib/bin /usr/local/bin");
    let run = |command: &str| host.try_sh(&format!("export PATH=/var/lib/mock:$PATH; {command}"));
    assert_mentions(&run("coracle install server").unwrap_err(), &["does not run systemd"]);
    host.write("/var/lib/mock/systemctl", SYSTEMCTL);
    host.write("/etc/coracle/config.yaml", "tls-san: [mine.example]\n");
    host.sh("chmod +x /var/lib/mock/systemctl; touch /var/lib/mock/restarts; mkdir -p /run/systemd/system");
    let before = survey(&host);

    let refusal = run("coracle install server --cluster-cidr nonsense --node-ip 192.0.2.77").unwrap_err();
    assert_mentions(&refusal, &["--cluster-cidr", "not an address of this machine"]);
    assert_eq!(changes(&before, &survey(&host)), [""; 0]);

    let first =
        "K3S_TOKEN='hunter2 # %h' HTTPS_PROXY=http://proxy.example coracle install server --tls-san flag.example";
    assert_mentions(&run(first).unwrap(), &["Wrote /usr/local/bin/coracle", "The server is ready"]);
    let shown = host.sh("/usr/local/bin/coracle config show server --show-secrets");
    assert_mentions(&shown, &["hunter2 # %h", "mine.example", "flag.example"]);
    let secrets = "grep -rlE 'hunter2|proxy.example' /etc/coracle /etc/systemd/system | xargs stat -c %a";
    assert_eq!(host.sh(secrets), "600\n600\n");

    let restarts = |command: &str| run(command).map(|_| host.read("/var/lib/mock/restarts").lines().count()).unwrap();
    assert_eq!([first, "/usr/local/bin/coracle install server"].map(restarts), [1, 1]);
    assert_eq!(restarts("echo 'debug: true' >>/etc/coracle/config.yaml; coracle install server"), 2);
    assert_eq!(restarts("echo older >/usr/local/bin/coracle; coracle install server"), 3);
    assert_mentions(&run("coracle install agent").unwrap_err(), &["installed as server"]);
    let failure = run("touch /var/lib/mock/fails; coracle install server").unwrap_err();
    assert_mentions(&failure, &["did not start", "kubelet exited"]);
    host.sh("rm /var/lib/mock/fails");

    assert_mentions(&run("/usr/local/bin/coracle uninstall").unwrap(), &["Kept /etc/coracle/config.yaml"]);
    assert_eq!(changes(&before, &survey(&host)), [""; 0]);
}

const POD: &str = "
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: writer}
spec:
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
  - name: writer
    image: IMAGE
    command: [sh, -c, 'trap \"sleep 1; echo signal >>/data/log; exit\" TERM; echo start >>/data/log; sleep 9999 & wait']
    lifecycle: {preStop: {exec: {command: [sh, -c, 'echo hook >>/data/log']}}}
    ports: [{containerPort: 80, hostPort: 8099}]
    volumeMounts: [{name: data, mountPath: /data}]
";

const OTHERS: &str = "set -e
    mkdir -p /var/lib/coracle/logs /var/lib/precious/disk /var/lib/cni/networks/podman /etc/cni/net.d /run/containerd/s
    touch /var/lib/coracle/notes /var/lib/coracle/logs/app.log /etc/cni/net.d/podman.conflist /run/containerd/s/dockers
    echo data >/var/lib/precious/file
    mount -t tmpfs disk /var/lib/precious/disk; touch /var/lib/precious/disk/file
    ip link add docker0 type bridge; nft add table inet others; iptables -N DOCKER; iptables -A FORWARD -j DOCKER
    ip netns add cni-podmans";

/// Those in the data directory are not a pod's, and stay. Under `pods` the kubelet itself would empty the others.
const MOUNTS: &str = "set -e; cd /var/lib
    mkdir -p kubelet/plugins/a/busy kubelet/plugins/a/dead kubelet/plugins/a/tree coracle/agent/etc/mine coracle/agent/etc/dead
    mount --bind precious kubelet/plugins/a/busy
    mount --rbind precious kubelet/plugins/a/tree
    mount --bind precious coracle/agent/etc/mine";

#[test]
fn uninstalling_removes_what_is_ours_and_nothing_else() {
    let sandbox = Sandbox::bare("uninstall", &[]);
    let host = sandbox.host("server-1");
    host.sh(OTHERS);
    let _podmans = host.spawn(&["nsenter", "--net=/run/netns/cni-podmans", "sleep", "9999"]);
    eventually("the other tool's container", PATIENCE, || host.try_sh("ip netns pids cni-podmans | grep ."));
    let before = survey(&host);
    host.start();
    sandbox.load(busybox_image());
    sandbox.apply(&POD.replace("IMAGE", BUSYBOX));
    let log = || host.try_sh("cat /var/lib/coracle/storage/*/log");
    eventually("the pod", PATIENCE, log);
    host.sh("coracle snapshot save");
    host.sh("coracle token rotate");
    let token = host.read("/var/lib/coracle/server/token");

    host.sh(MOUNTS);
    let _busy = host.spawn(&["sh", "-c", "cd /var/lib/kubelet/plugins/a/busy && exec sleep 9999 <file"]);
    let _fuse = host.spawn(&["bindfs", "-f", "/var/lib/precious", "/var/lib/kubelet/plugins/a/dead"]);
    eventually("the FUSE mount", PATIENCE, || host.try_sh("test -f /var/lib/kubelet/plugins/a/dead/file"));
    host.sh("set -e; cd /var/lib; mount --bind kubelet/plugins/a/dead coracle/agent/etc/dead
        mount -t tmpfs inner kubelet/plugins/a/dead/disk; kill -STOP $(pidof bindfs)");

    let plan = host.sh("coracle uninstall --dry-run");
    assert_mentions(
        &plan,
        &["Would remove /var/lib/kubelet/pods", "Would keep /var/lib/coracle/storage", "db: the datastore"],
    );
    assert_eq!(log().unwrap(), "start\n");
    host.sh("coracle status");

    let said = host.sh("timeout 170 coracle uninstall");
    let kept = ["storage", "server/db/snapshots", "token-of-snapshots", "notes", "agent/etc/mine", "agent/etc/dead"];
    kept.iter().for_each(|path| assert_mentions(&said, &[&format!("Kept /var/lib/coracle/{path}:")]));
    assert_eq!(log().unwrap(), "start\nhook\nsignal\n");
    assert_eq!(host.read("/var/lib/precious/file"), "data\n");
    assert_eq!(host.read("/var/lib/coracle/token-of-snapshots"), token);
    host.sh("set -e; kill -KILL $(pidof bindfs); cd /var/lib/coracle/agent; umount -lc $PWD/etc/dead $PWD/etc/mine
        rmdir etc/dead etc/mine etc ../agent");

    let stays = ["+/var/lib/coracle/storage", "+/var/lib/coracle/server", "+/var/lib/coracle/token-", "+/etc/rancher"];
    let left = || {
        let mut left = changes(&before, &survey(&host));
        // Tables that iptables has made, with no rule in them.
        left.retain(|line| {
            !["+table ip ", "+table ip6 "].iter().any(|it| line.starts_with(it)) || line.contains("cni")
        });
        left
    };
    eventually("a host as it was", PATIENCE / 6, || {
        let unexpected: Vec<_> =
            left().into_iter().filter(|it| !stays.iter().any(|kept| it.starts_with(kept))).collect();
        if unexpected.is_empty() { Ok(()) } else { Err(format!("{unexpected:#?}\n{said}")) }
    });
    host.sh("coracle snapshot restore /var/lib/coracle/server/db/snapshots/*.snapshot \
        --token-file /var/lib/coracle/server/former-tokens/* --data-dir /var/lib/restored && rm -r /var/lib/restored");

    host.sh("coracle uninstall --delete-volumes --delete-snapshots");
    assert_eq!(host.sh("ls /var/lib/coracle"), "logs\nnotes\nserver\ntoken-of-snapshots\n");
}

#[test]
fn what_is_shared_with_another_kubernetes_stays() {
    let sandbox = Sandbox::bare("beside-k3s", &[]);
    let host = sandbox.host("server-1");
    host.sh("set -e; cd /var/lib; mkdir -p kubelet/pods/a rancher/k3s/agent/etc /etc/rancher/node /run/k3s/containerd
        touch /etc/rancher/node/password; cp /bin/sleep rancher/k3s/server; ip link add cni0 type bridge
        mount -t tmpfs volume kubelet/pods/a");
    let _k3s = host.spawn(&["/var/lib/rancher/k3s/server", "9999"]);
    eventually("the other node", PATIENCE, || host.try_sh("pidof server"));
    let before = survey(&host);
    host.sh("set -e; cd /var/lib; mkdir -p coracle/run coracle/agent/etc coracle/agent/containerd /run/coracle
        touch coracle/run/lock; ln -s /var/lib/coracle /run/coracle/data-dir");
    assert_mentions(&host.sh("coracle uninstall"), &["Kept /var/lib/kubelet: shared with"]);
    assert_mentions(&host.sh("coracle uninstall --data-dir /var/lib/rancher/k3s"), &["no Coracle has run here"]);
    assert_eq!(changes(&before, &survey(&host)), [""; 0]);
}
