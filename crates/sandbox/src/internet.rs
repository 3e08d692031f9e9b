//! The way out for sandboxes that ask for one: masquerading on the machine, and its resolvers.

use std::fs;
use std::io::{ErrorKind, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::environment::system_path;
use crate::state::Record;

/// Refuses what could not work, before anything is made.
pub fn check() -> Result<()> {
    let forwarding = fs::read_to_string("/proc/sys/net/ipv4/ip_forward")?;
    ensure!(
        forwarding.trim() != "0",
        "--internet needs this machine to forward packets; allow it with `sysctl -w net.ipv4.ip_forward=1`"
    );
    nft("")
}

pub fn open(record: &Record) -> Result<()> {
    let (table, range) = (table(record), record.subnet.range());
    nft(&format!(
        "add table {table}
         add chain {table} out {{ type nat hook postrouting priority srcnat; }}
         flush chain {table} out
         add rule {table} out ip saddr {range} ip daddr != {range} masquerade\n"
    ))
}

pub fn close(record: &Record) -> Result<()> {
    // Adding first makes the deletion succeed where the table never came to be.
    nft(&format!("add table {0}\ndelete table {0}\n", table(record)))
}

fn table(record: &Record) -> String {
    format!("ip coracle-sandbox-{}", record.id)
}

fn nft(script: &str) -> Result<()> {
    let mut command = Command::new("nft");
    command.args(["-f", "-"]).env("PATH", system_path()).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::bail!("--internet needs nft; install nftables"),
        spawned => spawned.context("cannot run nft")?,
    };
    child.stdin.take().context("nft has no input")?.write_all(script.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "nft failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// The machine's resolvers that a host can reach. Behind systemd-resolved's stub these are its upstreams.
pub fn resolvers() -> Vec<Ipv4Addr> {
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
    let mut lists = files.iter().map(|path| reachable_resolvers(&fs::read_to_string(path).unwrap_or_default()));
    lists.find(|list| !list.is_empty()).unwrap_or_default()
}

fn reachable_resolvers(configuration: &str) -> Vec<Ipv4Addr> {
    let address = |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    configuration.lines().filter_map(address).filter(|address: &Ipv4Addr| !address.is_loopback()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolvers_on_the_machines_loopback_are_left_out() {
        let configuration = "# nameserver 192.0.2.9\nnameserver 127.0.0.53\r\nnameserver\t192.0.2.1 # lan\r\n";
        assert_eq!(reachable_resolvers(configuration), [Ipv4Addr::new(192, 0, 2, 1)]);
    }
}
