//! Makes and removes volumes' directories.
//!
//! A pod may change a volume's content at any moment. So below the storage directory no path is ever resolved: each
//! step opens one name in a directory that is already open, and refuses links and other mounts.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, chmod, fstat, fsync, mkdirat, open, openat, unlinkat};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::place::Place;

/// Subdirectories noted in one reading of a directory.
const BATCH: usize = 256;
/// Bounds the memory that a tree can cost. Beyond it, directories are noted one at a time.
const NOTED: usize = 1 << 16;
const DEEPEST: usize = 1_000_000;

/// An open directory, whatever its mode.
struct Handle {
    fd: OwnedFd,
    mount: u64,
}

const HANDLE: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

impl Handle {
    /// The storage directory is the administrator's, and may be a link or a mount.
    fn root(path: &Path) -> io::Result<Self> {
        Self::of(open(path, HANDLE, Mode::empty())?)
    }

    /// A bind mount has its source's device number, so only the mount's id tells it apart. Unlike `statx`, this
    /// file has it on every kernel.
    fn of(fd: OwnedFd) -> io::Result<Self> {
        let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd())).unwrap_or_default();
        let mount = facts.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        Ok(Self { fd, mount: mount.ok_or_else(|| io::Error::other("cannot read /proc/self/fdinfo"))? })
    }

    fn enter(&self, name: &OsStr) -> io::Result<Self> {
        let entered = match openat(&self.fd, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => Err(io::Error::other(format!("{name:?} is a link or a file")))?,
            opened => Self::of(opened?)?,
        };
        if entered.mount != self.mount { Err(mounted(name)) } else { Ok(entered) }
    }

    fn enter_or_make(&self, name: &OsStr) -> io::Result<Self> {
        match mkdirat(&self.fd, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.sync()?,
            Err(error) => return Err(error.into()),
        }
        self.enter(name)
    }

    /// `fchmod` takes no such descriptor. This name leads to the open directory itself.
    fn set_mode(&self, mode: u32) -> io::Result<()> {
        Ok(chmod(format!("/proc/self/fd/{}", self.fd.as_raw_fd()), Mode::from_raw_mode(mode))?)
    }

    fn readable(&self) -> io::Result<OwnedFd> {
        Ok(openat(&self.fd, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn sync(&self) -> io::Result<()> {
        match fsync(self.readable()?) {
            // Some file systems cannot sync a directory.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn names(&self) -> io::Result<impl Iterator<Item = io::Result<OsString>>> {
        let entries = Dir::new(self.readable()?)?;
        let names = entries.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        Ok(names.filter(|name: &io::Result<OsString>| !name.as_ref().is_ok_and(|name| name == "." || name == "..")))
    }

    fn identity(&self) -> io::Result<(u64, u64)> {
        let facts = fstat(&self.fd)?;
        Ok((facts.st_dev, facts.st_ino))
    }

    /// Removes a name unless it is a directory with something in it, and says whether it is gone.
    fn unlink(&self, name: &OsStr) -> io::Result<bool> {
        let outcome = match unlinkat(&self.fd, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(&self.fd, name, AtFlags::REMOVEDIR),
            outcome => outcome,
        };
        match outcome {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
            Err(Errno::BUSY) => Err(mounted(name)),
            Err(error) => Err(io::Error::other(format!("{name:?}: {}", io::Error::from(error)))),
        }
    }

    /// Removes what needs no descent, and returns up to `most` directories that do. None means that it is empty.
    fn clear(&self, most: usize, stop: &CancellationToken) -> io::Result<Vec<OsString>> {
        if fstat(&self.fd)?.st_mode & 0o700 != 0o700 {
            self.set_mode(0o700)?;
        }
        let mut full = Vec::new();
        for name in self.names()? {
            let name = name?;
            if stop.is_cancelled() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if !self.unlink(&name)? {
                full.push(name);
            }
            if full.len() == most {
                break;
            }
        }
        Ok(full)
    }
}

fn mounted(name: &OsStr) -> io::Error {
    io::Error::other(format!("something is mounted at {name:?}; unmount it"))
}

/// Open to any pod's user, in a storage directory that is closed to the host's users. One with data stays as it is.
pub fn make(place: &Place) -> io::Result<()> {
    let missing = place.root.ancestors().take_while(|directory| !directory.exists()).count();
    std::fs::create_dir_all(&place.root)?;
    place.root.ancestors().skip(1).take(missing).try_for_each(|parent| Handle::root(parent)?.sync())?;
    let root = Handle::root(&place.root)?;
    root.set_mode(0o700)?;
    let volume = place.parents.iter().chain([&place.name]).try_fold(root, |parent, name| parent.enter_or_make(name))?;
    if volume.names()?.next().is_none() {
        volume.set_mode(0o777)?;
    }
    volume.sync()
}

/// `None` if it is not there.
fn parent(root: io::Result<Handle>, place: &Place) -> io::Result<Option<Handle>> {
    match root.and_then(|root| place.parents.iter().try_fold(root, |parent, name| parent.enter(name))) {
        Err(error) if is_absent(&error) => Ok(None),
        parent => parent.map(Some),
    }
}

pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Removes the directory if it is empty. Anything else is not what `make` left.
pub fn discard(place: &Place) -> io::Result<()> {
    let Some(parent) = parent(Handle::root(&place.root), place)? else { return Ok(()) };
    match unlinkat(&parent.fd, &place.name, AtFlags::REMOVEDIR) {
        Ok(()) => parent.sync(),
        Err(Errno::NOENT | Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR | Errno::BUSY | Errno::ROFS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub fn remove(place: &Place, stop: &CancellationToken) -> io::Result<()> {
    let root = Handle::root(&place.root);
    if root.as_ref().is_err_and(is_absent) {
        return Err(io::Error::other(format!(
            "the storage directory {} is missing; mount its disk, or, to give up, set the volume's \
             persistentVolumeReclaimPolicy to Retain",
            place.root.display()
        )));
    }
    let Some(parent) = parent(root, place)? else { return Ok(()) };
    if !parent.unlink(&place.name)? {
        empty(parent.enter(&place.name)?, stop)?;
        if !parent.unlink(&place.name)? {
            return Err(changing());
        }
    }
    parent.sync()
}

/// Removes `name` in `dir` with all that is in it. It follows no link, and fails at a mount.
pub fn remove_tree(dir: &Path, name: &OsStr) -> io::Result<()> {
    remove(&Place { root: dir.into(), parents: Vec::new(), name: name.into() }, &CancellationToken::new())
}

fn changing() -> io::Error {
    io::Error::other("something still writes to it")
}

/// A directory above the one being emptied.
struct Level {
    identity: (u64, u64),
    /// Its subdirectories that are still to be removed. The walk is in the last.
    noted: Vec<OsString>,
}

/// Holds one directory open at any depth. The way up is `..`, which must be the directory that it came from.
fn empty(mut here: Handle, stop: &CancellationToken) -> io::Result<()> {
    let (mut above, mut noted, mut held) = (Vec::<Level>::new(), Vec::new(), 0);
    loop {
        if noted.is_empty() {
            noted = here.clear(if held < NOTED { BATCH } else { 1 }, stop)?;
            held += noted.len();
        }
        if let Some(name) = noted.last() {
            if above.len() == DEEPEST {
                return Err(io::Error::other("it is more than a million directories deep"));
            }
            let below = here.enter(name)?;
            above.push(Level { identity: here.identity()?, noted: std::mem::take(&mut noted) });
            here = below;
            continue;
        }
        let Some(level) = above.pop() else { return Ok(()) };
        (here, noted) = (here.enter(OsStr::new(".."))?, level.noted);
        held -= 1;
        if here.identity()? != level.identity || !here.unlink(&noted.pop().unwrap_or_default())? {
            return Err(changing());
        }
    }
}
