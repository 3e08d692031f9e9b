//! The proxy in namespaces of its own, with real rules and real packets.

mod affinity;
mod balancer;
mod health;
mod properties;
mod topology;
mod traffic;
mod udp;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_netlab::{Answer, Net, Transport};
use coracle_nftables::{Part, Table};
use coracle_supervise::Supervisor;
use coracle_watch::{Endpoint, Feed, Items, Node, Protocol, Service, ServicePort, ServiceSpec, Slice, SlicePort, View};
use tokio::runtime::Runtime;
use topology::{BACKEND_PORT, HOST, OUTSIDE, POD, Topology, address, gateway};

use crate::{Proxy, RunningProxy};

const NODE: &str = "node-1";
const KEY: &str = "default/web";
/// The node's, as seen from beyond a NAT.
const PUBLIC_ADDRESS: &str = "203.0.113.9";
const NODE_PORT: u16 = 30080;
const PATIENCE: Duration = Duration::from_secs(60);
/// A refusal or an answer is made in the kernel while the caller sends, so it needs no longer.
const SILENCE: Duration = Duration::from_millis(300);
/// Among three endpoints, one is missed less than once in ten billion runs.
const TRIES: usize = 60;

fn proxy() -> Proxy {
    Proxy {
        node_name: NODE.to_owned(),
        node_ips: vec![gateway(OUTSIDE, false), gateway(OUTSIDE, true)],
        external_ips: parsed(&[PUBLIC_ADDRESS]),
        cluster_ranges: parsed(&["10.42.0.0/16", "fd00:42::/56"]),
        service_ranges: parsed(&["10.43.0.0/16", "fd00:43::/112"]),
    }
}

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn either(ipv6: bool, addresses: [&str; 2]) -> SocketAddr {
    SocketAddr::new(addresses[usize::from(ipv6)].parse().unwrap(), 80)
}

fn cluster_ip(ipv6: bool) -> SocketAddr {
    either(ipv6, ["10.43.0.7", "fd00:43::7"])
}

fn external_ip(ipv6: bool) -> SocketAddr {
    either(ipv6, ["203.0.113.1", "2001:db8:113::1"])
}

fn balancer_ip(ipv6: bool) -> SocketAddr {
    either(ipv6, ["203.0.113.2", "2001:db8:113::2"])
}

fn node_port(ipv6: bool) -> SocketAddr {
    SocketAddr::new(gateway(OUTSIDE, ipv6), NODE_PORT)
}

fn both(frontend: fn(bool) -> SocketAddr) -> Vec<IpAddr> {
    vec![frontend(false).ip(), frontend(true).ip()]
}

/// Every kind of frontend, in both families and all protocols.
fn spec() -> ServiceSpec {
    let port = |protocol| ServicePort { name: "web".into(), protocol, port: 80, node_port: Some(NODE_PORT) };
    ServiceSpec {
        cluster_ips: both(cluster_ip),
        external_ips: both(external_ip),
        load_balancer_ips: both(balancer_ip),
        ports: [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(port).into(),
        ..ServiceSpec::default()
    }
}

/// `a` and `b` are on this node. `edit` sees each endpoint with its backend's name.
fn service_with(spec: ServiceSpec, backends: &[&str], edit: impl Fn(&str, &mut Endpoint)) -> Service {
    let ports =
        spec.ports.iter().map(|it| SlicePort { name: it.name.clone(), protocol: it.protocol, port: BACKEND_PORT });
    let slices = [false, true].map(|ipv6| {
        let endpoints = backends.iter().map(|name| {
            let node = if ["a", "b"].contains(name) { NODE } else { "node-2" };
            let mut endpoint = Endpoint { node: Some(node.into()), ..Endpoint::ready(address(name, ipv6)) };
            edit(name, &mut endpoint);
            endpoint
        });
        Arc::new(Slice { ports: ports.clone().collect(), endpoints: endpoints.collect() })
    });
    Service { spec: Arc::new(spec), slices: slices.into() }
}

fn service(spec: ServiceSpec, backends: &[&str]) -> Service {
    service_with(spec, backends, |_, _| {})
}

/// One run of Coracle. Dropping it is like killing it.
struct Run {
    runtime: Runtime,
    supervisor: Supervisor,
    part: Part,
    _files: tempfile::TempDir,
}

impl Run {
    /// The calling thread moves into `host`.
    fn on(host: &Net) -> Self {
        Self::with_nft(host, host.sh("command -v nft").into())
    }

    fn with_nft(host: &Net, nft: PathBuf) -> Self {
        host.join();
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let files = tempfile::tempdir().unwrap();
        let supervisor = Supervisor::new(files.path().join("logs"), files.path().join("records"), false);
        let part = runtime.block_on(async { Table::start(&supervisor, nft).part("svc") });
        Self { runtime, supervisor, part, _files: files }
    }

    fn finish<T>(&self, work: impl Future<Output = T>) -> T {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await });
        outcome.unwrap_or_else(|_| panic!("timed out: {:?}", self.supervisor.board().report().warnings))
    }
}

