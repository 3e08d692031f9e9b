//! Machines get other addresses. The drills of the same name have etcd, the other overlays and the slow cases.

use crate::harness::{Host, Sandbox, assert_mentions, coracle, try_coracle};
use crate::moves::InUse;
use crate::world::pair;

#[test]
fn an_agent_finds_its_only_server_at_a_new_address() {
    let cluster = pair();
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let world = InUse::start(&cluster, &["server-1", "agent-1"]);
    let starts = || agent.logs().matches("starting again").count();
    let before = starts();
    addresses_come_and_go(&agent);
    world.move_running(&["server-1=51"]);
    assert_mentions(&agent.logs(), &[&format!("has called from {}", server.address())]);
    assert_eq!(starts(), before, "the agent had no reason to start again");
    world.move_running(&["server-1=1"]);
    world.end();
}

/// Its own address flaps, and a second one appears beside it.
fn addresses_come_and_go(host: &Host) {
    let (own, [a, b, c, _]) = (host.address(), host.address().octets());
    host.sh(&format!("ip address del {own}/24 dev eth0"));
    host.await_word(&format!("no link has the node's address {own}"));
    host.sh(&format!(
        "ip address add {own}/24 dev eth0; ip route replace default via {a}.{b}.{c}.254
         ip address add {a}.{b}.{c}.99/24 dev eth0 valid_lft 10 preferred_lft 10"
    ));
}

#[test]
fn sandbox_hosts_take_new_numbers_together_and_keep_them() {
    let hosts = Sandbox::bare("numbers", &["--agents=1"]);
    let (server, agent) = (hosts.host("server-1"), hosts.host("agent-1"));
    let (first, second) = (server.address(), agent.address());
    let refusal = |word: &str| try_coracle(&["sandbox", "move", hosts.name(), word]).unwrap_err();
    assert_mentions(&refusal("server-1=2"), &["would both have the number 2"]);
    assert_mentions(&refusal("server-1=254"), &["from 1 to 250"]);
    assert_mentions(&refusal("server-9=7"), &["has no host"]);
    assert_mentions(&refusal("server-1"), &["as in agent-1=50"]);
    coracle(&["sandbox", "move", hosts.name(), "server-1=2", "agent-1=1"]);
    assert_eq!((server.address(), agent.address()), (second, first));
    let held = server.sh("ip -o address show dev eth0; ip route");
    assert_mentions(&held, &[&format!("{second}/24"), &format!("{}/64", server.address6()), "default via"]);
    assert!(!held.contains(&format!("{first}/24")), "{held}");

    server.kill();
    for flag in ["--node-ip", "--bind-address"] {
        let refusal = server.try_start(&["--", &format!("{flag}={first}")]).unwrap_err();
        assert_mentions(&refusal, &[&format!("{flag} {first} is not an address of this machine"), "leave it out"]);
    }
    assert_mentions(&server.sh("ip -o address show dev eth0"), &[&format!("{second}/24")]);
}
