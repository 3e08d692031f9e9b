//! Running programs.

use std::io::{Seek, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub const CORACLE: &str = env!("CARGO_BIN_EXE_coracle");
/// A start waits for as long as the node is not ready, and would hold up the whole run.
const LONGEST_COMMAND: Duration = Duration::from_secs(600);

/// Standard output, or else the command, how it ended and all that it printed.
pub type Outcome = Result<String, String>;

/// Runs `coracle` on the machine itself, so never a node.
#[track_caller]
pub fn coracle(arguments: &[&str]) -> String {
    must(try_coracle(arguments))
}

pub fn try_coracle(arguments: &[&str]) -> Outcome {
    finish(Command::new(CORACLE).args(arguments), b"")
}

#[track_caller]
pub(super) fn must(outcome: Outcome) -> String {
    match outcome {
        Ok(output) => output,
        Err(complaint) => panic!("{complaint}"),
    }
}

pub(super) fn finish(command: &mut Command, input: &[u8]) -> Outcome {
    let mut file = tempfile::tempfile().expect("a temporary file");
    file.write_all(input).and_then(|()| file.rewind()).expect("room for the input");
    command.stdin(file).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let (pid, (ended, end)) = (Pid::from_child(&child), mpsc::channel::<()>());
    std::thread::spawn(move || {
        if end.recv_timeout(LONGEST_COMMAND) == Err(RecvTimeoutError::Timeout) {
            let _ = kill_process(pid, Signal::TERM);
        }
    });
    let output = child.wait_with_output().expect("the command's output");
    drop(ended);
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        return Ok(stdout);
    }
    Err(format!("{command:?} failed ({}):\n{stdout}{}", output.status, String::from_utf8_lossy(&output.stderr)))
}

/// A running program, killed when this is dropped.
pub struct Background {
    child: Child,
    output: NamedTempFile,
}

impl Background {
    pub(super) fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().expect("a temporary file");
        let stream = || output.as_file().try_clone().expect("a descriptor");
        let child = command.stdin(Stdio::null()).stdout(stream()).stderr(stream()).spawn().expect("a new process");
        Self { child, output }
    }

    /// What it has printed so far, on both streams.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).expect("the output file")).into_owned()
    }

    #[track_caller]
    pub fn await_output(&self, text: &str) {
        super::eventually(text, super::PATIENCE, || {
            Some(self.output()).filter(|all| !all.contains(text)).map_or(Ok(()), Err)
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("a process to signal");
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        super::eventually("the program's end", super::PATIENCE, || {
            self.child.try_wait().expect("a child").ok_or_else(|| self.output())
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
