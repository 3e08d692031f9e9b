//! Processes that are not our children, read from `/proc`.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

/// A process id with its start time, so that a reused id is never mistaken for the old process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Running {
    pub pid: u32,
    started: u64,
}

impl Running {
    /// `None` when no such process runs; a zombie does not count.
    pub fn find(pid: u32) -> Option<Self> {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // The name may hold spaces and brackets; the fields follow its last bracket.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        // A leader that has exited shows as a zombie while its other threads still hold its files.
        let ended = matches!(*fields.first()?, "Z" | "X") && *fields.get(17)? == "1";
        let started = fields.get(19)?.parse().ok()?;
        (!ended).then_some(Self { pid, started })
    }

    pub fn all() -> Vec<Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// Clock ticks from boot to its start.
    pub fn started(self) -> u64 {
        self.started
    }

    pub fn is_alive(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    pub fn name(self) -> String {
        std::fs::read_to_string(format!("/proc/{}/comm", self.pid)).unwrap_or_default().trim_end().to_owned()
    }

    /// The value that a variable had when the process started.
    pub fn variable(self, name: &str) -> Option<Vec<u8>> {
        let environment = std::fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let prefix = format!("{name}=");
        environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(prefix.as_bytes())).map(<[u8]>::to_vec)
    }

    /// Asks the process to end, kills it after `grace`, and blocks until it is gone.
    pub fn end(self, grace: Duration) -> io::Result<()> {
        for (signal, patience) in [(Signal::TERM, grace), (Signal::KILL, Duration::from_secs(30))] {
            self.signal(signal)?;
            let deadline = Instant::now() + patience;
            while Instant::now() < deadline {
                if !self.is_alive() {
                    return Ok(());
                }
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Err(io::Error::other(format!(
            "{} (process {}) does not end; it may wait for a dead disk or mount",
            self.name(),
            self.pid
        )))
    }

    fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = i32::try_from(self.pid).ok().and_then(Pid::from_raw).filter(|_| self.is_alive()) else {
            return Ok(());
        };
        match rustix::process::kill_process(pid, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Clock ticks from boot to its start. Also of a zombie, which [`Running`] does not see.
pub fn start_time(pid: u32) -> Option<u64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_ended_only_under_its_own_start_time() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let running = Running::find(child.id()).unwrap();
        Running { started: running.started + 1, ..running }.end(Duration::from_secs(5)).unwrap();
        assert!(running.is_alive());
        running.end(Duration::from_secs(5)).unwrap();
        assert!(!child.wait().unwrap().success());
    }
}
