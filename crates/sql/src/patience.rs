//! How long a database is waited for.

use std::time::Duration;

use crate::Error;

/// For each address of each host, logging in included.
pub const CONNECT: Duration = Duration::from_secs(3);
/// The database ends the session of a lock holder that says nothing for so long.
pub const SILENT_HOLDER: Duration = Duration::from_secs(5);
/// Outlasts a silent holder.
pub const LOCK: Duration = Duration::from_secs(9);
/// For a small statement, and for each further row of an answer.
pub const ANSWER: Duration = Duration::from_secs(7);
/// For a step of work on whole tables.
pub const SLOW: Duration = Duration::from_secs(30);
/// For a statement that says nothing until it has been through a whole table.
pub const WHOLE_TABLE: Duration = Duration::from_secs(3600);

/// A second more for each MiB.
pub fn for_bytes(bytes: usize) -> Duration {
    ANSWER + Duration::from_micros(bytes as u64)
}

pub async fn within<T, E: Into<Error>>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T, Error> {
    match tokio::time::timeout(limit, work).await {
        Ok(outcome) => outcome.map_err(Into::into),
        Err(_) => Err(Error::Unavailable(format!(
            "the database gave no answer in {:.0} s; check that it runs and can be reached",
            limit.as_secs_f32()
        ))),
    }
}

pub fn lock_is_busy() -> Error {
    Error::Unavailable(format!("another connection held a lock in the database for over {} s", LOCK.as_secs()))
}
