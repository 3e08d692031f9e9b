//! Keeps the write-ahead log short.
//!
//! SQLite begins the log again only at a moment when nobody reads from it, and overlapping reads leave no such
//! moment. So reads are cut into short transactions, and the writer waits out those under way.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rusqlite::ffi;

use super::session::Session;
use crate::error::Error;

/// About 8 MiB.
const FRAMES: i32 = 1000;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Takes the place of SQLite's automatic checkpoints, which hide their failures.
pub fn count_frames(session: &Session) {
    unsafe extern "C" fn committed(count: *mut c_void, _: *mut ffi::sqlite3, _: *const c_char, frames: c_int) -> c_int {
        // SAFETY: it is the pointer given below.
        unsafe { &*count.cast::<AtomicI32>() }.store(frames, Relaxed);
        ffi::SQLITE_OK
    }
    let count = std::ptr::from_ref(&session.common.frames).cast_mut().cast();
    // SAFETY: the connection is open, and the session keeps `common` in place until it has closed.
    unsafe { ffi::sqlite3_wal_hook(session.connection.handle(), Some(committed), count) };
}

#[derive(Default)]
pub struct Checkpoints {
    /// When one last found the disk full.
    failed: Option<Instant>,
}

impl Checkpoints {
    /// Between transactions. With `eagerly`, the next one reuses the log's blocks however few of them are in use.
    pub fn keep_up(&mut self, session: &Session, eagerly: bool) -> Result<(), Error> {
        let limit = if eagerly { 1 } else { FRAMES };
        if session.common.frames.load(Relaxed) < limit || self.failed.is_some_and(|at| at.elapsed() < RETRY_AFTER) {
            return Ok(());
        }
        match fold(session) {
            // The log may still have room for the writes that free space.
            Err(Error::NoSpace) => self.failed = Some(Instant::now()),
            outcome => outcome?,
        }
        // Enough for the inner pages of the tables, which every search passes.
        let kibibytes = (session.size_bytes()? >> 17).clamp(2 << 10, 64 << 10);
        session.connection.execute_batch(&format!("PRAGMA cache_size = -{kibibytes}"))?;
        Ok(())
    }
}

fn checkpoint(session: &Session, pragma: &str) -> Result<(), Error> {
    Ok(session.connection.query_row(pragma, [], |_| Ok(()))?)
}

/// Copies the log into the file, which is also when the file shrinks. Reads go on meanwhile.
pub fn fold(session: &Session) -> Result<(), Error> {
    // Reads that begin after this see the last commit, so none keeps an older page in the file.
    drop(session.common.reading.write());
    checkpoint(session, "PRAGMA wal_checkpoint(PASSIVE)")?;
    // Reads that begin after this use the file alone.
    drop(session.common.reading.write());
    session.common.frames.store(0, Relaxed);
    Ok(())
}

/// Also gives the log's own space back.
pub fn truncate(session: &Session) -> Result<(), Error> {
    fold(session)?;
    checkpoint(session, "PRAGMA wal_checkpoint(TRUNCATE)")
}
