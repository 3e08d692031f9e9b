//! etcd's v3 API over SQL.
//!
//! The database holds a log of changes. Memory holds an index of that log, without the values. One thread writes:
//! it evaluates every waiting request against the index, commits them together, and only then makes them visible.

mod backend;
mod change;
mod compaction;
mod endpoint;
mod error;
mod eval;
mod grpc;
mod index;
mod lease;
mod metrics;
pub mod restore;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod validate;
mod watch;
mod writer;

pub use coracle_sql::TlsFiles;
pub use endpoint::{Endpoint, EndpointError};
pub use error::{OpenError, ServeError};
pub use grpc::{Listener, MutualTls, TlsError};
pub use metrics::Metrics;
pub use state::Stats;
pub use store::{Options, Store};
