use std::io;
use std::path::PathBuf;

use tonic::{Code, Status};

/// Why a request failed. Clients match etcd's codes and texts exactly.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("etcdserver: key is not provided")]
    EmptyKey,
    #[error("etcdserver: key not found")]
    KeyNotFound,
    #[error("etcdserver: value is provided")]
    ValueProvided,
    #[error("etcdserver: lease is provided")]
    LeaseProvided,
    #[error("etcdserver: too many operations in txn request")]
    TooManyOperations,
    #[error("etcdserver: duplicate key given in txn request")]
    DuplicateKey,
    #[error("etcdserver: invalid sort option")]
    InvalidSort,
    #[error("etcdserver: mvcc: required revision has been compacted")]
    Compacted,
    #[error("etcdserver: mvcc: required revision is a future revision")]
    FutureRevision,
    #[error("etcdserver: mvcc: database space exceeded")]
    NoSpace,
    #[error("etcdserver: requested lease not found")]
    LeaseNotFound,
    #[error("etcdserver: lease already exists")]
    LeaseExists,
    #[error("etcdserver: too large lease TTL")]
    LeaseTooLong,
    #[error("etcdserver: request is too large")]
    RequestTooLarge,
    #[error("grpc: received message larger than max ({size} vs. {limit})")]
    MessageTooLarge { size: usize, limit: usize },
    #[error("etcdserver: too many requests")]
    TooManyRequests,
    #[error("etcdserver: server stopped")]
    Stopped,
    #[error("the datastore is damaged ({0}); stop the server and run `coracle snapshot restore`")]
    Damaged(String),
    #[error("the datastore's database failed: {0}")]
    Database(String),
    #[error("the datastore cannot use {0}")]
    Unavailable(String),
}

impl Error {
    pub fn missing_value(revision: i64) -> Self {
        Self::Damaged(format!("a value of revision {revision} is missing"))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use Error::*;
        let code = match error {
            EmptyKey | KeyNotFound | ValueProvided | LeaseProvided | TooManyOperations | DuplicateKey | InvalidSort
            | RequestTooLarge => Code::InvalidArgument,
            Compacted | FutureRevision | LeaseTooLong => Code::OutOfRange,
            NoSpace | TooManyRequests | MessageTooLarge { .. } => Code::ResourceExhausted,
            LeaseNotFound => Code::NotFound,
            LeaseExists => Code::FailedPrecondition,
            Stopped | Unavailable(_) => Code::Unavailable,
            Damaged(_) => Code::DataLoss,
            Database(_) => Code::Internal,
        };
        Status::new(code, error.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another process is using the datastore {path}; stop it, or use a different file")]
    InUse { path: PathBuf },
    #[error(
        "the datastore {path} has format {found}, and this release reads only up to format {supported}; \
         run the newer coracle that wrote it"
    )]
    NewerFormat { path: PathBuf, found: i64, supported: i64 },
    #[error(
        "{path} is a kine database from k3s, and is unchanged; take it over with `coracle migrate`, or use another file"
    )]
    Kine { path: PathBuf },
    #[error("{path} is another program's database; it is unchanged. Use a different file")]
    Foreign { path: PathBuf },
    #[error(
        "the datastore {path} is damaged ({reason}); it is unchanged. Bring a backup back with \
         `coracle snapshot restore`, which keeps this file"
    )]
    Damaged { path: PathBuf, reason: String },
    #[error("cannot open the datastore {path}; check its directory's permissions and free space")]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot use the datastore {endpoint}")]
    Database { endpoint: String, source: coracle_sql::Error },
}

impl OpenError {
    /// Whether waiting could help.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Database { source: coracle_sql::Error::Unavailable(_) | coracle_sql::Error::Full(_), .. })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("the datastore stopped serving")]
    Transport(#[from] tonic::transport::Error),
    #[error("the datastore's writer crashed; no acknowledged write is lost, and a restart resumes from the file")]
    WriterCrashed,
}
