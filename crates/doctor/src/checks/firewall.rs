//! This machine's own firewall, read as the running node reads it.

use std::net::IpAddr;

use coracle_config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use coracle_network::FirewallNeeds;
use ipnet::IpNet;

use crate::examine::{Case, Notes, block_on};
use crate::{Id, Level, State};

/// More than these are judged by their network, if they are on ours.
const MOST_NAMED_PEERS: usize = 8;

pub(super) fn check(case: &Case, notes: &Notes) {
    let (subject, Some(config)) = (&case.subject, &case.config) else { return notes.skipped(super::NOT_JOINED) };
    if !case.is_root {
        return notes.needs_root();
    }
    let nft = subject.program("nft");
    if nft.is_none() && coracle_nftables::filtering_tables().is_ok_and(|tables| !tables.is_empty()) {
        notes.skipped("there is no nft to read nftables' rules with, until the node has started once");
    }
    let (nft, view) = (nft.unwrap_or_else(|| "nft".into()), case.view());
    let has_pod_network = subject.runs_pods() && config.flannel_backend != "none";
    let mut needs = FirewallNeeds {
        node_name: view.own_name.clone(),
        node_ips: subject.addresses(&config.service_ranges()),
        cluster_ranges: if has_pod_network { config.pod_ranges() } else { Vec::new() },
        udp_ports: case.overlay_devices().into_iter().map(|(_, port)| port).collect(),
        dns_port: config.has_built_in_dns().then_some(coracle_watch::DNS_PORT),
        api_port: subject.server().map(|server| server.listen.advertise_port),
    };
    let others = view.others();
    let peers: Vec<IpAddr> = others.iter().flat_map(|node| node.public.clone()).collect();
    let ingress = view.own().map(|own| own.ingress_ports.clone()).unwrap_or_default();
    let own_networks: Vec<IpNet> = (subject.topology.links.iter().flat_map(|link| &link.addresses))
        .filter(|network| needs.node_ips.contains(&network.addr()))
        .map(IpNet::trunc)
        .collect();

    let mut ports = Vec::new();
    if let Some(server) = subject.server() {
        let for_nodes = [server.listen.https_port, server.listen.supervisor_port];
        let network_of = |peer: &IpAddr| own_networks.iter().copied().find(|network| network.contains(peer));
        for peer in others.iter().filter_map(|node| node.public.first()) {
            let from = network_of(peer).filter(|_| others.len() > MOST_NAMED_PEERS).unwrap_or((*peer).into());
            ports.extend(for_nodes.map(|port| (from, port)));
        }
        for member in super::etcd::other_members(case).iter().filter_map(|(host, _)| host.parse::<IpAddr>().ok()) {
            ports.extend([ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| (IpNet::from(member), port)));
        }
        ports.sort();
        ports.dedup();
    }
    let report = |level, warnings: Vec<String>| {
        notes.all(warnings.iter().map(|warning| Id::FirewallDrops.quoting(level, warning, "let that traffic pass")));
    };
    report(Level::Problem, block_on(coracle_network::inspect_firewall(&nft, &needs, &peers, &ingress, &ports)));

    // Nobody has joined yet, and perhaps nobody is meant to.
    if let Some(server) = subject.server().filter(|_| subject.state == State::New) {
        let mut wanted = vec![server.listen.https_port, server.listen.supervisor_port];
        wanted.extend([ETCD_CLIENT_PORT, ETCD_PEER_PORT].into_iter().filter(|_| server.runs_etcd()));
        let ports: Vec<_> =
            own_networks.iter().flat_map(|&from| wanted.iter().map(move |&port| (from, port))).collect();
        needs.cluster_ranges.clear();
        report(Level::Warning, block_on(coracle_network::inspect_firewall(&nft, &needs, &[], &[], &ports)));
    }
}
