//! The hub: every cluster behind one address.
//!
//! [`registry`] knows the clusters, `identity` says who is calling and as whom a member sees them, `dispatch` routes
//! `/clusters/NAME/…`, and [`member`] carries a request there, over an [`uplink`] if the member opened one.

mod controller;
mod crd;
mod dispatch;
mod identity;
pub mod kubeconfig;
pub mod member;
pub mod member_gateway;
pub mod names;
mod path;
pub mod registry;
pub mod schema;
pub mod uplink;
mod visit;

pub mod account;
pub mod admin;

use std::collections::BTreeSet;
use std::net::SocketAddr;

pub use dispatch::Dispatch;
pub use identity::headers::token as bearer_token;
pub use identity::{Reviews, User};
use tokio::sync::watch;

/// This hub's servers, by their supervisor addresses.
#[derive(Clone)]
pub struct Peers {
    pub own: SocketAddr,
    /// Empty until the API's endpoints are known.
    pub live: watch::Receiver<BTreeSet<SocketAddr>>,
    /// With the supervisor's client certificate. A server proves the name `kubernetes`.
    pub tls: rustls::ClientConfig,
}
