//! The load balancer, with real packets.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use coracle_netlab::{Answer, Net, Transport};
use serde_json::{Value, json};

use crate::harness::{IdlePod, PATIENCE, Sandbox, eventually, holds};
use crate::world::{disturb, world};

const NODES: [&str; 3] = ["server-1", "agent-1", "agent-2"];
const BACKEND_PORT: u16 = 8080;
const PREFIX: &str = "svccontroller.k3s.cattle.io";
const SILENCE: Duration = Duration::from_millis(500);

/// A namespace whose Services lead to the pod `web`.
struct Space<'a> {
    cluster: &'a Sandbox,
    name: &'static str,
}

impl<'a> Space<'a> {
    fn new(cluster: &'a Sandbox, name: &'static str) -> Self {
        cluster.kubectl(&["create", "namespace", name]);
        Self { cluster, name }
    }

    fn kubectl(&self, words: &[&str]) -> String {
        self.cluster.kubectl(&[&["-n", self.name], words].concat())
    }

    fn web_on(&self, node: &str) -> IdlePod {
        IdlePod::on(node, &format!("{}/web", self.name))
    }

    /// TCP and UDP.
    fn expose(&self, name: &str, port: u16, mut spec: Value) {
        let port =
            |it: &str| json!({"name": it.to_lowercase(), "protocol": it, "port": port, "targetPort": BACKEND_PORT});
        (spec["type"], spec["selector"]) = ("LoadBalancer".into(), json!({"app": "web"}));
        spec["ports"] = json!([port("TCP"), port("UDP")]);
        let metadata = json!({"namespace": self.name, "name": name});
        self.cluster
            .apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}).to_string());
    }

    fn listed(&self, service: &str) -> Vec<IpAddr> {
        let list = self.kubectl(&["get", "service", service, "-o", "jsonpath={.status.loadBalancer.ingress[*].ip}"]);
        list.split_whitespace().map(|address| address.parse().unwrap()).collect()
    }

    #[track_caller]
    fn await_listed(&self, service: &str, expected: &[IpAddr]) {
        let mut expected = expected.to_vec();
        expected.sort();
        eventually(&format!("{service} at {expected:?}"), PATIENCE, || match self.listed(service) {
            listed if listed == expected => Ok(()),
            listed => Err(format!("{listed:?}")),
        });
    }

    #[track_caller]
    fn await_event(&self, service: &str, text: &str) {
        let about = format!("--field-selector=involvedObject.name={service},type=Warning");
        eventually("an Event", PATIENCE, || holds(&self.kubectl(&["get", "events", &about]), text));
    }
}

fn ipv4(cluster: &Sandbox, nodes: &[&str]) -> Vec<IpAddr> {
    nodes.iter().map(|node| cluster.host(node).address().into()).collect()
}

/// From the machine, which is outside the cluster.
fn outside() -> Net {
    Net::of_process(std::process::id())
}

/// Over both transports; returns the caller's address as it was seen.
#[track_caller]
fn await_answer(from: &Net, to: (IpAddr, u16), name: &str) -> IpAddr {
    let ask = |transport| match from.ask(transport, to.into(), SILENCE) {
        Ok(Answer { name: answered, source }) if answered == name => Ok(source),
        other => Err(format!("{other:?}")),
    };
    eventually(&format!("{name} at {to:?}"), PATIENCE, || ask(Transport::Udp).and(ask(Transport::Tcp)))
}

/// The address from which the machine calls.
fn caller(to: IpAddr) -> IpAddr {
    let any: IpAddr = if to.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
    let socket = std::net::UdpSocket::bind((any, 0)).unwrap();
    socket.connect((to, 9)).unwrap();
    socket.local_addr().unwrap().ip()
}

