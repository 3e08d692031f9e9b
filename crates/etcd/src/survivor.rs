//! Reads the data of a member that has no quorum.
//!
//! Its last writes may be only in its log, which takes etcd to replay. That etcd runs on a copy, as a cluster of one,
//! and has no certificate with which to reach a former peer.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_etcd_api::client::socket_channel;
use coracle_host::fs;
use coracle_supervise::{Backoff, Child, Process, Supervisor, Tier};

use crate::Home;
use crate::cluster::Cluster;

/// etcd wants a port in every URL, and makes the whole the socket's name.
const SOCKET: &str = "clients:0";
const NAME: &str = "etcd-reset";
const PACE: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
/// Enough to index the largest database that etcd advises.
const PATIENCE: Duration = Duration::from_secs(600);
const MOST_STARTS: usize = 3;

pub struct Survivor {
    pub socket: PathBuf,
    child: Child,
}

impl Survivor {
    /// Changes nothing outside `workshop`.
    pub async fn start(home: &Home, etcd: &Path, workshop: &Path, supervisor: &Supervisor) -> io::Result<Self> {
        for part in ["member/snap", "member/wal"] {
            copy_files(&home.data.join(part), &workshop.join("copy").join(part))?;
        }
        crate::log_tail::commit_all(&workshop.join("copy/member/wal"))?;
        let arguments = [
            "--force-new-cluster",
            "--data-dir=copy",
            &format!("--listen-client-urls=unix://{SOCKET}"),
            &format!("--advertise-client-urls=unix://{SOCKET}"),
            "--listen-peer-urls=unix://peers:0",
        ];
        let child = supervisor.spawn(Process::new(NAME, etcd).args(arguments).dir(workshop).tier(Tier::Storage));
        let cluster = Cluster(socket_channel(workshop.join(SOCKET)));
        let is_up = tokio::select! {
            _ = supervisor.retry("etcd to read its data", PACE, || cluster.range("\0", "")) => true,
            () = keeps_failing(&child) => false,
            () = tokio::time::sleep(PATIENCE) => false,
        };
        if is_up {
            return Ok(Self { socket: workshop.join(SOCKET), child });
        }
        child.stop().await;
        Err(io::Error::other(format!(
            "etcd cannot start on this server's data, as {} shows; reset another server, or give a snapshot with \
             --cluster-reset-restore-path. Nothing was changed",
            supervisor.logs().join(format!("{NAME}.log")).display()
        )))
    }

    pub async fn stop(self) {
        self.child.stop().await;
    }
}

async fn keeps_failing(child: &Child) {
    let (mut pid, mut seen) = (child.pid(), std::collections::BTreeSet::new());
    while seen.len() <= MOST_STARTS && pid.changed().await.is_ok() {
        seen.extend(*pid.borrow_and_update());
    }
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_private_dir(to)?;
    for entry in std::fs::read_dir(from).map_err(|error| fs::context("list", from, error))? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        // Room that etcd has reserved for its next log.
        if path.extension().is_none_or(|ending| ending != "tmp") {
            std::fs::copy(&path, to.join(name)).map_err(|error| fs::context("make a copy of", &path, error))?;
        }
    }
    Ok(())
}
