//! Every key and its uncompacted history, in memory, without values.
//!
//! Keys lie in sorted chunks. A chunk knows how many of its keys are live and when it last changed, so a count at
//! any revision looks only inside the chunks that changed since. kube-apiserver asks for one with every page.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::change::{KeyRange, Position, Record};

const CHUNK_KEYS: usize = if cfg!(test) { 4 } else { 256 };

struct Entry {
    key: Box<[u8]>,
    latest: Record,
    /// Oldest first. Most keys have none.
    older: Vec<Record>,
}

impl Entry {
    fn live_at(&self, revision: i64) -> Option<Record> {
        let record = if self.latest.revision() <= revision {
            &self.latest
        } else {
            self.older[..self.older.partition_point(|record| record.revision() <= revision)].last()?
        };
        record.is_live().then_some(*record)
    }

    /// Drops what no read or watch from `revision` on can need. Returns whether anything is left.
    fn prune(&mut self, revision: i64, dropped: &mut Vec<Position>) -> bool {
        let needed = self.live_at(revision);
        let is_garbage = |record: &Record| record.revision() < revision && Some(*record) != needed;
        let garbage = self.older.partition_point(is_garbage);
        if garbage > 0 {
            dropped.extend(self.older.drain(..garbage).map(|record| record.position));
            self.older.shrink_to_fit();
        }
        let gone = is_garbage(&self.latest);
        dropped.extend(gone.then_some(self.latest.position));
        !gone
    }
}

/// Never empty.
struct Chunk {
    entries: Vec<Entry>,
    live: usize,
    /// No record in the chunk is newer.
    newest: i64,
}

impl Chunk {
    fn new(entries: Vec<Entry>) -> Self {
        let live = entries.iter().filter(|entry| entry.latest.is_live()).count();
        let newest = entries.iter().map(|entry| entry.latest.revision()).max().unwrap_or(0);
        Self { entries, live, newest }
    }

    fn find(&self, key: &[u8]) -> Result<usize, usize> {
        self.entries.binary_search_by(|entry| (*entry.key).cmp(key))
    }

    fn before(&self, key: &[u8]) -> usize {
        self.find(key).unwrap_or_else(|gap| gap)
    }
}

#[derive(Default)]
pub struct Index {
    chunks: Vec<Chunk>,
    /// The chunk and the place in it of the last search, as a guess for the next. A write looks for its key three
    /// times, and in a large index each search is mostly cache misses.
    last: [AtomicUsize; 2],
}

impl Index {
    fn chunk_for(&self, key: &[u8]) -> usize {
        self.chunks.partition_point(|chunk| *chunk.entries[0].key <= *key).saturating_sub(1)
    }

    /// The key's chunk, and its place there or the gap where it belongs.
    fn locate(&self, key: &[u8]) -> Option<(usize, Result<usize, usize>)> {
        let [at, place] = self.last.each_ref().map(|last| last.load(Relaxed));
        let key_at = |place: usize| Some(&*self.chunks.get(at)?.entries.get(place)?.key);
        match key_at(place) {
            Some(found) if found == key => return Some((at, Ok(place))),
            Some(next) if key < next && place.checked_sub(1).and_then(key_at).is_some_and(|before| before < key) => {
                return Some((at, Err(place)));
            }
            _ => {}
        }
        let at = self.chunk_for(key);
        let place = self.chunks.get(at)?.find(key);
        self.last[0].store(at, Relaxed);
        self.last[1].store(place.unwrap_or_else(|gap| gap), Relaxed);
        Some((at, place))
    }

    pub fn get(&self, key: &[u8], revision: i64) -> Option<Record> {
        let (at, place) = self.locate(key)?;
        self.chunks[at].entries[place.ok()?].live_at(revision)
    }

