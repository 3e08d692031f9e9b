//! Creating, locking and checking the database file. An existing file is only read until it has proved to be ours.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::rows::Format;
use super::session::Common;
use super::{connect, number, size_bytes, wal};
use crate::backend::{Loader, Summary};
use crate::error::{Error, OpenError};

const APPLICATION_ID: u32 = 0x4352_434c; // "CRCL"
/// A typical 2 KiB object would have a 4 KiB page to itself.
pub const PAGE_BYTES: usize = 8192;
/// Checking every page of a larger file would delay the start. Its log is still read whole.
const FULL_CHECK_BYTES: u64 = 256 << 20;

/// Keeps other processes out. It is a file of its own because closing any descriptor of the database would drop
/// SQLite's locks.
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec has a copy.
        let _ = self.0.unlock();
    }
}

pub fn sibling(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Makes the directory and follows links, so that every name of one file leads to one lock.
fn resolve(given: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(given)?;
    if path.symlink_metadata().is_ok() {
        let path = path.canonicalize()?;
        return if path.is_file() { Ok(path) } else { Err(io::Error::other("it is not a regular file")) };
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
    Ok(path)
}

pub fn open(given: &Path, loader: &mut dyn Loader) -> Result<(Common, Lock, Summary), OpenError> {
    let (path, lock) = lock(given)?;
    let (common, summary) = check(given, path, loader)?;
    Ok((common, lock, summary))
}

pub fn lock(given: &Path) -> Result<(PathBuf, Lock), OpenError> {
    let io_error = |source| OpenError::Io { path: given.into(), source };
    let path = resolve(given).map_err(io_error)?;
    let lock = private_file(&sibling(&path, ".lock")).map_err(io_error)?;
    let lock = match lock.try_lock() {
        Ok(()) => Lock(lock),
        Err(TryLockError::WouldBlock) => return Err(OpenError::InUse { path }),
        Err(TryLockError::Error(source)) => return Err(io_error(source)),
    };
    Ok((path, lock))
}

/// Under the lock. Creates the file if it is missing.
pub fn check(given: &Path, path: PathBuf, loader: &mut dyn Loader) -> Result<(Common, Summary), OpenError> {
    let io_error = |source| OpenError::Io { path: given.into(), source };
    let damaged = |reason: &str| OpenError::Damaged { path: given.into(), reason: reason.into() };
    match fs::metadata(&path) {
        Ok(file) if file.len() == 0 => return Err(damaged("the file is empty")),
        Ok(_) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(io_error(error)),
        Err(_) if fs::metadata(sibling(&path, "-wal")).is_ok_and(|log| log.len() > 0) => {
            return Err(damaged("the file is missing, but its write-ahead log is there"));
        }
        Err(_) => create(&path).map_err(io_error)?,
    }
    let failed = |error| match error {
        Error::Damaged(reason) => damaged(&reason),
        other => io_error(io::Error::other(other)),
    };
    if !is_ours(&path).map_err(io_error)? {
        return Err(identify(path).map_err(failed)?);
    }
    if let Some(reason) = hidden_damage(&path).map_err(io_error)? {
        return Err(damaged(reason));
    }
    let connection = connect(&path).map_err(failed)?;
    let format = match connection.query_row("PRAGMA user_version", [], |row| row.get(0)) {
        Ok(found) if found > Format::NEWEST as i64 => {
            return Err(OpenError::NewerFormat { path, found, supported: Format::NEWEST as i64 });
        }
        Ok(found) => Format::numbered(found).ok_or_else(|| damaged(&format!("there is no format {found}")))?,
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
            return Err(OpenError::InUse { path });
        }
        Err(error) => return Err(failed(error.into())),
    };
    let summary = load(&connection, format, loader).map_err(failed)?;
    Ok((Common::new(path, format), summary))
}

/// Asks the header and not SQLite, which would recover another program's file if it opened it for writing.
fn is_ours(path: &Path) -> io::Result<bool> {
    let mut header = Vec::new();
    File::open(path)?.take(72).read_to_end(&mut header)?;
    Ok(header.starts_with(b"SQLite format 3\0") && header.get(68..) == Some(&APPLICATION_ID.to_be_bytes()))
}

fn identify(path: PathBuf) -> Result<OpenError, Error> {
    let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let tables = |names| number(&connection, &format!("SELECT count(*) FROM sqlite_schema WHERE name IN ({names})"));
    if tables("'log', 'payload', 'lease', 'meta'")? == 4 {
        return Err(Error::Damaged("its header is wrong".into()));
    }
    Ok(if tables("'kine'")? > 0 { OpenError::Kine { path } } else { OpenError::Foreign { path } })
}

/// What SQLite would pass over in silence.
fn hidden_damage(path: &Path) -> io::Result<Option<&'static str>> {
    let log = match File::open(sibling(path, "-wal")) {
        Ok(log) if log.metadata()?.len() > 0 => log,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        // An interrupted checkpoint can leave part of a page, but then the log has all of it.
        _ => return Ok((fs::metadata(path)?.len() % PAGE_BYTES as u64 != 0).then_some("it ends within a page")),
    };
    // A crash can leave a commit that is not yet synced, and clients are about to see it.
    if let Err(error) = log.sync_data() {
        tracing::warn!(%error, "cannot sync the datastore's write-ahead log");
    }
    Ok(wal::is_damaged(log, PAGE_BYTES)?.then_some("its write-ahead log does not match its checksums"))
}

