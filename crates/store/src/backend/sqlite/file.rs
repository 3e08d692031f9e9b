//! Creating, locking and checking the database file. An existing file is only read until it has proved to be ours.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};

use super::{connect, read_change, size_bytes};
use crate::backend::{Loader, Summary};
use crate::error::{Error, OpenError};

const FORMAT: i64 = 1;
const APPLICATION_ID: i64 = 0x4352_434c; // "CRCL"
/// A typical 2 KiB object would have a 4 KiB page to itself.
const PAGE_BYTES: i64 = 8192;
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

fn sibling(path: &Path, suffix: &str) -> PathBuf {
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

pub fn open(given: &Path, loader: &mut dyn Loader) -> Result<(PathBuf, Lock, Summary), OpenError> {
    let io_error = |source| OpenError::Io { path: given.into(), source };
    let damaged = |reason: &str| OpenError::Damaged { path: given.into(), reason: reason.into() };
    let path = resolve(given).map_err(io_error)?;
    let lock = private_file(&sibling(&path, ".lock")).map_err(io_error)?;
    let lock = match lock.try_lock() {
        Ok(()) => Lock(lock),
        Err(TryLockError::WouldBlock) => return Err(OpenError::InUse { path }),
        Err(TryLockError::Error(source)) => return Err(io_error(source)),
    };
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
    let connection = connect(&path, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(failed)?;
    if let Some(refusal) = refusal(&connection, &path).map_err(failed)? {
        return Err(refusal);
    }
    let summary = load(&connection, loader).map_err(failed)?;
    Ok((path, lock, summary))
}

/// Builds the file aside, so that a crash never leaves half a database under the real name.
fn create(path: &Path) -> io::Result<()> {
    let draft = sibling(path, ".new");
    private_file(&draft)?.set_len(0)?;
    let connection = connect(&draft, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(io::Error::other)?;
    let schema = include_str!("schema.sql");
    let script = format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF;
         PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};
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

fn refusal(connection: &Connection, path: &Path) -> Result<Option<OpenError>, Error> {
    let number = |sql| connection.query_row(sql, [], |row| row.get::<_, i64>(0));
    let path = path.to_owned();
    if number("PRAGMA application_id")? != APPLICATION_ID {
        let is_kine = number("SELECT count(*) FROM sqlite_schema WHERE name = 'kine'")? > 0;
        return Ok(Some(if is_kine { OpenError::Kine { path } } else { OpenError::Foreign { path } }));
    }
    match number("PRAGMA user_version")? {
        FORMAT => Ok(None),
        found if found > FORMAT => Ok(Some(OpenError::NewerFormat { path, found, supported: FORMAT })),
        found => Err(Error::Damaged(format!("there is no format {found}"))),
    }
}

fn load(connection: &Connection, loader: &mut dyn Loader) -> Result<Summary, Error> {
    let size_bytes = size_bytes(connection)?;
    if size_bytes <= FULL_CHECK_BYTES {
        let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(Error::Damaged(verdict.replace('\n', " ")));
        }
    }
    let (identity, compacted): (i64, i64) =
        connection.query_row("SELECT identity, compacted FROM meta", [], |row| Ok((row.get(0)?, row.get(1)?)))?;

    connection.prepare("SELECT id, value FROM payload")?; // No value is read now, but the table must be there.

    let mut statement = connection.prepare("SELECT id, ttl FROM lease")?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        loader.lease(row.get(0)?, row.get(1)?);
    }

    let mut statement = connection.prepare("SELECT id, key, created, version, lease FROM log ORDER BY id")?;
    let mut rows = statement.query([])?;
    let mut complete_to = compacted.max(1);
    while let Some(row) = rows.next()? {
        let (key, record) = read_change(row)?;
        if record.revision() > complete_to.saturating_add(1) {
            return Err(Error::Damaged(format!("revision {} is missing", complete_to + 1)));
        }
        complete_to = complete_to.max(record.revision());
        loader.change(key, record);
    }
    Ok(Summary { identity: identity.unsigned_abs(), compacted, size_bytes })
}
