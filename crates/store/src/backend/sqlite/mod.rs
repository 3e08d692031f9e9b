//! The log in one SQLite file, which one process owns.

mod checkpoint;
mod file;
pub mod restore;
mod room;
mod rows;
mod session;
mod shrink;
mod wal;
mod writer;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi};

use self::session::{Common, Session};
use self::writer::FileWriter;
use super::{Backend, Loader, Reader, Summary, Writer};
use crate::error::{Error, OpenError};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const WRITER_SETTINGS: &str = "
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -2048;
    PRAGMA journal_size_limit = 16777216;";
/// Every commit empties a reader's cache, so a large one is no use.
const READER_SETTINGS: &str = "PRAGMA query_only = ON; PRAGMA cache_size = -256;";

pub struct Sqlite {
    common: Arc<Common>,
    _lock: file::Lock,
}

impl Sqlite {
    pub fn open(path: &Path, loader: &mut dyn Loader) -> Result<(Self, Summary), OpenError> {
        let (common, lock, summary) = file::open(path, loader)?;
        Ok((Self { common: Arc::new(common), _lock: lock }, summary))
    }

    #[cfg(test)]
    pub fn writer_with(&self, more_settings: &str) -> Result<Box<dyn Writer>, Error> {
        Ok(Box::new(FileWriter::new(self.session(&format!("{WRITER_SETTINGS}{more_settings}"))?)))
    }

    fn session(&self, settings: &str) -> Result<Session, Error> {
        let connection = connect(&self.common.path)?;
        connection.execute_batch(settings)?;
        Ok(Session { connection, common: self.common.clone() })
    }
}

impl Backend for Sqlite {
    fn writer(&self) -> Result<Box<dyn Writer>, Error> {
        Ok(Box::new(FileWriter::new(self.session(WRITER_SETTINGS)?)))
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(Box::new(self.session(READER_SETTINGS)?))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        // SQLite says "full" only for a write that met ENOSPC. A sync, a truncation or a quota leaves just errno.
        let out_of_space =
            matches!(io::Error::last_os_error().kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let writes = [ffi::SQLITE_IOERR_WRITE, ffi::SQLITE_IOERR_FSYNC, ffi::SQLITE_IOERR_TRUNCATE];
        if out_of_space && error.sqlite_extended_error_code().is_some_and(|code| writes.contains(&code)) {
            return Self::NoSpace;
        }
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

/// `unix-excl` locks other processes out, so none can pin the write-ahead log. It also keeps the log's index in
/// memory, which a full disk cannot refuse. A read-only connection would weaken that lock, so readers do without.
fn connect(path: &Path) -> Result<Connection, Error> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags_and_vfs(path, flags, c"unix-excl")?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

fn number(connection: &Connection, sql: &str) -> Result<u64, Error> {
    Ok(connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))?.unsigned_abs())
}

fn size_bytes(connection: &Connection) -> Result<u64, Error> {
    Ok(number(connection, "PRAGMA page_count")? * number(connection, "PRAGMA page_size")?)
}