#[test]
fn a_service_answers_on_the_nodes_by_its_families_policy_and_source_ranges() {
    let cluster = world();
    let space = Space::new(&cluster, "lb-serves");
    let (all4, agent) = (ipv4(&cluster, &NODES), cluster.host("agent-1"));
    let all: Vec<IpAddr> = NODES.iter().map(|node| cluster.host(node).address6().into()).chain(all4.clone()).collect();
    space.expose("plain", 7100, json!({"ipFamilyPolicy": "RequireDualStack"}));
    space.expose("local", 7101, json!({"ipFamilyPolicy": "RequireDualStack", "externalTrafficPolicy": "Local"}));
    let ranges = json!([format!("{}/32", caller(all4[0]))]);
    space.expose("guarded", 7102, json!({"ipFamilyPolicy": "RequireDualStack", "loadBalancerSourceRanges": ranges}));
    space.expose("classed", 7103, json!({"loadBalancerClass": "example.test/other"}));
    let pod = cluster.run_pods(&[space.web_on("agent-1")]).remove(0);
    let _web = pod.net.echo("web", BACKEND_PORT);

    space.await_listed("plain", &all);
    for &address in &all {
        assert_ne!(await_answer(&outside(), (address, 7100), "web"), caller(address));
        await_answer(&pod.net, (address, 7100), "web");
    }
    let own = [agent.address().into(), agent.address6().into()];
    space.await_listed("local", &own);
    for address in own {
        assert_eq!(await_answer(&outside(), (address, 7101), "web"), caller(address));
    }
    space.await_listed("guarded", &all4);
    await_answer(&outside(), (own[0], 7102), "web");
    assert!(pod.net.ask(Transport::Tcp, (own[0], 7102).into(), SILENCE).is_err());
    assert!(outside().ask(Transport::Tcp, (own[1], 7102).into(), SILENCE).is_err());
    assert_eq!(space.listed("classed"), [] as [IpAddr; 0]);

    space.kubectl(&["delete", "pod", "web"]);
    space.await_listed("local", &[]);
    space.kubectl(&["delete", "services", "--all"]);
    eventually("the port to close", PATIENCE, || match outside().ask(Transport::Tcp, (own[0], 7100).into(), SILENCE) {
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => Ok(()),
        other => Err(format!("{other:?}")),
    });
}

