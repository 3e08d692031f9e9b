//! Both ends of joining a node, on k3s's wire formats.

mod approver;
mod client;
mod cluster_config;
mod files;
mod identity;
mod routes;
mod standing;
pub mod tokens;

pub use approver::approve_kubelets;
pub use client::{Certified, Enrolment, Found, JoinError, Membership, Peer};
pub use cluster_config::ClusterConfig;
pub use files::{NodeFiles, NodeLeaf};
pub use identity::NodeIdentity;
pub use routes::{EtcdMember, JoinRoutes, NodePasswords, Registrations, Reserved, ServerSide, TaintChange};
pub use standing::{Holdings, News, STANDING_PATH, Standing, await_news};

const PREFIX: &str = "/v1-k3s/";
const NAME_HEADER: &str = "k3s-node-name";
const PASSWORD_HEADER: &str = "k3s-node-password";
const ADDRESS_HEADER: &str = "k3s-node-ip";
