//! What a node remembers beyond what the servers say, whose settings move on and whose datastore may be restored.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use coracle_host::fs::{read_optional, write_atomic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::job::{Job, Jobs};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The storage directories in which it has made volumes.
    pub roots: BTreeSet<PathBuf>,
    /// As [`Jobs::reused`]. A snapshot from before would have these removed, for their first claim.
    reused: BTreeMap<PathBuf, String>,
}

impl Record {
    pub fn read(file: &Path) -> io::Result<Self> {
        let Some(json) = read_optional(file)? else {
            return Ok(Self { version: VERSION, roots: BTreeSet::new(), reused: BTreeMap::new() });
        };
        let record = serde_json::from_slice(&json).ok().filter(|record: &Self| record.version == VERSION);
        record.ok_or_else(|| io::Error::other(format!("{} is damaged or too new; remove it", file.display())))
    }

    pub fn update(file: &Path, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let before = Self::read(file)?;
        let mut record = before.clone();
        change(&mut record);
        if record == before { Ok(()) } else { write_atomic(file, serde_json::to_vec(&record)?, 0o600) }
    }

    pub fn note_reuse(&mut self, work: &Jobs) {
        self.reused.extend(work.reused.clone());
        let is_stored = |path: &Path| self.roots.iter().chain(&work.roots).any(|root| path.starts_with(root));
        self.reused.retain(|path, _| is_stored(path) && path.try_exists().unwrap_or(true));
    }

    /// Whether another claim than the job's has had data in its directory.
    pub fn has_other_claim(&self, job: &Job) -> bool {
        self.reused.iter().any(|(path, claim)| path.starts_with(&job.path) && *claim != job.claim)
    }
}
