//! The entries of a write-ahead log that its database does not have yet.

use std::io;
use std::path::{Path, PathBuf};

use prost::Message;

use crate::log_tail::{CARRY, ENTRY, checksum, record};

/// A write that a power cut tore leaves whole ones of these empty.
const SECTOR: usize = 512;

#[derive(Message)]
struct Entry {
    /// Zero unless it changes the members.
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(uint64, tag = "3")]
    index: u64,
    #[prost(bytes = "vec", tag = "4")]
    data: Vec<u8>,
}

/// raft's `ConfChange`.
#[derive(Message)]
struct MemberChange {
    #[prost(int32, tag = "2")]
    kind: i32,
    #[prost(uint64, tag = "3")]
    member: u64,
    #[prost(bytes = "vec", tag = "4")]
    json: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub enum Logged {
    Request(Vec<u8>),
    /// One that is added, promoted or moved, in etcd's JSON.
    Member(Vec<u8>),
    Removed(u64),
}

impl Entry {
    fn content(self) -> Option<Logged> {
        const REMOVAL: i32 = 1;
        if self.kind == 0 {
            return Some(Logged::Request(self.data));
        }
        let change = MemberChange::decode(&self.data[..]).ok()?;
        Some(if change.kind == REMOVAL { Logged::Removed(change.member) } else { Logged::Member(change.json) })
    }
}

/// A file is named `SEQUENCE-INDEX.wal`, after its first entry.
fn first_index(file: &Path) -> Option<u64> {
    u64::from_str_radix(file.file_name()?.to_str()?.strip_suffix(".wal")?.split_once('-')?.1, 16).ok()
}

/// Each entry after `applied`, whether or not it is noted as committed: a leader would commit them all.
pub fn entries_after(dir: &Path, applied: u64) -> io::Result<Vec<Logged>> {
    let listed = std::fs::read_dir(dir).map_err(|error| coracle_host::fs::context("list", dir, error))?;
    let mut files: Vec<PathBuf> =
        listed.flatten().map(|file| file.path()).filter(|it| first_index(it).is_some()).collect();
    files.sort();
    let damaged = |file: &Path| io::Error::other(format!("etcd's log {} is damaged or incomplete", file.display()));
    let start = files.iter().rposition(|file| first_index(file) <= Some(applied)).ok_or_else(|| damaged(dir))?;
    let mut entries = Vec::new();
    for (number, file) in files.iter().enumerate().skip(start) {
        let log = coracle_host::fs::read(file)?;
        let end = gather(&log, applied, &mut entries).ok_or_else(|| damaged(file))?;
        if log[end..].iter().any(|byte| *byte != 0) && (number + 1 < files.len() || !is_torn(&log, end)) {
            return Err(damaged(file));
        }
    }
    Ok(entries)
}

/// Returns where the sound records end, or `None` if entries are missing.
pub(crate) fn gather(log: &[u8], applied: u64, entries: &mut Vec<Logged>) -> Option<usize> {
    let (mut end, mut sum) = (0, 0);
    while let Some((record, next)) = record(log, end) {
        if record.kind != CARRY && record.sum != checksum(sum, &record.data) {
            break;
        }
        if record.kind == ENTRY {
            let entry = Entry::decode(&record.data[..]).ok()?;
            // A later leader's entry replaces all from its index on.
            let place = usize::try_from(entry.index.saturating_sub(applied.saturating_add(1))).ok()?;
            entries.get(..place)?;
            entries.truncate(place);
            if entry.index > applied {
                entries.push(entry.content()?);
            }
        }
        (end, sum) = (next.min(log.len()), record.sum);
    }
    Some(end)
}

/// Whether the record at `at` was being written when the machine stopped, and so was never acknowledged.
pub(crate) fn is_torn(log: &[u8], at: usize) -> bool {
    let Some(head) = log[at..].first_chunk::<8>() else { return true };
    let end = (at + 8).saturating_add((u64::from_le_bytes(*head) & (u64::MAX >> 8)) as usize);
    let Some(data) = log.get(at + 8..end) else { return end - at < 64 << 20 };
    let (first, rest) = data.split_at(((at + 8).wrapping_neg() % SECTOR).min(data.len()));
    let mut sectors = rest.chunks(SECTOR).chain(Some(first).filter(|first| !first.is_empty()));
    data.is_empty() || sectors.any(|sector| sector.iter().all(|byte| *byte == 0))
}
