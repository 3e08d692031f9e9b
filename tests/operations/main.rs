//! What an operator does to a cluster over the years.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod address;
mod bundle;
mod certificates;
mod doctor;
#[path = "../cluster/harness/mod.rs"]
pub mod harness;
mod install;
pub mod moves;
mod recovery;
mod registries;
mod upgrade;
pub mod world;

mod encryption;
