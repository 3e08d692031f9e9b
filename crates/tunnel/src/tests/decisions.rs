//! The pure functions: which way a connection goes, what an agent allows, which tunnels it keeps.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use coracle_config::EgressMode::{self, Agent, Cluster, Disabled};
use coracle_watch::{Items, Node, Pod};

use crate::agent::allow::Rules;
use crate::agent::{Change, Health, plan};
use crate::nodes::route::{Map, NodeIndex, PodIndex, Route};

fn node(number: u8) -> Node {
    Node {
        internal_addresses: vec![[192, 0, 2, number].into()],
        external_addresses: vec![format!("2001:db8::{number}").parse().unwrap()],
        pod_ranges: vec![format!("10.42.{number}.0/24").parse().unwrap()],
        kubelet_port: Some(10250),
        has_agent: true,
        carries_egress: true,
        ..Node::default()
    }
}

fn pods() -> Items<Pod> {
    let pod = |address: &str, host_network| Pod {
        node: "up".into(),
        addresses: vec![address.parse().unwrap()],
        host_network,
        tcp_ports: vec![9443],
    };
    [("plain".into(), pod("10.42.2.7", false)), ("host".into(), pod("192.0.2.2", true))].into()
}

/// Nodes whose names start with `up` are connected.
fn route(mode: EgressMode, more: &[(&str, Node)], host: &str, port: u16) -> String {
    let nodes = [
        ("own", node(1)),
        ("up", node(2)),
        ("down", node(3)),
        ("stock", Node { has_agent: false, carries_egress: false, ..node(4) }),
        ("up-moved", Node { kubelet_port: Some(20250), carries_egress: false, ..node(5) }),
    ];
    let nodes = nodes.iter().chain(more).map(|(name, node)| (name.to_string(), node.clone())).collect();
    let map = Map { mode, own_node: Some("own"), nodes: &NodeIndex::new(&nodes), pods: &PodIndex::new(&pods()) };
    match map.route(host, port, |node| node.starts_with("up")) {
        Ok(Route::Direct) => "direct".into(),
        Ok(Route::Tunnel { node, target }) => format!("{node} {target}"),
        Err(refusal) => refusal.to_string().split(';').next().unwrap().into(),
    }
}

#[test]
fn each_mode_sends_its_own_targets_through_tunnels() {
    let cases = [
        (Disabled, "192.0.2.2", 10250, "direct"),
        (Agent, "192.0.2.2", 10250, "up 127.0.0.1:10250"),
        (Agent, "2001:db8::2", 10010, "up 127.0.0.1:10010"),
        (Agent, "up", 10250, "up 127.0.0.1:10250"),
        (Agent, "192.0.2.5", 20250, "up-moved 127.0.0.1:20250"),
        (Agent, "192.0.2.5", 10250, "direct"),
        (Agent, "192.0.2.1", 10250, "direct"),
        (Agent, "192.0.2.4", 10250, "direct"),
        (Agent, "192.0.2.3", 10250, "node down has no tunnel to this server"),
        (Agent, "192.0.2.2", 9443, "direct"),
        (Agent, "10.42.2.7", 9443, "direct"),
        (EgressMode::Pod, "10.42.2.7", 10250, "up 10.42.2.7:10250"),
        (EgressMode::Pod, "192.0.2.2", 9443, "up 192.0.2.2:9443"),
        (EgressMode::Pod, "10.42.2.8", 9443, "direct"),
        (Cluster, "10.42.2.8", 9443, "up 10.42.2.8:9443"),
        (Cluster, "2001:db8::2", 22, "up [2001:db8::2]:22"),
        (Cluster, "10.42.1.8", 9443, "direct"),
        (Cluster, "10.42.3.8", 9443, "node down has no tunnel to this server"),
        (Cluster, "10.42.5.8", 9443, "direct"),
        (Cluster, "10.42.9.8", 9443, "direct"),
        (Cluster, "up", 443, "direct"),
        (Cluster, "hooks.example.com", 443, "direct"),
    ];
    for (mode, host, port, expected) in cases {
        assert_eq!(route(mode, &[], host, port), expected, "{mode} {host} {port}");
    }
}

#[test]
fn a_node_cannot_capture_an_address_by_claiming_it() {
    let claiming = |number| route(Agent, &[("up-too", node(number))], &format!("192.0.2.{number}"), 10250);
    assert_eq!(claiming(1), "direct");
    assert_eq!(claiming(2), "nodes up, up-too all claim the address 192.0.2.2");
    assert_eq!(claiming(4), "nodes stock, up-too all claim the address 192.0.2.4");
    let pod = route(
        EgressMode::Pod,
        &[("up-too", Node { internal_addresses: vec![[10, 42, 2, 7].into()], ..node(9) })],
        "10.42.2.7",
        443,
    );
    assert_eq!(pod, "nodes up, up-too all claim the address 10.42.2.7");
    let loopback = Node { internal_addresses: vec![[127, 0, 0, 1].into()], ..node(9) };
    assert_eq!(route(Cluster, &[("up-too", loopback)], "127.0.0.1", 10250), "direct");
}

