//! The log in a database that other servers write too.
//!
//! Every server keeps its own index, and brings it up to date before it decides anything: a writer under the
//! database's one lock, a reader by looking at the head. The drivers are asynchronous, and the store's threads wait
//! for them.

mod follower;
mod reader;
mod writer;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use coracle_sql::{Address, Connection, Head, Row};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{Backend, Reader, Summary, Writer};
use crate::change::{Position, Record};
use crate::error::Error;
use crate::state::Replay;
use follower::Follower;
use reader::SharedReader;
use writer::SharedWriter;

/// Where the database is, and the runtime that carries its connections.
#[derive(Clone)]
struct Remote {
    address: Address,
    runtime: Handle,
    /// Counts the writer's connections. After a fail-over, an older one of a reader may lead to the old primary.
    generation: Arc<AtomicU64>,
}

impl Remote {
    fn failure(&self, error: coracle_sql::Error) -> Error {
        match error {
            coracle_sql::Error::Full(_) => Error::NoSpace,
            other => Error::Unavailable(format!("{} at {}: {other}", self.address.engine(), self.address)),
        }
    }
}

pub struct SharedDatabase {
    remote: Remote,
    /// What was loaded at the start, until the writer takes it.
    loaded: Mutex<Option<Follower>>,
}

pub struct Opened {
    pub database: SharedDatabase,
    pub replay: Replay,
    pub summary: Summary,
    pub warnings: Vec<String>,
}

impl SharedDatabase {
    pub async fn open(address: &Address) -> Result<Opened, coracle_sql::Error> {
        let mut connection = address.connect().await?;
        connection.create(blank_head()).await?;
        let warnings = connection.durability_warnings().await?;
        let (follower, replay, summary) = load(&mut *connection).await?;
        let remote = Remote { address: address.clone(), runtime: Handle::current(), generation: Arc::default() };
        Ok(Opened { database: Self { remote, loaded: Mutex::new(Some(follower)) }, replay, summary, warnings })
    }
}

impl Backend for SharedDatabase {
    fn writer(&self) -> Result<Box<dyn Writer>, Error> {
        let follower = self.loaded.lock().take().ok_or(Error::Stopped)?;
        Ok(Box::new(SharedWriter::new(self.remote.clone(), follower)))
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(Box::new(SharedReader::new(self.remote.clone())))
    }

    fn is_shared(&self) -> bool {
        true
    }
}

pub fn blank_head() -> Head {
    Head { identity: fastrand::i64(1..), revision: 1, compacted: -1, ..Head::default() }
}

/// Fails as a start would, if rows are missing.
pub async fn check(connection: &mut dyn Connection) -> Result<(), coracle_sql::Error> {
    load(connection).await.map(drop)
}

async fn load(connection: &mut dyn Connection) -> Result<(Follower, Replay, Summary), coracle_sql::Error> {
    use super::Loader;

    let mut replay = Replay::default();
    // The last revision that follows a gap. Gaps are what compaction leaves, and only that.
    let (mut last, mut after_gap) = (1, 0);
    let mut visit = |row: Row| {
        let record = record_of(&row);
        if record.revision() > last + 1 {
            after_gap = record.revision();
        }
        last = record.revision();
        replay.change(&row.key, record);
    };
    let (head, leases) = connection.load(&mut visit).await?;
    if after_gap > head.compacted.max(1) + 1 || last.max(head.compacted) != head.revision {
        return Err(coracle_sql::Error::Damaged("rows are missing from coracle_log".into()));
    }
    let live = || leases.iter().filter(|lease| lease.ttl > 0);
    live().for_each(|lease| replay.lease(lease.id, lease.ttl));
    let size_bytes = connection.size_bytes().await?;
    let summary = Summary { identity: head.identity.unsigned_abs(), compacted: head.compacted, size_bytes };
    Ok((Follower::new(head, live().map(|lease| lease.id).collect()), replay, summary))
}

fn record_of(row: &Row) -> Record {
    Record { position: Position(row.id), created: row.created, version: row.version, lease: row.lease }
}

async fn values(
    connection: &mut dyn Connection,
    positions: &[Position],
) -> Result<Vec<Option<Bytes>>, coracle_sql::Error> {
    connection.values(&ids(positions)).await
}

fn ids(positions: &[Position]) -> Vec<i64> {
    positions.iter().map(|position| position.0).collect()
}
