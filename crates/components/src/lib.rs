//! Finds, fetches, verifies and caches the upstream programs.

pub mod bundle;
mod cache;
mod checksum;
mod choice;
mod components;
mod directory;
mod download;
mod error;
mod machine;
mod minor;
mod nft;
mod packages;
mod pins;
mod probe;
mod program;
mod releases;
mod request;
mod resolve;
pub mod skew;
#[cfg(test)]
mod tests;

pub use choice::{Choice, Offer, Record, UNRECORDED};
pub use components::Components;
pub use directory::minors_in;
pub use error::Error;
pub use minor::{Minor, NotAVersion};
pub use pins::{KUBERNETES_VERSION, pinned_versions};
pub use program::Program;
pub use request::{Progress, Quiet, Request, Source, UnknownSource};
pub use resolve::resolve;

/// Runs hashing and unpacking off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}

fn reported(progress: &dyn Progress, item: &str, outcome: Result<(), Error>) -> Result<(), Error> {
    progress.finish(item, outcome.is_ok());
    outcome
}
