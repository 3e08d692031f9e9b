//! The node that is examined.

use std::net::IpAddr;
use std::path::PathBuf;

use coracle_config::{AgentSettings, Join, Layout, Logging, Node, Resolved, ServerSettings};
use coracle_host::net::Topology;
use coracle_join::{ClusterConfig, Membership, NodeFiles};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has never run here.
    New,
    Stopped,
    Running,
    /// This user may not look.
    #[default]
    Unknown,
}

pub enum Settings {
    Server(Box<ServerSettings>),
    Agent(Box<AgentSettings>),
}

/// What only the commands know: the checks that a start makes, and the way to a running node.
#[derive(Clone, Copy)]
pub struct StartUp {
    /// What would refuse a start, other than taken ports. Each reads "cause; fix".
    pub refusals: fn(&Subject) -> Vec<String>,
    pub taken_ports: fn(&Subject) -> Vec<String>,
    /// As `coracle status -o json` prints it.
    pub status: fn(&Layout) -> Result<serde_json::Value, String>,
}

pub struct Subject {
    pub state: State,
    /// Of the running node, if it is in this process namespace.
    pub pid: Option<u32>,
    pub resolved: Resolved,
    pub settings: Settings,
    /// The mistakes that the settings alone show.
    pub mistakes: Vec<String>,
    /// False if the node was, or may be, started with flags that nothing tells of.
    pub knows_flags: bool,
    pub topology: Topology,
    /// Where the node links the programs that it runs.
    pub programs: PathBuf,
    pub start_up: StartUp,
}

impl Subject {
    pub fn server(&self) -> Option<&ServerSettings> {
        match &self.settings {
            Settings::Server(server) => Some(server),
            Settings::Agent(_) => None,
        }
    }

    fn shared(&self) -> (&Layout, &Node, &Join, &Logging) {
        match &self.settings {
            Settings::Server(all) => (&all.layout, &all.node, &all.join, &all.logging),
            Settings::Agent(all) => (&all.layout, &all.node, &all.join, &all.logging),
        }
    }

    pub fn layout(&self) -> &Layout {
        self.shared().0
    }

    pub fn node(&self) -> &Node {
        self.shared().1
    }

    pub(crate) fn join(&self) -> &Join {
        self.shared().2
    }

    pub(crate) fn logging(&self) -> &Logging {
        self.shared().3
    }

    pub(crate) fn runs_pods(&self) -> bool {
        self.server().is_none_or(|server| !server.disabled.agent)
    }

    pub(crate) fn files(&self) -> NodeFiles {
        NodeFiles::new(self.layout())
    }

    /// `None` for an agent that has yet to join.
    pub(crate) fn cluster_config(&self) -> Option<ClusterConfig> {
        let joined = || Some(Membership::load(&self.files())?.config.unwrap_or_else(ClusterConfig::of_plain_cluster));
        match self.server() {
            Some(server) if self.knows_flags => Some(ClusterConfig::of(server)),
            server => joined().or(server.map(ClusterConfig::of)),
        }
    }

    pub(crate) fn addresses(&self, service_ranges: &[IpNet]) -> Vec<IpAddr> {
        let given = coracle_network::chosen_addresses(self.node(), service_ranges, &self.topology);
        coracle_network::node_addresses(&given, service_ranges, &self.topology)
    }

    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self.topology.link_with(address).is_some()
            || self.node().external_ips.contains(&address)
            || self.server().is_some_and(|server| server.listen.advertise_address == Some(address))
    }

    /// One of the node's own programs, else the machine's.
    pub(crate) fn program(&self, name: &str) -> Option<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let system = std::env::split_paths(&path).filter(|dir| dir.is_absolute());
        let dirs = [self.programs.join("bin")].into_iter().chain(system).chain(["/usr/sbin".into(), "/sbin".into()]);
        dirs.map(|dir| dir.join(name)).find(|program| program.is_file())
    }
}
