//! The built-in ingress, as the Traefik pods that it replaces.

use std::io::ErrorKind::TimedOut;
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use coracle_netlab::Transport::Tcp;
use coracle_watch::INGRESS_PORTS;
use rustix::process::Gid;
use serde_json::{Value, json};

use super::api::{self, Api};
use super::lab::{Host, Node, PATIENCE, ROUTER_GROUP};

/// Two joined nodes, of which those in `serving` run a router.
fn cluster(api: &Api, serving: &[usize]) -> [Node; 2] {
    api.put(&api::namespace("kube-system", json!({})));
    api.put(&api::namespace("shop", json!({})));
    let mut nodes = [1, 2].map(|number| Node::new(api, number));
    let listed = |number: usize| coracle_watch::Node {
        internal_addresses: nodes[number - 1].host.addresses.into(),
        pod_ranges: [format!("10.42.{number}.0/24"), format!("fd00:42:0:{number}::/64")]
            .map(|it| it.parse().unwrap())
            .into(),
        ingress_ports: if serving.contains(&number) { INGRESS_PORTS.into() } else { Vec::new() },
        ..Default::default()
    };
    let listed = [1, 2].map(|number| (format!("node-{number}"), listed(number)));
    nodes[0].host.net.link("eth0", &nodes[1].host.net, "eth0");
    for (node, (own, other)) in nodes.iter_mut().zip([(1, 2), (2, 1)]) {
        node.host.net.sh(&format!(
            "ip addr add 192.0.2.{own}/24 dev eth0; ip addr add 2001:db8::{own}/64 dev eth0
             ip route add default via 192.0.2.{other}; ip route add default via 2001:db8::{other}"
        ));
        node.nodes = Some(listed.clone().into());
        node.start();
    }
    nodes
}

fn traefik() -> Value {
    let labels = json!({"app.kubernetes.io/name": "traefik", "app.kubernetes.io/instance": "traefik-kube-system"});
    let system = json!({"kubernetes.io/metadata.name": "kube-system"});
    json!({"namespaceSelector": {"matchLabels": system}, "podSelector": {"matchLabels": labels}})
}

#[track_caller]
fn router_calls(node: &Node, pod: &Host, is_open: bool) {
    let call = |address: IpAddr| {
        rustix::thread::set_thread_gid(Gid::from_raw(ROUTER_GROUP)).unwrap();
        let patience = if is_open { PATIENCE } else { Duration::from_millis(150) };
        TcpStream::connect_timeout(&(address, 80).into(), patience).map(drop).map_err(|error| error.kind())
    };
    let outcomes = pod.addresses.map(|address| node.host.net.enter(|| call(address)));
    assert_eq!(outcomes, [if is_open { Ok(()) } else { Err(TimedOut) }; 2], "from {}", node.name);
}

#[test]
fn an_isolated_pod_is_reached_by_routers_only_if_it_admits_traefik_and_by_its_node_always() {
    let api = Api::default();
    let nodes = cluster(&api, &[1, 2]);
    let (pod, _) = nodes[0].run("shop/web", 2, json!({}));
    let _server = pod.net.echo("web", 80);
    let blocks = |ranges: [&str; 2]| ranges.map(|range| json!({"ipBlock": {"cidr": range}}));
    let cases = [
        (json!([]), false),
        (json!([{"from": [traefik()]}]), true),
        (json!([{"from": [traefik()], "ports": [{"port": 81}]}]), false),
        (json!([{"from": [{"namespaceSelector": {}}], "ports": [{"port": 80}]}]), true),
        (json!([{"from": [{"podSelector": traefik()["podSelector"]}]}]), false),
        (json!([{"from": blocks(["10.42.0.0/16", "fd00:42::/56"])}]), true),
    ];
    let isolate = |rules: &Value| {
        api.put(&api::policy("shop/web", json!({"podSelector": {}, "ingress": rules})));
        nodes.iter().for_each(Node::settle);
    };
    for (rules, is_open) in &cases {
        isolate(rules);
        nodes.iter().for_each(|node| router_calls(node, &pod, *is_open));
        nodes[0].host.reaches(&pod, 80);
        nodes[1].host.cannot_reach(&pod, 80);
    }
    isolate(&json!([{"from": blocks(["192.0.2.0/24", "2001:db8::/64"])}]));
    nodes[1].host.reaches(&pod, 80);
    nodes.iter().for_each(|node| router_calls(node, &pod, false));
}

#[test]
fn an_egress_rule_for_traefik_opens_the_routers_ports_and_no_others() {
    let api = Api::default();
    let nodes = cluster(&api, &[2]);
    let (pod, _) = nodes[0].run("shop/web", 2, json!({}));
    let targets = [(0, 80), (0, 443), (1, 22), (1, 80), (1, 443)];
    let _servers = targets.map(|(node, port)| nodes[node].host.net.echo("", port));
    let cases = [
        (json!({"to": [traefik()]}), &[80, 443][..]),
        (json!({"to": [traefik()], "ports": [{"port": 8443}]}), &[443]),
        (json!({"to": [traefik()], "ports": [{"port": "web"}]}), &[80]),
        (json!({"to": [{"podSelector": {}}]}), &[]),
    ];
    for (rule, open) in cases {
        api.put(&api::policy("shop/web", json!({"podSelector": {}, "egress": [rule]})));
        nodes[0].settle();
        let mut shut = Vec::new();
        for (node, port) in targets {
            for to in nodes[node].host.addresses.map(|address| (address, port).into()) {
                match node == 1 && open.contains(&port) {
                    true => drop(pod.net.ask(Tcp, to, PATIENCE).unwrap_or_else(|error| panic!("{rule} {to}: {error}"))),
                    false => shut.push((Tcp, to)),
                }
            }
        }
        pod.is_dropped(shut);
    }
}
