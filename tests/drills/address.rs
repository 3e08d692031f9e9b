//! Every kind of node gets another address, running and stopped. With `--nocapture` each case prints its seconds.

#[path = "../operations/moves.rs"]
mod moves;

use moves::InUse;

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, busybox_image, coracle, eventually, holds};

const DATABASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/databases");
const TRIO: [&str; 4] = ["server-1", "server-2", "server-3", "agent-1"];

fn up(name: &str, options: &[&str]) -> Sandbox {
    let cluster = Sandbox::up(name, options);
    cluster.load(busybox_image());
    cluster
}

fn keep_calls_out(host: &Host) {
    host.sh("nft 'table inet deaf { chain in { type filter hook input priority 0; udp dport 6443 drop; }; }'");
}

fn name(on: &Host, name: &str, host: &Host) {
    on.write("/etc/hosts", format!("127.0.0.1 localhost\n{} {name}\n", host.address()));
}

#[test]
fn members_of_three_move_alone_in_pairs_and_all_at_once() {
    let cluster = up("members-move", &["--servers=3", "--agents=1"]);
    let world = InUse::start(&cluster, &TRIO);
    world.move_running(&["server-3=53"]);
    world.move_running(&["server-1=2", "server-2=1"]);
    world.move_stopped(&["server-1=61", "server-2=62", "server-3=63", "agent-1=64"]);
    world.move_running(&["server-1=62", "server-2=63", "server-3=61"]);
    world.end();
}

#[test]
fn members_that_all_moved_and_hear_no_call_name_the_fix_and_meet_at_one() {
    let cluster = up("members-lost", &["--servers=3"]);
    let world = InUse::start(&cluster, &TRIO[..3]);
    let [first, second, third] = [0, 1, 2].map(|index| cluster.host(TRIO[index]));
    [&first, &second, &third].into_iter().for_each(keep_calls_out);
    world.renumber(&["server-1=71", "server-2=72", "server-3=73"]);
    second.await_word("restart this server with --server https://NEW-ADDRESS-OF-ANOTHER:6443");
    world.follows("--server on one, and a node's name on another", || {
        name(&third, "server-1", &first);
        second.stop();
        second.start_with(&["--no-wait", "--", &format!("--server=https://{}:6443", first.address())]);
    });
}

#[test]
fn a_member_of_two_moves_without_a_quorum_to_ask() {
    let cluster = up("member-of-two", &["--servers=2", "--server-arg=--flannel-backend=host-gw"]);
    let world = InUse::start(&cluster, &TRIO[..2]);
    world.move_running(&["server-2=52"]);
    world.move_stopped(&["server-1=51"]);
    world.move_stopped(&["server-1=52", "server-2=51"]);
}

