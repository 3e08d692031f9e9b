//! Throwaway clusters on one machine, each host a set of Linux namespaces.
//!
//! Two rules let `down` clean up after a crash at any point:
//!
//! - Whatever is made outside the sandbox's directory is named in its record first.
//! - Every process is in the sandbox's cgroups before it runs its program. Mounts and links live in
//!   namespaces that only those processes hold, so they end with them.

mod archive;
mod cgroups;
mod control;
mod enter;
mod environment;
mod filesystem;
mod host;
mod images;
mod init;
mod internet;
mod kubeconfig;
mod layout;
mod mounts;
mod moving;
mod name;
mod netlink;
mod network;
mod node;
mod process;
mod sandbox;
mod state;

pub use host::{Host, HostReport, State};
pub use init::{run_host, run_router};
pub use name::Name;
pub use node::StartOptions;
pub use sandbox::{Plan, Report, Sandbox};

/// Receives one line for people at each step of a slow operation.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);
