//! One connection to the file, and how it reads.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::RwLock;
use rusqlite::Connection;

use super::rows::Format;
use super::{number, size_bytes};
use crate::backend::{Reader, Values, Visit};
use crate::change::Position;
use crate::error::Error;

/// A checkpoint waits for the read transactions under way, so a long read is cut into several. Rows never change.
const VALUES_PER_TRANSACTION: usize = 256;
const BYTES_PER_TRANSACTION: usize = 1 << 20;

/// What the connections to one file share.
pub struct Common {
    pub path: PathBuf,
    pub format: Format,
    /// Held for reading during each read transaction.
    pub reading: RwLock<()>,
    /// How many pages the write-ahead log has taken since it last began.
    pub frames: AtomicI32,
    /// The first damage found. The file is not written from then on.
    pub damage: OnceLock<Error>,
}

impl Common {
    pub fn new(path: PathBuf, format: Format) -> Self {
        Self { path, format, reading: RwLock::default(), frames: AtomicI32::default(), damage: OnceLock::new() }
    }

    pub fn note(&self, error: &Error) {
        if matches!(error, Error::Damaged(_)) && self.damage.set(error.clone()).is_ok() {
            tracing::error!("{} takes no more writes: {error}", self.path.display());
        }
    }
}

pub struct Session {
    /// First, so that it closes before `common` goes.
    pub connection: Connection,
    pub common: Arc<Common>,
}

impl Session {
    pub fn run(&self, sql: &str) -> Result<(), Error> {
        self.connection.prepare_cached(sql)?.execute([])?;
        Ok(())
    }

    pub fn number(&self, sql: &str) -> Result<u64, Error> {
        number(&self.connection, sql)
    }

    pub fn size_bytes(&self) -> Result<u64, Error> {
        size_bytes(&self.connection)
    }

    pub fn transaction<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        self.run("BEGIN")?;
        let outcome = work().and_then(|result| self.run("COMMIT").map(|()| result));
        self.rollback();
        outcome
    }

    pub fn rollback(&self) {
        // After some failures SQLite has rolled back already.
        if !self.connection.is_autocommit()
            && let Err(error) = self.run("ROLLBACK")
        {
            tracing::error!(%error, "cannot roll back");
        }
    }

    /// Adds the next few values to `found`.
    fn select_values(&self, positions: &[Position], found: &mut Vec<Option<Bytes>>) -> Result<(), Error> {
        let mut select = self.connection.prepare_cached("SELECT * FROM payload WHERE id = ?")?;
        let mut bytes = 0;
        for position in positions[found.len()..].iter().take(VALUES_PER_TRANSACTION) {
            let mut rows = select.query([position.0])?;
            let value = rows.next()?.map(|row| self.common.format.value(row)).transpose()?;
            found.push(value.map(Bytes::copy_from_slice));
            bytes += value.map_or(0, <[u8]>::len);
            if bytes >= BYTES_PER_TRANSACTION {
                break;
            }
        }
        Ok(())
    }

    fn select_changes(&self, revisions: RangeInclusive<i64>, visit: &mut Visit<'_>) -> Result<(), Error> {
        let mut select = self.connection.prepare_cached("SELECT * FROM log WHERE id >= ? AND id < ? ORDER BY id")?;
        let mut rows =
            select.query([Position::new(*revisions.start(), 0).0, Position::new(revisions.end() + 1, 0).0])?;
        while let Some(row) = rows.next()? {
            let (key, record) = self.common.format.change(row)?;
            if visit(key, record).is_break() {
                break;
            }
        }
        Ok(())
    }
}

impl Values for Session {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        let mut found = Vec::with_capacity(positions.len());
        while found.len() < positions.len() {
            let _reading = self.common.reading.read();
            let outcome = if positions.len() > 1 && self.connection.is_autocommit() {
                // Otherwise each row would take and release the file's lock.
                self.transaction(|| self.select_values(positions, &mut found))
            } else {
                self.select_values(positions, &mut found)
            };
            outcome.inspect_err(|error| self.common.note(error))?;
        }
        Ok(found)
    }
}

impl Reader for Session {
    fn changes(&mut self, revisions: RangeInclusive<i64>, visit: &mut Visit<'_>) -> Result<(), Error> {
        let _reading = self.common.reading.read();
        self.select_changes(revisions, visit).inspect_err(|error| self.common.note(error))
    }
}
