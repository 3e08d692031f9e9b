//! Whole-cluster tests, which drive the built binary on sandbox hosts. They need root.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agents;
mod certificates;
mod control_plane;
mod gateway;
pub mod harness;
mod join_routes;
mod lifecycle;
mod sandbox;
mod server_options;
mod servers;
mod tokens;
mod tunnel;
mod workloads;
