//! Whole-cluster tests, which drive the built binary on sandbox hosts. They need root.

mod gateway;
pub mod harness;
mod sandbox;
