//! Packet servers: small unprivileged processes of this binary that outlive the supervisor.
//!
//! The node feeds one through a [`PacketServer`] and its [`Link`]; the process reads its [`Control`].
//! The node binds the sockets and lends them by name, and both sides keep a copy of each. So whichever
//! side is restarted or replaced, the sockets stay bound and packets wait in them.

mod control;
#[doc(hidden)]
pub mod fuzz;
mod instance;
mod keeper;
mod launch;
mod link;
mod log;
mod privileges;
mod server;
#[cfg(test)]
mod tests;
mod wire;

use std::time::Duration;

pub use control::{Control, Event};
pub use instance::end_all;
pub use launch::is_packet_server;
pub use link::Link;
pub use server::PacketServer;

/// In bytes of JSON. Also the most that a packet server's messages may add up to while they wait to be read.
pub const LONGEST_MESSAGE: usize = 16 << 20;
/// For one packet server.
pub const MOST_DESCRIPTORS: usize = 1024;
/// How long a packet server may go on after [`Event::Retire`].
pub const DRAIN: Duration = Duration::from_secs(5);