/// Builds the file aside, so that a crash never leaves half a database under the real name.
pub fn create(path: &Path) -> io::Result<()> {
    let draft = sibling(path, ".new");
    private_file(&draft)?.set_len(0)?;
    let connection =
        Connection::open_with_flags(&draft, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(io::Error::other)?;
    let (schema, format) = (include_str!("schema.sql"), Format::NEWEST as i64);
    let script = format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF;
         PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {format};
         {schema}
         PRAGMA journal_mode = WAL;"
    );
    connection.execute_batch(&script).map_err(io::Error::other)?;
    connection.close().map_err(|(_, error)| io::Error::other(error))?;
    File::open(&draft)?.sync_all()?;
    fs::rename(&draft, path)?;
    // The directories may be new as well. One that we cannot read is not ours.
    path.ancestors().skip(1).map_while(|directory| File::open(directory).ok()).enumerate().try_for_each(
        |(depth, directory)| directory.sync_all().or_else(|error| if depth == 0 { Err(error) } else { Ok(()) }),
    )
}

fn load(connection: &Connection, format: Format, loader: &mut dyn Loader) -> Result<Summary, Error> {
    let size_bytes = size_bytes(connection)?;
    if size_bytes <= FULL_CHECK_BYTES {
        let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(Error::Damaged(verdict.replace('\n', " ")));
        }
        let mut statement = connection.prepare("SELECT * FROM payload")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            format.value(row)?;
        }
    }
    let (identity, compacted): (i64, i64) =
        connection.query_row("SELECT identity, compacted FROM meta", [], |row| Ok((row.get(0)?, row.get(1)?)))?;

    connection.prepare("SELECT id, value FROM payload")?; // In a large file too, the table must be there.

    let mut statement = connection.prepare("SELECT id, ttl FROM lease")?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        loader.lease(row.get(0)?, row.get(1)?);
    }

    let mut statement = connection.prepare("SELECT * FROM log ORDER BY id")?;
    let mut rows = statement.query([])?;
    let mut complete_to = compacted.max(1);
    while let Some(row) = rows.next()? {
        let (key, record) = format.change(row)?;
        if record.revision() > complete_to.saturating_add(1) {
            return Err(Error::Damaged(format!("revision {} is missing", complete_to + 1)));
        }
        complete_to = complete_to.max(record.revision());
        loader.change(key, record);
    }
    Ok(Summary { identity: identity.unsigned_abs(), compacted, size_bytes })
}
