//! Files that survive a power cut: write, sync, rename. Every error names its path.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Adds the action and the path to an error, and keeps its kind.
pub fn context(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    fs::read(path).map_err(|error| context("read", path, error))
}

/// The file's bytes, or `None` when it does not exist.
pub fn read_optional(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether this process could write a file there. Changes nothing.
pub fn check_writable(path: &Path) -> io::Result<()> {
    let allows = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK);
    let nearest = parent(path).ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    let verdict = if nearest.is_dir() { allows(nearest) } else { Err(rustix::io::Errno::NOTDIR) };
    verdict.map_err(|error| context("write", path, error.into()))
}

/// Removes a file or link; one that is already gone is fine.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(context("remove", path, error)),
        _ => Ok(()),
    }
}

/// Removes what a [`write_atomic`] of this file has left by being killed.
pub fn remove_unfinished(path: &Path) -> io::Result<()> {
    remove(&staging_path(path))
}

/// Creates the directory with mode 0700, or narrows an existing one to it. Missing parents get 0755.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let create = || {
        DirBuilder::new().recursive(true).mode(0o755).create(parent(path))?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        set_mode(path, 0o700)
    };
    create().map_err(|error| context("create", path, error))
}

/// Replaces the file as a whole, creating missing parents. Readers see the old or the new content.
pub fn write_atomic(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let staged = staging_path(path);
    let write = || {
        fs::create_dir_all(parent(path))?;
        remove(&staged)?;
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
        file.write_all(content.as_ref())?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        commit(&staged, path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&staged);
        context("write", path, error)
    })
}

/// Like [`write_atomic`], but leaves a file that already has this content. Says whether it wrote.
pub fn write_if_changed(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> io::Result<bool> {
    if fs::read(path).is_ok_and(|present| present == content.as_ref()) {
        set_mode(path, mode).map_err(|error| context("set the mode of", path, error))?;
        return Ok(false);
    }
    write_atomic(path, content, mode).map(|()| true)
}

/// Makes `link` a symbolic link to `target`, replacing whatever file is there.
pub fn replace_symlink(target: &Path, link: &Path) -> io::Result<()> {
    if fs::read_link(link).is_ok_and(|present| present == target) {
        return Ok(());
    }
    let staged = staging_path(link);
    let replace = || {
        fs::create_dir_all(parent(link))?;
        remove(&staged)?;
        std::os::unix::fs::symlink(target, &staged)?;
        commit(&staged, link)
    };
    replace().map_err(|error| context("link", link, error))
}

fn commit(staged: &Path, path: &Path) -> io::Result<()> {
    fs::rename(staged, path)?;
    File::open(parent(path))?.sync_all()
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    if fs::metadata(path)?.permissions().mode() & 0o7777 != mode {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A dot file with its own ending, so that programs that watch the directory pass over it.
fn staging_path(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    parent(path).join(format!(".{name}.new"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn unchanged_content_keeps_the_file_but_mends_its_mode() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a b/file");
        assert!(write_if_changed(&path, "one", 0o644).unwrap());
        let inode = fs::metadata(&path).unwrap().ino();
        assert!(!write_if_changed(&path, "one", 0o600).unwrap());
        let after = fs::metadata(&path).unwrap();
        assert_eq!((after.ino(), after.mode() & 0o777), (inode, 0o600));
        assert!(write_if_changed(&path, "two", 0o600).unwrap());
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn an_interrupted_write_does_not_block_the_next() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        fs::write(staging_path(&path), "half").unwrap();
        write_atomic(&path, "whole", 0o600).unwrap();
        assert_eq!(read(&path).unwrap(), b"whole");
    }

    #[test]
    fn errors_name_the_path() {
        let error = write_atomic(Path::new("/proc/none/file"), "", 0o600).unwrap_err();
        assert!(error.to_string().contains("/proc/none/file"), "{error}");
    }
}
