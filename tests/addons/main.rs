//! The built-in add-ons, on real clusters.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../cluster/harness/mod.rs"]
pub mod harness;
mod balancer;
mod cloud;
mod manifests;
pub mod helm;
pub mod usage;
mod ingress;
mod traffic;
pub mod world;
mod volumes;
mod access;
mod example;
