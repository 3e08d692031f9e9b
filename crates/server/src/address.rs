//! This server's address: following the machine's, and telling the nodes when it is a new one.

use std::collections::BTreeSet;
use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use coracle_config::{Problems, ServerSettings};
use coracle_host::fs;
use coracle_host::net::Topology;
use coracle_network::Follower;
use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{Items, Node, View};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

const VERSION: u32 = 1;
/// By then the Node of an agent that has not found this server says that it is not Ready.
const WINDOW: Duration = Duration::from_secs(120);
const BRISK: Duration = Duration::from_secs(1);
const SLOW: Duration = Duration::from_secs(10);

/// `server/address.json`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    version: u32,
    advertised: IpAddr,
    /// It was the node's own address, and not one in front of it.
    is_own: bool,
    /// Ever. An agent that was off may still know only an earlier address.
    has_moved: bool,
}

impl Record {
    fn path(settings: &ServerSettings) -> PathBuf {
        settings.layout.server().join("address.json")
    }

    fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok().filter(|record: &Self| record.version == VERSION)
    }

    fn load(settings: &ServerSettings) -> Option<Self> {
        Self::parse(&std::fs::read(Self::path(settings)).ok()?)
    }
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let is_gone = |address: &IpAddr| UdpSocket::bind((*address, 0)).is_err();
    // A node checks this for itself.
    if settings.disabled.agent && settings.runs_etcd() {
        for address in settings.node.ips.iter().filter(|address| is_gone(address)) {
            problems.push(format!(
                "--node-ip {address} is not an address of this machine, so etcd cannot listen on it; give one that \
                 is, or leave it out"
            ));
        }
    }
    let was_own =
        |address: &IpAddr| Record::load(settings).is_some_and(|last| last.is_own && last.advertised == *address);
    let is_flag =
        |address: &IpAddr| !settings.node.ips.contains(address) && !settings.node.external_ips.contains(address);
    if let Some(address) = settings.listen.advertise_address.filter(is_flag).filter(is_gone).filter(was_own) {
        problems.push(format!(
            "--advertise-address {address} is no longer an address of this machine; give the new one, or leave it out \
             to follow the machine's. If it now leads here through NAT, delete {}",
            Record::path(settings).display()
        ));
    }
}

/// From the very start, since the address may also change while the server waits for its datastore.
pub(crate) fn follow(settings: &ServerSettings, addresses: &[IpAddr], topology: &Topology, supervisor: &Supervisor) {
    let listen = &settings.listen;
    let bound = listen.bind_address.filter(|address| topology.link_with(*address).is_some());
    let advertised = listen.advertise_address.filter(|address| addresses.contains(address));
    let named = [("--bind-address", bound), ("--advertise-address", advertised)];
    let follower = Follower {
        node: settings.node.clone(),
        current: addresses.to_vec(),
        service_ranges: settings.network.services.all().to_vec(),
        named: named.into_iter().filter_map(|(flag, address)| Some((flag, address?))).collect(),
    };
    follower.start(supervisor);
}

/// Calls the nodes that may still look for this server elsewhere, until each has come back.
pub(crate) fn announce(
    settings: &ServerSettings,
    advertised: IpAddr,
    addresses: &[IpAddr],
    own_node: String,
    mut nodes: View<Node>,
    supervisor: &Supervisor,
) {
    let (last, path) = (Record::load(settings), Record::path(settings));
    let is_new = last.is_some_and(|last| last.advertised != advertised);
    let has_moved = is_new || last.is_some_and(|last| last.has_moved);
    let record = Record { version: VERSION, advertised, is_own: addresses.contains(&advertised), has_moved };
    // An address in front of this machine cannot be sent from.
    let from = addresses.first().copied().filter(|_| UdpSocket::bind((advertised, 0)).is_err()).unwrap_or(advertised);
    let has_api = !settings.disabled.apiserver;
    supervisor.background(Tier::Client, async move {
        let others = |all: &Items<Node>| all.keys().filter(|name| **name != own_node).cloned().collect();
        let awaited = nodes.current(others).await;
        if let Err(error) = fs::write_if_changed(&path, serde_json::to_vec(&record).unwrap_or_default(), 0o600) {
            tracing::warn!("{error}");
        }
        // With no record it may be a restored server, in the place of one that had another address.
        if has_api && (has_moved || last.is_none()) {
            call_nodes(from, is_new, awaited, nodes).await;
        }
    });
}

async fn call_nodes(from: IpAddr, is_new: bool, mut awaited: BTreeSet<String>, mut nodes: View<Node>) {
    let window_end = Instant::now() + WINDOW;
    while !awaited.is_empty() {
        let is_early = Instant::now() < window_end;
        let targets = nodes.current(|all| whom_to_call(all, &mut awaited, is_early, is_new)).await;
        if targets.is_empty() && is_early {
            let _ = timeout_at(window_end, nodes.changed()).await;
        } else if !awaited.is_empty() {
            if let Err(error) = coracle_balancer::call(from, &targets).await {
                tracing::debug!("Cannot call the nodes: {error}");
            }
            sleep(if is_early { BRISK } else { SLOW }).await;
        }
    }
}

/// Also takes out of `awaited` the nodes that need no more calls.
fn whom_to_call(nodes: &Items<Node>, awaited: &mut BTreeSet<String>, is_early: bool, is_new: bool) -> Vec<IpAddr> {
    awaited.retain(|name| nodes.get(name).is_some_and(|node| node.has_agent && (is_early || node.not_ready.is_some())));
    let lost = awaited.iter().filter_map(|name| nodes.get(name)).filter(|node| is_new || node.not_ready.is_some());
    lost.flat_map(|node| node.internal_addresses.iter().chain(&node.external_addresses)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_version_of_the_record_opens() {
        let json = r#"{"version":1,"advertised":"192.0.2.1","isOwn":true,"hasMoved":false}"#;
        let record = Record { version: 1, advertised: [192, 0, 2, 1].into(), is_own: true, has_moved: false };
        assert_eq!(Record::parse(json.as_bytes()), Some(record));
        assert_eq!(Record::parse(&json.as_bytes()[..20]), None);
    }

    #[test]
    fn all_are_called_right_after_a_move_and_later_only_those_that_never_came_back() {
        let at = |number: u8| IpAddr::from([192, 0, 2, number]);
        let node = |number: u8, is_ready: bool| Node {
            internal_addresses: vec![at(number)],
            has_agent: true,
            not_ready: (!is_ready).then(String::new),
            ..Node::default()
        };
        let nodes =
            |is_ready| Items::from_iter([("a".to_owned(), node(1, is_ready)), ("b".to_owned(), node(2, false))]);
        let mut awaited = ["a", "b", "deleted"].map(String::from).into();
        assert_eq!(whom_to_call(&nodes(true), &mut awaited, true, true), [at(1), at(2)]);
        assert_eq!(whom_to_call(&nodes(true), &mut awaited, true, false), [at(2)]);
        assert_eq!(whom_to_call(&nodes(true), &mut awaited, false, true), [at(2)]);
        assert_eq!(whom_to_call(&nodes(false), &mut awaited, false, true), [at(2)]);
    }
}