#[test]
fn an_address_that_a_dead_node_left_goes_to_the_one_that_is_connected() {
    assert_eq!(route(Agent, &[("up-new", node(3))], "192.0.2.3", 10250), "up-new 127.0.0.1:10250");
    let both_down = route(Agent, &[("gone", node(3))], "192.0.2.3", 10250);
    assert_eq!(both_down, "nodes down, gone all claim the address 192.0.2.3");
}

#[test]
fn in_mode_pod_a_server_reaches_the_gateway_at_the_nodes_own_address() {
    let allows = |mode, target| {
        let (kubelet, node_addresses) = (([0, 0, 0, 0], 10250).into(), vec![[192, 0, 2, 2].into()]);
        Rules { mode, kubelet, node_addresses, cluster_ranges: Vec::new() }.allow_gateway(target, 6443).is_some()
    };
    assert!(allows(EgressMode::Pod, "tcp/192.0.2.2:6443"));
    assert!(!allows(EgressMode::Pod, "tcp/192.0.2.2:22") && !allows(EgressMode::Pod, "tcp/192.0.2.3:6443"));
    assert!(!allows(EgressMode::Agent, "tcp/192.0.2.2:6443"));
}

fn allow(mode: EgressMode, kubelet: &str, target: &str) -> Option<String> {
    let rules = Rules {
        mode,
        kubelet: kubelet.parse().unwrap(),
        node_addresses: vec![[192, 0, 2, 2].into()],
        cluster_ranges: vec!["10.42.0.0/16".parse().unwrap()],
    };
    rules.allow(target, &pods()).map(|address| address.to_string())
}

#[test]
fn an_agent_allows_what_its_mode_says_and_nothing_else() {
    let narrowest_mode = [
        ("tcp/127.0.0.1:10250", Some(Agent)),
        ("tcp/[::1]:10010", Some(Agent)),
        ("tcp/10.42.2.7:80", Some(EgressMode::Pod)),
        ("tcp/192.0.2.2:9443", Some(EgressMode::Pod)),
        ("tcp/192.0.2.2:22", Some(Cluster)),
        ("tcp/10.42.9.9:80", Some(Cluster)),
        ("tcp/127.0.0.1:9443", None),
        ("tcp/[::ffff:127.0.0.1]:22", None),
        ("tcp/0.0.0.0:22", None),
        ("tcp/192.0.2.3:10250", None),
        ("tcp/localhost:10250", None),
        ("udp/127.0.0.1:10250", None),
        ("unix//run/example.sock", None),
        ("", None),
    ];
    for (target, narrowest) in narrowest_mode {
        for mode in [Disabled, Agent, EgressMode::Pod, Cluster] {
            let expected = narrowest.is_some_and(|narrowest| mode >= narrowest);
            assert_eq!(allow(mode, "0.0.0.0:10250", target).is_some(), expected, "{mode} {target}");
        }
    }
}

#[test]
fn loopback_stands_for_the_kubelets_real_address() {
    assert_eq!(allow(Agent, "192.0.2.2:20250", "tcp/127.0.0.1:20250").unwrap(), "192.0.2.2:20250");
    assert_eq!(allow(Agent, "192.0.2.2:20250", "tcp/127.0.0.1:10010").unwrap(), "127.0.0.1:10010");
    assert_eq!(allow(Agent, "192.0.2.2:20250", "tcp/127.0.0.1:10250"), None);
    assert_eq!(allow(Agent, "[::]:10250", "tcp/127.0.0.1:10250").unwrap(), "[::1]:10250");
}

#[test]
fn new_tunnels_open_before_old_ones_close() {
    let [old, new, dead] = [1, 2, 3].map(|number| SocketAddr::from(([192, 0, 2, number], 6443)));
    let (listed, failed) = (BTreeSet::from([new, dead]), || Health::Failed(String::new()));
    assert_eq!(plan(&[(old, Health::Open)].into(), &listed), [Change::Open(new), Change::Open(dead)]);
    let with = |of_old, of_new, of_dead| plan(&[(old, of_old), (new, of_new), (dead, of_dead)].into(), &listed);
    assert_eq!(with(Health::Open, Health::Untried, failed()), []);
    assert_eq!(with(Health::Open, failed(), failed()), []);
    assert_eq!(with(Health::Open, Health::Open, failed()), [Change::Close(old)]);
    assert_eq!(with(failed(), failed(), failed()), [Change::Close(old)]);
}
