//! Words a warning, with commands for whichever program owns the rules.

use std::collections::BTreeSet;

use coracle_nftables::TableId;

use super::model::Rules;
use super::needs::{Opening, Probe, Purpose};

/// The program that edits a table, unless a firewall manager owns it.
#[derive(Clone, Debug)]
pub enum Editor {
    Nft(TableId),
    Iptables { command: String, table: String },
}

/// Each command has a line of its own.
pub fn warning(editor: &Editor, rules: &Rules, probes: &[&Probe]) -> Option<String> {
    let blocked = |probe: &&Probe| {
        let opening = probe.opening;
        rules.blockers(probe).into_iter().map(move |chain| (opening, plain(chain)))
    };
    let blocked: BTreeSet<(Opening, &str)> = probes.iter().flat_map(blocked).collect();
    if blocked.is_empty() {
        return None;
    }
    // ufw leaves its chains behind, empty, when it is turned off.
    let has_ufw = rules.chains.iter().any(|(name, chain)| name.starts_with("ufw") && !chain.rules.is_empty());
    let has_firewalld = rules.chains.keys().any(|name| name.ends_with("FORWARD_ZONES"));
    let each = |command: &dyn Fn(Opening, &str) -> String| {
        distinct(blocked.iter().map(|&(opening, chain)| command(opening, chain)))
    };
    let unmanaged = ", and add the same to whatever loads that firewall at boot";
    let (commands, remark) = match editor {
        _ if has_ufw => (each(&|opening, _| ufw(opening)), ""),
        _ if has_firewalld => {
            ([each(&|opening, _| firewalld(opening)), vec!["firewall-cmd --reload".into()]].concat(), "")
        }
        Editor::Nft(table) => (each(&|opening, chain| nft(table, chain, opening)), unmanaged),
        Editor::Iptables { command, table } => {
            (each(&|opening, chain| iptables(command, table, chain, opening)), unmanaged)
        }
    };
    let place = match editor {
        Editor::Nft(table) => format!("the nftables table {table}"),
        Editor::Iptables { command, table } => format!("the {table} table of {command}"),
    };
    let losses = each(&|opening, chain| format!("{} (chain {chain})", loss(opening))).join(", ");
    let is_wide = |opening: &Opening| matches!(opening, Opening::Port { purpose: Purpose::Overlay, from, .. } if from.prefix_len() == 0);
    let caution =
        if blocked.iter().any(|(opening, _)| is_wide(opening)) { ", narrowed to the nodes' addresses" } else { "" };
    Some(format!("a firewall in {place} drops {losses}; run this{caution}{remark}:\n  {}", commands.join("\n  ")))
}

fn distinct(all: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    all.filter(|item| seen.insert(item.clone())).collect()
}

/// The kernel takes any bytes as a name, and these commands get pasted into root's shell.
fn plain(name: &str) -> &str {
    if name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)) { name } else { "CHAIN" }
}

fn loss(opening: Opening) -> &'static str {
    match opening {
        Opening::FromPods(_) => "traffic from pods",
        Opening::ToPods(_) => "traffic to pods",
        Opening::Port { purpose: Purpose::Dns, .. } => "pods' DNS queries",
        Opening::Port { purpose: Purpose::Api, .. } => "pods' calls to the API",
        Opening::Port { purpose: Purpose::Ingress, .. } => "requests to Ingresses",
        Opening::Port { purpose: Purpose::Overlay, .. } => "pod traffic from other nodes",
        Opening::Port { purpose: Purpose::Nodes, .. } => "other nodes' connections to this server",
    }
}

fn nft(table: &TableId, chain: &str, opening: Opening) -> String {
    let (end, range, port) = match opening {
        Opening::FromPods(range) => ("saddr", range, String::new()),
        Opening::ToPods(range) => ("daddr", range, String::new()),
        Opening::Port { from, protocol, port, .. } => ("saddr", from, format!(" {protocol} dport {port}")),
    };
    let family = if range.addr().is_ipv4() { "ip" } else { "ip6" };
    format!("nft insert rule {table} {chain} {family} {end} {range}{port} accept")
}

fn iptables(command: &str, table: &str, chain: &str, opening: Opening) -> String {
    let table = if table == "filter" { String::new() } else { format!(" -t {table}") };
    let test = match opening {
        Opening::FromPods(range) => format!("-s {range}"),
        Opening::ToPods(range) => format!("-d {range}"),
        Opening::Port { from, protocol, port, .. } => format!("-s {from} -p {protocol} --dport {port}"),
    };
    format!("{command}{table} -I {chain} {test} -j ACCEPT")
}

/// In front, where no rule of the user's denies it first.
fn ufw(opening: Opening) -> String {
    match opening {
        Opening::FromPods(range) => format!("ufw route prepend allow from {range}"),
        Opening::ToPods(range) => format!("ufw route prepend allow to {range}"),
        Opening::Port { from, protocol, port, .. } => {
            format!("ufw prepend allow proto {protocol} from {from} to any port {port}")
        }
    }
}

/// A source in the trusted zone may reach anything, and firewalld itself lets replies and translated traffic pass.
fn firewalld(opening: Opening) -> String {
    match opening {
        Opening::Port { purpose: Purpose::Overlay | Purpose::Ingress | Purpose::Nodes, from, protocol, port } => {
            let family = if from.addr().is_ipv4() { "ipv4" } else { "ipv6" };
            format!(
                "firewall-cmd --permanent --add-rich-rule='rule family={family} source address={from} \
                 port port={port} protocol={protocol} accept'"
            )
        }
        Opening::FromPods(range) | Opening::ToPods(range) | Opening::Port { from: range, .. } => {
            format!("firewall-cmd --permanent --zone=trusted --add-source={range}")
        }
    }
}
