//! What the store needs from a database: an ordered log, a table of leases and the compacted revision.
//!
//! A backend knows nothing of etcd's requests. The writer decides between `begin` and `commit`, so a database that
//! several servers share takes its one write lock in `begin`, and revisions commit in order and without gaps.

pub mod shared;
pub mod sqlite;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, RangeInclusive};
use std::time::Instant;

use bytes::Bytes;
use coracle_sql::Wake;

use crate::change::{Change, Position, Record};
use crate::error::Error;
use crate::state::Replay;

/// kube-apiserver writes this key before each compaction.
pub const COMPACTION_KEY: &[u8] = b"compact_rev_key";

/// The effect of a group of requests, stored entirely or not at all.
#[derive(Default)]
pub struct Batch {
    /// In the log's order.
    pub changes: Vec<Change>,
    /// The time to live of each granted or renewed lease; `None` for a revoked one.
    pub leases: BTreeMap<i64, Option<i64>>,
    pub compacted: Option<i64>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.leases.is_empty() && self.compacted.is_none()
    }

    /// Whether it only deletes and compacts, which is how a full disk is emptied.
    pub fn only_frees(&self) -> bool {
        self.changes.iter().all(|change| !change.record.is_live() || change.key == COMPACTION_KEY)
            && self.leases.values().all(Option::is_none)
    }

    pub fn value(&self, position: Position) -> Option<&Bytes> {
        let at = self.changes.binary_search_by_key(&position, |change| change.record.position).ok()?;
        Some(&self.changes[at].value)
    }
}

/// What other servers have committed since the last look. Its changes have no values and no `previous`.
pub enum News {
    Commits(Batch),
    /// As `Commits`, but `begin` has not got the lock, and must be called again.
    Unlocked(Batch),
    /// The whole database, loaded anew. `begin` must be called again.
    Everything(Box<Replay>, Summary),
}

impl Default for News {
    fn default() -> Self {
        Self::Commits(Batch::default())
    }
}

/// Receives a database's contents as it opens, with changes in the log's order.
pub trait Loader {
    fn lease(&mut self, id: i64, ttl: i64);
    fn change(&mut self, key: &[u8], record: Record);
}

pub struct Summary {
    pub identity: u64,
    pub compacted: i64,
    pub size_bytes: u64,
}

pub trait Backend: Send + Sync {
    fn writer(&self) -> Result<Box<dyn Writer>, Error>;
    fn reader(&self) -> Result<Box<dyn Reader>, Error>;
    /// Whether other servers write too.
    fn is_shared(&self) -> bool {
        false
    }
}

pub trait Values {
    /// In the order asked for; `None` where compaction has removed the row.
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error>;
}

pub type Visit<'a> = dyn FnMut(&[u8], Record) -> ControlFlow<()> + 'a;

pub trait Reader: Values + Send {
    /// Visits committed changes in the log's order.
    fn changes(&mut self, revisions: RangeInclusive<i64>, visit: &mut Visit<'_>) -> Result<(), Error>;
}

pub trait Writer: Values + Send {
    /// Takes the database's write lock, until `commit` succeeds or `rollback` is called.
    fn begin(&mut self) -> Result<News, Error>;
    /// Looks for others' commits without the lock.
    fn refresh(&mut self) -> Result<News, Error> {
        Ok(News::default())
    }
    /// When `refresh` is due, if `wake` is not called before.
    fn next_refresh(&self) -> Option<Instant> {
        None
    }
    fn wake_on_news(&mut self, _wake: Wake) {}
    /// Returns once the batch would survive a power cut.
    fn commit(&mut self, batch: &Batch) -> Result<(), Error>;
    fn rollback(&mut self);
    /// Removes compacted rows, in a transaction of its own.
    fn delete(&mut self, positions: &[Position]) -> Result<(), Error>;
    /// Gives a little unused space back to the disk, and breaks when none is left.
    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error>;
    fn size_bytes(&mut self) -> Result<u64, Error>;
}
