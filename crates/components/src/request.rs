//! What a caller asks for, and how it hears of progress.

use std::{fmt, path::PathBuf, str::FromStr};

use crate::{Minor, Program};

/// Where a program that is not yet on this machine is fetched from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Auto,
    /// The makers' own releases.
    Releases,
    /// conda-forge and Debian, through `micromamba` and `apt-get`.
    Packages,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a source of programs; use auto, releases or packages")]
pub struct UnknownSource(String);

impl FromStr for Source {
    type Err = UnknownSource;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        match given {
            "auto" => Ok(Self::Auto),
            "releases" => Ok(Self::Releases),
            "packages" => Ok(Self::Packages),
            _ => Err(UnknownSource(given.to_owned())),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Releases => "releases",
            Self::Packages => "packages",
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub programs: Vec<Program>,
    /// Of the Kubernetes programs among them. The default is the newest.
    pub minor: Minor,
    /// Take the programs from here and fetch nothing.
    pub components_dir: Option<PathBuf>,
    pub source: Source,
    /// Searched after the cache, and written to when there is no usable cache.
    pub data_dir: Option<PathBuf>,
    /// Use our own copy of nft even if the host has one.
    pub prefer_bundled: bool,
}

/// Hears of fetches. Nothing is called when every program is already on the machine.
pub trait Progress: Send + Sync {
    /// Work on `item` begins, or begins again. `total` is its size in bytes, if known.
    fn start(&self, item: &str, total: Option<u64>);
    /// `done` bytes of `item` are here in all.
    fn advance(&self, item: &str, done: u64);
    fn finish(&self, item: &str, succeeded: bool);
    /// Something a person should know, such as a discarded download.
    fn note(&self, message: &str);
}

/// Progress that goes to the log only.
pub struct Quiet;

impl Progress for Quiet {
    fn start(&self, item: &str, _total: Option<u64>) {
        tracing::info!("fetching {item}");
    }

    fn advance(&self, _item: &str, _done: u64) {}

    fn finish(&self, _item: &str, _succeeded: bool) {}

    fn note(&self, message: &str) {
        tracing::info!("{message}");
    }
}
