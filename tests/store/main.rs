//! The datastore alone: the built binary on real databases, with no cluster around it.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod disk;
mod disk_damage;
mod disk_rig;
mod etcd;
mod etcdctl;
mod growth;
mod growth_stalls;
mod kine;
mod listeners;
mod power;
pub mod rig;
mod shared;
mod snapshots;
mod suites;
