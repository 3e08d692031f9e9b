//! Faults of a machine on which Coracle has never run.

use super::{DOCTOR, ask, await_findings, cause, doctor_at, firewall};
use crate::harness::{PATIENCE, Sandbox, assert_mentions, eventually};

const CHECK: &str = "coracle check-config -o json";
const FILES: &str = "find /etc /run /var/lib /var/log -xdev -printf '%p %s %T@\\n'; nft list ruleset; ip -o link";

#[test]
fn a_sound_machine_passes_and_is_left_as_it_was() {
    let sandbox = Sandbox::bare("doctor-sound", &[]);
    let host = sandbox.host("server-1");
    let before = host.sh(FILES);
    assert!(host.sh("coracle check-config").ends_with("STATUS: pass\n"));
    assert!(host.sh("coracle check-config server --cluster-cidr 10.52.0.0/16").ends_with("STATUS: pass\n"));
    let verdict = ask(&host, DOCTOR);
    assert_eq!((verdict.ids(), verdict.status), (vec![], 0), "{:#}", verdict.report);
    assert_eq!(verdict.report["state"], "new");
    assert_eq!(host.sh(FILES), before);

    // Through a descriptor, since the program's directory is root's alone.
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/9 doctor 9<$(command -v coracle)";
    assert_mentions(&host.sh(nobody), &["Not checked", "firewall: it needs root", "no problems"]);
    assert_mentions(&host.try_sh("coracle doctor --timeout 0s").unwrap_err(), &["1s to 1h"]);
}

#[test]
fn what_the_kernel_lacks_is_named_and_counted_as_k3s_does() {
    let sandbox = Sandbox::bare("doctor-kernel", &[]);
    let host = sandbox.host("server-1");
    host.sh("(zcat /proc/config.gz || cat /boot/config-$(uname -r)) | grep -v -e CONFIG_VXLAN= -e CONFIG_VETH= >/run/config");
    let lacking = ask(&host, &format!("{CHECK} /run/config"));
    lacking.assert(&[("kernel-feature", &["CONFIG_VXLAN"]), ("kernel-feature", &["CONFIG_VETH"])]);
    assert_eq!(lacking.status, 2);
    assert_mentions(&host.try_sh("CONFIG=/run/config coracle check-config").unwrap_err(), &["STATUS: 2 (fail)"]);
    assert_eq!(ask(&host, &format!("{CHECK} /run/config server --flannel-backend host-gw")).status, 1);

    let hiding =
        |setup: &str| ask(&host, &format!("unshare -m sh -ec 'mount -t tmpfs none /sys/fs/cgroup; {setup} {CHECK}'"));
    hiding("").assert(&[("cgroup", &["no cgroups are mounted"])]);
    let no_memory = hiding("echo cpuset cpu io pids >/sys/fs/cgroup/cgroup.controllers;");
    no_memory.assert(&[("memory-cgroup", &["cgroup_enable=memory"])]);
    assert_eq!(no_memory.ids(), ["memory-cgroup"]);
    ask(&host, &format!("setpriv --bounding-set -sys_admin {CHECK}")).assert(&[("capability", &["CAP_SYS_ADMIN"])]);
    ask(&host, &format!("{CHECK} server --cluster-cidr nonsense")).assert(&[("settings", &["--cluster-cidr"])]);
    ask(&host, &doctor_at(&host, "-20y")).assert(&[("clock-skew", &["before this program was built"])]);
}

