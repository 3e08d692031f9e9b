//! Checked, typed settings.

mod network;
mod node;
mod ports;
mod reader;
mod rootless;
mod server;
mod snapshots;
mod types;

pub(crate) use network::DNS_ADDRESS_NUMBER;
pub use ports::OwnPort;
pub use rootless::Rootless;
pub use snapshots::{BucketLookup, S3, Snapshots, token as configured_token};
pub use types::*;
