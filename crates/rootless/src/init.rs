//! Process 1 of the namespaces. It reaps orphans, and gives pods their grace period, since they end when it does.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use coracle_config::{Layout, Rootless};
use coracle_host::signals::{self, Signals};
use rustix::process::{Pid, Signal, WaitOptions, wait};
use rustix::thread::UnshareFlags;

use crate::stage::{Stage, exit_code};

/// With the server's own stop, this fits the 90 s that systemd allows by default.
const GRACE: &str = "30s";

pub fn run_init(layout: &Layout, network: &Rootless) -> Result<ExitCode> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let signals = Signals::catch(&crate::launch::SIGNALS)?;
    // SAFETY: only the cgroup namespace is unshared, so no descriptor changes its meaning.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
        .context("cannot make a cgroup namespace; raise the sysctl user.max_cgroup_namespaces")?;
    crate::mounts::set_up(layout, network)?;

    let (server, mut stopper) = (start(Stage::Inside.same_command()?)?, None);
    loop {
        if signals.next()?.number != libc::SIGCHLD && stopper.is_none() {
            let mut killall = Stage::Inside.program()?;
            killall.args(["killall", "--grace-period", GRACE, "--data-dir"]).arg(layout.root());
            killall.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            stopper = Some(start(killall)?);
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            match stopper {
                Some(stopper) if pid == stopper => return Ok(ExitCode::SUCCESS),
                None if pid == server => return Ok(exit_code(status)),
                _ => {}
            }
        }
    }
}

fn start(mut command: Command) -> Result<Pid> {
    // SAFETY: between fork and exec the closure makes only system calls.
    unsafe { command.pre_exec(signals::unblock_all) };
    Ok(Pid::from_child(&command.spawn().context("cannot run Coracle in its namespaces")?))
}
