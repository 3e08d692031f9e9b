//! Checked, typed settings.

mod network;
mod node;
mod ports;
mod reader;
mod server;
mod types;

pub(crate) use network::DNS_ADDRESS_NUMBER;
pub use ports::OwnPort;
pub use types::*;
