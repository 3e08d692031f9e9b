//! kine's table, in any of its three databases. Each change is a row, and its id is the revision.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use coracle_etcd_api::KeyValue;
use coracle_sql::{Answer, Plain};
use coracle_store::Endpoint;
use rusqlite::{Connection, OpenFlags};

/// A create's row leaves its own revision out.
pub(super) const CREATE_REVISION: &str = "CASE WHEN created <> 0 THEN id ELSE create_revision END";
/// The row whose `prev_revision` says how far kine has compacted.
pub(super) const COMPACTION: &str = "compact_rev_key";

/// A key's last row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Last {
    pub id: i64,
    pub is_deleted: bool,
    /// kine stores a time to live, and calls it the lease.
    pub ttl: i64,
}

pub(super) enum Table {
    File(Connection),
    Postgres(Plain),
    Mysql(Plain),
}

/// The rows by which kine keeps its books: compaction, kube-apiserver's note of it, and fillers for skipped ids.
pub(super) fn is_bookkeeping(name: &[u8]) -> bool {
    name.starts_with(COMPACTION.as_bytes()) || name.starts_with(b"gap-")
}

impl Table {
    pub async fn open(endpoint: &Endpoint, writable: bool) -> Result<Self> {
        let mut table = match (endpoint.file(), endpoint.address()) {
            (Some(path), _) => Self::File(open_file(path, writable)?),
            (_, Some(address)) => match address.connect_plainly().await? {
                session if session.is_postgres() => Self::Postgres(session),
                session => Self::Mysql(session),
            },
            _ => bail!("it is neither a file nor a database"),
        };
        let exists = match table {
            Self::File(_) => "SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name = 'kine'",
            Self::Postgres(_) => "SELECT count(to_regclass('kine'))",
            Self::Mysql(_) => {
                "SELECT count(*) FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = 'kine'"
            }
        };
        ensure!(table.number(exists).await? > 0, "it has no table named kine; check that it is k3s's datastore");
        Ok(table)
    }

    pub fn shared(&mut self) -> Option<&mut Plain> {
        match self {
            Self::File(_) => None,
            Self::Postgres(session) | Self::Mysql(session) => Some(session),
        }
    }

    pub async fn revision(&mut self) -> Result<i64> {
        self.number("SELECT coalesce(max(id), 0) FROM kine").await
    }

    /// Grouped by the database, since MySQL's kine takes names that differ in case for one.
    pub async fn last_rows(&mut self) -> Result<BTreeMap<Bytes, Last>> {
        let sql = "SELECT id, coalesce(deleted, 0), coalesce(lease, 0), name FROM kine \
                   JOIN (SELECT max(id) AS newest FROM kine GROUP BY name) AS ends ON id = newest";
        let last = |answer: Answer| match answer.numbers[..] {
            [id, deleted, ttl] => Ok((answer.bytes, Last { id, is_deleted: deleted != 0, ttl })),
            _ => bail!("a row lacks a column"),
        };
        self.ask(sql, 3).await?.into_iter().filter(|answer| !is_bookkeeping(&answer.bytes)).map(last).collect()
    }

    /// In the order asked for.
    pub async fn read(&mut self, rows: &[(Bytes, Last)]) -> Result<Vec<KeyValue>> {
        let ids: Vec<String> = rows.iter().map(|(_, last)| last.id.to_string()).collect();
        let sql = format!("SELECT id, coalesce({CREATE_REVISION}, 0), value FROM kine WHERE id IN ({})", ids.join(","));
        let answers = if rows.is_empty() { Vec::new() } else { self.ask(&sql, 2).await? };
        let mut found: BTreeMap<i64, Answer> = answers.into_iter().map(|answer| (answer.numbers[0], answer)).collect();
        let key = |(name, Last { id, ttl, .. }): &(Bytes, Last)| {
            let answer = found.remove(id).context("a row vanished while it was read; stop every k3s server")?;
            let created = Some(answer.numbers[1]).filter(|created| (1..=*id).contains(created)).unwrap_or(*id);
            // kine keeps no versions.
            let version = if created == *id { 1 } else { 2 };
            let (key, value) = (name.clone(), answer.bytes);
            Ok(KeyValue { key, create_revision: created, mod_revision: *id, version, lease: (*ttl).max(0), value })
        };
        rows.iter().map(key).collect()
    }

    /// As hex digits, so that no content can be taken for SQL.
    pub fn blob(&self, bytes: &[u8]) -> String {
        match self {
            Self::Postgres(_) => format!("decode('{}', 'hex')", hex::encode(bytes)),
            _ => format!("x'{}'", hex::encode(bytes)),
        }
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        match self {
            Self::File(_) => format!("CAST({} AS TEXT)", self.blob(bytes)),
            Self::Postgres(_) => format!("convert_from({}, 'UTF8')", self.blob(bytes)),
            Self::Mysql(_) => self.blob(bytes),
        }
    }

    pub async fn run(&mut self, sql: &str) -> Result<()> {
        match self {
            Self::File(file) => Ok(file.execute_batch(sql)?),
            Self::Postgres(session) | Self::Mysql(session) => Ok(session.run(sql).await?),
        }
    }

    pub async fn number(&mut self, sql: &str) -> Result<i64> {
        self.ask(sql, 1).await?.first().map(|answer| answer.numbers[0]).context("the database gave no answer")
    }

    async fn ask(&mut self, sql: &str, numbers: usize) -> Result<Vec<Answer>> {
        let file = match self {
            Self::File(file) => file,
            Self::Postgres(session) | Self::Mysql(session) => return Ok(session.ask(sql, numbers).await?),
        };
        let answer = |row: &rusqlite::Row<'_>| {
            let bytes = row.get_ref(numbers).ok().and_then(|cell| cell.as_bytes().ok()).unwrap_or_default();
            let numbers = (0..numbers).map(|column| row.get(column)).collect::<Result<_, _>>()?;
            Ok(Answer { numbers, bytes: Bytes::copy_from_slice(bytes) })
        };
        Ok(file.prepare(sql)?.query_map([], answer)?.collect::<Result<_, _>>()?)
    }
}

fn open_file(path: &Path, writable: bool) -> Result<Connection> {
    ensure!(path.is_file(), "there is no such file");
    let access = if writable { OpenFlags::SQLITE_OPEN_READ_WRITE } else { OpenFlags::SQLITE_OPEN_READ_ONLY };
    let file = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    file.pragma_update(None, "synchronous", "FULL")?;
    Ok(file)
}
