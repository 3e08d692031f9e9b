//! The datastore's log in a database that several servers share: PostgreSQL, MySQL or MariaDB.
//!
//! This crate moves rows and holds the one write lock. What the rows mean is the store's business.

mod log;

pub use log::*;
