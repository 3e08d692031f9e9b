//! Reads a file, and tells whether its writer has finished.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::limits::LARGEST_FILE;

/// Changes whenever the content may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    file: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(about: &Metadata) -> Self {
        Self { file: (about.dev(), about.ino()), size: about.len(), changed: (about.ctime(), about.ctime_nsec()) }
    }
}

impl Stamp {
    /// Whether the file changed in the last `period`, give or take a second.
    pub(crate) fn is_within(self, period: Duration) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
        now.abs_diff(self.changed.0) < period.as_secs()
    }
}

pub(crate) struct Content {
    pub bytes: Vec<u8>,
    /// Nobody has it open for writing, and it is as the stamp says.
    pub is_finished: bool,
}

/// Does not wait for the other end of a pipe.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

pub(crate) fn read(path: &Path, stamp: Stamp) -> io::Result<Content> {
    let (file, mut bytes) = (open(path)?, Vec::new());
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, format!("it is over {} MiB", LARGEST_FILE >> 20));
    if file.metadata()?.len() > LARGEST_FILE as u64 {
        return Err(too_large());
    }
    (&file).take(LARGEST_FILE as u64).read_to_end(&mut bytes)?;
    let is_finished = !has_writer(&file, path) && Stamp::from(&file.metadata()?) == stamp;
    Ok(Content { bytes, is_finished })
}

/// Whether others can change what is there without this kernel's knowledge.
pub(crate) fn is_remote(path: &Path) -> bool {
    /// NFS, CIFS, SMB2, Ceph, 9p and FUSE.
    const REMOTE: [u32; 6] = [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x0102_1997, 0x6573_5546];
    rustix::fs::statfs(path).is_ok_and(|system| REMOTE.contains(&(system.f_type as u32)))
}

/// The kernel grants no read lease on a file that is open for writing. Unlike events, that also tells of a writer
/// that began before this process did.
fn has_writer(file: &File, path: &Path) -> bool {
    const F_SETSIG: libc::c_int = 10;
    let control = |command, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and these commands take a number and touch no memory.
        let outcome = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
        if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // A writer that opens the file during the lease sends a signal. SIGIO would end this process; SIGURG is ignored.
    match control(F_SETSIG, libc::SIGURG).and_then(|()| control(libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(()) => {
            // Closing the file ends the lease too.
            let _ = control(libc::F_SETLEASE, libc::F_UNLCK);
            false
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_remote(path) => true,
        Err(_) => is_written_by_a_process(path),
    }
}

/// For where there are no leases. A descriptor's link has the mode in which it was opened.
pub(crate) fn is_written_by_a_process(path: &Path) -> bool {
    let Ok(real) = path.canonicalize() else { return false };
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    entries(Path::new("/proc")).flat_map(|process| entries(&process.path().join("fd"))).any(|descriptor| {
        descriptor.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
            && fs::read_link(descriptor.path()).is_ok_and(|target| target == real)
    })
}
