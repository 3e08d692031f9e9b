//! Keeps one process running.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use tokio::process::Command;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::leftovers::{MARK, Record};
use crate::{Backoff, Board, CappedLog, ChildReport, ChildState, Process};

const RESTART: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
/// A child that ran this long was healthy, so its next restart is quick again.
const STEADY: Duration = Duration::from_secs(30);
const STOP_GRACE: Duration = Duration::from_secs(15);
const HASTY_GRACE: Duration = Duration::from_secs(2);
const LONGEST_LINE: u64 = 64 << 10;
const LINES_KEPT: usize = 8;

/// A handle on a supervised process. Dropping it changes nothing.
#[derive(Clone, Debug)]
pub struct Child {
    pub(crate) wanted: watch::Sender<Process>,
    pub(crate) pid: watch::Receiver<Option<u32>>,
    pub(crate) stop: CancellationToken,
}

impl Child {
    /// Stops the process cleanly and starts it again.
    pub fn restart(&self) {
        self.wanted.send_modify(|_| {});
    }

    /// Restarts the process if `process` differs from what runs.
    pub fn update(&self, process: Process) {
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, process.clone()) != process);
    }

    /// The process id while it runs; changes at every start and exit.
    pub fn pid(&self) -> watch::Receiver<Option<u32>> {
        self.pid.clone()
    }

    /// Stops it for good, and returns when it is gone.
    pub async fn stop(&self) {
        self.stop.cancel();
        let _ = self.pid.clone().wait_for(|_| false).await;
    }
}

pub(crate) struct Keeper {
    pub(crate) child: Child,
    pub(crate) pid: watch::Sender<Option<u32>>,
    pub(crate) needs: watch::Receiver<bool>,
    pub(crate) board: Board,
    pub(crate) log: PathBuf,
    pub(crate) records: PathBuf,
    pub(crate) echo: bool,
    pub(crate) haste: CancellationToken,
}

impl Keeper {
    pub(crate) async fn run(self) {
        let mut wanted = self.child.wanted.subscribe();
        let name = wanted.borrow().name.clone();
        let log = self.log.clone();
        let mut report = ChildReport { name, state: ChildState::Stopped, pid: None, restarts: 0, last_exit: None, log };
        let mut backoff = RESTART;
        while !self.child.stop.is_cancelled() {
            let began = Instant::now();
            let failure = self.run_once(&mut wanted, &mut report).await.unwrap_or_else(|error| {
                Some(format!("could not start: {error}; check the program {}", wanted.borrow().program.display()))
            });
            self.pid.send_replace(None);
            let Some(failure) = failure else { continue };
            if began.elapsed() > STEADY {
                backoff.reset();
            }
            tracing::warn!("{} {failure}. Restarting it; its log is {}", report.name, self.log.display());
            report = ChildReport { state: ChildState::Restarting, pid: None, last_exit: Some(failure), ..report };
            self.board.set_child(&report);
            report.restarts += 1;
            let pause = async {
                let mut needs = self.needs.clone();
                backoff.sleep().await;
                if !*needs.borrow() && needs.wait_for(|there| *there).await.is_ok() {
                    backoff.reset();
                }
            };
            self.child.stop.run_until_cancelled(pause).await;
        }
        self.board.set_child(&ChildReport { state: ChildState::Stopped, pid: None, ..report });
    }

