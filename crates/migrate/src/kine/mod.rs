//! Moves a cluster out of kine's table, and writes it back. Each way is all or nothing, and can be repeated.

mod back;
mod table;

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use back::WrittenBack;
use bytes::Bytes;
use coracle_etcd_api::KeyValue;
use coracle_store::Endpoint;
use coracle_store::restore::{Contents, Target};
use table::{Last, Table};
use tokio::sync::mpsc::Sender;
use tokio::time::Instant;

/// Holds kine's revision at the time of the move, in decimal.
const MOVED_AT: &str = "/coracle/migration/v1";
/// kine's own sign of life. Coracle's store needs none.
const HEALTH: &str = "/registry/health";
/// Every kube-apiserver renews a Lease within this time.
const STILLNESS: Duration = Duration::from_secs(12);
const ROWS_AT_ONCE: usize = 64;

pub struct Kine {
    endpoint: Endpoint,
    table: Table,
    /// The process that had the SQLite file open.
    holder: Option<u32>,
}

/// How Coracle's tables in a shared database stand to kine's beside them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Coracle has none, or their data has been written back. Always so with SQLite.
    NotMoved,
    /// Coracle's are the cluster.
    Moved,
    /// k3s has written since the move, so each has changes that the other lacks.
    Diverged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Survey {
    pub revision: i64,
    pub keys: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moved {
    pub from: Survey,
    /// Of Coracle's store. Each key keeps its own.
    pub revision: i64,
}

impl Kine {
    /// Changes nothing, also in a SQLite file's write-ahead log.
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        Self::open_as(endpoint, false).await
    }

    async fn open_as(endpoint: &Endpoint, writable: bool) -> Result<Self> {
        // First, since asking would drop SQLite's own lock.
        let holder = endpoint.file().map(holder).transpose()?.flatten();
        let table = Table::open(endpoint, writable).await.with_context(|| format!("cannot read {endpoint}"))?;
        Ok(Self { endpoint: endpoint.clone(), table, holder })
    }

    pub async fn survey(&mut self) -> Result<Survey> {
        Ok(Survey { revision: self.table.revision().await?, keys: self.live_rows().await?.len() })
    }

    /// The live keys that start with `prefix`, in order.
    pub async fn read(&mut self, prefix: &str) -> Result<Vec<KeyValue>> {
        let (mut rows, mut keys) = (self.live_rows().await?, Vec::new());
        rows.retain(|(name, _)| name.starts_with(prefix.as_bytes()));
        for batch in rows.chunks(ROWS_AT_ONCE) {
            keys.extend(self.table.read(batch).await?);
        }
        Ok(keys)
    }

    /// Fails while a k3s uses the table, on any machine. Other sessions, which may be a monitor's, cost 12 s.
    pub async fn ensure_unused(&mut self) -> Result<()> {
        let name = &self.endpoint;
        ensure!(self.holder.is_none(), "process {} has {name} open; stop k3s first", self.holder.unwrap_or_default());
        let (revision, deadline) = (self.table.revision().await?, Instant::now() + STILLNESS);
        while let Some(session) = self.table.shared().filter(|_| Instant::now() < deadline) {
            let strangers = session.strangers().await?.join(", ");
            if strangers.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
            ensure!(
                self.table.revision().await? == revision,
                "k3s still writes to {name}, which has sessions from {strangers}; stop k3s on every server first"
            );
        }
        Ok(())
    }

    pub async fn standing(&mut self) -> Result<Standing> {
        let theirs = self.table.revision().await?;
        let Some(session) = self.table.shared() else { return Ok(Standing::NotMoved) };
        // Writing back is what takes kine past us.
        if session.store_revision().await?.is_none_or(|ours| ours < theirs) {
            return Ok(Standing::NotMoved);
        }
        let moved_at = session.stored(MOVED_AT.as_bytes()).await?;
        Ok(if moved_at == Some(theirs.to_string().into()) { Standing::Moved } else { Standing::Diverged })
    }

    /// Whether a shared database has Coracle's tables, whatever their standing.
    pub async fn has_store_beside(&mut self) -> Result<bool> {
        let Some(session) = self.table.shared() else { return Ok(false) };
        Ok(session.store_revision().await?.is_some())
    }

    /// Replaces what Coracle's store at `target` holds: another SQLite file, or this same shared database.
    pub async fn move_into(mut self, target: &Endpoint) -> Result<Moved> {
        self.ensure_unused().await?;
        let (revision, rows) = (self.table.revision().await?, self.live_rows().await?);
        ensure!(!rows.is_empty(), "{} holds no cluster; check that it is k3s's datastore", self.endpoint);
        let earlier = match self.table.shared() {
            Some(session) => session.store_revision().await?,
            None => None,
        };
        let leases: BTreeSet<i64> = rows.iter().map(|(_, last)| last.ttl).filter(|ttl| *ttl > 0).collect();
        let (sender, mut receiver) = tokio::sync::mpsc::channel(ROWS_AT_ONCE);
        let contents = Contents {
            revision: revision.max(earlier.unwrap_or_default()),
            age: Some(Duration::ZERO),
            // As when kine restarts, each time to live starts again.
            leases: leases.into_iter().map(|ttl| (ttl, ttl)).collect(),
            keys: Box::new(std::iter::from_fn(move || {
                receiver.blocking_recv().unwrap_or_else(|| Some(Err(io::Error::other("the reading was cut short"))))
            })),
        };
        let target = Target::claim_beside_kine(target).await?;
        let feed = async move {
            let end = self.feed(&rows, revision, &sender).await;
            let _ = sender.send(end.err().map(|error| Err(io::Error::other(format!("{error:#}"))))).await;
            rows.len()
        };
        let (restored, keys) = tokio::join!(target.restore(contents), feed);
        Ok(Moved { from: Survey { revision, keys }, revision: restored?.revision })
    }

    async fn feed(
        &mut self,
        rows: &[(Bytes, Last)],
        revision: i64,
        to: &Sender<Option<io::Result<KeyValue>>>,
    ) -> Result<()> {
        let send = async |key: KeyValue| to.send(Some(Ok(key))).await.ok().context("the store stopped reading");
        for batch in rows.chunks(ROWS_AT_ONCE) {
            for key in self.table.read(batch).await? {
                send(key).await?;
            }
        }
        ensure!(self.table.revision().await? == revision, "k3s wrote while its data was read; stop it on every server");
        let (key, value) = (MOVED_AT.into(), revision.to_string().into());
        send(KeyValue { key, create_revision: revision, mod_revision: revision, version: 1, lease: 0, value }).await
    }

    async fn live_rows(&mut self) -> Result<Vec<(Bytes, Last)>> {
        let rows = self.table.last_rows().await.with_context(|| format!("cannot read {}", self.endpoint))?;
        Ok(rows.into_iter().filter(|(name, last)| !last.is_deleted && name != HEALTH && name != MOVED_AT).collect())
    }
}

/// With a write-ahead log, as in k3s, kine holds a lock. Without one it only has the file open.
pub(crate) fn holder(path: &Path) -> io::Result<Option<u32>> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let (Some(file), Ok(real)) = (identity(path), path.canonicalize()) else { return Ok(None) };
    // The name first, since asking more of a file on a dead mount would hang.
    let is_it = |link: &Path| {
        link.read_link().is_ok_and(|to| to.file_name() == real.file_name()) && identity(link) == Some(file)
    };
    let has_it = |pid: &u32| {
        std::fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|open| open.flatten().any(|fd| is_it(&fd.path())))
    };
    let all = std::fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others = all.filter(|pid| *pid != std::process::id());
    Ok(coracle_host::lock::holder(path)?.or_else(|| others.find(has_it)))
}
