//! Signals as events to read, in a process with one thread.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

pub struct Signals(OwnedFd);

pub struct Received {
    pub number: i32,
    /// Sent by a process, and not by the kernel for a terminal's whole foreground group.
    pub from_process: bool,
}

impl Signals {
    /// From now on `numbers` have no effect but to be read here.
    pub fn catch(numbers: &[i32]) -> io::Result<Self> {
        let set = set_mask(numbers)?;
        // SAFETY: `set` is initialised.
        let descriptor = unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and has no other owner.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    pub fn next(&self) -> io::Result<Received> {
        // A `signalfd_siginfo` starts with three 32-bit fields: number, errno and code.
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut info))?;
        let field = |at: usize| i32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
        Ok(Received { number: field(0), from_process: field(8) <= 0 })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// For a child, between fork and exec, since it would inherit its parent's mask.
pub fn unblock_all() -> io::Result<()> {
    set_mask(&[]).map(drop)
}

fn set_mask(numbers: &[i32]) -> io::Result<libc::sigset_t> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set before any other use.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &number in numbers {
            libc::sigaddset(set.as_mut_ptr(), number);
        }
        if libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut()) != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(set.assume_init())
    }
}
