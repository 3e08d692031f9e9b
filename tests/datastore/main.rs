//! Clusters and their datastores: servers that share a database, and snapshots.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../cluster/harness/mod.rs"]
pub mod harness;
mod shared;
mod snapshots;
