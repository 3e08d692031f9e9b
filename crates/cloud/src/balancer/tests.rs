use std::collections::BTreeSet;

use coracle_watch::{Endpoint, Protocol, ServicePort, Slice};
use fastrand::Rng;

use super::*;

const WEB: Port = Port(Protocol::Tcp, 80);
const TLS: Port = Port(Protocol::Tcp, 443);

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The Ready nodes `n1` and `n2`, which have both ports free.
struct Scene {
    hosts: Items<Host>,
    services: Items<Service>,
    complaints: String,
    tenures: Tenures,
}

impl Scene {
    fn new() -> Self {
        let host = |number: u8| {
            let internal = vec![ip(&format!("192.0.2.{number}")), ip(&format!("2001:db8::{number}"))];
            let mut host = Host { internal, is_ready: true, ..Host::default() };
            host.report.free = [WEB, TLS].into();
            (format!("n{number}"), host)
        };
        Self {
            hosts: [1, 2].map(host).into(),
            services: Items::new(),
            complaints: String::new(),
            tenures: Tenures::new(),
        }
    }

    fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    /// One that is new is the youngest.
    fn spec(&mut self, key: &str) -> &mut ServiceSpec {
        let (created, cluster_ips) = (self.services.len() as i64, vec![ip("10.43.0.1")]);
        let new = ServiceSpec { created, cluster_ips, balanced: Some(Box::default()), ..ServiceSpec::default() };
        Arc::make_mut(&mut self.services.entry(key.into()).or_insert(Service { spec: new.into(), slices: vec![] }).spec)
    }

    fn ask(&mut self, key: &str, ports: &[Port]) -> &mut ServiceSpec {
        let spec = self.spec(key);
        spec.ports = ports.iter().map(|it| ServicePort { protocol: it.0, port: it.1, ..Default::default() }).collect();
        spec
    }

    fn listed(&self, key: &str) -> &Listed {
        &self.services[key].spec.balanced.as_ref().unwrap().listed
    }

    /// Plans once, and writes. Says whether a status changed.
    fn step(&mut self) -> bool {
        let mut wishes = Items::new();
        follow(&mut wishes, &self.services, Changed::All, Wish::of);
        let mut has_changed = false;
        self.complaints.clear();
        for outcome in plan(&wishes, &self.hosts, &mut self.tenures) {
            self.complaints.extend(outcome.complaints.iter().map(|(_, text)| format!("{}: {text}\n", outcome.key)));
            has_changed |= outcome.listed != outcome.balanced.listed;
            self.spec(outcome.key).balanced.as_mut().unwrap().listed = outcome.listed;
        }
        has_changed
    }

    fn at(&mut self, key: &str) -> String {
        assert!((0..5).any(|_| !self.step()), "it does not settle");
        self.listed(key).keys().map(IpAddr::to_string).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn assert_complaint(&self, text: &str) {
        assert!(self.complaints.contains(text), "{}", self.complaints);
    }
}

#[test]
fn ready_nodes_that_have_confirmed_are_listed_by_external_address_if_any_has_one() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]).cluster_ips.push(ip("fd00:43::1"));
    assert_eq!(scene.at("a"), "192.0.2.1 192.0.2.2 2001:db8::1 2001:db8::2");
    scene.spec("a").source_ranges = vec!["2001:db8::/32".parse().unwrap()];
    assert_eq!(scene.at("a"), "2001:db8::1 2001:db8::2");
    scene.spec("a").source_ranges.clear();
    scene.host("n2").external = vec![ip("203.0.113.2")];
    assert_eq!(scene.at("a"), "203.0.113.2");
    scene.host("n2").is_ready = false;
    assert_eq!(scene.at("a"), "192.0.2.1 2001:db8::1");
    scene.host("n1").report.free.clear();
    assert_eq!((scene.at("a").as_str(), scene.complaints.as_str()), ("", ""));
}

