//! The long-lived processes of a sandbox: how they are launched, and how they are recognised later.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coracle_host::process::start_time;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use crate::state;

const MARK_VARIABLE: &str = "CORACLE_SANDBOX_ID";
const READY: &str = "ready";

/// Numbers are reused, so a recorded one counts only with the same start time and mark.
#[derive(Serialize, Deserialize)]
struct Recorded {
    pid: i32,
    start_time: u64,
}

/// A host's process 1 or the router, seen alive.
pub struct Daemon {
    pid: Pid,
    pub handle: OwnedFd,
}

impl Daemon {
    pub fn find(record: &Path, mark: &str) -> Option<Self> {
        let recorded: Recorded = state::read(record).ok()??;
        let pid = Pid::from_raw(recorded.pid.max(0))?;
        let handle = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let environment = fs::read(format!("/proc/{}/environ", recorded.pid)).ok()?;
        let expected = format!("{MARK_VARIABLE}={mark}");
        let marked = environment.split(|&byte| byte == 0).any(|entry| entry == expected.as_bytes());
        (marked && start_time(recorded.pid.try_into().ok()?)? == recorded.start_time).then_some(Self { pid, handle })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    /// Where the machine sees the daemon's `/`.
    pub fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.pid()).into()
    }

    pub fn network(&self) -> Result<File> {
        File::open(format!("/proc/{}/ns/net", self.pid())).context("cannot open a sandbox's network namespace")
    }
}

/// Runs `command` as process 1 of a new PID namespace, detached from the caller, and waits for [`announce_ready`].
pub fn launch(mut command: Command, cgroups: Vec<File>, network: File, record: &Path, mark: &str) -> Result<Daemon> {
    let (mut output, writer) = std::io::pipe()?;
    command.env_clear().env(MARK_VARIABLE, mark).current_dir("/");
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // SAFETY: between fork and exec the closure makes only system calls, on descriptors that it owns.
    unsafe {
        command.pre_exec(move || {
            join_cgroups(&cgroups)?;
            rustix::process::setsid()?;
            Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?)
        });
    }
    let child = restoring_pid_namespace(|| {
        unshare(UnshareFlags::NEWPID)?;
        command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
    })?;
    drop(command); // It holds the pipe's other end.

    let mut said = String::new();
    output.read_to_string(&mut said)?;
    ensure!(said == READY, "{}", said.trim().strip_prefix("error: ").unwrap_or("its first process ended at once"));
    let pid = i32::try_from(child.id())?;
    state::write(record, &Recorded { pid, start_time: start_time(child.id()).context("its first process ended")? })?;
    Daemon::find(record, mark).context("its first process ended")
}

/// In a launched process, first of all: lets go of whatever the caller left open, such as its pipes and locks.
pub fn close_inherited() -> Result<()> {
    // SAFETY: nothing in this process has opened a descriptor yet, so no owner is left with a closed one.
    let closed = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    ensure!(closed == 0, "sandboxes need Linux 5.9 or later: {}", std::io::Error::last_os_error());
    Ok(())
}

/// In a launched process: lets [`launch`] return.
pub fn announce_ready() -> Result<()> {
    rustix::io::write(std::io::stdout(), READY.as_bytes())?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Safe between fork and exec.
pub fn join_cgroups(procs_files: &[File]) -> std::io::Result<()> {
    Ok(procs_files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop))?)
}

/// Lets `spawn` choose the PID namespace of this thread's children, and then undoes the choice, since a thread
/// cannot start threads while it stands.
pub fn restoring_pid_namespace<T>(spawn: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = File::open("/proc/self/ns/pid")?;
    let spawned = spawn();
    move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
    spawned
}

pub fn unshare(namespaces: UnshareFlags) -> Result<()> {
    // SAFETY: the danger lies in unsharing the descriptor table, which is excluded here.
    unsafe { unshare_unsafe(namespaces - UnshareFlags::FILES) }
        .context("cannot make namespaces; in a container, run it as privileged")
}

/// For what the kernel does not announce. False if `limit` passed first.
pub fn poll_until(limit: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !done()? {
        if started.elapsed() > limit {
            return Ok(false);
        }
        std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
    Ok(true)
}

/// What the process `pid` of the machine is called one PID namespace further in.
pub fn inner_pid(pid: Pid) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_number_counts_only_with_its_start_time_and_mark() {
        let mut child = Command::new("cat").env(MARK_VARIABLE, "ours").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id() as i32;
        let directory = tempfile::tempdir().unwrap();
        let record = directory.path().join("process.json");
        let started = start_time(child.id()).unwrap();

        state::write(&record, &Recorded { pid, start_time: started }).unwrap();
        assert!(poll_until(Duration::from_secs(60), || Ok(Daemon::find(&record, "ours").is_some())).unwrap());
        assert!(Daemon::find(&record, "theirs").is_none());
        state::write(&record, &Recorded { pid, start_time: started + 1 }).unwrap();
        assert!(Daemon::find(&record, "ours").is_none());
        child.wait().unwrap();
    }
}