struct Lab {
    run: Run,
    proxy: RunningProxy,
    services: Feed<Service>,
    nodes: Feed<Node>,
    world: Topology,
}

impl Lab {
    fn new() -> Self {
        let host = Net::new();
        let world = Topology::around(&host);
        let [via4, via6] = [false, true].map(|ipv6| address(OUTSIDE, ipv6));
        host.sh(&format!("ip route add default via {via4}; ip route add default via {via6}"));
        let lab = Self::without_list(world);
        lab.services.replace(Items::new());
        lab.run.finish(lab.proxy.ready());
        lab
    }

    fn with(service: Service) -> Self {
        let lab = Self::new();
        lab.set(service);
        lab
    }

    fn without_list(world: Topology) -> Self {
        let run = Run::on(world.net(HOST));
        let ((services, service_view), (nodes, node_view)) = (View::manual(), View::manual());
        nodes.set(NODE, Node::default());
        let proxy = run.finish(async { proxy().start(&run.supervisor, run.part.clone(), service_view, node_view) });
        Self { run, proxy, services, nodes, world }
    }

    fn restarted(self) -> Self {
        drop(self.run);
        Self::without_list(self.world)
    }

    fn set(&self, service: Service) {
        self.services.set(KEY, service);
        self.catch_up();
    }

    fn catch_up(&self) {
        self.run.finish(self.proxy.caught_up());
    }

    #[track_caller]
    fn ask(&self, from: &str, to: SocketAddr) -> Answer {
        self.world.net(from).ask(Transport::Tcp, to, PATIENCE).unwrap()
    }

    /// Over both transports.
    #[track_caller]
    fn answers(&self, from: &str, to: SocketAddr) -> BTreeSet<Answer> {
        let transports = [Transport::Tcp, Transport::Udp].into_iter().cycle().take(TRIES);
        transports.map(|transport| self.world.net(from).ask(transport, to, PATIENCE).unwrap()).collect()
    }

    /// Their names, in a row.
    #[track_caller]
    fn backends(&self, from: &str, to: SocketAddr) -> String {
        self.answers(from, to).into_iter().map(|answer| answer.name).collect()
    }

    #[track_caller]
    fn assert_refused(&self, from: &str, to: SocketAddr) {
        for transport in [Transport::Tcp, Transport::Udp] {
            let kind = self.world.net(from).ask(transport, to, PATIENCE).unwrap_err().kind();
            // The host's own datagram fails as it is sent.
            let is_at_once = kind == ErrorKind::PermissionDenied && from == HOST && transport == Transport::Udp;
            assert!(kind == ErrorKind::ConnectionRefused || is_at_once, "{from} to {to} by {transport:?}: {kind}");
        }
    }

    #[track_caller]
    fn assert_dropped(&self, from: &str, to: SocketAddr) {
        let error = self.world.net(from).ask(Transport::Tcp, to, SILENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{from} to {to}");
    }
}

fn seen(name: &str, source: IpAddr) -> Answer {
    Answer { name: name.to_owned(), source }
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