#[test]
fn a_lone_member_moves_and_an_agent_that_hears_no_call_follows_its_name() {
    let cluster = up("lone-member", &["--agents=1", "--server-arg=--cluster-init", "--server-arg=--tls-san=api.test"]);
    let world = InUse::start(&cluster, &["server-1", "agent-1"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    keep_calls_out(&agent);
    world.renumber(&["server-1=51"]);
    agent.await_word("if the server has a new address, restart this node with that in --server");
    world.follows("a corrected --server", || {
        name(&agent, "api.test", &server);
        agent.stop();
        agent.start_with(&["--no-wait", "--", "--server=https://api.test:6443"]);
    });
    world.follows("a lone member's move, by name", || {
        world.renumber(&["server-1=52"]);
        name(&agent, "api.test", &server);
    });
    assert!(!agent.logs().contains("has called from"));
    agent.sh("nft delete table inet deaf");
    world.move_stopped(&["server-1=53"]);
}

#[test]
fn nodes_swap_addresses_under_wireguard() {
    let cluster = up("swaps", &["--agents=2", "--server-arg=--flannel-backend=wireguard-native"]);
    let world = InUse::start(&cluster, &["server-1", "agent-1", "agent-2"]);
    world.move_running(&["agent-1=3", "agent-2=2"]);
    world.move_stopped(&["agent-1=53"]);
    world.move_stopped(&["server-1=2", "agent-2=1"]);

    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let outdated = format!("--server=https://{}:6443", server.address());
    agent.stop();
    world.renumber(&["server-1=81", "agent-1=82"]);
    server.await_word(&format!("The API is ready at https://{}", server.address()));
    world.follows("a move that an agent slept through", || agent.start_with(&["--no-wait", "--", &outdated]));
}

#[test]
fn an_address_that_a_flag_names_is_asked_back_and_a_side_link_is_not_taken() {
    let cluster = up("flags", &["--agents=1"]);
    let world = InUse::start(&cluster, &["server-1", "agent-1"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let (own, [a, b, c, _]) = (agent.address(), agent.address().octets());
    agent.sh("ip link add virbr0 up type bridge; ip address add 192.0.2.1/24 dev virbr0; ip address flush dev eth0");
    agent.await_word("if the server has a new address");
    world.follows("a cable that was out", || {
        agent.sh(&format!("ip address add {own}/24 dev eth0; ip route replace default via {a}.{b}.{c}.254"));
    });
    assert!(!agent.logs().contains("starting again"));

    for (flag, number) in [("--advertise-address", 51), ("--bind-address", 52), ("--node-ip", 53)] {
        let old = server.address();
        server.stop();
        server.start_with(&["--", &format!("{flag}={old}")]);
        world.renumber(&[&format!("server-1={number}")]);
        server.await_word(&format!("no link has the address {old} of {flag} any more"));
        server.stop();
        assert_mentions(&server.try_start(&[]).unwrap_err(), &[&format!("{flag} {old} is no"), "leave it out"]);
    }
    world.follows("the flag was left out", || server.start_with(&["--no-wait", "--"]));
}

#[test]
fn servers_on_a_shared_database_move() {
    let cluster = Sandbox::bare("shared-moves", &["--servers=2", "--agents=2"]);
    let database = cluster.host("agent-2");
    let run = format!("{DATABASES}/run");
    let _database = database.spawn(&["env", "LISTEN=0.0.0.0", &run, "postgres", "/var/lib/database", "5000"]);
    eventually("the database", PATIENCE, || {
        database.try_run(&[&format!("{DATABASES}/ask"), "postgres", "5000", "", "SELECT 1"])
    });
    let endpoint =
        format!("--datastore-endpoint=postgres://coracle:secret@{}:5000/moves?sslmode=disable", database.address());
    TRIO[..2].iter().for_each(|server| cluster.host(server).start_with(&["--", &endpoint]));
    cluster.host("agent-1").start();
    cluster.load(busybox_image());
    let world = InUse::start(&cluster, &["server-1", "server-2", "agent-1"]);
    world.move_running(&["server-2=52"]);
    world.move_stopped(&["server-1=61", "server-2=62"]);
}

#[test]
fn both_families_follow_and_a_temporary_address_is_never_taken() {
    let ranges = [
        "--server-arg=--cluster-cidr=10.42.0.0/16,fd00:42::/56",
        "--server-arg=--service-cidr=10.43.0.0/16,fd00:43::/112",
    ];
    let cluster = up("two-families", &[&["--agents=1"], &ranges[..]].concat());
    let world = InUse::start(&cluster, &["server-1", "agent-1"]);
    let agent = cluster.host("agent-1");
    // The kernel derives a temporary address from this one, and keeps it beside the node's next.
    agent.sh("echo 2 >/proc/sys/net/ipv6/conf/eth0/use_tempaddr
         ip address add 2001:db8::99/64 dev eth0 mngtmpaddr nodad valid_lft 3600 preferred_lft 3600");
    eventually("a temporary address", PATIENCE, || {
        holds(&agent.sh("ip address show dev eth0 -tentative"), "temporary")
    });
    world.move_running(&["server-1=51"]);
    assert!(!agent.logs().contains("starting again"));

    agent.sh(&format!("ip address del {}/64 dev eth0", agent.address6()));
    let addresses = || cluster.field("node/agent-1", ".status.addresses[?(@.type=='InternalIP')].address");
    let lasting = format!("{} 2001:db8::99", agent.address());
    eventually("the lasting address", PATIENCE, || Some(addresses()).filter(|all| *all != lasting).map_or(Ok(()), Err));
    agent.sh("ip address del 2001:db8::99/64 dev eth0");
    world.move_running(&["agent-1=52"]);
    assert_eq!(addresses(), format!("{} {}", agent.address(), agent.address6()));
    let pod = cluster.field(&format!("pod/{}", cluster.pod_of("moves-server-1")), ".status.podIPs[1].ip");
    eventually("IPv6 traffic", PATIENCE, || {
        cluster.try_exec("moves-agent-1", &format!("timeout 3 wget -qO- http://[{pod}]:8080"))
    });
}

#[test]
fn a_server_without_etcd_follows_a_member_without_a_node_by_its_name() {
    let cluster = Sandbox::bare("split-moves", &["--servers=2"]);
    let (member, other) = (cluster.host("server-1"), cluster.host("server-2"));
    member.start_with(&["--", "--disable-agent", "--tls-san=etcd.test"]);
    name(&other, "etcd.test", &member);
    other.start_with(&["--", "--disable-agent", "--disable-etcd", "--server=https://etcd.test:6443"]);
    coracle(&["sandbox", "move", cluster.name(), "server-1=51"]);
    name(&other, "etcd.test", &member);
    eventually("the member's URL", PATIENCE, || {
        let listed = other.try_sh("curl -fksS -m 3 https://127.0.0.1:6443/db/info")?;
        holds(&listed, &format!("https://{}:2380", member.address()))
    });
    eventually("a write", PATIENCE, || {
        other.try_sh("kubectl --request-timeout=3s label --overwrite namespace/default moved=yes")
    });
}
