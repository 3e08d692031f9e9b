//! The datastore's log in a database that several servers share: PostgreSQL, MySQL or MariaDB.
//!
//! This crate moves rows and holds the one write lock. What the rows mean is the store's business.

mod address;
mod dial;
mod log;
mod mysql;
mod patience;
mod plain;
mod postgres;
mod rows;
mod tables;
#[cfg(test)]
mod tests;
mod tls;

pub use address::{Address, AddressError};
pub use log::*;
pub use plain::{Answer, Plain};
pub use tls::TlsFiles;
