//! Takes a command into the namespaces of its user's server, where containerd's socket and the node's rules are.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use rustix::thread::move_into_link_name_space;

use crate::stage::{Stage, VARIABLE, exit_code};

pub enum Entry {
    /// Carry on: this process is inside, or the server is not rootless.
    Proceed,
    /// A copy of this process has done the work.
    Done(ExitCode),
}

/// `server` is the process that has the data directory.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn enter(server: u32) -> Result<Entry> {
    let identity = |process: &str| std::fs::metadata(format!("/proc/{process}/ns/user")).map(|ns| ns.ino()).ok();
    if identity(&server.to_string()).is_none_or(|theirs| Some(theirs) == identity("self")) {
        return Ok(Entry::Proceed);
    }
    let (failed, dir) =
        ("cannot join the rootless server; run this as the user who started it", std::env::current_dir());
    let spaces = ["user", "mnt", "net", "pid"].map(|kind| File::open(format!("/proc/{server}/ns/{kind}")));
    for space in spaces {
        move_into_link_name_space(space.context(failed)?.as_fd(), None).context(failed)?;
    }
    // Joining has led to the root.
    let _ = dir.and_then(std::env::set_current_dir);
    // SAFETY: there is one thread, as the caller promises. Only a child is in the process namespace.
    let forked = unsafe {
        std::env::set_var(VARIABLE, Stage::Inside.word());
        libc::fork()
    };
    if forked < 0 {
        return Err(std::io::Error::last_os_error()).context("the rootless server is stopping; start it again");
    }
    let Some(child) = Pid::from_raw(forked) else {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        return Ok(Entry::Proceed);
    };
    // SAFETY: it takes numbers. A terminal's Ctrl-C reaches the child too, which decides what it means.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
    let ended = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    Ok(Entry::Done(ended.map_or(ExitCode::FAILURE, |(_, status)| exit_code(status))))
}
