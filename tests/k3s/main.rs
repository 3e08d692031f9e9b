//! What someone who comes from k3s relies on.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod hardening;
#[path = "../cluster/harness/mod.rs"]
pub mod harness;
pub mod migrate;
mod names;
mod protocol;
mod runtimes;
mod takeover;
