//! The machine: atomic files, sockets, addresses, processes, cgroups and kernel features.

pub mod fs;
pub mod lock;
pub mod machine;
pub mod net;
pub mod ports;
pub mod process;
pub mod socket;

/// The kernel's host name, as given.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
