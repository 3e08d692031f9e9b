//! The cluster's front door: ends TLS, answers local routes, and passes the rest to kube-apiserver.
//!
//! This is a trust boundary. A caller must get the identity that kube-apiserver would have given it,
//! or none. `identity` decides who is calling, `headers` keeps callers from saying so themselves,
//! and `proxy` moves the bytes and knows nothing of either.

mod aggregated;
pub mod body;
mod connection;
mod credentials;
mod gateway;
mod headers;
mod identity;
mod limits;
mod own_api;
mod pace;
mod policy;
pub mod proxy;
mod revoked;
mod routes;
mod session;
mod status;
mod strangers;
#[cfg(test)]
mod tests;
mod tls;

pub use aggregated::Aggregated;
pub use body::{Body, BoxError};
pub use credentials::{Credentials, CredentialsError, Pem};
pub use gateway::{Config, Gateway};
pub use identity::Identity;
pub use limits::Limits;
pub use own_api::OwnApi;
pub use policy::{FRONT_PROXY_NAME, Policy};
pub use revoked::Revoked;
pub use routes::{Caller, Routes};
pub use status::{status, try_again};
