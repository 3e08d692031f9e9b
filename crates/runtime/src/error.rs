use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(transparent)]
    Host(#[from] io::Error),

    /// A file that the user wrote.
    #[error("{}: {reason}", path.display())]
    BadFile { path: PathBuf, reason: String },

    #[error("the path {} is not UTF-8, which containerd and the kubelet need; rename it", .0.display())]
    PathNotText(PathBuf),

    #[error("cannot encode containerd's configuration: {0}")]
    Encode(#[from] toml::ser::Error),

    #[error("--kubelet-arg {name}={value} is not {expected}")]
    KubeletArg { name: &'static str, value: String, expected: &'static str },

    #[error(
        "overlayfs does not work in {} ({cause}); put --data-dir on ext4, XFS or Btrfs, \
         or start with --snapshotter native",
        dir.display()
    )]
    NoOverlay { dir: PathBuf, cause: io::Error },

    #[error("containerd has no runtime named {name} to be its default; {fix}")]
    NoDefaultRuntime { name: String, fix: String },

    #[error(
        "pods still run on the runtime at {}, and would run twice; run `coracle killall` before you change the runtime",
        .0.display()
    )]
    OtherRuntime(PathBuf),

    #[error("{flag} needs the program {program}, which Coracle does not bring; put it on the PATH")]
    NotOnPath { flag: &'static str, program: &'static str },

    #[error("Docker fails at {} ({cause}); start it, or name its socket with --container-runtime-endpoint", socket.display())]
    Docker { socket: PathBuf, cause: String },

    #[error("the container runtime does not answer: {0}")]
    Containerd(String),

    #[error("cannot import the built-in pause image: {0}")]
    PauseImage(String),

    #[error("process {0} of a pod does not end; it may be stuck on a disk or a network file system")]
    Unkillable(i32),
}

pub(crate) fn io_error<E: Into<io::Error>>(action: &'static str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action, path: path.as_ref().to_owned(), cause: cause.into() }
}
