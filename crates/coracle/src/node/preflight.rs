//! Checks of the machine that every role shares. They change nothing.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use coracle_config::{HostFacts, Layout, OwnPort, Problems, Resolved};
use coracle_host::net::Topology;
use coracle_host::{lock, ports};
use coracle_supervise::Leftovers;

use super::locate;

pub struct Host {
    pub topology: Topology,
    pub facts: HostFacts,
}

impl Host {
    /// Also prints the warnings about the settings, which come before any mistake.
    pub async fn survey(resolved: &Resolved) -> Result<Self> {
        for warning in resolved.warnings() {
            eprintln!("warning: {warning}");
        }
        let topology = Topology::read().await?;
        Ok(Self {
            facts: HostFacts { hostname: coracle_host::hostname(), ipv6_only: topology.is_ipv6_only() },
            topology,
        })
    }
}

/// Nobody else may have the data directory, or any of the ports.
pub fn check_exclusive(layout: &Layout, bind: Option<IpAddr>, ports: &[OwnPort], problems: &mut Problems) {
    let owner = match lock::holder(&locate::lock(layout)) {
        Ok(owner) => owner.inspect(|pid| problems.push(in_use(layout, *pid))),
        Err(error) => return problems.push(format!("{error}; run as root, or choose another --data-dir")),
    };
    // Whatever holds a port for this data directory is either reported above or about to be replaced.
    let children = Leftovers::find(&locate::records(layout));
    // Bound to one address, we can share a port number with a neighbour on another.
    let addresses = bind.map_or(vec![Ipv4Addr::UNSPECIFIED.into()], |bind| vec![bind, Ipv4Addr::LOCALHOST.into()]);
    for &OwnPort { port, purpose } in ports {
        let attempt = |address: &IpAddr| ports::listen(SocketAddr::new(*address, port)).err().map(|error| error.kind());
        if addresses.iter().all(|address| attempt(address) != Some(ErrorKind::AddrInUse)) {
            continue;
        }
        let by = match ports::holder(port) {
            Some(holder) if Some(holder.pid) == owner || children.contains(holder) => continue,
            None if !children.is_empty() => continue,
            Some(holder) => format!("{} (process {})", holder.name(), holder.pid),
            None => "another program".to_owned(),
        };
        problems.push(format!("port {port}, for {purpose}, is in use by {by}; stop that, or move one of the two"));
    }
}

pub(super) fn in_use(layout: &Layout, pid: u32) -> String {
    let which = if pid == 0 { String::new() } else { format!(" (process {pid})") };
    format!(
        "another Coracle{which} is using the data directory {}; stop it, or choose another --data-dir",
        layout.root().display()
    )
}
