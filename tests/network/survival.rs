//! One cluster of two nodes goes through restarts, flushes, a lost bridge, a strict firewall, and new addresses.

use std::time::Duration;

use coracle_netlab::Transport;
use serde_json::json;

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::traffic::{HOST_PORT, Traffic};

const MOMENT: Duration = Duration::from_millis(300);

#[test]
fn traffic_outlasts_whatever_happens_to_coracle_and_its_rules() {
    let cluster = Sandbox::up("survival", &["--agents=1"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    assert_eq!(cluster.kubectl(&["get", "pods", "-A", "-o", "name"]), "", "no system pod");
    let traffic = Traffic::start(&cluster, "server-1", "agent-1");
    let containers = cluster.containers();

    traffic.undisturbed_by(|| twenty_restarts_change_no_rule(&agent));
    [&server, &agent].into_iter().for_each(|host| a_flush_heals(host, &traffic));
    traffic.undisturbed_by(|| {
        kill_coracle(&server);
        kill_coracle(&agent);
        start_alone(&agent);
        agent.stop();
        let copies = || agent.logs().matches("Keeping the svc rules").count();
        let before = copies();
        start_alone(&agent);
        eventually("the rules to be taken over", PATIENCE, || (copies() > before).then_some(()).ok_or(agent.logs()));
    });
    a_flush_heals(&agent, &traffic);
    the_host_port_answers(&agent, &traffic);
    a_deleted_bridge_heals(&agent, &traffic);
    traffic.undisturbed_by(|| {
        server.start();
        agent.await_ready();
    });

    a_strict_firewall_is_named(&agent, &traffic);
    the_dns_objects_heal(&cluster, &traffic);
    peers_follow_a_new_address(&cluster, &agent, &traffic);
    assert_eq!(cluster.containers(), containers);
    pods_follow_a_new_range(&cluster, &agent, &traffic);
    [&server, &agent].into_iter().for_each(|host| {
        let no_warnings = || Some(host.status()["warnings"].take()).filter(|all| *all != json!([]));
        eventually("no warning", PATIENCE, || no_warnings().map_or(Ok(()), |all| Err(all.to_string())));
    });
}

fn kill_coracle(host: &Host) {
    host.sh(&format!("kill -9 {}", host.coracle_pid().unwrap()));
    eventually("the sandbox to notice", PATIENCE, || host.coracle_pid().map_or(Ok(()), |pid| Err(pid.to_string())));
}

fn start_alone(agent: &Host) {
    agent.start_with(&["--no-wait"]);
    eventually("the kubelet", PATIENCE, || holds(&agent.process("kubelet").to_string(), "running"));
}

fn twenty_restarts_change_no_rule(host: &Host) {
    host.sh("nft 'table inet foreign { chain mine { type filter hook forward priority 10; tcp dport 9 drop; }; }'");
    // Chains and elements come in no fixed order. A foreign rule that was made again would have another handle.
    let rules = || {
        host.sh(
            "nft -s list ruleset | tr -s ',{} \\t' '\\n' | sort | uniq -c; nft -a list table inet foreign; ip route",
        )
    };
    let (before, dns) = (rules(), host.process("dns")["pid"].take());
    for restart in 0..20 {
        if restart % 4 == 0 {
            kill_coracle(host)
        } else {
            host.stop()
        }
        host.start();
    }
    assert_eq!(rules(), before);
    assert!(dns.is_u64() && host.process("dns")["pid"] == dns, "the DNS process is adopted");
}

fn a_flush_heals(host: &Host, traffic: &Traffic) {
    host.net().sh("nft flush ruleset");
    eventually("the rules to return", Duration::from_secs(5), || {
        traffic.flows(MOMENT).and(traffic.keeps_out_the_stranger())
    });
}

fn the_host_port_answers(host: &Host, traffic: &Traffic) {
    let port = (host.address(), HOST_PORT).into();
    eventually("the host port", Duration::from_secs(5), || {
        traffic.client.ask(Transport::Tcp, port, MOMENT).map_err(|error| error.to_string())
    });
    assert_eq!(host.sh("nft list table ip cni_hostport | grep -c 'dnat to'").trim(), "1");
}

fn a_deleted_bridge_heals(host: &Host, traffic: &Traffic) {
    host.sh("ip link del cni0");
    eventually("the bridge to return", Duration::from_secs(10), || traffic.flows(MOMENT));
    traffic.keeps_out_the_stranger().unwrap();
    the_host_port_answers(host, traffic);
}

fn pods_follow_a_new_range(cluster: &Sandbox, host: &Host, traffic: &Traffic) {
    host.stop();
    let mut status = cluster.get(&["node/agent-1"])["status"].take();
    cluster.kubectl(&["delete", "node/agent-1"]);
    // Left to itself, the controller may hand out the same range again. A kubelet that sees its pods before it has
    // reported rejects them from a Node with no room.
    let room = json!({"capacity": status["capacity"].take(), "allocatable": status["allocatable"].take()});
    let (metadata, spec) = (json!({"name": "agent-1"}), json!({"podCIDR": "10.42.77.0/24"}));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": room});
    cluster.apply(&node.to_string());
    host.start();
    for pod in ["server", "stranger"] {
        let status = || cluster.field(&format!("pod/{pod}"), ".status");
        eventually("an address in the new range", PATIENCE, || holds(&status(), "\"podIP\":\"10.42.77."));
        assert_mentions(&host.logs(), &[&format!("restarting the pod default/{pod}")]);
    }
    let _echo = eventually("the new container", PATIENCE, || {
        holds(&cluster.field("pod/server", ".status.containerStatuses[0].restartCount"), "1")?;
        Ok(cluster.pod_net("server").echo("server", 8080))
    });
    eventually("traffic", PATIENCE, || {
        traffic.client.ask(Transport::Tcp, traffic.service, MOMENT).map_err(|error| error.to_string())
    });
    assert!(!host.sh("nft list table ip cni_hostport").contains("10.42.1."), "a rule of the old range");
}

fn a_strict_firewall_is_named(host: &Host, traffic: &Traffic) {
    host.sh("nft 'table inet strict { chain through { type filter hook forward priority 0; policy drop; }; }'");
    traffic.flows(MOMENT).expect_err("the firewall's effect");
    let advice = eventually("advice", PATIENCE, || {
        let warnings = host.status()["warnings"].take();
        let all = warnings.as_array().into_iter().flatten().filter_map(|warning| warning.as_str());
        all.map(str::to_owned).find(|warning| warning.contains("strict")).ok_or(warnings.to_string())
    });
    assert_mentions(&advice, &["through"]);
    advice.lines().filter(|line| line.trim().starts_with("nft ")).for_each(|command| _ = host.sh(command));
    traffic.flows(Duration::from_secs(10)).expect(&advice);
    traffic.keeps_out_the_stranger().unwrap();
}

fn the_dns_objects_heal(cluster: &Sandbox, traffic: &Traffic) {
    cluster.kubectl(&[
        "-n",
        "kube-system",
        "patch",
        "service/kube-dns",
        "-p",
        r#"{"spec":{"internalTrafficPolicy":"Cluster"}}"#,
    ]);
    let policy =
        || cluster.get(&["-n", "kube-system", "service/kube-dns"])["spec"]["internalTrafficPolicy"].to_string();
    eventually("the Service to be mended", PATIENCE, || holds(&policy(), "Local"));
    cluster.kubectl(&["-n", "kube-system", "delete", "--all", "endpointslices,services"]);
    eventually("DNS", PATIENCE, || traffic.flows(MOMENT));
}

fn peers_follow_a_new_address(cluster: &Sandbox, host: &Host, traffic: &Traffic) {
    let (old, [a, b, c, _]) = (host.address(), host.address().octets());
    let (new, router) = (format!("{a}.{b}.{c}.200"), format!("{a}.{b}.{c}.253"));
    host.sh(&format!(
        "ip address del {old}/24 dev eth0; ip address add {new}/24 dev eth0; ip route replace default via {router}"
    ));
    eventually("the Node's address", PATIENCE, || holds(&cluster.field("node/agent-1", ".status.addresses"), &new));
    eventually("traffic", PATIENCE, || traffic.flows(MOMENT));
    eventually("exec", PATIENCE, || cluster.try_kubectl(&["exec", "server", "--", "true"]));
}
