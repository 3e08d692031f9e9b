//! Builds a new file aside and swaps it in. At every step the name leads to the old data, to the new, or to a file
//! that is refused as damaged; never to nothing, and never to one file with another's write-ahead log.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::Connection;

use super::connect;
use super::file::{self, Lock, sibling};
use super::rows::Format;
use crate::backend::Loader;
use crate::change::{MAX_REVISION, Record};
use crate::error::OpenError;
use crate::restore::{Holds, Rows};

const DRAFT: &str = ".restoring";
const LOGS: [&str; 2] = ["-wal", "-shm"];

pub struct Claim {
    path: PathBuf,
    _lock: Lock,
    pub holds: Holds,
    /// The last that could be read.
    pub revision: i64,
    is_readable: bool,
}

struct Latest(i64);

impl Loader for Latest {
    fn lease(&mut self, _: i64, _: i64) {}

    fn change(&mut self, _: &[u8], record: Record) {
        self.0 = self.0.max(record.revision());
    }
}

fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.len() > 0)
}

impl Claim {
    pub fn take(given: &Path) -> Result<Self, OpenError> {
        let (path, _lock) = file::lock(given)?;
        let (mut latest, mut is_readable) = (Latest(0), false);
        let holds = if !path.exists() && !has_content(&sibling(&path, "-wal")) {
            Holds::Nothing
        } else {
            match file::check(given, path.clone(), &mut latest) {
                Ok((_, summary)) => {
                    (latest.0, is_readable) = (latest.0.max(summary.compacted), true);
                    if latest.0 > 1 { Holds::Data } else { Holds::Nothing }
                }
                Err(OpenError::Damaged { .. }) => {
                    // Damage can look like any number.
                    latest.0 = latest.0.min(MAX_REVISION / 2);
                    Holds::Damage
                }
                // Going back to an older release.
                Err(OpenError::NewerFormat { .. }) => Holds::Data,
                Err(other) => return Err(other),
            }
        };
        Ok(Self { path, _lock, holds, revision: latest.0, is_readable })
    }

    /// Returns where the old file is kept.
    pub fn replace(self, revision: i64, leases: &[(i64, i64)], rows: Rows) -> io::Result<Option<PathBuf>> {
        let draft = sibling(&self.path, DRAFT);
        let outcome = remove(&draft, &["", "-wal", "-shm"])
            .and_then(|()| build(&draft, revision, leases, rows))
            .and_then(|()| self.swap(&draft));
        if outcome.is_err() {
            let _ = remove(&draft, &["", "-wal", "-shm"]);
        }
        outcome
    }

    fn swap(&self, draft: &Path) -> io::Result<Option<PathBuf>> {
        let (path, log) = (&self.path, sibling(&self.path, "-wal"));
        if self.is_readable && has_content(&log) {
            // If it fails, the log is kept beside the file.
            let fold = |connection: Connection| connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            let _ = connect(path).map(fold);
        }
        let kept = (self.holds != Holds::Nothing).then(|| free_name(path));
        if let Some(kept) = &kept {
            for suffix in ["", "-wal"].into_iter().filter(|suffix| has_content(&sibling(path, suffix))) {
                keep(&sibling(path, suffix), &sibling(kept, suffix))?;
            }
            sync_directory(path)?;
        }
        if has_content(&log) {
            // Without its log the old file would pass for whole. An empty one does not.
            let empty = sibling(path, ".new");
            File::create(&empty)?;
            fs::rename(&empty, path)?;
            sync_directory(path)?;
        }
        remove(path, &LOGS)?;
        sync_directory(path)?;
        fs::rename(draft, path)?;
        sync_directory(path)?;
        Ok(kept.filter(|kept| kept.exists() || sibling(kept, "-wal").exists()))
    }
}

fn build(draft: &Path, revision: i64, leases: &[(i64, i64)], rows: Rows) -> io::Result<()> {
    file::create(draft)?;
    let connection = Connection::open(draft).map_err(io::Error::other)?;
    let begin = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768; BEGIN";
    connection.execute_batch(begin).map_err(io::Error::other)?;
    let mut insert = Format::NEWEST.insert(&connection).map_err(io::Error::other)?;
    for row in rows {
        let (position, key) = row?;
        let record = Record { position, created: key.create_revision, version: key.version, lease: key.lease };
        insert.change(&key.key, record, &key.value).map_err(io::Error::other)?;
    }
    drop(insert);
    for &lease in leases {
        connection.execute("INSERT INTO lease VALUES (?, ?)", lease).map_err(io::Error::other)?;
    }
    connection.execute("UPDATE meta SET compacted = ?", [revision]).map_err(io::Error::other)?;
    connection.execute_batch("COMMIT; PRAGMA journal_mode = WAL").map_err(io::Error::other)?;
    connection.close().map_err(|(_, error)| io::Error::other(error))?;
    File::open(draft)?.sync_all()
}

fn free_name(path: &Path) -> PathBuf {
    let mut second = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    loop {
        let name = sibling(path, &format!(".before-restore-{second}"));
        if !name.exists() && !sibling(&name, "-wal").exists() {
            return name;
        }
        second += 1;
    }
}

fn keep(file: &Path, as_name: &Path) -> io::Result<()> {
    fs::hard_link(file, as_name).or_else(|_| fs::copy(file, as_name).and_then(|_| File::open(as_name)?.sync_all()))
}

fn remove(path: &Path, suffixes: &[&str]) -> io::Result<()> {
    suffixes.iter().try_for_each(|suffix| match fs::remove_file(sibling(path, suffix)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    })
}

fn sync_directory(file: &Path) -> io::Result<()> {
    File::open(file.parent().unwrap_or(file))?.sync_all()
}
