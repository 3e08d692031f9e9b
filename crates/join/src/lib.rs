//! Both ends of joining a node, on k3s's wire formats.

mod client;
mod cluster_config;
mod files;
mod identity;
mod routes;

pub use client::{Enrolment, JoinError, Membership};
pub use cluster_config::ClusterConfig;
pub use files::{NodeFiles, NodeLeaf};
pub use identity::NodeIdentity;
pub use routes::{JoinRoutes, NodePasswords, Reserved};

const PREFIX: &str = "/v1-k3s/";
const NAME_HEADER: &str = "k3s-node-name";
const PASSWORD_HEADER: &str = "k3s-node-password";
const ADDRESS_HEADER: &str = "k3s-node-ip";
