//! The process that serves Ingress routes. It knows nothing of Kubernetes.
//!
//! [`serve`] is that process: one thread without privileges or credentials, which serves the last [`table`] that it
//! was fed. [`Router`] is the supervisor's side, which binds its ports and feeds it.

mod feed;
mod feeder;
pub mod limits;
mod server;
pub mod table;
#[cfg(test)]
mod tests;

pub use feeder::{PortState, Ports, Router, Status};
pub use server::dial::is_forbidden_target;
pub use server::serve;
pub use server::tls::check_certificate;

/// The name of the packet server.
pub const NAME: &str = "ingress";
/// The group of the process, by which rules know its connections. Its user is nobody.
pub const GROUP: u32 = 65533;
pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;