    /// How the process failed, or `None` when we ended it.
    async fn run_once(
        &self,
        wanted: &mut watch::Receiver<Process>,
        report: &mut ChildReport,
    ) -> io::Result<Option<String>> {
        let process = wanted.borrow_and_update().clone();
        let (output, writer) = io::pipe()?;
        let mut child = command(&process, &self.records).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let pid = child.id().unwrap_or_default();
        let _record = Record::new(&self.records, &process.name, pid);
        let tail = Tail::start(output, self.log.clone(), self.echo.then(|| process.name.clone()));
        (report.state, report.pid) = (ChildState::Running, Some(pid));
        self.board.set_child(report);
        self.pid.send_replace(Some(pid));
        tokio::select! {
            biased;
            () = self.child.stop.cancelled() => {}
            _ = wanted.changed() => {}
            status = child.wait() => return Ok(Some(describe_exit(status?, tail?.last_words().await))),
        }
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = rustix::process::kill_process(pid, Signal::TERM);
        }
        let grace = if self.haste.is_cancelled() { HASTY_GRACE } else { STOP_GRACE };
        if timeout(grace, child.wait()).await.is_err() {
            if grace == STOP_GRACE {
                tracing::warn!("{} did not stop within {} s; killing it", process.name, grace.as_secs());
            }
            child.kill().await?;
        }
        Ok(None)
    }
}

fn command(process: &Process, records: &Path) -> Command {
    let mut command = Command::new(&process.program);
    // Its own process group keeps Ctrl-C from it: we stop children in order.
    command.args(&process.args).stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    command.current_dir(process.dir.as_deref().unwrap_or(Path::new("/")));
    for (name, _) in std::env::vars_os() {
        // Settings may be secret, and systemd's variables are addressed to us alone.
        let text = name.to_string_lossy();
        let ours = ["CORACLE_", "K3S_", "PGPASSWORD", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_"];
        if ours.iter().any(|prefix| text.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.envs(process.env.iter().map(|(name, value)| (name, value))).env(MARK, records);
    let supervisor = rustix::process::getpid();
    // SAFETY: the closure makes two system calls and allocates nothing, as is required between fork and exec.
    unsafe {
        // The signal is tied to the spawning thread. That is a runtime worker, which lives as long as
        // the process provided that nobody calls `block_in_place`.
        command.pre_exec(move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() == Some(supervisor) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        });
    }
    command
}

fn describe_exit(status: ExitStatus, last_words: Option<String>) -> String {
    match (status.code(), last_words) {
        (Some(code), Some(words)) => format!("exited with code {code}: {words}"),
        (Some(code), None) => format!("exited with code {code}"),
        (None, _) => format!("was killed by signal {}", status.signal().unwrap_or_default()),
    }
}

/// Copies a child's output to its log, on a thread of its own so that a slow disk stalls no task.
struct Tail {
    lines: Arc<Mutex<VecDeque<Vec<u8>>>>,
    ended: oneshot::Receiver<()>,
}

impl Tail {
    fn start(output: PipeReader, log: PathBuf, echo_as: Option<String>) -> io::Result<Self> {
        let lines = Arc::new(Mutex::new(VecDeque::new()));
        let (end, ended) = oneshot::channel();
        let recent = Arc::clone(&lines);
        std::thread::Builder::new().name("child-log".into()).stack_size(256 << 10).spawn(move || {
            let mut log = CappedLog::open(&log).inspect_err(|error| tracing::warn!("{error}")).ok();
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
                // A full disk loses log lines; it must not block the child.
                let _ = log.as_mut().map(|log| log.write_all(&line));
                if let Some(name) = &echo_as {
                    tracing::debug!("{name}: {}", String::from_utf8_lossy(&line).trim_end());
                }
                let mut recent = recent.lock();
                if recent.len() == LINES_KEPT {
                    recent.pop_front();
                }
                recent.push_back(std::mem::take(&mut line));
            }
            let _ = end.send(());
        })?;
        Ok(Self { lines, ended })
    }

    /// The last line that reads like an error, else the last line.
    async fn last_words(self) -> Option<String> {
        // A grandchild may hold the pipe open.
        let _ = timeout(Duration::from_millis(500), self.ended).await;
        let lines = self.lines.lock();
        let lines = lines.iter().map(|line| String::from_utf8_lossy(line).trim().chars().take(400).collect::<String>());
        let lines: Vec<String> = lines.filter(|line| !line.is_empty()).collect();
        let complains = |line: &&String| ["rror", "err=", "failed"].iter().any(|word| line.contains(word));
        lines.iter().rfind(complains).or(lines.last()).cloned()
    }
}
