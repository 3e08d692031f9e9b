//! The datastore alone: the built binary on real databases, with no cluster around it.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod rig;
