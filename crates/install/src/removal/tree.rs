//! Looks into directories and deletes in them, without entering a mount or following a link.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::fs::context;
use coracle_runtime::unless_stuck;

const PATIENCE: Duration = Duration::from_secs(10);

/// A directory that a setting or a convention names. It alone may be a link or a mount.
#[derive(Clone, Debug)]
pub struct Root {
    /// With links resolved, as in the mount table.
    pub path: PathBuf,
}

impl Root {
    /// `None` if it is not there; an error if it is on a dead mount.
    pub fn open(path: impl Into<PathBuf>) -> io::Result<Option<Self>> {
        let path = path.into();
        let asked = path.clone();
        let open = move || asked.canonicalize().and_then(|real| fs::read_dir(&real)?.next().transpose().map(|_| real));
        match unless_stuck(PATIENCE, open).unwrap_or_else(|| Err(io::Error::other("its file system does not answer"))) {
            Ok(path) => Ok(Some(Self { path })),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            Err(error) => Err(context("read", &path, error)),
        }
    }

    pub fn mounts_inside(&self) -> io::Result<Vec<PathBuf>> {
        let points = coracle_runtime::mount_points().map_err(io::Error::other)?;
        Ok(points.into_iter().filter(|point| *point != self.path && point.starts_with(&self.path)).collect())
    }

    /// Whether `dir` is a directory that no mount or link leads to.
    fn reaches(&self, dir: &Path, mounts: &[PathBuf]) -> bool {
        let mut steps = dir.ancestors().take_while(|step| *step != self.path);
        !mounts.iter().any(|point| dir.starts_with(point))
            && steps.all(|step| step.symlink_metadata().is_ok_and(|step| step.is_dir()))
    }

    /// What is in `dir`, which is relative, and has a name that `wanted` takes.
    pub fn list(&self, dir: &str, wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
        let dir: PathBuf = self.path.join(dir).components().collect();
        if !self.reaches(&dir, &self.mounts_inside()?) {
            return Ok(Vec::new());
        }
        let mut found = entries(&dir)?;
        found.retain(|path| wanted(&path.file_name().unwrap_or_default().to_string_lossy()));
        Ok(found)
    }

    /// Deletes `path` but for the mounts in it, whatever is `spared`, and the directories on the way to those.
    pub fn remove(&self, path: &Path, spared: &BTreeSet<PathBuf>) -> io::Result<()> {
        self.remove_around(path, spared, &self.mounts_inside()?)
    }

    fn remove_around(&self, path: &Path, spared: &BTreeSet<PathBuf>, mounts: &[PathBuf]) -> io::Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let stays = || spared.iter().chain(mounts);
        if stays().any(|kept| kept == path) || !self.reaches(parent, mounts) {
            return Ok(());
        }
        if !stays().any(|kept| kept.starts_with(path)) {
            // It checks each step by the mount's id, so a mount that has appeared meanwhile is safe too.
            return coracle_volumes::node::remove_tree(parent, name).map_err(|error| context("remove", path, error));
        }
        if self.reaches(path, mounts) {
            entries(path)?.iter().try_for_each(|entry| self.remove_around(entry, spared, mounts))?;
            prune(path);
        }
        Ok(())
    }
}

fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let list = || fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>();
    Ok(list().map_err(|error| context("read", dir, error))?.into_iter().collect())
}

/// Removes a directory if it is empty and no mount.
pub fn prune(dir: impl AsRef<Path>) {
    let _ = fs::remove_dir(dir);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_not_followed_and_what_is_spared_stays() {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::open(dir.path()).unwrap().unwrap();
        let at = |path: &str| root.path.join(path);
        for file in ["ours/a/b", "ours/db/state", "ours/db/snapshots/one", "theirs/data"] {
            coracle_host::fs::write_atomic(&at(file), "", 0o600).unwrap();
        }
        for link in ["ours/link", "ours/way"] {
            std::os::unix::fs::symlink(at("theirs"), at(link)).unwrap();
        }
        root.remove(&at("ours/link/data"), &BTreeSet::new()).unwrap();
        root.remove(&at("ours"), &[at("ours/db/snapshots"), at("ours/way/kept")].into()).unwrap();
        assert_eq!(root.list("ours", |_| true).unwrap(), [at("ours/db"), at("ours/way")]);
        assert_eq!(root.list("ours/db", |_| true).unwrap(), [at("ours/db/snapshots")]);
        assert!(at("ours/db/snapshots/one").exists() && at("theirs/data").exists());
    }
}
