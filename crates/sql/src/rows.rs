//! What both drivers do with rows on their way in and out.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;

use crate::{Error, Head, LeaseRow, News, Row, tables};

/// The weight of rows that go into one statement.
const BATCH: usize = 6 << 20;
/// A row's numbers and its index entry cost about as much time as so many bytes.
pub const ROW_WEIGHT: usize = 200;

/// One answer carries rows of all three tables. Each is its table's number here, five numbers, and a key.
pub enum Record {
    Head(Head),
    Log(Row),
    Lease(LeaseRow),
}

impl Record {
    pub fn new(numbers: [i64; 6], key: Bytes) -> Result<Self, Error> {
        Ok(match numbers {
            [0, identity, commits, revision, compacted, sum] => {
                Self::Head(Head { identity, commits, revision, compacted, sum })
            }
            [1, id, created, version, lease, mark] => {
                Self::Log(Row { id, key, created, version, lease, mark, value: Bytes::new() })
            }
            [2, id, ttl, commits, revision, _] => Self::Lease(LeaseRow { id, ttl, commits, revision }),
            _ => return Err(unexpected()),
        })
    }
}

#[derive(Default)]
pub struct Gathered {
    head: Option<Head>,
    rows: Vec<Row>,
    leases: Vec<LeaseRow>,
}

impl Gathered {
    pub fn add(&mut self, record: Record) {
        match record {
            Record::Head(head) => self.head = Some(head),
            Record::Log(row) => self.rows.push(row),
            Record::Lease(lease) => self.leases.push(lease),
        }
    }

    pub fn finish(mut self) -> Result<News, Error> {
        let head = self.head.ok_or_else(|| tables::damaged(tables::NO_HEAD))?;
        self.rows.sort_unstable_by_key(|row| row.id);
        self.leases.sort_unstable_by_key(|lease| (lease.commits, lease.id));
        Ok(News { head, rows: self.rows, leases: self.leases })
    }
}

pub fn in_order(ids: &[i64], found: &HashMap<i64, Bytes>) -> Vec<Option<Bytes>> {
    ids.iter().map(|id| found.get(id).cloned()).collect()
}

/// Servers that remove rows in the same order cannot deadlock.
pub fn sorted(ids: &[i64]) -> Vec<i64> {
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids.dedup();
    ids
}

pub fn weight(rows: &[Row]) -> usize {
    rows.iter().map(|row| ROW_WEIGHT + row.key.len() + row.value.len()).sum()
}

/// The first rows, as many as go into one statement, and the rest.
pub fn split_batch(rows: &[Row]) -> (&[Row], &[Row]) {
    let mut total = 0;
    let fitting = rows.chunks(1).take_while(|row| {
        let room = total < BATCH;
        total += weight(row);
        room
    });
    rows.split_at(fitting.count())
}

/// The next batch, and whether it is the last. A slow source gives a short or empty one, so that the holder of the
/// lock never falls silent.
pub async fn next_batch(source: &mut BoxStream<'_, Result<Row, Error>>) -> Result<(Vec<Row>, bool), Error> {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(1);
    let (mut batch, mut total) = (Vec::new(), 0);
    while total < BATCH && tokio::time::Instant::now() < deadline {
        let Ok(next) = tokio::time::timeout_at(deadline, source.next()).await else { break };
        let Some(row) = next.transpose()? else { return Ok((batch, true)) };
        total += weight(std::slice::from_ref(&row));
        batch.push(row);
    }
    Ok((batch, false))
}

pub fn stale() -> Error {
    Error::Unavailable("another server wrote to the database first, so nothing was stored".into())
}

pub fn unlocked() -> Error {
    Error::Unavailable("the database's write lock was not held, so nothing was stored".into())
}

pub fn unexpected() -> Error {
    Error::Refused("the database's answer has an unexpected form; undo any change to the coracle_ tables".into())
}
