//! Nodes with a real bridge, each running the real thing against the API in memory.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use coracle_netlab::{Net, Transport};
use coracle_nftables::Table;
use coracle_supervise::{Backoff, Supervisor};
use coracle_watch::{Items, View};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::api::{self, Api};
use crate::{PART, Policy, bridge, plugin, plugin_entry};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const ROUTER_GROUP: u32 = 4711;

/// A pod, a node or an outsider.
#[derive(Clone)]
pub struct Host {
    pub net: Net,
    pub addresses: [IpAddr; 2],
}

pub struct Node {
    pub name: String,
    pub host: Host,
    pub settings: Policy,
    pub sysctls: PathBuf,
    /// What it is told of the nodes when it starts.
    pub nodes: Option<Items<coracle_watch::Node>>,
    number: usize,
    api: Api,
    dir: tempfile::TempDir,
    running: Option<(Runtime, Supervisor)>,
}

impl Host {
    pub fn new(net: Net, addresses: [&str; 2]) -> Self {
        Self { net, addresses: addresses.map(|address| address.parse().unwrap()) }
    }

    /// Both families, TCP and UDP.
    #[track_caller]
    pub fn reaches(&self, other: &Self, port: u16) {
        for (transport, to) in other.targets(port) {
            self.net.ask(transport, to, PATIENCE).unwrap_or_else(|error| panic!("{transport:?} to {to}: {error}"));
        }
    }

    #[track_caller]
    pub fn cannot_reach(&self, other: &Self, port: u16) {
        self.is_dropped(other.targets(port));
    }

    /// Silence, and not the refusal of a closed port.
    #[track_caller]
    pub fn is_dropped(&self, targets: impl IntoIterator<Item = (Transport, SocketAddr)>) {
        use std::io::ErrorKind::{TimedOut, WouldBlock};
        let ask = |(transport, to)| {
            let net = self.net.clone();
            std::thread::spawn(move || (transport, to, net.ask(transport, to, Duration::from_millis(150))))
        };
        for probe in targets.into_iter().map(ask).collect::<Vec<_>>() {
            let probe = probe.join().unwrap();
            assert!(probe.2.as_ref().is_err_and(|error| matches!(error.kind(), TimedOut | WouldBlock)), "{probe:?}");
        }
    }

    pub fn targets(&self, port: u16) -> Vec<(Transport, SocketAddr)> {
        let both = |address| [Transport::Tcp, Transport::Udp].map(|transport| (transport, (address, port).into()));
        self.addresses.into_iter().flat_map(both).collect()
    }

    /// The pod as it is once the kubelet has reported.
    pub fn reported(&self, mut pod: Value) -> Value {
        pod["status"] = json!({"phase": "Running", "podIPs": self.addresses.map(|ip| json!({"ip": ip}))});
        pod
    }
}

impl Node {
    pub fn new(api: &Api, number: usize) -> Self {
        let host = Host::new(Net::new(), [&format!("192.0.2.{number}"), &format!("2001:db8::{number}")]);
        // The service proxy and masquerading keep connection tracking on; so does this table.
        host.net.sh(&format!(
            "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
             ip link add cni0 address 02:00:00:00:00:0{number} type bridge mcast_snooping 0; ip link set cni0 up
             ip addr add 10.42.{number}.1/24 dev cni0; ip addr add fd00:42:0:{number}::1/64 dev cni0
             ip addr add 192.0.2.{number}/32 dev lo; ip addr add 2001:db8::{number}/128 dev lo
             nft 'add table inet lab; add chain inet lab track; add rule inet lab track ct state new counter'"
        ));
        let (name, dir) = (format!("node-{number}"), tempfile::tempdir().unwrap());
        let settings = Policy {
            node_name: name.clone(),
            node_ips: host.addresses.into(),
            cluster_ranges: ["10.42.0.0/16", "fd00:42::/56"].map(|range| range.parse().unwrap()).into(),
            dns: None,
            router_group: Some(ROUTER_GROUP),
            state_dir: dir.path().join("state"),
            socket: dir.path().join("run/policy.sock"),
        };
        let sysctls = bridge::SYSCTLS.into();
        Self { name, host, settings, sysctls, nodes: None, number, api: api.clone(), dir, running: None }
    }

    pub fn started(api: &Api, number: usize) -> Self {
        let mut node = Self::new(api, number);
        node.start();
        node
    }

    pub fn start(&mut self) {
        let handle = self.launch();
        let (runtime, _) = self.running.as_ref().unwrap();
        runtime.block_on(async { tokio::time::timeout(PATIENCE, handle.ready()).await }).unwrap();
    }

