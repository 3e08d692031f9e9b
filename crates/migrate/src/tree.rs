//! Copies files and directories with their owners, modes, times and extended attributes.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coracle_host::fs::context;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

/// The kernel's limit on one attribute, and on the list of their names.
const ATTRIBUTE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    Skip,
    Copy,
    /// For what is large and never changed in place: a hard link, or a copy where there can be none.
    Share,
}

/// Calls `visit` on `root` and all below it, directories last. `choose` and `visit` get the path from `root` on.
/// Only `root` itself is followed if it is a link, and it may be missing.
pub fn walk(
    root: &Path,
    choose: &dyn Fn(&Path) -> How,
    visit: &mut dyn FnMut(&Path, &Metadata, How) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending = match root.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        facts => vec![(PathBuf::new(), facts.map_err(|error| context("read", root, error))?, false)],
    };
    while let Some((path, facts, is_listed)) = pending.pop() {
        let how = choose(&path);
        if how == How::Skip {
            continue;
        }
        if is_listed || !facts.is_dir() {
            visit(&path, &facts, how)?;
            continue;
        }
        let dir = root.join(&path);
        pending.push((path.clone(), facts, true));
        for entry in fs::read_dir(&dir).map_err(|error| context("list", &dir, error))? {
            let entry = entry?;
            pending.push((path.join(entry.file_name()), entry.metadata()?, false));
        }
    }
    Ok(())
}

/// `join` would end the path of a file in a slash.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
}

/// Replaces files of the same name in `to`, each as a whole, and leaves the others.
pub fn copy(from: &Path, to: &Path, choose: &dyn Fn(&Path) -> How) -> io::Result<()> {
    let Ok(from) = from.canonicalize() else { return Ok(()) };
    let mut buffer = vec![0; 2 * ATTRIBUTE];
    walk(&from, choose, &mut |path, facts, how| {
        let (source, target) = (below(&from, path), below(to, path));
        let outcome = match facts.is_dir() {
            true => fs::create_dir_all(&target).and_then(|()| imitate(&source, &target, facts, &mut buffer)),
            false => place(&from, &source, &target, facts, how, &mut buffer),
        };
        outcome.map_err(|error| context("copy", &source, context("write", &target, error)))
    })
}

fn place(root: &Path, source: &Path, target: &Path, facts: &Metadata, how: How, buffer: &mut [u8]) -> io::Result<()> {
    if target.symlink_metadata().is_ok_and(|it| (it.dev(), it.ino()) == (facts.dev(), facts.ino())) {
        return Ok(());
    }
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    if how == How::Share && fs::hard_link(source, target).is_ok() {
        return Ok(());
    }
    let staged = target.with_file_name(".coracle-migrate");
    coracle_host::fs::remove(&staged)?;
    if facts.is_symlink() {
        // A relative link out of the tree would lead elsewhere from its new place. Those in images are only text.
        let (text, real) = (fs::read_link(source)?, source.canonicalize().ok());
        let outside = real.filter(|real| how == How::Copy && text.is_relative() && !real.starts_with(root));
        std::os::unix::fs::symlink(outside.unwrap_or(text), &staged)?;
    } else if facts.is_file() {
        fs::copy(source, &staged)?;
    } else {
        rustix::fs::mknodat(CWD, &staged, FileType::from_raw_mode(facts.mode()), Mode::empty(), facts.rdev())?;
    }
    imitate(source, &staged, facts, buffer)?;
    fs::rename(&staged, target)
}

fn imitate(source: &Path, target: &Path, facts: &Metadata, buffer: &mut [u8]) -> io::Result<()> {
    // First, since it clears set-user-ID bits and capabilities.
    std::os::unix::fs::lchown(target, Some(facts.uid()), Some(facts.gid()))?;
    if !facts.is_symlink() {
        fs::set_permissions(target, Permissions::from_mode(facts.mode()))?;
    }
    let (names, value) = buffer.split_at_mut(ATTRIBUTE);
    let length = rustix::fs::llistxattr(source, &mut *names).unwrap_or(0);
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let length = rustix::fs::lgetxattr(source, name, &mut *value)?;
        rustix::fs::lsetxattr(target, name, &value[..length], XattrFlags::empty())?;
    }
    // k3s and Coracle both judge a key by its time.
    let time = Timespec { tv_sec: facts.mtime(), tv_nsec: facts.mtime_nsec() as _ };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Of the file system that has `path`, or will.
pub fn nearest(path: &Path) -> &Path {
    path.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("/"))
}

pub fn free_space(path: &Path) -> io::Result<u64> {
    let facts = rustix::fs::statvfs(nearest(path))?;
    Ok(facts.f_bavail.saturating_mul(facts.f_frsize))
}

/// A hard link cannot cross mounts, even of one file system.
pub fn can_link(from: &Path, to: &Path) -> bool {
    let place = |path: &Path| {
        let real = nearest(path).canonicalize().ok()?;
        let points = coracle_runtime::mount_points().ok()?.into_iter().filter(|point| real.starts_with(point));
        Some((points.max(), real.metadata().ok()?.dev()))
    };
    place(from) == place(to)
}

pub fn sync(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(fs::File::open(dir)?)?)
}

pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(facts) if facts.is_dir() => fs::remove_dir_all(path).map_err(|error| context("remove", path, error)),
        _ => coracle_host::fs::remove(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_faithful_and_can_be_repeated() {
        let dir = tempfile::tempdir().unwrap();
        let [from, to, outside] = ["from", "far/to", "outside"].map(|name| dir.path().join(name));
        for name in ["big/blob", "small", "skipped/file", "../outside"] {
            coracle_host::fs::write_atomic(&from.join(name), name, 0o640).unwrap();
        }
        std::os::unix::fs::symlink("../outside", from.join("link")).unwrap();
        fs::set_permissions(from.join("big"), Permissions::from_mode(0o1750)).unwrap();
        let choose = |path: &Path| match path.iter().next().and_then(|first| first.to_str()) {
            Some("big") => How::Share,
            Some("skipped") => How::Skip,
            _ => How::Copy,
        };
        for _ in 0..2 {
            copy(&from, &to, &choose).unwrap();
            for (name, is_shared) in [("big/blob", true), ("small", false), ("big", false)] {
                let (old, new) = (from.join(name).metadata().unwrap(), to.join(name).metadata().unwrap());
                assert_eq!((old.mode(), old.modified().unwrap()), (new.mode(), new.modified().unwrap()), "{name}");
                assert_eq!(old.ino() == new.ino(), is_shared, "{name}");
            }
            assert_eq!(fs::read(to.join("link")).unwrap(), fs::read(&outside).unwrap());
            assert_eq!(fs::read_dir(&to).unwrap().count(), 3);
        }
    }
}
