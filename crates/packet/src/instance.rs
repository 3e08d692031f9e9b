//! One process of a packet server, and the record by which later supervisors find it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::process::{Running, start_time};
use coracle_supervise::Backoff;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::launch::Launch;
use crate::wire::{Frame, Wire};

/// Past this, a killed process is stuck in the kernel.
const KILL_LIMIT: Duration = Duration::from_secs(30);

/// Below the supervisor's records, where its search for leftovers does not look.
pub(crate) fn directory(records: &Path) -> PathBuf {
    records.join("packet")
}

/// Ends every packet server of the node with these `records`, and blocks until they are gone.
/// Meant for a node whose supervisor does not run.
pub fn end_all(records: &Path) -> io::Result<()> {
    for instance in Instance::all(&directory(records)) {
        // They have nothing to save.
        instance.process().map_or(Ok(()), |process| process.end(Duration::from_millis(200)))?;
        instance.forget();
    }
    Ok(())
}

/// Read by other releases: fields may be added, and none may change.
/// Not synced, since after a power cut nothing is left to find.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub version: u32,
    pub name: String,
    pub build: String,
    pub boot: String,
    pub pid: u32,
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Instance {
    /// Of the record. The socket lies beside it.
    path: PathBuf,
    pub record: Record,
}

impl Instance {
    /// The newest first, dead ones included.
    pub fn all(directory: &Path) -> Vec<Self> {
        let paths = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let read =
            |path: PathBuf| Some(Self { record: serde_json::from_slice(&std::fs::read(&path).ok()?).ok()?, path });
        let mut all: Vec<Self> =
            paths.filter(|path| path.extension() == Some("json".as_ref())).filter_map(read).collect();
        all.sort_by_key(|instance| std::cmp::Reverse((instance.record.started, instance.path.clone())));
        all
    }

    pub fn start(directory: &Path, name: &str, build: &str, launch: &Launch, log: &Path) -> io::Result<(Self, Wire)> {
        coracle_host::fs::create_private_dir(directory)?;
        // Never the name of an earlier one, whose files may yet be removed.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = directory.join(format!("{name}-{now:x}.json"));
        let socket = path.with_extension("sock");
        let listener = coracle_host::socket::bind_private(&socket)?;
        // With our copy open, connecting succeeds even if the process has already failed, and we learn why it did.
        let pid = launch.start(listener.try_clone()?, log).inspect_err(|_| _ = std::fs::remove_file(&socket))?;
        let (started, boot) = (start_time(pid).unwrap_or_default(), coracle_host::boot_id());
        let instance =
            Self { path, record: Record { version: 1, name: name.into(), build: build.into(), boot, pid, started } };
        let claim = || {
            std::fs::write(&instance.path, serde_json::to_vec(&instance.record)?)
                .map_err(|error| coracle_host::fs::context("write", &instance.path, error))?;
            Wire::new(coracle_host::socket::connect(&socket)?)
        };
        match claim() {
            Ok(wire) => Ok((instance, wire)),
            Err(error) => {
                tokio::spawn(async move { instance.end(Duration::ZERO).await });
                Err(error)
            }
        }
    }

    /// Connects, provided that the recorded process is the one that listens.
    pub fn connect(&self) -> io::Result<Wire> {
        let socket = coracle_host::socket::connect(&self.path.with_extension("sock"))?;
        let socket = socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket))?;
        if socket.peer_cred()?.pid() != Some(self.record.pid.cast_signed()) || !self.is_alive() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "another process listens on its socket"));
        }
        Wire::new(socket.into_std()?)
    }

    /// Returns once it has heard that it is to end.
    pub async fn retire(&self) -> io::Result<()> {
        let mut wire = self.connect()?;
        wire.greeting().await?;
        wire.queue(Frame::Retire);
        while wire.next().await.is_ok() {}
        Ok(())
    }

    pub fn is_alive(&self) -> bool {
        self.running().is_some()
    }

    /// Gives it `grace` to end by itself, kills it, and clears up. Says how it ended, if it was our child.
    pub async fn end(&self, grace: Duration) -> Option<WaitStatus> {
        if timeout(grace, self.gone()).await.is_err() {
            if let Some(pid) = self.process().and(self.pid()) {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            timeout(KILL_LIMIT, self.gone()).await.ok()?;
        }
        self.forget()
    }

    /// For one that has ended: reaps it, and removes its files.
    pub fn forget(&self) -> Option<WaitStatus> {
        let _ = std::fs::remove_file(self.path.with_extension("sock"));
        let _ = std::fs::remove_file(&self.path);
        let pid = self.pid().filter(|_| start_time(self.record.pid) == Some(self.record.started))?;
        Some(rustix::process::waitpid(Some(pid), WaitOptions::NOHANG).ok()??.1)
    }

    async fn gone(&self) {
        let mut backoff = Backoff::LOCAL;
        while self.process().is_some() {
            backoff.sleep().await;
        }
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.record.pid.try_into().ok()?)
    }

    fn running(&self) -> Option<Running> {
        Running::find(self.record.pid)
            .filter(|process| process.started() == self.record.started && self.record.boot == coracle_host::boot_id())
    }

    /// What there is to kill: nothing, for one that runs on a thread.
    fn process(&self) -> Option<Running> {
        self.running().filter(|process| process.pid != std::process::id())
    }
}
