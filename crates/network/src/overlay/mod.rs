//! Carries pod traffic between nodes, as flannel does, so that a k3s node and ours can share a cluster.
//!
//! [`plan`] turns the Nodes into what is wanted, [`state`] finds the difference to the kernel's tables, and
//! [`keeper`] applies it whenever either changes. Until there is a list of Nodes the kernel is left alone.

mod annotations;
mod claims;
mod clamp;
mod conf;
mod greeting;
mod keeper;
mod plan;
mod state;
mod tables;
#[cfg(test)]
mod tests;
mod tunnels;
mod underlay;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_config::Layout;
use coracle_host::net::{Changes, Family};
use coracle_nftables::Table;
use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{Node, View};
use ipnet::IpNet;
use tokio::sync::watch;

pub use self::annotations::{Patch, Publish};
use self::conf::Conf;
pub(crate) use self::conf::is_device;
use self::keeper::{Keeper, Outputs};
pub(crate) use self::tables::PROTOCOL;
use self::tunnels::Tunnels;
use crate::Error;

const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

#[derive(Clone, Debug)]
pub struct Overlay {
    /// As `--flannel-backend` names it, but not `none`.
    pub backend: String,
    pub node_name: String,
    pub node_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// `--flannel-external-ip`
    pub use_external_ip: bool,
    /// `--flannel-iface`
    pub iface: Option<String>,
    /// `--flannel-conf`
    pub conf: Option<PathBuf>,
    pub cluster_ranges: Vec<IpNet>,
    pub layout: Layout,
}

/// What the CNI configuration needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pods {
    pub ranges: Vec<IpNet>,
    pub mtu: u32,
}

#[derive(Clone, Debug)]
pub struct OverlayHandle {
    pods: watch::Receiver<Option<Pods>>,
    clamped: watch::Receiver<bool>,
    udp_ports: Vec<u16>,
}

impl Overlay {
    /// Checks a `--flannel-conf` before the cluster's ranges are known. `start` compares those too.
    pub fn check_conf(path: &Path) -> Result<(), Error> {
        Conf::load("vxlan", Some(path), &[]).map(drop)
    }

    /// The name and the UDP port of each device that a node with these settings makes.
    pub fn devices(backend: &str, conf: Option<&Path>, cluster_ranges: &[IpNet]) -> Result<Vec<(String, u16)>, Error> {
        let backend = Conf::load(backend, conf, cluster_ranges)?.backend;
        let mut devices: Vec<_> =
            cluster_ranges.iter().filter_map(|range| backend.device(Family::of(range.addr()))).collect();
        devices.dedup();
        Ok(devices)
    }

    /// Fails only for what the user has to correct. Trouble with links, peers or the kernel goes to the board.
    pub fn start(
        self,
        supervisor: &Supervisor,
        table: &Table,
        nodes: View<Node>,
        publish: impl Publish,
    ) -> Result<OverlayHandle, Error> {
        let conf = Conf::load(&self.backend, self.conf.as_deref(), &self.cluster_ranges)?;
        let devices = self.cluster_ranges.iter().filter_map(|range| conf.backend.device(Family::of(range.addr())));
        let mut udp_ports: Vec<_> = devices.map(|(_, port)| port).collect();
        udp_ports.dedup();
        let tunnels = Tunnels::new(supervisor, &conf, &self.layout)?;
        let changes = Changes::subscribe_to_details()?;

        let (board, outputs, clamped) = (supervisor.board(), Outputs::default(), watch::Sender::new(false));
        let handle = OverlayHandle { pods: outputs.pods.subscribe(), clamped: clamped.subscribe(), udp_ports };
        let (name, patches) = (self.node_name.clone(), outputs.patch.subscribe());
        supervisor.background(Tier::Client, annotations::keep_published(publish, name, patches, board.clone()));
        let capacities = outputs.capacities.subscribe();
        supervisor.background(Tier::Client, clamp::keep(table.part(clamp::PART), capacities, clamped, board.clone()));
        let keeper = Keeper::new(self, conf, tunnels, nodes, outputs, board.clone());
        supervisor.background(Tier::Client, keeper.run(changes));
        Ok(handle)
    }

    /// For `--flannel-backend none`. Devices go only if we made the pod network before: they may be another flannel's.
    /// Call it before [`PodNetwork::prepare`](crate::PodNetwork::prepare), which removes the evidence.
    pub async fn remove(supervisor: &Supervisor, table: &Table, layout: &Layout) -> Result<(), Error> {
        if !layout.agent_etc_cni().join(crate::cni::CONFLIST).exists() {
            return Ok(());
        }
        for failure in Tunnels::without_key(supervisor).apply(Default::default()).await {
            tracing::warn!("{failure}");
        }
        crate::links::remove_where(is_device).await?;
        crate::routes::remove_overlays().await?;
        table.part(clamp::PART).remove().await.map_err(std::io::Error::other)?;
        Ok(())
    }
}

impl OverlayHandle {
    /// Returns once the node has a pod range and all that can be is in the kernel.
    pub async fn ready(&self) {
        let Self { mut pods, mut clamped, .. } = self.clone();
        if pods.wait_for(Option::is_some).await.is_err() || clamped.wait_for(|tried| *tried).await.is_err() {
            std::future::pending().await
        }
    }

    /// The node's pod ranges and the pods' MTU, for [`PodNetwork::write_cni`](crate::PodNetwork::write_cni).
    pub fn pods(&self) -> watch::Receiver<Option<Pods>> {
        self.pods.clone()
    }

    /// Those that a firewall has to let in from other nodes.
    pub fn udp_ports(&self) -> &[u16] {
        &self.udp_ports
    }
}

fn range_of(ranges: &[IpNet], family: Family) -> Option<IpNet> {
    ranges.iter().find(|range| Family::of(range.addr()) == family).map(IpNet::trunc)
}

const fn label(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}
