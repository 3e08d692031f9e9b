//! Snapshots of any datastore: their format, schedule and places.
//!
//! A snapshot is read through etcd's API, so it is the same whatever holds the data. It is written to a
//! [`Directory`] first, and copied from there to a [`Bucket`].

mod catalog;
mod directory;
mod error;
mod format;
mod keeper;
mod native;
mod s3;
mod save;
mod schedule;

pub use catalog::Entry;
pub use directory::Directory;
pub use error::{Error, Fault};
pub use format::{Header, Keys, Lease, Snapshot};
pub use keeper::Keeper;
pub use native::{StoppedEtcd, etcd_revision, write_etcd_database};
pub use s3::Bucket;
pub use save::{Label, save};
pub use schedule::Schedule;

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}
