//! Replaces all that a database holds, while no store is using it.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use coracle_etcd_api::KeyValue;
use coracle_sql::{Connection, Head, LeaseRow, Row, Since};
use futures::StreamExt;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;

use crate::backend::shared;
use crate::backend::sqlite::restore::Claim;
use crate::change::{MAX_CHANGES_PER_REVISION, MAX_REVISION, Position};
use crate::endpoint::{Endpoint, Place};
use crate::error::OpenError;

/// More than a cluster writes on average. At this rate revisions last for eight years of restoring.
const REVISIONS_PER_MILLISECOND: u128 = 2;
const LEAST_JUMP: i64 = 10_000_000;
/// For a clock that says the snapshot has not been taken yet.
const BLIND_JUMP: i64 = 1_000_000_000;
/// Small, so that a later restore elsewhere still lands further on.
const PAST_THE_TARGET: i64 = 1000;
/// A database takes a moment to notice that a stopped server has gone.
const LINGERING: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("a server is using {endpoint}{from}; stop every server that uses it, and try again")]
    InUse { endpoint: String, from: String },
    #[error("revision {0} leaves no room to go on from; this datastore counts to 2^39")]
    OutOfRevisions(i64),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot restore into {endpoint}")]
    Failed { endpoint: String, source: io::Error },
}

pub(crate) type Rows<'a> = &'a mut dyn Iterator<Item = io::Result<(Position, KeyValue)>>;

pub struct Contents {
    pub revision: i64,
    /// `None` if the clock is behind the snapshot.
    pub age: Option<Duration>,
    /// Each one's id and time to live.
    pub leases: Vec<(i64, i64)>,
    /// Live keys, each once, in any order. It may block. An error leaves the target as it was.
    pub keys: Box<dyn Iterator<Item = io::Result<KeyValue>> + Send>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holds {
    Nothing,
    Data,
    Damage,
}

pub struct Restored {
    /// Everything before it is compacted.
    pub revision: i64,
    /// Where the SQLite file that was there is now. Of a shared database the caller saves a snapshot.
    pub kept: Option<PathBuf>,
}

/// A database that no store is using.
pub struct Target {
    name: String,
    kind: Kind,
}

enum Kind {
    File(Claim),
    Database(Box<dyn Connection>, Holds),
}

impl Target {
    /// Changes no data. A SQLite file stays locked until this is dropped.
    pub async fn claim(endpoint: &Endpoint) -> Result<Self, RestoreError> {
        let name = endpoint.to_string();
        let kind = match endpoint.place() {
            Place::File(path) => {
                let path = path.clone();
                match spawn_blocking(move || Claim::take(&path)).await.map_err(|error| failed(&name, error))? {
                    Err(OpenError::InUse { .. }) => {
                        return Err(RestoreError::InUse { endpoint: name, from: String::new() });
                    }
                    claim => Kind::File(claim?),
                }
            }
            Place::Database(address) => {
                let connect = async || address.connect().await.map_err(|error| failed(&name, error));
                let mut connection = connect().await?;
                await_alone(&mut *connection, &name).await?;
                let holds = match survey(&mut *connection).await {
                    Err(coracle_sql::Error::Damaged(_)) => Holds::Damage,
                    other => other.map_err(|error| failed(&name, error))?,
                };
                if holds == Holds::Damage {
                    // No connection is used after an error.
                    drop(connection);
                    connection = connect().await?;
                }
                Kind::Database(connection, holds)
            }
        };
        Ok(Self { name, kind })
    }

    /// As [`Self::claim`], but a shared database may hold kine's table. What else it holds counts as lost, and no
    /// tables are made before the restore, so that no server can start on an empty store there.
    pub async fn claim_beside_kine(endpoint: &Endpoint) -> Result<Self, RestoreError> {
        let Some(address) = endpoint.address() else { return Self::claim(endpoint).await };
        let name = endpoint.to_string();
        let connection = address.connect().await.map_err(|error| failed(&name, error))?;
        Ok(Self { name, kind: Kind::Database(connection, Holds::Damage) })
    }

    pub fn holds(&self) -> Holds {
        match &self.kind {
            Kind::File(claim) => claim.holds.clone(),
            Kind::Database(_, holds) => holds.clone(),
        }
    }

    /// The last revision that could be read from a SQLite file.
    pub fn file_revision(&self) -> Option<i64> {
        match &self.kind {
            Kind::File(claim) => Some(claim.revision),
            Kind::Database(..) => None,
        }
    }

