//! Becoming nobody. It happens after `exec`, so that user need not be able to read the binary.

use std::io;

use rustix::process::DumpableBehavior;
use rustix::thread::{CapabilitySet, CapabilitySets};

pub(crate) const NOBODY: u32 = 65534;

pub(crate) fn give_up(group: u32) -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    if coracle_host::users::is_root() {
        for bit in 0..u64::BITS {
            // Fails past the kernel's last one. With no_new_privs, one that stays in this set is out of reach too.
            let _ = rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
        }
        become_nobody(group).map_err(|error| {
            io::Error::other(format!(
                "cannot become user {NOBODY}:{group}: {error}; in a user namespace, map those ids"
            ))
        })?;
    }
    // A change of user keeps the inheritable set, and under some secure bits all of them.
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // Others run as nobody too, and must not read this process's keys.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Through the C library, which changes every thread.
fn become_nobody(group: u32) -> io::Result<()> {
    // SAFETY: an empty list of groups is not read, and the other calls take only numbers.
    let done = unsafe {
        libc::setgroups(0, std::ptr::null()) == 0
            && libc::setresgid(group, group, group) == 0
            && libc::setresuid(NOBODY, NOBODY, NOBODY) == 0
    };
    if done { Ok(()) } else { Err(io::Error::last_os_error()) }
}
