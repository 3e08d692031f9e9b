//! What the store needs from a database: an ordered log, a table of leases and the compacted revision.
//!
//! A backend knows nothing of etcd's requests. The writer decides between `begin` and `commit`, so a database that
//! several servers share takes its one write lock in `begin`, and revisions commit in order and without gaps.
//! `Reader::changes` is how a server reads the part of the log that it has not seen.

pub mod sqlite;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, RangeInclusive};

use bytes::Bytes;

use crate::change::{Change, Position, Record};
use crate::error::Error;

/// The effect of a group of requests, stored entirely or not at all.
#[derive(Default)]
pub struct Batch {
    /// In the log's order.
    pub changes: Vec<Change>,
    /// The time to live of each granted lease; `None` for a revoked one.
    pub leases: BTreeMap<i64, Option<i64>>,
    pub compacted: Option<i64>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.leases.is_empty() && self.compacted.is_none()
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
    fn begin(&mut self) -> Result<(), Error>;
    /// Returns once the batch would survive a power cut.
    fn commit(&mut self, batch: &Batch) -> Result<(), Error>;
    fn rollback(&mut self);
    /// Removes compacted rows, in a transaction of its own.
    fn delete(&mut self, positions: &[Position]) -> Result<(), Error>;
    /// Gives a little unused space back to the disk, and breaks when none is left.
    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error>;
    fn size_bytes(&mut self) -> Result<u64, Error>;
}