    /// Records must arrive in the log's order.
    pub fn push(&mut self, key: &[u8], record: Record) {
        let new_entry = || Entry { key: key.into(), latest: record, older: Vec::new() };
        let Some((at, place)) = self.locate(key) else {
            return self.chunks.push(Chunk::new(vec![new_entry()]));
        };
        let chunk = &mut self.chunks[at];
        match place {
            Ok(found) => {
                let entry = &mut chunk.entries[found];
                chunk.live -= usize::from(entry.latest.is_live());
                if entry.older.is_empty() {
                    entry.older.reserve_exact(1);
                }
                entry.older.push(std::mem::replace(&mut entry.latest, record));
            }
            Err(gap) => {
                // Doubling would leave up to half of the index's memory unused.
                if chunk.entries.len() == chunk.entries.capacity() {
                    chunk.entries.reserve_exact(CHUNK_KEYS / 4);
                }
                chunk.entries.insert(gap, new_entry());
            }
        }
        chunk.live += usize::from(record.is_live());
        chunk.newest = chunk.newest.max(record.revision());
        if chunk.entries.len() >= CHUNK_KEYS {
            let mut lower = std::mem::take(&mut chunk.entries);
            let upper = lower.split_off(CHUNK_KEYS / 2);
            lower.shrink_to_fit();
            *chunk = Chunk::new(lower);
            self.chunks.insert(at + 1, Chunk::new(upper));
        }
    }

    /// Undoes the last `push` of this key.
    pub fn pop(&mut self, key: &[u8]) {
        let at = self.chunk_for(key);
        let Some(chunk) = self.chunks.get_mut(at) else { return };
        let Ok(found) = chunk.find(key) else { return };
        let entry = &mut chunk.entries[found];
        chunk.live -= usize::from(entry.latest.is_live());
        if let Some(record) = entry.older.pop() {
            entry.latest = record;
            chunk.live += usize::from(record.is_live());
        } else {
            chunk.entries.remove(found);
            if chunk.entries.is_empty() {
                self.chunks.remove(at);
            }
        }
    }

    /// Each chunk that the range touches, with the part of it that is inside.
    fn slices<'a>(&'a self, range: &KeyRange) -> impl Iterator<Item = (&'a Chunk, &'a [Entry])> {
        let first = self.chunk_for(&range.start);
        let last = range.end.as_ref().map_or(usize::MAX, |end| self.chunk_for(end));
        (first..self.chunks.len().min(last.saturating_add(1))).map(move |at| {
            let chunk = &self.chunks[at];
            let from = if at == first { chunk.before(&range.start) } else { 0 };
            let to = range.end.as_ref().filter(|_| at == last).map_or(chunk.entries.len(), |end| chunk.before(end));
            (chunk, &chunk.entries[from..to.max(from)])
        })
    }

    pub fn scan<'a>(&'a self, range: &KeyRange, revision: i64) -> impl Iterator<Item = (&'a [u8], Record)> {
        let entries = self.slices(range).flat_map(|(_, entries)| entries);
        entries.filter_map(move |entry| Some((&*entry.key, entry.live_at(revision)?)))
    }

    pub fn count(&self, range: &KeyRange, revision: i64) -> usize {
        let count = |(chunk, entries): (&Chunk, &[Entry])| {
            if entries.len() == chunk.entries.len() && chunk.newest <= revision {
                chunk.live
            } else {
                entries.iter().filter(|entry| entry.live_at(revision).is_some()).count()
            }
        };
        self.slices(range).map(count).sum()
    }

    /// Compacts the chunk that holds `from`, and continues with the next chunk's first key.
    pub fn prune(&mut self, from: &[u8], revision: i64, dropped: &mut Vec<Position>) -> ControlFlow<(), Box<[u8]>> {
        let at = self.chunk_for(from);
        let next = self.chunks.get(at + 1).map(|chunk| chunk.entries[0].key.clone());
        if let Some(chunk) = self.chunks.get_mut(at) {
            chunk.entries.retain_mut(|entry| entry.prune(revision, dropped));
            let left = chunk.entries.len();
            if left == 0 {
                self.chunks.remove(at);
            } else if at > 0 && self.chunks[at - 1].entries.len() + left <= CHUNK_KEYS / 2 {
                let mut merged = std::mem::take(&mut self.chunks[at - 1].entries);
                merged.append(&mut self.chunks.remove(at).entries);
                self.chunks[at - 1] = Chunk::new(merged);
            }
        }
        next.map_or(ControlFlow::Break(()), ControlFlow::Continue)
    }
}
