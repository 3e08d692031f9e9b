//! The machine: atomic files, sockets, addresses, processes, cgroups and kernel features.

pub mod fs;
pub mod lock;
pub mod machine;
pub mod memory;
pub mod mountinfo;
pub mod net;
pub mod notify;
pub mod ports;
pub mod process;
pub mod proxy;
pub mod signals;
pub mod socket;
pub mod users;

/// The kernel's host name, as given.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Differs from one boot to the next.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

/// Every connection takes a descriptor, and the usual soft limit of 1,024 is a few dozen nodes' worth.
pub fn allow_many_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
}

/// Gives freed heap back to the kernel. glibc would otherwise keep it for the process.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a number, and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}
