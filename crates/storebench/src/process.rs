//! Child processes, and what /proc says that they use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

/// /proc counts CPU time in these on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;
const LONGEST_START: Duration = Duration::from_secs(120);
const LONGEST_STOP: Duration = Duration::from_secs(30);

/// Stopped when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    pub stop_with: Signal,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, log, stop_with: Signal::TERM })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Tries `ready` until it succeeds.
    pub async fn wait_for<T>(&mut self, pause: Duration, ready: impl AsyncFn() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match ready().await {
                Ok(value) => return Ok(value),
                Err(error) if self.child.try_wait()?.is_some() || began.elapsed() > LONGEST_START => {
                    bail!("it did not start ({error:#}):\n{}", fs::read_to_string(&self.log)?)
                }
                Err(_) => tokio::time::sleep(pause).await,
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let began = Instant::now();
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.child), self.stop_with);
        }
        while matches!(self.child.try_wait(), Ok(None)) {
            if began.elapsed() > LONGEST_STOP {
                let _ = self.child.kill();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// The numbers of /proc/PID/stat, from the parent's id on.
fn stat(pid: u32) -> Option<Vec<f64>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    text.rsplit_once(')')?.1.split_whitespace().skip(1).map(|field| field.parse().ok()).collect()
}

/// `parents` and their children.
pub fn family(parents: &[u32]) -> Vec<u32> {
    let all = fs::read_dir("/proc").into_iter().flatten().filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| parents.contains(pid) || stat(*pid).is_some_and(|s| parents.contains(&(s[0] as u32)))).collect()
}

/// Includes children that have ended.
pub fn cpu_seconds(pids: &[u32]) -> f64 {
    pids.iter().filter_map(|pid| stat(*pid)).map(|s| s[10..14].iter().sum::<f64>()).sum::<f64>() / TICKS_PER_SECOND
}

pub fn own_cpu_seconds() -> f64 {
    stat(std::process::id()).map_or(f64::NAN, |s| (s[10] + s[11]) / TICKS_PER_SECOND)
}

/// The sum over `pids` of the line `name` in /proc/PID/`file`.
pub fn total(pids: &[u32], file: &str, name: &str) -> f64 {
    let read = |pid: &u32| {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse::<f64>().ok()
    };
    pids.iter().filter_map(read).fold(0.0, |sum, value| sum + value)
}

/// A directory that is removed when dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(path: PathBuf) -> Result<Self> {
        fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
