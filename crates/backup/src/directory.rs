//! Snapshots on a disk. Everything here blocks.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::fs::context;
use jiff::Timestamp;
use tempfile::NamedTempFile;

use crate::catalog::{self, ENDING};
use crate::format::{self, OPENING_BYTES};
use crate::{Entry, Error, Header, Snapshot};

const DRAFT: &str = ".coracle-draft-";
/// A twentieth of the disk stays free for the datastore, up to this.
const LARGEST_RESERVE: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Oldest first. Files that do not begin as a snapshot does are left out.
    pub fn list(&self) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        for name in self.names()?.into_iter().filter(|name| name.ends_with(ENDING)) {
            match self.entry(&name) {
                Ok(entry) => entries.push(entry),
                Err(error) => tracing::warn!("Passing over a file: {error}"),
            }
        }
        entries.sort_by_key(|entry| entry.header.time);
        Ok(entries)
    }

    /// Deletes all but the newest `keep` of one name and node, once it has found the newest to be good.
    pub fn prune(&self, name: &str, node: &str, keep: u32) -> Result<Vec<Entry>, Error> {
        let series = catalog::series(self.list()?, name, node, Timestamp::now());
        let surplus = catalog::surplus(&series, keep);
        if !surplus.is_empty() {
            Snapshot::open(&self.0.join(&series[0].file_name), |_| {})?;
        }
        surplus.iter().try_for_each(|entry| coracle_host::fs::remove(&self.0.join(&entry.file_name)))?;
        Ok(surplus.to_vec())
    }

    /// `None` if there is no snapshot of this name. Nothing else is ever deleted.
    pub fn delete(&self, file_name: &str) -> Result<Option<Entry>, Error> {
        let found = self.list()?.into_iter().find(|entry| entry.file_name == file_name);
        found.iter().try_for_each(|entry| coracle_host::fs::remove(&self.0.join(&entry.file_name)))?;
        Ok(found)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        match fs::read_dir(&self.0) {
            Ok(found) => Ok(found.filter_map(|file| file.ok()?.file_name().into_string().ok()).collect()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(context("list", &self.0, error)),
        }
    }

    fn entry(&self, file_name: &str) -> Result<Entry, Error> {
        let (path, mut start) = (self.0.join(file_name), Vec::new());
        let found = path.metadata().map_err(|error| context("read", &path, error))?;
        if found.is_file() {
            let read = File::open(&path).and_then(|file| file.take(OPENING_BYTES).read_to_end(&mut start));
            read.map_err(|error| context("read", &path, error))?;
        }
        let header = format::header(&start).map_err(|fault| fault.of(path.display()))?;
        Ok(Entry { file_name: file_name.into(), location: path.display().to_string(), size: found.len(), header })
    }

    /// A private file that goes when it is dropped. Its lock tells it from one that a crash left.
    pub(crate) fn draft(&self) -> Result<NamedTempFile, Error> {
        let failed = |error| context("write in", &self.0, error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        for name in self.names()?.iter().filter(|name| name.starts_with(DRAFT)) {
            if is_abandoned(&self.0.join(name)).unwrap_or(false) {
                coracle_host::fs::remove(&self.0.join(name))?;
            }
        }
        let draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.0).map_err(failed)?;
        // Some network file systems have no locks. There nothing counts as abandoned either.
        let _ = draft.as_file().lock();
        Ok(draft)
    }

    /// Never replaces a file.
    pub(crate) fn publish(&self, mut draft: NamedTempFile, header: &Header) -> Result<Entry, Error> {
        let failed = |error| context("write in", &self.0, error);
        draft.as_file().sync_all().map_err(failed)?;
        Snapshot::open(draft.path(), |_| {})?;
        let mut second = header.time.as_second();
        loop {
            let file_name = catalog::file_name(header, second);
            match draft.persist_noclobber(self.0.join(&file_name)) {
                Ok(_) => {
                    File::open(&self.0).and_then(|dir| dir.sync_all()).map_err(failed)?;
                    // The directory may be new as well.
                    let _ = File::open(self.0.join("..")).and_then(|dir| dir.sync_all());
                    return self.entry(&file_name);
                }
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => draft = taken.file,
                Err(other) => return Err(failed(other.error).into()),
            }
            second += 1;
        }
    }
}

fn is_abandoned(path: &Path) -> io::Result<bool> {
    let found = path.symlink_metadata()?;
    // An empty one may be about to be locked.
    let has_begun = found.len() > 0 || found.modified()?.elapsed().is_ok_and(|age| age > Duration::from_secs(60));
    Ok(found.is_file() && has_begun && File::options().write(true).open(path)?.try_lock().is_ok())
}

/// Refuses to write `bytes` more in `dir` if that would take the space that the datastore needs.
pub(crate) fn check_room(dir: &Path, bytes: u64) -> Result<(), Error> {
    let disk = rustix::fs::statvfs(dir).map_err(|error| context("measure", dir, error.into()))?;
    let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 20).min(LARGEST_RESERVE);
    // Some file systems tell no size at all.
    if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < reserve.saturating_add(bytes) {
        return Err(Error::NoRoom { dir: dir.into(), reserve });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_crash_left_is_removed_but_not_a_draft_in_use() {
        let dir = tempfile::tempdir().unwrap();
        let (directory, left) = (Directory::new(dir.path()), dir.path().join(format!("{DRAFT}left")));
        let in_use = directory.draft().unwrap();
        fs::write(in_use.path(), "half").unwrap();
        fs::write(&left, "half").unwrap();
        directory.draft().unwrap();
        assert!(in_use.path().exists() && !left.exists());
    }
}
