use std::io;
use std::path::PathBuf;

/// Never holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} {fault}")]
    Unusable { name: String, fault: Fault },
    #[error("cannot read the datastore: {0}")]
    Datastore(String),
    #[error("the datastore was compacted during each of {0} tries to read it; compact it less often")]
    Overtaken(u32),
    #[error("a snapshot can hold at most {0}")]
    TooLarge(&'static str),
    #[error(
        "a snapshot would leave less than {} MiB free in {}; free some space, or keep snapshots elsewhere with \
         --etcd-snapshot-dir",
        reserve >> 20,
        dir.display()
    )]
    NoRoom { dir: PathBuf, reserve: u64 },
    #[error("{0}")]
    Settings(String),
    #[error("{0}")]
    S3(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Why a file is not a snapshot that can be used. It reads after the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("is truncated: its end is missing. Copy it again, or use another snapshot")]
    Truncated,
    #[error("is damaged: {0}. Copy it again, or use another snapshot")]
    Damaged(String),
    #[error("has format {0}, which is newer than this release reads; use the Coracle that wrote it")]
    Newer(u32),
    #[error("is {0}, not a Coracle snapshot; `coracle snapshot list` shows those that can be restored")]
    Other(&'static str),
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

impl Fault {
    pub(crate) fn damaged(reason: impl ToString) -> Self {
        Self::Damaged(reason.to_string())
    }

    pub(crate) fn of(self, name: impl ToString) -> Error {
        Error::Unusable { name: name.to_string(), fault: self }
    }
}