    pub fn launch(&mut self) -> crate::PolicyHandle {
        let nft = PathBuf::from(self.host.net.sh("command -v nft"));
        let (running, handle) = self.host.net.enter(|| {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
            let supervisor = Supervisor::new(self.dir.path().join("logs"), self.dir.path().join("records"), false);
            let handle = runtime.block_on(async {
                let (part, (feed, nodes)) = (Table::start(&supervisor, nft).part(PART), View::manual());
                self.nodes.iter().for_each(|nodes| feed.replace(nodes.clone()));
                self.settings.clone().start_with(&supervisor, part, self.api.client(), nodes, self.sysctls.clone())
            });
            ((runtime, supervisor), handle)
        });
        self.running = Some(running);
        handle
    }

    pub fn stop(&mut self) {
        let (runtime, supervisor) = self.running.take().unwrap();
        runtime.block_on(supervisor.stop());
    }

    pub fn warnings(&self) -> String {
        self.running.as_ref().unwrap().1.board().report().warnings.join("\n")
    }

    pub fn rules(&self) -> String {
        self.host.net.try_sh("nft list table inet coracle").unwrap_or_default()
    }

    /// Does the bridge plugin's job, and takes the address from any pod that had it.
    pub fn plug(&self, last: u8) -> Host {
        let (number, link) = (self.number, format!("veth{last}"));
        let host = Host::new(Net::new(), [&format!("10.42.{number}.{last}"), &format!("fd00:42:0:{number}::{last}")]);
        let [v4, v6] = host.addresses;
        self.host.net.sh(&format!(
            "ip link del {link} || true
             ip link add {link} type veth peer name eth0 address 02:00:00:00:0{number}:{last:02} netns {}
             ip link set {link} master cni0 up; ip link set {link} type bridge_slave hairpin on",
            host.net.path()
        ));
        host.net.sh(&format!(
            "ip link set eth0 up; ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0
             ip route add default via 10.42.{number}.1; ip route add default via fd00:42:0:{number}::1"
        ));
        host
    }

    /// Runs the plugin as a runtime does.
    pub fn cni(&self, command: &str, pod: &Value, host: Option<&Host>) -> Result<(), String> {
        let meta = |field: &str| pod["metadata"][field].as_str().unwrap();
        let variable = |name: &str| match name {
            "CNI_COMMAND" => command.to_owned(),
            "CNI_CONTAINERID" => format!("sandbox-{}", meta("uid")),
            "CNI_IFNAME" => "eth0".to_owned(),
            "CNI_NETNS" => host.unwrap_or(&self.host).net.path(),
            "CNI_ARGS" => format!(
                "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_UID={}",
                meta("namespace"),
                meta("name"),
                meta("uid")
            ),
            _ => String::new(),
        };
        let addresses = host.iter().flat_map(|host| host.addresses);
        let ips: Vec<_> = addresses.map(|address| json!({"address": format!("{address}/24")})).collect();
        let mut config = plugin_entry(&self.settings.socket);
        config["cniVersion"] = "1.0.0".into();
        config["prevResult"] = json!({"cniVersion": "1.0.0", "ips": ips});
        let output = plugin::run(&variable, config.to_string().as_bytes()).map_err(|error| error.to_string())?;
        assert_eq!(output.as_ref(), (command == "ADD").then_some(&config["prevResult"]));
        Ok(())
    }

    /// A new pod, whose address the API does not know.
    pub fn run(&self, key: &str, last: u8, labels: Value) -> (Host, Value) {
        let (host, pod) = (self.plug(last), api::pod(key, &self.name, labels));
        self.api.put(&pod);
        self.cni("ADD", &pod, Some(&host)).unwrap();
        (host, pod)
    }

    /// Returns once every change so far is in the kernel: each watch is in order, and CHECK waits for all three.
    pub fn settle(&self) {
        static ROUND: AtomicUsize = AtomicUsize::new(0);
        let labels = json!({"round": ROUND.fetch_add(1, Ordering::Relaxed).to_string()});
        let pod = api::pod("barrier/pod", "elsewhere", labels.clone());
        self.api.put(&pod);
        self.api.put(&api::namespace("barrier", labels.clone()));
        self.api.put(&api::policy("barrier/policy", json!({"podSelector": {"matchLabels": labels}})));
        self.cni("CHECK", &pod, None).unwrap();
    }
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    let (began, mut backoff) = (Instant::now(), Backoff::LOCAL);
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(backoff.next_delay());
    }
}