#[test]
fn pools_count_once_a_node_has_the_label_and_may_share_a_port() {
    let mut scene = Scene::new();
    for (key, node) in [("a", "n1"), ("b", "n2")] {
        scene.ask(key, &[WEB]).balanced.as_mut().unwrap().pool = Some(key.into());
        scene.host(node).pool = Some(key.into());
    }
    assert_eq!(scene.at("a"), "192.0.2.1 192.0.2.2");
    scene.host("n1").is_enabled = Some(true);
    assert_eq!([scene.at("a"), scene.at("b")], ["192.0.2.1", ""]);
    scene.assert_complaint("b: no node is chosen for it; label one with svccontroller.k3s.cattle.io/enablelb=true and");
    scene.host("n2").is_enabled = Some(true);
    assert_eq!([scene.at("a"), scene.at("b")], ["192.0.2.1", "192.0.2.2"]);
}

#[test]
fn a_local_service_is_listed_where_a_pod_is_ready_and_keeps_its_port_elsewhere() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]).external_local = true;
    scene.ask("b", &[WEB]);
    let pod = |node: &str, ready| Endpoint { node: Some(node.into()), ready, ..Endpoint::ready(ip("10.42.0.2")) };
    let slice = Slice { endpoints: vec![pod("n1", false), pod("n2", true)], ports: Vec::new() };
    scene.services.get_mut("a").unwrap().slices = vec![slice.into()];
    assert_eq!([scene.at("a"), scene.at("b")], ["192.0.2.2", ""]);
    scene.assert_complaint("b: port 80/TCP is held by the Service a on n1, n2;");
}

#[test]
fn a_service_that_serves_keeps_its_port_from_an_older_one_until_it_goes() {
    let mut scene = Scene::new();
    scene.ask("old", &[TLS]);
    scene.ask("young", &[WEB]);
    scene.step();
    scene.ask("old", &[TLS, WEB]);
    assert_eq!([scene.at("old"), scene.at("young")], ["", "192.0.2.1 192.0.2.2"]);
    scene.services.remove("young");
    assert_eq!(scene.at("old"), "192.0.2.1 192.0.2.2");
}

#[test]
fn node_ports_and_external_ips_are_held_by_their_services() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]);
    let other = scene.ask("other", &[WEB]);
    (other.balanced, other.external_ips) = (None, vec![ip("192.0.2.1")]);
    assert_eq!(scene.at("a"), "192.0.2.2");
    scene.spec("other").ports[0].node_port = Some(WEB.1);
    assert_eq!(scene.at("a"), "");
    scene.assert_complaint("held by the Service other on n1, n2");
}

#[test]
fn a_node_cannot_give_away_a_port_at_an_address_that_another_has_too() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]);
    ["n1", "n2"].into_iter().for_each(|node| scene.host(node).external = vec![ip("203.0.113.1")]);
    scene.host("n1").report.free.clear();
    assert_eq!(scene.at("a"), "");
    scene.host("n1").report.held.insert(WEB, "the process httpd".into());
    assert_eq!(scene.at("a"), "");
    scene.assert_complaint("port 80/TCP is held by the process httpd on n1;");
}

#[test]
fn the_built_in_ingress_is_named_with_the_flag_that_frees_its_ports() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]);
    scene.host("n1").report.held.insert(WEB, "the process coracle".into());
    assert_eq!(scene.at("a"), "192.0.2.2");
    scene.assert_complaint("port 80/TCP is held by the built-in ingress on n1;");
    scene.assert_complaint("--disable traefik");
}

#[test]
fn a_node_cannot_unlist_another_by_naming_its_internal_address() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]);
    scene.host("n2").created = -1;
    scene.host("n1").report.held.insert(WEB, "it".into());
    scene.host("n1").external = vec![ip("192.0.2.2")];
    assert_eq!(scene.at("a"), "192.0.2.2");
    scene.host("n1").external.clear();
    scene.host("n1").internal.push(ip("192.0.2.2"));
    assert_eq!(scene.at("a"), "192.0.2.2");
    scene.host("n1").report.held.clear();
    scene.host("n2").report.free.clear();
    assert_eq!(scene.at("a"), "192.0.2.1");
}

