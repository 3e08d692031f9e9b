//! Runs programs on a host.

use std::ffi::{CString, OsString};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use coracle_host::signals::{self, Signals};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use rustix::thread::{ThreadNameSpaceType as Namespaces, move_into_thread_name_spaces};

use crate::{Host, cgroups, process};

const FORWARDED: [i32; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];

impl Host<'_> {
    /// Runs a program with the caller's streams, passes signals on, and gives its exit code as a shell would.
    /// The calling process must have one thread.
    pub fn exec(&self, program: &OsString, arguments: &[OsString]) -> Result<u8> {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.client_environment()?);
        let signals = Signals::catch(&[FORWARDED.as_slice(), &[libc::SIGCHLD]].concat())?;
        let mut child = self.spawn(command)?;
        loop {
            if let Some(status) = child.try_wait()? {
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                return Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(u8::MAX));
            }
            let received = signals.next()?;
            // A terminal's signals have reached the child already.
            if received.from_process
                && FORWARDED.contains(&received.number)
                && let Some(signal) = Signal::from_named_raw(received.number)
            {
                kill_process(Pid::from_child(&child), signal)?;
            }
        }
    }

    /// Runs a program to its end, and gives what it printed. Its failure is an error that quotes it.
    pub(crate) fn output(&self, mut command: Command) -> Result<String> {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = self.spawn(command)?.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} ({})", complaint.trim().trim_start_matches("error: "), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// The child is killed if the calling thread ends first.
    fn spawn(&self, mut command: Command) -> Result<Child> {
        let init = self.require_up()?;
        let handle = init.handle.try_clone()?;
        let cgroups = cgroups::open_host(&self.sandbox.record.cgroups, self.name())?;
        let directory = CString::new(std::env::current_dir().unwrap_or_default().into_os_string().into_vec())?;
        let namespaces = Namespaces::MOUNT
            | Namespaces::NETWORK
            | Namespaces::CONTROL_GROUP
            | Namespaces::HOST_NAME_AND_NIS_DOMAIN_NAME
            | Namespaces::INTER_PROCESS_COMMUNICATION;
        // SAFETY: between fork and exec the closure makes only system calls, on values that it owns.
        unsafe {
            command.pre_exec(move || {
                process::join_cgroups(&cgroups)?;
                move_into_thread_name_spaces(handle.as_fd(), namespaces)?;
                // Where the host has no such directory, the program starts in its root.
                let _ = rustix::process::chdir(directory.as_c_str());
                set_parent_process_death_signal(Some(Signal::KILL))?;
                signals::unblock_all()
            });
        }
        process::restoring_pid_namespace(|| {
            move_into_thread_name_spaces(init.handle.as_fd(), Namespaces::PROCESS_ID)
                .with_context(|| format!("cannot enter {}", self.name()))?;
            let spawned = command.spawn();
            let (program, host) = (command.get_program().display(), self.name());
            match spawned {
                Err(error) if error.kind() == ErrorKind::NotFound => anyhow::bail!("{host} has no program {program}"),
                spawned => spawned.with_context(|| format!("cannot run {program} on {host}")),
            }
        })
    }
}