#[test]
fn ports_ranges_firewalls_and_resolvers_that_are_in_the_way_are_found() {
    let sandbox = Sandbox::bare("doctor-network", &[]);
    let host = sandbox.host("server-1");
    let _holders = ["TCP-LISTEN:6443,fork", "UDP-RECV:8472", "UDP-RECV:53,bind=127.0.0.9"]
        .map(|address| host.spawn(&["socat", "-u", address, "/dev/null"]));
    host.sh("ip address add 10.42.7.5/24 dev eth0; ip route add 10.43.8.0/24 via 10.42.7.1");
    host.write("/etc/resolv.conf", "nameserver 10.43.0.10\r\nnameserver 127.0.0.9\r\n");
    let _firewall = firewall(&host, "input", "policy drop; iif lo accept");
    let wanted: &[(&str, &[&str])] = &[
        ("port-taken", &["port 6443", "socat (process"]),
        ("port-taken", &["UDP port 8472", "socat (process"]),
        ("range-clash", &["problem", "--cluster-cidr", "10.42.7.0/24 on eth0"]),
        ("range-clash", &["warning", "--service-cidr", "10.43.8.0/24"]),
        ("dns-loop", &["10.43.0.10", "--resolv-conf"]),
        ("dns-silent", &["127.0.0.9"]),
        ("firewall-drops", &["problem", "pods' DNS queries"]),
        ("firewall-drops", &["warning", "other nodes' connections", "tcp dport 6443"]),
    ];
    let verdict = await_findings(&host, DOCTOR, wanted);

    // The fixes work as they are printed.
    let fixes = verdict.findings().iter().flat_map(|finding| finding["fix"].as_str().unwrap().lines());
    fixes.filter(|line| line.starts_with("  nft ")).for_each(|command| drop(host.sh(command)));
    assert!(!ask(&host, CHECK).ids().contains(&"firewall-drops"));
    let moved = ask(&host, &format!("{CHECK} server --cluster-cidr 10.52.0.0/16 --service-cidr 10.53.0.0/16"));
    assert!(!moved.ids().contains(&"range-clash"), "{:#}", moved.report);

    host.sh("iptables -P FORWARD DROP");
    ask(&host, CHECK).assert(&[("firewall-drops", &["traffic from pods", "iptables -I FORWARD"])]);

    host.sh("mkdir -p /run/systemd/system");
    let refusal =
        host.try_sh("coracle install server --no-start --https-listen-port 7443 --despite port-taken").unwrap_err();
    assert_mentions(&refusal, &["--despite range-clash", "--despite firewall-drops", "warning: UDP port 8472"]);
    host.sh("test ! -e /etc/coracle -a ! -e /etc/systemd/system/coracle.service");
}

#[test]
fn a_full_slow_or_frozen_disk_is_found_and_holds_nobody_up() {
    let sandbox = Sandbox::bare("doctor-disk", &[]);
    let host = sandbox.host("server-1");
    let data = "/var/lib/coracle";
    host.sh(&format!("mkdir {data}; mount -t tmpfs -o size=8m,nr_inodes=64 none {data}"));
    host.sh(&format!("cd {data}; head -c 9000000 /dev/zero >big || true; seq 99 | xargs touch || true"));
    ask(&host, DOCTOR).assert(&[("disk-full", &[data, "0 MiB free"]), ("disk-inodes", &[data, "0 inodes free"])]);
    host.sh(&format!("mount -o remount,ro {data}"));
    ask(&host, CHECK).assert(&[("disk-read-only", &[data])]);

    host.sh(&format!(
        "umount {data}; truncate -s 256M /var/lib/disk; mkfs.ext4 -q /var/lib/disk; mount -o loop /var/lib/disk {data}"
    ));
    let hurried = format!("{DOCTOR} --timeout 4s");
    let throttled = format!(
        "sh -ec 'disk=$(mountpoint -d {data}); cd /sys/fs/cgroup
         if [ -d blkio ]; then mkdir -p blkio/slow; cd blkio/slow; echo $disk 12288 >blkio.throttle.write_bps_device
         else echo $disk wbps=12288 >io.max; fi
         [ ! -e tasks ] || echo $$ >cgroup.procs; exec {hurried}'"
    );
    await_findings(&host, &throttled, &[("disk-slow", &[data, "ms in the median"])]);

    let frozen = cause(&host, &format!("fsfreeze -f {data}"), &format!("fsfreeze -u {data}"));
    await_findings(&host, &hurried, &[("disk-stalled", &[data])]);
    drop(frozen);

    // Nobody ever writes to it.
    host.sh("mkfifo /run/resolvers; mount --bind /run/resolvers /etc/resolv.conf");
    let verdict = ask(&host, &format!("{DOCTOR} --timeout 1s"));
    verdict.assert(&[("check-unfinished", &["within 1 s"])]);
    eventually("the checks' processes to go", PATIENCE, || host.try_sh("! pgrep -f '^coracle doctor'"));
}
