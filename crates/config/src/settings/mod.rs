//! Checked, typed settings.

mod network;
mod node;
mod reader;
mod server;
mod types;

pub(crate) use network::DNS_ADDRESS_NUMBER;
pub use server::OwnPort;
pub use types::*;
