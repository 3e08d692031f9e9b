//! Whole procedures that take minutes each. `scripts/test --drills` runs them.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod address;
mod bundle;
mod certificates;
#[path = "../cluster/harness/mod.rs"]
pub mod harness;
pub mod migrate;
mod recovery;
mod upgrade;

mod crictl;
mod encryption;
mod runtimes;
