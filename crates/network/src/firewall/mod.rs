//! Tells the user when the machine's own firewall blocks pods, and what to add. It changes nothing itself.
//!
//! An accept in our table could not help: a packet has to pass every table. So the rules are read ([`nft`],
//! [`saved`]), typical packets ([`needs`]) are walked through them ([`model`]), and what is sure to be dropped is
//! reported ([`advice`]).

mod advice;
mod model;
mod needs;
mod nft;
mod saved;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use coracle_host::net::{Family, Topology};
use coracle_nftables::{Table, TableId};
use coracle_supervise::{Board, Supervisor, Tier};
use coracle_watch::{Items, Node, View};
use ipnet::IpNet;
use tokio::time::{Instant, sleep};

use self::advice::Editor;
use self::model::Rules;
pub use self::needs::FirewallNeeds;
use self::needs::Probe;
use crate::iptables::{self, Iptables};

/// Legacy iptables sends no events.
const LEGACY_POLL: Duration = Duration::from_secs(60);
/// Firewalls are loaded in many steps, and some change all the time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const PAUSE_PER_WORK: u32 = 20;
const IPTABLES_FILTERS: [&str; 3] = ["filter", "mangle", "security"];

/// Only for our own pod network, whose links it knows. `nodes` are all of the cluster's.
pub fn watch_firewall(supervisor: &Supervisor, table: &Table, needs: FirewallNeeds, nodes: View<Node>) {
    supervisor.background(Tier::Client, watch(table.clone(), needs, nodes, supervisor.board().clone(), LEGACY_POLL));
}

async fn watch(table: Table, needs: FirewallNeeds, mut nodes: View<Node>, board: Board, poll: Duration) {
    let topic = |number: usize| format!("firewall {number:03}");
    let mut shown = 0;
    loop {
        let began = Instant::now();
        let look = |nodes: &Items<Node>| (needs.peers(nodes.iter()), needs.ingress_ports(nodes));
        let seen = nodes.read(look).unwrap_or_default();
        let filters = filtering_tables();
        let warnings = inspect(&table, &filters, &needs, &seen.0, &seen.1).await;
        (warnings.len()..shown).for_each(|number| board.clear(&topic(number)));
        shown = warnings.len();
        warnings.into_iter().enumerate().for_each(|(number, warning)| board.warn(&topic(number), warning));

        let pause = (began.elapsed() * PAUSE_PER_WORK).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        sleep(pause).await;
        tokio::select! {
            () = filter_change(&table, &filters) => {}
            () = legacy_in_use(poll) => {}
            () = nodes.wait_for(|nodes| (look(nodes) != seen).then_some(())) => {}
        }
    }
}

/// kube-proxy's table changes often, and blocks only Services without endpoints.
fn may_be_firewall(table: &TableId) -> bool {
    table.name != "kube-proxy"
}

fn filtering_tables() -> BTreeSet<TableId> {
    let tables = coracle_nftables::filtering_tables().inspect_err(|error| unreadable("nftables", error));
    tables.unwrap_or_default().into_iter().filter(may_be_firewall).collect()
}

async fn filter_change(table: &Table, filters: &BTreeSet<TableId>) {
    while let Some(mut changed) = table.foreign_changes().await {
        changed.retain(may_be_firewall);
        let touches = |filters: &BTreeSet<TableId>| !changed.is_disjoint(filters);
        if touches(filters) || !changed.is_empty() && touches(&filtering_tables()) {
            return;
        }
        sleep(SHORTEST_PAUSE).await;
    }
}

async fn legacy_in_use(poll: Duration) {
    sleep(poll).await;
    while legacy_filters().is_empty() {
        sleep(poll).await;
    }
}

fn legacy_filters() -> Vec<(Iptables, String)> {
    let variants = Iptables::all().filter(|variant| variant.legacy);
    let tables = variants.flat_map(|variant| variant.legacy_tables().into_iter().map(move |table| (variant, table)));
    tables.filter(|(_, table)| IPTABLES_FILTERS.contains(&table.as_str())).collect()
}

