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
        Self::read().await
    }

    pub async fn read() -> Result<Self> {
        let topology = Topology::read().await?;
        Ok(Self {
            facts: HostFacts { hostname: coracle_host::hostname(), ipv6_only: topology.is_ipv6_only() },
            topology,
        })
    }
}

/// Nobody else may have the data directory, or any of the ports.
pub fn check_exclusive(layout: &Layout, bind: Option<IpAddr>, ports: &[OwnPort], problems: &mut Problems) {
    coracle_migrate::unfinished(layout).into_iter().for_each(|problem| problems.push(problem));
    let owner = match lock::holder(&locate::lock(layout)) {
        Ok(owner) => owner.inspect(|pid| problems.push(in_use(layout, *pid))),
        Err(error) => return problems.push(format!("{error}; run as root, or choose another --data-dir")),
    };
    check_ports(layout, owner, bind, ports, problems);
}

/// `owner` is the process that has the data directory.
pub fn check_ports(
    layout: &Layout,
    owner: Option<u32>,
    bind: Option<IpAddr>,
    ports: &[OwnPort],
    problems: &mut Problems,
) {
    // Whatever holds a port for this data directory is either the owner's or about to be replaced.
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

/// How the complaint about a data directory in use starts.
pub fn another_coracle(pid: u32) -> String {
    if pid == 0 { "another Coracle".into() } else { format!("another Coracle (process {pid})") }
}

pub(super) fn in_use(layout: &Layout, pid: u32) -> String {
    format!(
        "{} is using the data directory {}; stop it, or choose another --data-dir",
        another_coracle(pid),
        layout.root().display()
    )
}