#[test]
fn a_held_port_is_never_taken_and_is_served_once_it_comes_free() {
    let cluster = world();
    let space = Space::new(&cluster, "lb-held");
    let (all, host) = (ipv4(&cluster, &NODES), cluster.host("agent-2").net());
    let daemon = host.echo("daemon", 7110);
    let ports = json!([{"containerPort": BACKEND_PORT, "hostPort": 7111}]);
    let pod = cluster.run_pods(&[IdlePod { ports, ..space.web_on("agent-1") }]).remove(0);
    let _web = pod.net.echo("web", BACKEND_PORT);
    let services =
        [("api", 6443), ("kubelet", 10250), ("vxlan", 8472), ("pod", 7111), ("a-older", 7112), ("b-younger", 7112)];
    services.into_iter().for_each(|(name, port)| space.expose(name, port, json!({})));
    space.await_listed("a-older", &all);
    space.await_listed("pod", &[all[0], all[2]]);
    for (service, text) in [
        ("api", "port 6443/TCP is held by Coracle for the API"),
        ("kubelet", "port 10250/TCP is held by Coracle for the kubelet"),
        ("vxlan", "port 8472/UDP is held by Coracle for the overlay"),
        ("b-younger", "port 7112/TCP is held by the Service lb-held/a-older"),
    ] {
        space.await_event(service, text);
        assert_eq!(space.listed(service), [] as [IpAddr; 0]);
    }
    space.await_event("pod", "port 7111/TCP is held by the pod lb-held/web on agent-1");
    cluster.host("server-1").await_word("is held by");

    // A Service that is listed for the node already moves to the daemon's port.
    let callers = [outside(), pod.net.clone(), cluster.host("server-1").net()];
    std::thread::scope(|scope| {
        let moving = scope.spawn(|| {
            let edit =
                [0, 1].map(|it| json!({"op": "replace", "path": format!("/spec/ports/{it}/port"), "value": 7110}));
            space.kubectl(&["patch", "service", "a-older", "--type=json", "-p", &json!(edit).to_string()]);
            eventually("the new port", PATIENCE, || {
                holds(&space.kubectl(&["get", "service", "a-older", "-o", "jsonpath={.status}"]), "7110")
            });
            space.await_listed("a-older", &all[..2]);
        });
        while !moving.is_finished() {
            for caller in &callers {
                assert_eq!(caller.ask(Transport::Tcp, SocketAddr::new(all[2], 7110), PATIENCE).unwrap().name, "daemon");
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    space.await_event("a-older", "on agent-2");
    drop(daemon);
    space.await_listed("b-younger", &all);
    space.await_listed("a-older", &all);
    await_answer(&outside(), (all[2], 7110), "web");
    space.kubectl(&["delete", "services,pods", "--all"]);
}

#[test]
fn labels_readiness_and_a_nodes_own_flags_decide_where_a_service_is_listed() {
    const SETTINGS: &str = "/etc/coracle/config.yaml.d/addresses.yaml";
    let cluster = disturb();
    let (space, agent, all) = (Space::new(&cluster, "lb-nodes"), cluster.host("agent-2"), ipv4(&cluster, &NODES));
    let plain = crate::cloud::addresses(&cluster, "agent-2");
    space.expose("web", 7120, json!({}));
    let pod = cluster.run_pods(&[space.web_on("agent-1")]).remove(0);
    let _web = pod.net.echo("web", BACKEND_PORT);
    space.await_listed("web", &all);

    let [enable, pool] = ["enablelb", "lbpool"].map(|name| format!("{PREFIX}/{name}"));
    cluster.kubectl(&["label", "node", "agent-1", "agent-2", &format!("{enable}=true")]);
    space.await_listed("web", &all[1..]);
    space.kubectl(&["label", "service", "web", &format!("{pool}=east")]);
    space.await_event("web", "no node is chosen");
    cluster.kubectl(&["label", "node", "agent-2", &format!("{pool}=east")]);
    space.await_listed("web", &all[2..]);
    cluster.kubectl(&["label", "node", "agent-1", "agent-2", &format!("{enable}-"), &format!("{pool}-")]);
    space.await_listed("web", &all);

    agent.stop();
    await_answer(&outside(), (all[2], 7120), "web");
    // What the controller manager would write most of a minute later.
    let lost = r#"{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}"#;
    cluster.kubectl(&["patch", "node", "agent-2", "--subresource=status", "-p", lost]);
    space.await_listed("web", &all[..2]);

    // No link has the external address: as behind a 1:1 NAT, packets arrive for the node's own.
    let public = IpAddr::from([203, 0, 113, 20]);
    agent.write(
        SETTINGS,
        format!("node-external-ip: {public}\nnode-internal-dns: in.test\nnode-external-dns: out.test\n"),
    );
    agent.start();
    space.await_listed("web", &[public]);
    let more = format!("ExternalIP={public} InternalDNS=in.test ExternalDNS=out.test Hostname");
    assert_eq!(crate::cloud::addresses(&cluster, "agent-2"), plain.replace("Hostname", &more));
    await_answer(&outside(), (all[2], 7120), "web");

    agent.stop();
    agent.write(SETTINGS, "service-proxy: kube-proxy\n");
    agent.start();
    space.await_listed("web", &all);
    assert_eq!(crate::cloud::addresses(&cluster, "agent-2"), plain);
    assert!(!agent.sh("nft list chains").contains("svc-dispatch"));
    await_answer(&outside(), (all[2], 7120), "web");

    space.kubectl(&["delete", "services,pods", "--all"]);
    agent.stop();
    agent.run(&["rm", SETTINGS]);
    agent.start();
    eventually("the node to say nothing of ports", PATIENCE, || {
        let annotations = cluster.field("node/agent-2", ".metadata.annotations");
        if annotations.contains("7120/") { Err(annotations) } else { Ok(()) }
    });
}

const THEIRS: [u8; 4] = [203, 0, 113, 30];

pub fn before_off(cluster: &Sandbox) {
    let (space, own) = (Space::new(cluster, "lb-off"), ipv4(cluster, &["server-1"]));
    space.expose("theirs", 7131, json!({}));
    space.await_listed("theirs", &own);
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": IpAddr::from(THEIRS)}]}}}).to_string();
    space.kubectl(&["patch", "service", "theirs", "--subresource=status", "--type=merge", "-p", &status]);
    space.expose("ours", 7130, json!({}));
    space.await_listed("ours", &own);
    assert_eq!(space.listed("theirs"), [IpAddr::from(THEIRS)]);
}

pub fn after_off(cluster: &Sandbox) {
    let space = Space { cluster, name: "lb-off" };
    space.await_listed("ours", &[]);
    assert_eq!(space.listed("theirs"), [IpAddr::from(THEIRS)]);
}

pub fn before_loss(cluster: &Sandbox) {
    let space = Space::new(cluster, "lb-loss");
    space.expose("web", 7140, json!({}));
    space.await_listed("web", &ipv4(cluster, &["server-1", "server-2", "server-3"]));
}

pub fn after_loss(cluster: &Sandbox) {
    let (server, kubectl) = (cluster.host("server-2"), "kubectl --request-timeout 5s");
    eventually("a label", PATIENCE, || server.try_sh(&format!("{kubectl} label node server-2 {PREFIX}/enablelb=true")));
    let (read, own) = (format!("{kubectl} -n lb-loss get service web -o json"), server.address().to_string());
    eventually("another server to follow it", PATIENCE, || {
        let service: Value = serde_json::from_str(&server.try_sh(&read)?).unwrap();
        let listed = &service["status"]["loadBalancer"]["ingress"];
        if listed[0]["ip"] == own && listed[1].is_null() { Ok(()) } else { Err(listed.to_string()) }
    });
}
