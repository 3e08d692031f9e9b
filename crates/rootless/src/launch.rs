//! The process that stays on the machine: it makes the namespaces, connects them, and passes a stop on.

use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use coracle_config::{Layout, Rootless};
use coracle_host::fs;
use coracle_host::lock::Lock;
use coracle_host::signals::Signals;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::cgroup::Cgroup;
use crate::ids::{Map, User};
use crate::needs::find;
use crate::slirp::Slirp;
use crate::stage::{Stage, exit_code};

pub(crate) const SIGNALS: [i32; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGCHLD];

/// A link to the data directory of this user's running server.
pub fn announcement() -> PathBuf {
    format!("/run/user/{}/coracle-data-dir", rustix::process::geteuid().as_raw()).into()
}

/// Runs this command line again in new namespaces, and returns when nothing of them is left.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn launch(layout: &Layout, network: &Rootless) -> Result<ExitCode> {
    if !layout.root().exists() {
        fs::create_private_dir(layout.root())?;
    }
    [layout.rootless(), layout.logs()].iter().try_for_each(|dir| fs::create_private_dir(dir))?;
    let _lock = Lock::acquire(&layout.rootless().join("lock"))?.with_context(|| {
        format!("another Coracle is using {}; stop it, or choose another --data-dir", layout.root().display())
    })?;
    coracle_host::allow_many_open_files();
    // Process 1 inherits the mask, without which the kernel would drop a stop that comes early.
    let signals = Signals::catch(&SIGNALS)?;
    let cgroups = Cgroup::own().context("this process is in no cgroup v2")?.split()?;
    // SAFETY: the caller's promise is the same.
    let mut init = unsafe { Init::hold(Stage::Init.same_command()?) }?;
    for (map, helper) in Map::both_of(&User::current()).iter().zip(["newuidmap", "newgidmap"]) {
        map.apply(&find(helper)?, init.pid)?;
    }
    cgroups.admit(init.pid)?;
    let mut slirp = Slirp::start(layout, network, init.pid)?;
    let _announced = Announced::new(layout);
    init.gate.write_all(&[1]).context("the node's first process has gone")?;

    let (mut is_stopping, mut failure) = (false, None);
    loop {
        let is_asked = signals.next()?.number != libc::SIGCHLD;
        if let Some(code) = init.outcome()? {
            return failure.map_or(Ok(code), Err);
        }
        if !is_asked && !is_stopping && slirp.has_ended() {
            failure = Some(slirp.failure());
        } else if !is_asked {
            continue;
        }
        // Whoever asks twice will not wait for the pods.
        kill_process(init.pid, if is_stopping { Signal::KILL } else { Signal::TERM })?;
        is_stopping = true;
    }
}

/// The namespaces end with it, and it when this is dropped.
struct Init {
    pid: Pid,
    gate: PipeWriter,
    is_reaped: bool,
}

impl Init {
    /// It runs `command` only after a byte at the gate: without its ids it would lose its capabilities at `exec`.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    unsafe fn hold(mut command: Command) -> Result<Self> {
        use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS, SIGCHLD};
        let flags = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | SIGCHLD;
        let (mut opened, gate) = io::pipe()?;
        // SAFETY: with no stack given this is a fork, and with one thread the copy holds no lock.
        let cloned =
            unsafe { libc::syscall(libc::SYS_clone, libc::c_long::from(flags), 0usize, 0usize, 0usize, 0usize) };
        if cloned < 0 {
            let fix = "allow them in the sysctls user.max_*_namespaces, and in the unit's or container's restrictions";
            anyhow::bail!("cannot make the node's namespaces: {}; {fix}", io::Error::last_os_error());
        }
        if let Some(pid) = Pid::from_raw(i32::try_from(cloned)?) {
            return Ok(Self { pid, gate, is_reaped: false });
        }
        drop(gate);
        let _ = (rustix::process::set_parent_process_death_signal(Some(Signal::KILL)), rustix::process::setsid());
        if opened.read_exact(&mut [0]).is_ok() {
            let _ = writeln!(io::stderr(), "error: cannot run Coracle again: {}", command.stdin(Stdio::null()).exec());
        }
        // SAFETY: ends the copy, without undoing what belongs to the first process.
        unsafe { libc::_exit(1) }
    }

    /// The kernel reports its end only when every other process in there has gone.
    fn outcome(&mut self) -> Result<Option<ExitCode>> {
        let ended = waitpid(Some(self.pid), WaitOptions::NOHANG)?;
        self.is_reaped = ended.is_some();
        Ok(ended.map(|(_, status)| exit_code(status)))
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if !self.is_reaped {
            let _ = (kill_process(self.pid, Signal::KILL), waitpid(Some(self.pid), WaitOptions::empty()));
        }
    }
}

struct Announced(PathBuf);

impl Announced {
    /// Without a runtime directory the other commands need `--data-dir`, unless it is the usual one.
    fn new(layout: &Layout) -> Self {
        let _ = fs::replace_symlink(layout.root(), &announcement());
        Self(layout.root().to_owned())
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        if announcement().read_link().is_ok_and(|target| target == self.0) {
            let _ = fs::remove(&announcement());
        }
    }
}
