//! A node's pod network: the overlay, CNI configuration, forwarding, masquerade and the service proxy.
//!
//! In order: [`ensure_fallback_address`] if the machine has no address, [`Overlay::start`], [`PodNetwork::prepare`]
//! and [`PodNetwork::keep`], and, once everything that pods need is ready, [`PodNetwork::write_cni`].
//! [`Attached`] looks after the pods that already run.

mod addresses;
mod attached;
pub mod chart_paths;
mod choice;
mod cleanup;
mod cni;
mod error;
mod firewall;
mod following;
mod gate;
mod iptables;
mod kernel;
mod kube_proxy;
mod links;
mod masquerade;
mod overlay;
mod pod_network;
mod protocols;
#[cfg(test)]
mod rig;
mod routes;
mod tool;
mod user_file;

pub use addresses::{claim_node_addresses, node_addresses};
pub use attached::{Attached, Attachment, RecordWatch};
pub use choice::{better_addresses, chosen_addresses};
pub use cleanup::{cleanup, cleanup_beside, remove_kube_proxy_rules};
pub use cni::CniOptions;
pub use error::Error;
pub use firewall::{FirewallNeeds, inspect_firewall, watch_firewall};
pub use following::Follower;
pub use gate::{hold_back_pods, release_pods};
pub use kube_proxy::KubeProxy;
pub use links::{FALLBACK_BRIDGE, ensure_fallback_address, fallback_address};
pub use masquerade::{Masquerade, keep_masquerade};
pub use overlay::{Overlay, OverlayHandle, Patch, Pods, Publish};
pub use pod_network::PodNetwork;
pub use protocols::ensure_protocol_names;

/// The numbers that mark the routes which a node adds.
pub const ROUTE_PROTOCOLS: [u8; 2] = [routes::PROTOCOL, overlay::PROTOCOL];

#[cfg(test)]
fn ranges(list: &str) -> Vec<ipnet::IpNet> {
    list.split(',').map(|range| range.parse().unwrap()).collect()
}
