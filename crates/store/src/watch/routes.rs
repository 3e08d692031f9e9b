//! Finds the watchers of a key without looking at the others.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use bytes::Bytes;

use crate::change::KeyRange;

/// The key space, cut wherever a watched range starts or ends. Each piece lists who watches all of it.
pub struct Routes<T> {
    pieces: BTreeMap<Bytes, Vec<T>>,
}

impl<T: Copy + PartialEq> Routes<T> {
    pub fn new() -> Self {
        Self { pieces: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn of(&self, key: &[u8]) -> &[T] {
        self.pieces.range::<[u8], _>((Unbounded, Included(key))).next_back().map_or(&[], |(_, watchers)| watchers)
    }

    /// A watcher may be in several of the lists.
    pub fn all(&self) -> impl Iterator<Item = &[T]> {
        self.pieces.values().map(Vec::as_slice)
    }

    /// The range must not be empty.
    pub fn insert(&mut self, range: &KeyRange, watcher: T) {
        for cut in cuts(range) {
            self.pieces.insert(cut.clone(), self.of(cut).to_vec());
        }
        self.within(range).for_each(|watchers| watchers.push(watcher));
    }

    pub fn remove(&mut self, range: &KeyRange, watcher: T) {
        self.within(range).for_each(|watchers| watchers.retain(|other| *other != watcher));
        for cut in cuts(range) {
            if let Some(watchers) = self.pieces.remove(cut)
                && watchers != self.of(cut)
            {
                self.pieces.insert(cut.clone(), watchers);
            }
        }
    }

    fn within(&mut self, range: &KeyRange) -> impl Iterator<Item = &mut Vec<T>> {
        let bounds = (Included(&range.start), range.end.as_ref().map_or(Unbounded, Excluded));
        self.pieces.range_mut::<Bytes, _>(bounds).map(|(_, watchers)| watchers)
    }
}

fn cuts(range: &KeyRange) -> impl Iterator<Item = &Bytes> {
    std::iter::once(&range.start).chain(&range.end)
}
