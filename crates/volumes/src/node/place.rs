//! Which directories a node agrees to touch, whatever a volume's path says.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use crate::job::{Job, Step, is_plain};

/// A directory strictly inside a storage directory.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub root: PathBuf,
    pub parents: Vec<OsString>,
    pub name: OsString,
}

impl Place {
    pub fn of(job: &Job, roots: &BTreeSet<PathBuf>) -> Result<Self, &'static str> {
        let path = &job.path;
        if !is_plain(path) || roots.iter().any(|root| root.starts_with(path)) {
            return Err("that is no directory inside a storage directory");
        }
        // Of nested ones, the last is the innermost.
        let inside = |root: &'_ PathBuf| Some((root.clone(), path.strip_prefix(root).ok()?));
        let found = roots.iter().rev().filter(|root| is_plain(root)).find_map(inside);
        let (root, rest) = found.ok_or("it is outside the storage directories")?;
        // No later volume can have this one's name, so not even a job from an old snapshot can reach its data.
        // Without the name, even an empty directory may be another claim's.
        if job.step != Step::Make && !rest.to_string_lossy().contains(&job.volume) {
            return Err("its path lacks the volume's name, so it may hold another volume's data");
        }
        let mut parents: Vec<OsString> = rest.iter().map(OsString::from).collect();
        let name = parents.pop().ok_or("it is a storage directory")?;
        Ok(Self { root, parents, name })
    }
}
