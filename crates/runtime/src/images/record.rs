//! Which archives were imported, and which images came out of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::files;

const VERSION: u32 = 1;

/// Changes when a file does, and costs no read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    /// No file has it.
    pub const UNFINISHED: Self = Self { size: u64::MAX, modified: (0, 0) };

    pub fn of(file: &Metadata) -> Self {
        Self { size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Imported {
    stamp: Stamp,
    images: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    archives: BTreeMap<String, Imported>,
    /// Images of archives that are gone or replaced, kept until they have been unpinned.
    released: BTreeSet<String>,
}

impl Default for Record {
    fn default() -> Self {
        Self { version: VERSION, archives: BTreeMap::new(), released: BTreeSet::new() }
    }
}

impl Record {
    /// A record that cannot be understood costs only a second import.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let Some(bytes) = coracle_host::fs::read_optional(path)? else { return Ok(Self::default()) };
        Ok(Self::parse(&bytes).unwrap_or_else(|| {
            tracing::warn!("cannot understand {}; importing every archive again", path.display());
            Self::default()
        }))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|record: &Self| record.version == VERSION)
    }

    pub fn save(&self, path: &Path) -> Result<(), Error> {
        files::write(path, &serde_json::to_vec_pretty(self).map_err(std::io::Error::from)?)
    }

    pub fn is_current(&self, archive: &Path, stamp: Stamp, present: &BTreeSet<String>) -> bool {
        self.archives.get(&key(archive)).is_some_and(|known| known.stamp == stamp && known.images.is_subset(present))
    }

    pub fn images(&self, archive: &Path) -> impl Iterator<Item = &String> {
        self.archives.get(&key(archive)).into_iter().flat_map(|known| &known.images)
    }

    pub fn insert(&mut self, archive: &Path, stamp: Stamp, images: BTreeSet<String>) {
        let replaced = self.archives.insert(key(archive), Imported { stamp, images });
        self.released.extend(replaced.into_iter().flat_map(|old| old.images));
    }

    pub fn keep_only(&mut self, archives: &[PathBuf]) {
        let kept: BTreeSet<_> = archives.iter().map(|archive| key(archive)).collect();
        let removed = self.archives.extract_if(.., |name, _| !kept.contains(name));
        self.released.extend(removed.flat_map(|(_, old)| old.images));
    }

    /// `None` for an image that never came from an archive.
    pub fn should_be_pinned(&self, image: &str) -> Option<bool> {
        let held = self.archives.values().any(|archive| archive.images.contains(image));
        (held || self.released.contains(image)).then_some(held)
    }

    pub fn forget_released(&mut self) {
        self.released.clear();
    }
}

fn key(archive: &Path) -> String {
    archive.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STAMP: Stamp = Stamp { size: 10, modified: (20, 30) };
    const VERSION_1: &str = r#"{"version": 1, "released": [],
        "archives": {"a.tar": {"stamp": {"size": 10, "modified": [20, 30]}, "images": ["x:1"]}}}"#;

    #[test]
    fn an_archive_is_imported_again_only_when_it_changed_or_an_image_is_lost() {
        let record = Record::parse(VERSION_1.as_bytes()).unwrap();
        let (archive, present) = (Path::new("/images/a.tar"), BTreeSet::from(["x:1".to_owned()]));
        assert!(record.is_current(archive, STAMP, &present));
        assert!(!record.is_current(archive, Stamp { modified: (20, 31), ..STAMP }, &present));
        assert!(!record.is_current(archive, STAMP, &BTreeSet::new()));
        assert!(!record.is_current(Path::new("/images/b.tar"), STAMP, &present));
    }

    proptest! {
        #![proptest_config(crate::testing::proptest_config())]

        #[test]
        fn an_image_is_pinned_exactly_while_some_archive_holds_it(
            steps in prop::collection::vec(("[abc]", prop::option::of(prop::collection::btree_set("[xyz]", 1..3))), 0..12)
        ) {
            let mut record = Record::default();
            let mut directory = BTreeMap::new();
            let mut ever = BTreeSet::new();
            for (archive, images) in steps {
                let archive = PathBuf::from(archive);
                if let Some(images) = images {
                    ever.extend(images.clone());
                    record.insert(&archive, STAMP, images.clone());
                    directory.insert(archive, images);
                } else {
                    directory.remove(&archive);
                }
                record.keep_only(&directory.keys().cloned().collect::<Vec<_>>());
            }
            for image in ["x", "y", "z"] {
                let held = directory.values().any(|images| images.contains(image));
                prop_assert_eq!(record.should_be_pinned(image), ever.contains(image).then_some(held));
            }
        }
    }
}
