//! Applies the pod network's parts to the machine.

use std::net::IpAddr;
use std::path::PathBuf;

use coracle_config::Layout;
use coracle_host::net::Topology;
use ipnet::IpNet;

use crate::{Error, cni, kernel, links, masquerade, routes, tool};

const ETHERNET_MTU: u32 = 1500;

#[derive(Clone, Debug)]
pub struct PodNetwork {
    pub nft: PathBuf,
    /// The directory of the bundled CNI plugins.
    pub plugins: PathBuf,
    pub layout: Layout,
    /// The primary family first.
    pub node_ips: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub ipv6_masquerade: bool,
    /// With `--flannel-backend none`: the user's CNI connects and masquerades pods.
    pub own_cni: bool,
}

impl PodNetwork {
    /// All that does not depend on the Node object. Safe to repeat.
    pub async fn prepare(&self) -> Result<(), Error> {
        kernel::enable_forwarding(self.cluster_ranges.iter().any(|range| range.addr().is_ipv6())).await?;
        routes::ensure(&self.service_ranges, &self.node_ips).await?;
        if self.own_cni {
            coracle_host::fs::remove(&self.layout.agent_etc_cni().join(cni::CONFLIST))?;
            return tool::nft(&self.nft, &masquerade::script(&[], false)).await;
        }
        cni::link_plugins(&self.plugins, &self.layout.cni_bin())?;
        tool::nft(&self.nft, &masquerade::script(&self.cluster_ranges, self.ipv6_masquerade)).await
    }

    /// The MTU of the link that has the node's address.
    pub async fn link_mtu(&self) -> Result<u32, Error> {
        let topology = Topology::read().await?;
        let link = self.node_ips.iter().find_map(|&address| topology.link_with(address));
        // Loopback's is more than a veth pair takes.
        Ok(link.map(|link| link.mtu).filter(|&mtu| mtu <= u16::MAX.into()).unwrap_or(ETHERNET_MTU))
    }

    /// Gives containerd the node's pod ranges, upon which the node turns Ready. Safe to repeat.
    pub async fn configure_cni(&self, pod_ranges: &[IpNet], mtu: u32) -> Result<(), Error> {
        if self.own_cni {
            return Ok(());
        }
        if pod_ranges.is_empty() {
            return Err(Error::NoPodRange);
        }
        links::drop_old_gateways(pod_ranges).await?;
        let path = self.layout.agent_etc_cni().join(cni::CONFLIST);
        coracle_host::fs::write_if_changed(&path, format!("{:#}\n", cni::conflist(pod_ranges, mtu)), 0o644)?;
        Ok(())
    }
}
