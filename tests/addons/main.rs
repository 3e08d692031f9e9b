//! The built-in add-ons, on real clusters.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod access;
mod balancer;
mod cloud;
mod example;
#[path = "../cluster/harness/mod.rs"]
pub mod harness;
pub mod helm;
mod ingress;
mod manifests;
mod traffic;
pub mod usage;
mod volumes;
pub mod world;