    /// All or nothing, also if it is interrupted.
    pub async fn restore(self, contents: Contents) -> Result<Restored, RestoreError> {
        let (Self { name, kind }, Contents { revision, age, leases, keys }) = (self, contents);
        // Keys may share a revision, so each takes its place in the snapshot as its step.
        let mut rows = keys.enumerate().map(move |(step, key)| match key? {
            key if step < MAX_CHANGES_PER_REVISION && (1..=revision).contains(&key.mod_revision) => {
                Ok((Position::new(key.mod_revision, step), key))
            }
            _ => Err(io::Error::other("the snapshot has too many keys, or one from after its own revision")),
        });
        match kind {
            Kind::File(claim) => {
                let revision = next_revision(revision, age, claim.revision)?;
                let replace = spawn_blocking(move || claim.replace(revision, &leases, &mut rows));
                let kept = replace.await.map_err(io::Error::from).flatten();
                Ok(Restored { revision, kept: kept.map_err(|error| failed(&name, error))? })
            }
            Kind::Database(mut connection, holds) => {
                await_alone(&mut *connection, &name).await?;
                let old = match holds {
                    Holds::Damage => Head::default(),
                    _ => head(&mut *connection).await.map_err(|error| failed(&name, error))?,
                };
                let (revision, commits) = (next_revision(revision, age, old.revision)?, old.commits + 1);
                let head = Head { identity: fastrand::i64(1..), commits, revision, compacted: revision, sum: 0 };
                let leases: Vec<_> = leases.iter().map(|&(id, ttl)| LeaseRow { id, ttl, commits, revision }).collect();
                let (sender, receiver) = tokio::sync::mpsc::channel(32);
                // The reader marks its end, since a stream that just stops would be taken as complete.
                let reader = spawn_blocking(move || rows.try_for_each(|row| sender.blocking_send(row).map_err(drop)));
                let end = futures::stream::once(reader).filter_map(async |ended| ended.err().map(|e| Err(e.into())));
                let rows = ReceiverStream::new(receiver).chain(end).map(to_row).boxed();
                connection.replace(head, &leases, rows).await.map_err(|error| failed(&name, error))?;
                Ok(Restored { revision, kept: None })
            }
        }
    }
}

fn to_row(row: io::Result<(Position, KeyValue)>) -> Result<Row, coracle_sql::Error> {
    let (position, key) = row.map_err(|error| coracle_sql::Error::Refused(error.to_string()))?;
    let KeyValue { key, create_revision: created, version, lease, value, .. } = key;
    Ok(Row { id: position.0, key, created, version, lease, mark: 0, value })
}

fn failed(endpoint: &str, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> RestoreError {
    RestoreError::Failed { endpoint: endpoint.into(), source: io::Error::other(cause) }
}

async fn head(connection: &mut dyn Connection) -> Result<Head, coracle_sql::Error> {
    Ok(connection.peek(Since { id: i64::MAX, commits: i64::MAX, limit: 1 }).await?.head)
}

async fn survey(connection: &mut dyn Connection) -> Result<Holds, coracle_sql::Error> {
    connection.create(shared::blank_head()).await?;
    shared::check(connection).await?;
    Ok(if head(connection).await?.revision > 1 { Holds::Data } else { Holds::Nothing })
}

async fn await_alone(connection: &mut dyn Connection, name: &str) -> Result<(), RestoreError> {
    let deadline = Instant::now() + LINGERING;
    loop {
        let mut others = connection.others().await.map_err(|error| failed(name, error))?;
        if others.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            others.sort();
            others.dedup();
            return Err(RestoreError::InUse { endpoint: name.into(), from: format!(" from {}", others.join(", ")) });
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Later than any revision that a client can hold. The cluster may have gone on since the snapshot, also after an
/// earlier restore of it, and on a blank machine only the snapshot's age tells how far.
pub fn next_revision(snapshot: i64, age: Option<Duration>, target: i64) -> Result<i64, RestoreError> {
    let known = snapshot.max(target);
    if known > MAX_REVISION - 2 * BLIND_JUMP {
        return Err(RestoreError::OutOfRevisions(known));
    }
    let by_age = age.map_or(BLIND_JUMP as u128, |age| LEAST_JUMP as u128 + age.as_millis() * REVISIONS_PER_MILLISECOND);
    // A wrong clock must not use up all revisions.
    let jump = by_age.min((MAX_REVISION - snapshot) as u128 / 2) as i64;
    Ok((snapshot + jump).max(target + PAST_THE_TARGET))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Store;

    #[test]
    fn a_second_restore_lands_beyond_all_that_followed_the_first() {
        let after = |hours| next_revision(500, Some(Duration::from_hours(hours)), 0).unwrap();
        assert!(after(0) > 500 + 1_000_000);
        assert!(after(48) > after(24) + 1000 * 24 * 3600);
        assert!(next_revision(500, Some(Duration::ZERO), after(48)).unwrap() > after(48));
    }

    #[test]
    fn a_wrong_clock_neither_stops_the_jump_nor_uses_up_the_revisions() {
        assert_eq!(next_revision(500, None, 0).unwrap(), 500 + BLIND_JUMP);
        assert!(next_revision(500, Some(Duration::MAX), 0).unwrap() < MAX_REVISION / 2 + 500);
        assert!(next_revision(i64::MAX, None, 0).is_err());
    }

    #[tokio::test]
    async fn a_restore_that_fails_half_way_leaves_the_file_as_it_was() {
        let dir = tempfile::tempdir().unwrap();
        let endpoint = Endpoint::sqlite(dir.path().join("state.db"));
        let key = |name: &'static str| {
            Ok(KeyValue { key: name.into(), create_revision: 2, mod_revision: 2, version: 1, ..Default::default() })
        };
        let restore = async |keys: Vec<_>| {
            let contents = Contents { revision: 2, age: None, leases: Vec::new(), keys: Box::new(keys.into_iter()) };
            Target::claim(&endpoint).await.unwrap().restore(contents).await
        };
        let revision = restore(vec![key("a"), key("b")]).await.unwrap().revision;
        assert!(restore(vec![key("c"), Err(io::Error::other("cut off"))]).await.is_err());
        let store = Store::open(&endpoint).await.unwrap();
        assert_eq!((store.stats().revision, store.stats().keys), (revision, 2));
        store.close().await;
        assert!(!dir.path().join("state.db.restoring").exists());
    }
}
