//! Cluster DNS.
//!
//! [`serve`] is the DNS process of a node: one thread without privileges or credentials, which answers from the last
//! state that it was fed. [`Dns`] is the supervisor's side, which binds its sockets and feeds it.

mod custom;
mod feed;
mod feeder;
#[doc(hidden)]
pub mod fuzz;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use feeder::resolv::host_resolvers;
pub use feeder::{Dns, DnsHandle};
pub use server::serve;

/// The name of the packet server.
pub const NAME: &str = "dns";
