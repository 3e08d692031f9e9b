//! Faults between the nodes of a cluster.

use super::{DOCTOR, ask, await_findings, await_health, cause, doctor_at, firewall};
use crate::world::{pair, trio};

const TRIO: [&str; 4] = ["server-1", "server-2", "server-3", "agent-1"];

#[test]
fn a_healthy_cluster_has_no_finding_and_each_broken_way_between_nodes_has_one() {
    let cluster = trio();
    let hosts = TRIO.map(|name| cluster.host(name));
    let [first, second, third, agent] = &hosts;
    hosts.iter().for_each(await_health);
    let [first_address, second_address, _, agent_address] = hosts.each_ref().map(|host| host.address().to_string());
    ask(agent, &doctor_at(agent, "+90")).assert(&[("clock-skew", &["ahead of", &first_address])]);
    ask(first, &doctor_at(first, "-90")).assert(&[("clock-skew", &["behind", &second_address])]);

    // The cluster gets by with all of these at once. Packets of 1,500 bytes vanish as they do in a narrow switch.
    let rules = format!(
        "ip saddr {agent_address} tcp dport 6443 reject with tcp reset; ip saddr {agent_address} udp dport 8472 drop; \
         ip saddr {first_address} tcp dport 2379 drop"
    );
    let faults = (
        firewall(second, "input", &rules),
        firewall(third, "prerouting", &format!("ip saddr {agent_address} meta l4proto != tcp meta length > 1372 drop")),
    );
    let on_second: &[(&str, &[&str])] = &[
        ("firewall-drops", &["tcp dport 6443", "udp dport 8472", "tcp dport 2379"]),
        ("tunnel-missing", &["kubelet of agent-1"]),
    ];
    await_findings(second, DOCTOR, on_second);
    await_findings(first, DOCTOR, &[("port-unreachable", &["2379", &second_address, "firewall drops"])]);
    let on_agent: &[(&str, &[&str])] = &[
        ("port-unreachable", &["6443", &second_address, "refuses"]),
        ("overlay-blocked", &["server-2", "UDP 8472"]),
        ("path-mtu", &["server-3", "1372 bytes", "send 1500"]),
        ("tunnel-missing", &[&second_address]),
    ];
    let verdict = await_findings(agent, DOCTOR, on_agent);
    assert!(!verdict.report["findings"].to_string().contains("server-1"), "{:#}", verdict.report);
    drop(faults);
    hosts.iter().for_each(await_health);
}

#[test]
fn a_lost_quorum_is_told_from_a_lost_member() {
    let cluster = trio();
    let hosts = TRIO.map(|name| cluster.host(name));
    let [first, second, third, agent] = &hosts;
    let freeze = |host| {
        let etcd = r#"$(coracle status -o json | jq '.processes[] | select(.name == "etcd").pid')"#;
        cause(
            host,
            &format!("echo {etcd} >/run/etcd.pid; kill -STOP $(cat /run/etcd.pid)"),
            "kill -CONT $(cat /run/etcd.pid)",
        )
    };
    let one = freeze(third);
    crate::harness::eventually("a quorum of two", crate::harness::PATIENCE, || {
        let verdict = ask(first, DOCTOR);
        if verdict.ids().contains(&"quorum-lost") { Err(format!("{:#}", verdict.report)) } else { Ok(()) }
    });
    let two = freeze(second);
    std::thread::scope(|scope| {
        scope.spawn(|| await_findings(agent, DOCTOR, &[("datastore-down", &[])]));
        await_findings(first, DOCTOR, &[("quorum-lost", &["2 of 3", "--cluster-reset"])]);
    });
    drop((one, two));
    hosts.iter().for_each(await_health);
}

#[test]
fn a_narrow_link_a_looping_resolver_and_a_node_that_is_not_ready_are_found() {
    let cluster = pair();
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    await_health(&server);
    await_health(&agent);

    let back_to_cluster_dns = format!("UDP4:{}:10053", server.address());
    let resolver = server.spawn(&["socat", "-T1", "UDP4-RECVFROM:53,bind=127.0.0.9,fork", &back_to_cluster_dns]);
    let faults = (
        cause(
            &server,
            "cat /etc/resolv.conf >/run/resolv.kept; echo nameserver 127.0.0.9 >/etc/resolv.conf",
            "cat /run/resolv.kept >/etc/resolv.conf",
        ),
        cause(&agent, "ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500"),
    );
    cluster.apply("{apiVersion: v1, kind: Node, metadata: {name: never-came}}");
    let ghost = cause(&server, "true", "kubectl delete node never-came --ignore-not-found");
    // A veth pair takes four bytes more than it says, for a VLAN's tag.
    let wanted: &[(&str, &[&str])] = &[
        ("path-mtu", &["agent-1", "packets of 140"]),
        ("dns-loop", &["127.0.0.9", "back in a loop"]),
        ("node-not-ready", &["warning", "never-came"]),
    ];
    await_findings(&server, DOCTOR, wanted);
    drop((ghost, faults, resolver));
    await_health(&server);
    await_health(&agent);
}
