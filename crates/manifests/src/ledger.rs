//! What an Addon remembers of the files that bear its name, on all servers.
//!
//! Servers need no leader and no watch, since they keep to two rules:
//!
//! - Of the copies of one file, the one that changed last is in force. A restart is no change.
//! - A copy prunes only objects that it once had itself.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::object::{Kind, Mark};

const VERSION: u32 = 1;
/// The oldest are forgotten, which prunes less and never more. An object's annotations may have 256 KiB.
const MOST_EDITIONS: usize = 64;
const MOST_MARKS: usize = 14_000;

/// One file on one server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub server: String,
    /// Below the manifests directory.
    pub file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inventory {
    /// As [`Kind`] shows them.
    pub kinds: BTreeSet<String>,
    pub objects: BTreeSet<Mark>,
}

impl Inventory {
    pub(crate) fn add(&mut self, kind: &Kind, mark: Mark) {
        self.kinds.insert(kind.to_string());
        self.objects.insert(mark);
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.kinds.extend(other.kinds.iter().cloned());
        self.objects.extend(&other.objects);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Edition {
    place: Place,
    checksum: String,
    applied: Inventory,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    version: u32,
    /// The one that changed last is last.
    editions: Vec<Edition>,
}

impl Ledger {
    /// Text that is no ledger counts as an empty one.
    pub(crate) fn read(text: &str) -> Result<Self, String> {
        let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        if value["version"].as_u64() > Some(VERSION.into()) {
            return Err("a later release keeps this file's Addon; upgrade this server".to_owned());
        }
        Ok(serde_json::from_value(value).unwrap_or(Self { version: VERSION, editions: Vec::new() }))
    }

    pub(crate) fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.editions.is_empty()
    }

    /// Notes what the file holds now. If that is news, it is in force.
    pub(crate) fn claim(&mut self, place: &Place, checksum: &str) {
        let applied = match self.editions.iter().position(|edition| edition.place == *place) {
            Some(index) if self.editions[index].checksum == checksum => return,
            Some(index) => self.editions.remove(index).applied,
            None => Inventory::default(),
        };
        let marks = |editions: &[Edition]| editions.iter().map(|old| old.applied.objects.len()).sum::<usize>();
        while self.editions.len() >= MOST_EDITIONS || marks(&self.editions) > MOST_MARKS {
            self.editions.remove(0);
        }
        self.editions.push(Edition { place: place.clone(), checksum: checksum.to_owned(), applied });
    }

    /// The server whose different copy is in force.
    pub(crate) fn overruled_by(&self, place: &Place, checksum: &str) -> Option<&str> {
        let last = self.editions.iter().rfind(|edition| edition.place.file == place.file)?;
        (last.checksum != checksum).then_some(&last.place.server)
    }

    /// Whether a file at another path has been applied under this Addon, on any server. It may be gone since.
    pub(crate) fn has_namesake(&self, place: &Place) -> bool {
        self.editions.iter().any(|edition| edition.place.file != place.file)
    }

    pub(crate) fn applied(&self, place: &Place) -> Inventory {
        let own = self.editions.iter().find(|edition| edition.place == *place);
        own.map(|edition| edition.applied.clone()).unwrap_or_default()
    }

    pub(crate) fn change(&mut self, place: &Place, change: impl FnOnce(&mut Inventory)) {
        if let Some(edition) = self.editions.iter_mut().find(|edition| edition.place == *place) {
            change(&mut edition.applied);
        }
    }

    pub(crate) fn forget(&mut self, place: &Place) {
        self.editions.retain(|edition| edition.place != *place);
    }

    pub(crate) fn kinds(&self) -> BTreeSet<&str> {
        self.editions.iter().flat_map(|edition| &edition.applied.kinds).map(String::as_str).collect()
    }
}
