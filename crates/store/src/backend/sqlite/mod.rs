//! The log in one SQLite file, which one process owns.

mod file;

use std::ops::{ControlFlow, RangeInclusive};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params};

use super::{Backend, Batch, Loader, Reader, Summary, Values, Visit, Writer};
use crate::change::{Position, Record};
use crate::error::{Error, OpenError};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const WRITER_SETTINGS: &str = "
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -4096;
    PRAGMA wal_autocheckpoint = 1000; PRAGMA journal_size_limit = 16777216;";
/// Every commit empties a reader's cache, so a large one is no use.
const READER_SETTINGS: &str = "PRAGMA cache_size = -256;";

pub struct Sqlite {
    path: PathBuf,
    _lock: file::Lock,
}

impl Sqlite {
    pub fn open(path: &Path, loader: &mut dyn Loader) -> Result<(Self, Summary), OpenError> {
        let (path, lock, summary) = file::open(path, loader)?;
        Ok((Self { path, _lock: lock }, summary))
    }

    #[cfg(test)]
    pub fn writer_with(&self, more_settings: &str) -> Result<Box<dyn Writer>, Error> {
        Ok(self.session(OpenFlags::SQLITE_OPEN_READ_WRITE, &format!("{WRITER_SETTINGS}{more_settings}"))?)
    }

    fn session(&self, access: OpenFlags, settings: &str) -> Result<Box<Session>, Error> {
        let connection = connect(&self.path, access)?;
        connection.execute_batch(settings)?;
        Ok(Box::new(Session(connection)))
    }
}

impl Backend for Sqlite {
    fn writer(&self) -> Result<Box<dyn Writer>, Error> {
        Ok(self.session(OpenFlags::SQLITE_OPEN_READ_WRITE, WRITER_SETTINGS)?)
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(self.session(OpenFlags::SQLITE_OPEN_READ_ONLY, READER_SETTINGS)?)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::NoSpace,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged(error.to_string()),
            // The statements are fixed, so one that does not compile means that a table or column is gone.
            Some(ErrorCode::Unknown) if error.to_string().starts_with("no such ") => Self::Damaged(error.to_string()),
            Some(_) => Self::Database(error.to_string()),
            // SQLite worked, but a table, a row or a type is not what the format says.
            None => Self::Damaged(error.to_string()),
        }
    }
}

fn connect(path: &Path, access: OpenFlags) -> Result<Connection, Error> {
    let connection = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

fn blob<'a>(row: &'a Row<'_>, column: usize) -> Result<&'a [u8], Error> {
    row.get_ref(column)?.as_blob().map_err(|error| Error::Damaged(error.to_string()))
}

fn read_change<'a>(row: &'a Row<'_>) -> Result<(&'a [u8], Record), Error> {
    let position = Position(row.get(0)?);
    Ok((blob(row, 1)?, Record { position, created: row.get(2)?, version: row.get(3)?, lease: row.get(4)? }))
}

fn number(connection: &Connection, sql: &str) -> Result<u64, Error> {
    Ok(connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))?.unsigned_abs())
}

fn size_bytes(connection: &Connection) -> Result<u64, Error> {
    Ok(number(connection, "PRAGMA page_count")? * number(connection, "PRAGMA page_size")?)
}

struct Session(Connection);

impl Session {
    fn run(&self, sql: &str) -> Result<(), Error> {
        self.0.prepare_cached(sql)?.execute([])?;
        Ok(())
    }

    fn transaction<T>(&mut self, work: impl FnOnce(&Self) -> Result<T, Error>) -> Result<T, Error> {
        self.run("BEGIN")?;
        let outcome = work(self).and_then(|result| self.run("COMMIT").map(|()| result));
        self.rollback();
        outcome
    }

    fn select_values(&self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        let mut select = self.0.prepare_cached("SELECT value FROM payload WHERE id = ?")?;
        let value = |position: &Position| match select.query([position.0])?.next()? {
            Some(row) => Ok(Some(Bytes::copy_from_slice(blob(row, 0)?))),
            None => Ok(None),
        };
        positions.iter().map(value).collect()
    }
}

impl Values for Session {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        if positions.len() > 1 && self.0.is_autocommit() {
            // Otherwise each row would take and release the file's lock.
            self.transaction(|session| session.select_values(positions))
        } else {
            self.select_values(positions)
        }
    }
}

impl Reader for Session {
    fn changes(&mut self, revisions: RangeInclusive<i64>, visit: &mut Visit<'_>) -> Result<(), Error> {
        let sql = "SELECT id, key, created, version, lease FROM log WHERE id >= ? AND id < ? ORDER BY id";
        let mut select = self.0.prepare_cached(sql)?;
        let mut rows =
            select.query([Position::new(*revisions.start(), 0).0, Position::new(revisions.end() + 1, 0).0])?;
        while let Some(row) = rows.next()? {
            let (key, record) = read_change(row)?;
            if visit(key, record).is_break() {
                break;
            }
        }
        Ok(())
    }
}

impl Writer for Session {
    fn begin(&mut self) -> Result<(), Error> {
        self.run("BEGIN IMMEDIATE")
    }

    fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        let mut log = self.0.prepare_cached("INSERT INTO log VALUES (?, ?, ?, ?, ?)")?;
        let mut payload = self.0.prepare_cached("INSERT INTO payload VALUES (?, ?)")?;
        for change in &batch.changes {
            let Record { position, created, version, lease } = change.record;
            log.execute(params![position.0, &change.key[..], created, version, lease])?;
            if change.record.is_live() {
                payload.execute(params![position.0, &change.value[..]])?;
            }
        }
        for (&id, &ttl) in &batch.leases {
            match ttl {
                Some(ttl) => self.0.prepare_cached("INSERT OR REPLACE INTO lease VALUES (?, ?)")?.execute([id, ttl])?,
                None => self.0.prepare_cached("DELETE FROM lease WHERE id = ?")?.execute([id])?,
            };
        }
        if let Some(compacted) = batch.compacted {
            self.0.execute("UPDATE meta SET compacted = ?", [compacted])?;
        }
        self.run("COMMIT")
    }

    fn rollback(&mut self) {
        // After some failures SQLite has rolled back already.
        if !self.0.is_autocommit()
            && let Err(error) = self.run("ROLLBACK")
        {
            tracing::error!(%error, "cannot roll back");
        }
    }

    fn delete(&mut self, positions: &[Position]) -> Result<(), Error> {
        self.transaction(|session| {
            for sql in ["DELETE FROM log WHERE id = ?", "DELETE FROM payload WHERE id = ?"] {
                let mut delete = session.0.prepare_cached(sql)?;
                for position in positions {
                    delete.execute([position.0])?;
                }
            }
            Ok(())
        })
    }

    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error> {
        let free = number(&self.0, "PRAGMA freelist_count")?;
        if free > 0 {
            // The pragma frees one page for each row that is read.
            self.0.prepare("PRAGMA incremental_vacuum(256)")?.query_map([], |_| Ok(()))?.try_for_each(|row| row)?;
            if number(&self.0, "PRAGMA freelist_count")? < free {
                return Ok(ControlFlow::Continue(()));
            }
        }
        // The file shrinks only at a checkpoint. Writes must not wait for a reader, so a busy one is left undone.
        self.0.busy_timeout(Duration::ZERO)?;
        let outcome = self.0.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(ControlFlow::Break(())));
        self.0.busy_timeout(BUSY_TIMEOUT)?;
        Ok(outcome?)
    }

    fn size_bytes(&mut self) -> Result<u64, Error> {
        size_bytes(&self.0)
    }
}
