//! Decides what a server may reach through this node's tunnel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use coracle_config::EgressMode;
use coracle_watch::{Items, Pod};
use ipnet::IpNet;

use crate::STREAM_PORT;

pub struct Rules {
    pub mode: EgressMode,
    pub kubelet: SocketAddr,
    pub node_addresses: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
}

impl Rules {
    /// Where to connect for `PROTOCOL/HOST:PORT`, if that is allowed. Names are never looked up.
    pub fn allow(&self, target: &str, pods: &Items<Pod>) -> Option<SocketAddr> {
        let asked: SocketAddr = target.strip_prefix("tcp/")?.parse().ok()?;
        let (address, port) = (asked.ip().to_canonical(), asked.port());
        let allowed = match self.mode {
            EgressMode::Disabled => false,
            _ if address.is_loopback() => return self.local(port),
            // Linux takes it for loopback.
            _ if address.is_unspecified() => false,
            EgressMode::Agent => false,
            EgressMode::Pod => pods.values().any(|pod| self.is_served_by(pod, address, port)),
            EgressMode::Cluster => {
                self.node_addresses.contains(&address) || self.cluster_ranges.iter().any(|all| all.contains(&address))
            }
        };
        allowed.then_some(SocketAddr::new(address, port))
    }

    /// A node that is a server also offers its gateway, which has the port of every other's. The metrics API is there.
    pub fn allow_gateway(&self, target: &str, port: u16) -> Option<SocketAddr> {
        let asked: SocketAddr = target.strip_prefix("tcp/")?.parse().ok()?;
        let is_own = self.node_addresses.contains(&asked.ip()) && asked.port() == port;
        (self.mode == EgressMode::Pod && is_own).then_some(asked)
    }

    fn local(&self, port: u16) -> Option<SocketAddr> {
        let address = match self.kubelet.ip() {
            _ if port != self.kubelet.port() => (port == STREAM_PORT).then_some(Ipv4Addr::LOCALHOST.into())?,
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            bound => bound,
        };
        Some(SocketAddr::new(address, port))
    }

    fn is_served_by(&self, pod: &Pod, address: IpAddr, port: u16) -> bool {
        if pod.host_network {
            pod.tcp_ports.contains(&port)
                && (pod.addresses.contains(&address) || self.node_addresses.contains(&address))
        } else {
            pod.addresses.contains(&address)
        }
    }
}
