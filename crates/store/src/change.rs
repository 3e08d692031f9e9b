//! The vocabulary of the log: changes, their positions, and ranges of keys.

use bytes::Bytes;
use coracle_etcd_api::KeyValue;

const STEP_BITS: u32 = 24;
pub const MAX_CHANGES_PER_REVISION: usize = 1 << STEP_BITS;
pub const MAX_REVISION: i64 = (i64::MAX >> STEP_BITS) - 1;

/// A revision and the step within it, as one number that is also the row's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub i64);

impl Position {
    pub fn new(revision: i64, step: usize) -> Self {
        Self(revision << STEP_BITS | step as i64)
    }

    pub fn revision(self) -> i64 {
        self.0 >> STEP_BITS
    }
}

/// Everything about one change to a key, but the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub position: Position,
    pub created: i64,
    /// Zero marks a deletion.
    pub version: i64,
    pub lease: i64,
}

impl Record {
    pub fn deletion(position: Position) -> Self {
        Self { position, created: 0, version: 0, lease: 0 }
    }

    pub fn is_live(&self) -> bool {
        self.version != 0
    }

    pub fn revision(&self) -> i64 {
        self.position.revision()
    }

    pub fn key_value(&self, key: Bytes, value: Bytes) -> KeyValue {
        let Self { created: create_revision, version, lease, .. } = *self;
        KeyValue { key, create_revision, mod_revision: self.revision(), version, value, lease }
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub key: Bytes,
    pub record: Record,
    pub value: Bytes,
    /// What the change replaced, if the key was live.
    pub previous: Option<Record>,
}

/// The keys from `start` up to, but without, `end`.
#[derive(Clone, Debug)]
pub struct KeyRange {
    pub start: Bytes,
    pub end: Option<Bytes>,
}

impl KeyRange {
    pub fn all() -> Self {
        Self { start: Bytes::new(), end: None }
    }

    /// In etcd's spelling an empty end means one key, and a zero byte means no end.
    pub fn new(key: &Bytes, range_end: &Bytes) -> Self {
        let end = match &range_end[..] {
            [] => Some([key, &[0][..]].concat().into()),
            [0] => None,
            _ => Some(range_end.clone()),
        };
        Self { start: key.clone(), end }
    }

    pub fn is_empty(&self) -> bool {
        !self.contains(&self.start)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start[..] <= *key && self.end.as_ref().is_none_or(|end| *key < end[..])
    }
}
