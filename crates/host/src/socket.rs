//! Unix sockets at paths of any length.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::fs::{context, parent};

/// The kernel's `sun_path` holds 108 bytes with the final zero.
const LONGEST_PATH: usize = 107;

/// Listens at `path` with mode 0600, non-blocking. A stale socket is replaced; a live one is refused.
pub fn bind_private(path: &Path) -> io::Result<UnixListener> {
    let bind = || {
        if let Ok(present) = path.symlink_metadata() {
            if !present.file_type().is_socket() {
                return Err(io::Error::new(ErrorKind::AlreadyExists, "it exists and is not a socket; move it away"));
            }
            if connect(path).is_ok() {
                return Err(io::Error::new(ErrorKind::AddrInUse, "another process listens there; stop it first"));
            }
            std::fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        through_short_path(path, |short| socket.bind(&SockAddr::unix(short)?))?;
        // Nobody can connect before `listen`, so the mode is in place first.
        std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(1024)?;
        socket.set_nonblocking(true)?;
        Ok(UnixListener::from(socket))
    };
    bind().map_err(|error| context("listen on", path, error))
}

/// Connects to the socket at `path`; the stream is blocking.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    through_short_path(path, |short| UnixStream::connect(short))
}

fn through_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    if path.as_os_str().len() <= LONGEST_PATH {
        return act(path);
    }
    let dir = File::open(parent(path))?;
    act(&Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(path.file_name().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_path_binds_and_only_a_stale_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let deep = dir.path().join("d".repeat(150));
        std::fs::create_dir(&deep).unwrap();
        let path = deep.join("a.sock");
        let listener = bind_private(&path).unwrap();
        connect(&path).unwrap();
        assert_eq!(bind_private(&path).unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        bind_private(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
