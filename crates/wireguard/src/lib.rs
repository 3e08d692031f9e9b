//! A WireGuard device: the kernel's where there is one, else a packet server of ours on a TUN link.
//!
//! The caller sees the same [`Device`] either way, and owns the link's MTU, state, addresses and routes.

mod config;
mod device;
mod error;
#[doc(hidden)]
pub mod fuzz;
mod kernel;
mod key;
mod link;
#[cfg(test)]
mod tests;
mod user;

pub use config::{Config, MAX_PEERS, MAX_RANGES_PER_PEER, Peer};
pub use device::Device;
pub use error::Error;
pub use key::{InvalidKey, PresharedKey, PrivateKey, PublicKey};
pub use user::serve;

/// The names of the packet servers that run [`serve`], one for each device that a node can have.
pub const SERVERS: [&str; 2] = ["wireguard", "wireguard-v6"];
