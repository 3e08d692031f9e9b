//! What would keep this server from starting, beyond what the settings alone show.

use std::net::UdpSocket;

use coracle_config::{Problems, ServerSettings};
use coracle_control_plane::Plan;
use coracle_gateway::Policy;
use coracle_host::net::Topology;

use crate::{admin, etcd, front, ranges, storage};

/// Changes nothing.
pub fn check_server(settings: &ServerSettings, topology: &Topology, problems: &mut Problems) {
    let network = &settings.network;
    let given = coracle_network::chosen_addresses(&settings.node, network.services.all(), topology);
    let addresses = coracle_network::node_addresses(&given, network.services.all(), topology);
    if settings.node.ips.is_empty() {
        addresses
            .iter()
            .filter_map(|address| network.node_address_problem(*address))
            .for_each(|problem| problems.push(problem));
    }
    if let Some(address) = settings.listen.bind_address.filter(|address| UdpSocket::bind((*address, 0)).is_err()) {
        problems.push(format!(
            "--bind-address {address} is not an address of this machine; give one that is, or leave it out"
        ));
    }
    let plan = Plan::new(settings, &storage::datastore(settings), crate::advertise_address(settings, &addresses));
    front::policy(&plan).err().into_iter().flatten().for_each(|refusal| problems.push(refusal));
    let users = &settings.control_plane.apiserver_args;
    Policy::check_overrides(|flag| users.keys().any(|key| key == flag))
        .into_iter()
        .for_each(|refusal| problems.push(refusal));
    crate::address::check(settings, problems);
    etcd::check(settings, problems);
    crate::hub::check(settings, problems);
    ranges::check(settings, problems);
    crate::moved::check(settings, problems);
    crate::snapshots::check(settings, problems);
    if let Err(error) = coracle_host::fs::check_writable(&settings.kubeconfig.path) {
        problems.push(format!("{error}; give --write-kubeconfig another place"));
    }
    if let Err(error) = crate::store::endpoint(settings) {
        problems.push(format_args!("{error:#}"));
    }
    let failures = [
        storage::password("--token", &settings.join.token).err(),
        storage::password("--agent-token", &settings.agent_token).err(),
        admin::group_id(&settings.kubeconfig).err(),
    ];
    failures.into_iter().flatten().for_each(|failure| problems.push(failure));
}
