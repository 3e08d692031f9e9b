//! What servers and nodes say to one another.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Step {
    Make,
    /// Undoes `Make` for a volume that no claim ever had. It removes no data.
    Discard,
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Job {
    pub volume: String,
    pub uid: String,
    /// The uid of the claim that it is or was for.
    pub claim: String,
    pub step: Step,
    pub path: PathBuf,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Jobs {
    /// The node's storage directories.
    pub roots: Vec<PathBuf>,
    pub jobs: Vec<Job>,
    /// Directories that an administrator has given to another claim than their first, with its uid.
    pub reused: BTreeMap<PathBuf, String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Progress {
    /// The node touches nothing unless this is accepted.
    Ready,
    Done,
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub job: Job,
    pub progress: Progress,
}

/// Absolute, below `/`, and without `..`.
pub(crate) fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.parent().is_some() && path.components().all(|part| part != Component::ParentDir)
}
