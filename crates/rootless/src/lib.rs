//! A server that an ordinary user runs, as root of namespaces of its own.
//!
//! One command line runs three times, and [`Stage`] says as what:
//!
//! ```text
//! launch ─┬─ slirp4netns: the way out, and the forwarded ports                      on the machine
//!         └─ run_init: process 1, with the node's mounts ─── the server, as ever    in the namespaces
//! ```

mod cgroup;
mod enter;
mod ids;
mod init;
mod launch;
mod mounts;
mod needs;
mod ports;
mod slirp;
mod stage;

pub use enter::{Entry, enter};
pub use init::run_init;
pub use launch::{announcement, launch};
pub use needs::check;
pub use ports::Forwarder;
pub use stage::Stage;