/// One warning for each table that is in the way.
async fn inspect(
    table: &Table,
    filters: &BTreeSet<TableId>,
    needs: &FirewallNeeds,
    peers: &[IpAddr],
    ingress_ports: &[u16],
) -> Vec<String> {
    let legacy = legacy_filters();
    if filters.is_empty() && legacy.is_empty() {
        return Vec::new();
    }
    let probes = needs.probes(&Topology::read().await.unwrap_or_default(), peers, ingress_ports);
    walk(table.program(), filters, legacy, &probes).await
}

/// One look, for a process that is not the node. `server_ports` are TCP ports, each with those who must reach it.
pub async fn inspect_firewall(
    nft: &Path,
    needs: &FirewallNeeds,
    peers: &[IpAddr],
    ingress_ports: &[u16],
    server_ports: &[(IpNet, u16)],
) -> Vec<String> {
    let topology = Topology::read().await.unwrap_or_default();
    let probes = [needs.probes(&topology, peers, ingress_ports), needs::from_nodes(&topology, server_ports)].concat();
    walk(nft, &filtering_tables(), legacy_filters(), &probes).await
}

async fn walk(
    nft: &Path,
    filters: &BTreeSet<TableId>,
    legacy: Vec<(Iptables, String)>,
    probes: &[Probe],
) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut judge = |family: Option<Family>, read: Option<(Editor, Rules)>| {
        let probes = probes.iter().filter(|probe| family.is_none_or(|family| family == probe.family));
        let probes: Vec<&Probe> = probes.collect();
        warnings.extend(read.and_then(|(editor, rules)| advice::warning(&editor, &rules, &probes)));
    };
    for id in filters {
        let family = [("ip", Family::V4), ("ip6", Family::V6)].into_iter().find(|(name, _)| *name == id.family);
        let family = family.map(|(_, family)| family);
        judge(family, read_nftables(nft, id, family).await);
    }
    for (variant, name) in legacy {
        judge(Some(variant.family), read_iptables(variant, &name).await);
    }
    warnings
}

async fn read_nftables(program: &Path, id: &TableId, family: Option<Family>) -> Option<(Editor, Rules)> {
    let read = async |with_elements| {
        let listing = coracle_nftables::list_as_json(program, id, with_elements).await;
        let listing = listing.inspect_err(|error| unreadable(id, error)).ok()?;
        nft::parse(&listing).inspect_err(|error| unreadable(id, error)).ok()
    };
    let listed = read(false).await;
    // nft cannot show what iptables' extensions match.
    if let Some(family) = family.filter(|_| IPTABLES_FILTERS.contains(&id.name.as_str()))
        && listed.as_ref().is_none_or(|listed| listed.rules.has_only_iptables_hooks())
        && let Some(read) = read_iptables(Iptables { family, legacy: false }, &id.name).await
    {
        return Some(read);
    }
    // Lists of addresses to drop can be huge, and never decide that a packet passes.
    let listed = if listed.as_ref()?.needs_elements { read(true).await } else { listed };
    Some((Editor::Nft(id.clone()), listed?.rules))
}

async fn read_iptables(variant: Iptables, table: &str) -> Option<(Editor, Rules)> {
    let command = variant.command().await?;
    let listing = iptables::save(&command, &["-t", table]).await.inspect_err(|error| unreadable(&command, error));
    let rules = saved::parse(&listing.ok()?);
    // It prints only a remark about a table that nft has edited in ways that it does not know.
    (!rules.chains.is_empty()).then(|| (Editor::Iptables { command, table: table.to_owned() }, rules))
}

fn unreadable(what: impl std::fmt::Display, error: &dyn std::error::Error) {
    tracing::debug!("Cannot tell whether {what} blocks pods: {error}");
}
