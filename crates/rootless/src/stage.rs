//! Which of a rootless server's processes this is, and how one starts the next.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};

pub(crate) const VARIABLE: &str = "CORACLE_ROOTLESS_STAGE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// On the machine, as any command is.
    Outside,
    Init,
    /// The server, or a command that has joined it.
    Inside,
}

impl Stage {
    pub fn current() -> Self {
        match std::env::var(VARIABLE).ok().filter(|_| coracle_host::users::is_root()).as_deref() {
            Some("init") if rustix::process::getpid().is_init() => Self::Init,
            Some("inside") => Self::Inside,
            _ => Self::Outside,
        }
    }

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Outside => "outside",
            Self::Init => "init",
            Self::Inside => "inside",
        }
    }

    /// This program under its present name, with no arguments.
    pub(crate) fn program(self) -> Result<Command> {
        let path = std::env::current_exe().context("cannot find this program's file; mount /proc")?;
        // An upgrade may have replaced it.
        let mut command = Command::new(if path.exists() { path } else { "/proc/self/exe".into() });
        command.arg0(std::env::args_os().next().unwrap_or_default()).env(VARIABLE, self.word());
        Ok(command)
    }

    pub(crate) fn same_command(self) -> Result<Command> {
        let mut command = self.program()?;
        command.args(std::env::args_os().skip(1));
        Ok(command)
    }
}

/// As a shell would give it.
pub(crate) fn exit_code(status: rustix::process::WaitStatus) -> ExitCode {
    let status = ExitStatus::from_raw(status.as_raw());
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
