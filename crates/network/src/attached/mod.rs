//! Keeps what the CNI plugins made for running pods. They run once for each pod, and never look again.
//!
//! All is learnt from the [`records`] that containerd keeps of their work, so no server is needed.

mod bridge;
mod host_ports;
mod portmap;
mod records;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use coracle_config::Layout;
use coracle_nftables::Table;
use coracle_supervise::{Supervisor, Tier};
use ipnet::IpNet;
use serde_json::Value;

pub use self::records::{Attachment, RecordWatch};
use crate::{Error, cni};

/// The pods that our CNI configuration has connected.
#[derive(Clone, Debug)]
pub struct Attached {
    records: PathBuf,
    layout: Layout,
}

impl Attached {
    pub fn new(layout: Layout) -> Self {
        Self { records: records::DIRECTORY.into(), layout }
    }

    /// Puts back the bridge and the host ports. `search_path` is the `PATH` that containerd gives the plugins.
    pub fn keep(&self, supervisor: &Supervisor, table: &Table, nft: PathBuf, search_path: OsString) {
        let attached = self.clone();
        supervisor.task("keeping the pods' bridge", move || bridge::keep(attached.clone()));
        let portmap = portmap::Portmap { plugins: self.layout.cni_bin(), nft, search_path };
        let keeping = host_ports::keep(self.clone(), portmap, table.part(host_ports::PART), supervisor.board().clone());
        supervisor.background(Tier::Client, keeping);
    }

    /// Tells when a pod comes or goes.
    pub fn watch(&self) -> Result<RecordWatch, Error> {
        Ok(RecordWatch::new(&self.records)?)
    }

    /// Those with an address in none of the `ranges`. A pod on the host's network has no record, and is never one.
    pub fn outside(&self, ranges: &[IpNet]) -> Result<Vec<Attachment>, Error> {
        let is_inside = |address: &IpNet| ranges.iter().any(|range| range.contains(&address.addr()));
        let (_, mut pods) = self.read()?;
        pods.retain(|pod| !pod.addresses().all(|address| is_inside(&address)));
        Ok(pods)
    }

    /// The TCP ports that lead to pods from outside the machine, each with its pod's `NAMESPACE/NAME`.
    pub fn tcp_host_ports(&self) -> Result<BTreeMap<u16, String>, Error> {
        let mut ports = BTreeMap::new();
        for pod in self.read()?.1.iter().filter(|pod| portmap::entry(pod).is_some()) {
            for mapping in records::items(&pod.port_mappings).filter(|it| records::field(it, "protocol") == "tcp") {
                let address = records::field(mapping, "hostIP").as_str().and_then(|it| it.parse::<IpAddr>().ok());
                let port = records::field(mapping, "hostPort").as_u64().and_then(|port| u16::try_from(port).ok());
                let port = port.filter(|_| address.is_none_or(|address| !address.is_loopback()));
                ports.extend(port.map(|port| (port, pod.pod.clone())));
            }
        }
        Ok(ports)
    }

    /// Today's configuration, and the running pods of its network, the oldest first.
    fn read(&self) -> Result<(Value, Vec<Attachment>), Error> {
        let list = coracle_host::fs::read_optional(&self.layout.agent_etc_cni().join(cni::CONFLIST))?;
        let list: Value = list.and_then(|list| serde_json::from_slice(&list).ok()).unwrap_or_default();
        let pods = list["name"].as_str().map(|network| records::running(&self.records, network)).transpose()?;
        Ok((list, pods.unwrap_or_default()))
    }
}