#[test]
fn a_service_keeps_its_port_from_an_older_one_while_its_pod_or_its_node_is_away() {
    let mut scene = Scene::new();
    scene.ask("old", &[TLS]);
    scene.ask("young", &[WEB]).external_local = true;
    let set_pod = |scene: &mut Scene, ready| {
        let pod = Endpoint { node: Some("n1".into()), ready, ..Endpoint::ready(ip("10.42.0.2")) };
        let slice = Slice { endpoints: vec![pod], ports: Vec::new() };
        scene.services.get_mut("young").unwrap().slices = vec![slice.into()];
    };
    set_pod(&mut scene, true);
    scene.step();
    scene.ask("old", &[WEB]);
    for (pod, node) in [(true, true), (false, true), (true, true), (true, false), (true, true)] {
        set_pod(&mut scene, pod);
        scene.host("n1").is_ready = node;
        assert_eq!([scene.at("young"), scene.at("old")], [if pod && node { "192.0.2.1" } else { "" }, ""]);
    }
    set_pod(&mut scene, false);
    scene.step();
    scene.ask("young", &[TLS]);
    assert_eq!(scene.at("old"), "192.0.2.1 192.0.2.2");
}

#[test]
fn two_services_that_want_each_others_ports_do_not_wait_for_ever() {
    let mut scene = Scene::new();
    scene.ask("old", &[TLS]);
    scene.ask("young", &[WEB]);
    scene.step();
    ["old", "young"].into_iter().for_each(|key| _ = scene.ask(key, &[WEB, TLS]));
    assert_eq!([scene.at("old"), scene.at("young")], ["192.0.2.1 192.0.2.2", ""]);
}

#[test]
fn a_new_port_interrupts_no_old_one_and_is_listed_only_once_confirmed() {
    let mut scene = Scene::new();
    scene.ask("a", &[WEB]);
    scene.step();
    scene.ask("a", &[WEB, Port(Protocol::Udp, 80)]);
    assert!(!scene.step());
    assert_eq!(scene.at("a"), "192.0.2.1 192.0.2.2");
}

#[test]
fn whatever_changes_no_port_is_listed_twice_or_without_its_nodes_word() {
    let (mut scene, mut random, mut listings) = (Scene::new(), Rng::with_seed(7), 0);
    for _ in 0..5000 {
        let (key, node) = (random.u8(..4).to_string(), format!("n{}", random.u8(1..3)));
        let ports: Vec<_> = [WEB, TLS].into_iter().filter(|_| random.u8(..3) > 0).collect();
        match random.u8(..6) {
            0 => _ = scene.services.remove(&key),
            1 | 2 => _ = scene.ask(&key, &ports),
            3 => scene.host(&node).report.free = ports.into_iter().collect(),
            4 => scene.host(&node).is_ready = random.u8(..4) > 0,
            _ => scene.host(&node).external = Vec::from_iter(random.bool().then(|| ip("203.0.113.1"))),
        }
        scene.step();
        let mut taken = BTreeSet::new();
        for (address, ports) in scene.services.keys().flat_map(|key| scene.listed(key)) {
            let owners = scene.hosts.values().filter(|host| host.is_ready && host.addresses().any(|it| it == *address));
            let owners: Vec<_> = owners.collect();
            for port in ports.iter().map(|(protocol, number)| Port(*protocol, *number)) {
                assert!(taken.insert((address, port)));
                assert!(!owners.is_empty() && owners.iter().all(|host| host.report.free.contains(&port)));
                listings += 1;
            }
        }
    }
    assert!(listings > 1000, "{listings}");
}
