//! What would keep this machine from running pods.

use std::net::UdpSocket;

use coracle_config::{Node, Problems};
use coracle_host::machine::Machine;

/// Changes nothing.
pub fn check_node(node: &Node, problems: &mut Problems) {
    if !coracle_host::users::is_root() {
        return problems.push("a node has to run as root; use sudo");
    }
    Machine::detect().problems().into_iter().for_each(|problem| problems.push(problem));
    for address in node.ips.iter().filter(|address| UdpSocket::bind((**address, 0)).is_err()) {
        problems.push(format!(
            "--node-ip {address} is not an address of this machine; for one behind NAT use --node-external-ip"
        ));
    }
}
