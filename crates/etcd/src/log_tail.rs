//! The end of etcd's write-ahead log.
//!
//! etcd syncs an entry before it is acknowledged, but the note that it is committed only with a later one, and a
//! forced cluster drops what lacks that note. A leader would commit all that it holds, so a survivor's copy does too.
//!
//! A record is a length of 56 bits, a byte that tells the padding to a multiple of eight, and a [`Record`].

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use prost::Message;

pub(crate) const ENTRY: i64 = 2;
const STATE: i64 = 3;
/// Carries the checksum over from the file before.
pub(crate) const CARRY: i64 = 4;

#[derive(Message)]
pub(crate) struct Record {
    #[prost(int64, tag = "1")]
    pub kind: i64,
    /// CRC-32C of the data of all records so far.
    #[prost(uint32, tag = "2")]
    pub sum: u32,
    #[prost(bytes = "vec", tag = "3")]
    pub data: Vec<u8>,
}

#[derive(Message)]
struct Entry {
    #[prost(uint64, tag = "3")]
    index: u64,
}

#[derive(Message)]
struct State {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    vote: u64,
    #[prost(uint64, tag = "3")]
    commit: u64,
}

pub(crate) fn checksum(so_far: u32, data: &[u8]) -> u32 {
    let bit = |sum: u32, _| (sum >> 1) ^ (0x82F6_3B78 * (sum & 1));
    !data.iter().fold(!so_far, |sum, byte| (0..8).fold(sum ^ u32::from(*byte), bit))
}

/// The record at `at`, and where it ends.
pub(crate) fn record(log: &[u8], at: usize) -> Option<(Record, usize)> {
    let (head, rest) = log.get(at..)?.split_first_chunk::<8>()?;
    let length = usize::try_from(u64::from_le_bytes(*head) & (u64::MAX >> 8)).ok().filter(|length| *length > 0)?;
    Some((Record::decode(rest.get(..length)?).ok()?, at + 8 + length + usize::from(head[7] & 7)))
}

/// What to write, and where, for every entry to count as committed. `None` if all do, or if the log ends in damage,
/// which is for etcd to judge.
pub(crate) fn closing(log: &[u8], before: &[u8]) -> Option<(Vec<u8>, usize)> {
    // A file that was just begun has no entry yet.
    let records = std::iter::successors(record(before, 0), |(_, next)| record(before, *next));
    let earlier = records.filter(|(record, _)| record.kind == ENTRY).last();
    let mut last = earlier.and_then(|(record, _)| Entry::decode(&record.data[..]).ok()).map_or(0, |entry| entry.index);
    let (mut end, mut sum, mut state) = (0, 0, None);
    while let Some((record, next)) = record(log, end) {
        if record.kind != CARRY && record.sum != checksum(sum, &record.data) {
            break;
        }
        match record.kind {
            ENTRY => last = Entry::decode(&record.data[..]).ok()?.index,
            STATE => state = State::decode(&record.data[..]).ok(),
            _ => {}
        }
        (end, sum) = (next, record.sum);
    }
    let is_whole = log.get(end..)?.iter().all(|byte| *byte == 0);
    let data = State { commit: last, ..state.filter(|state| is_whole && state.commit < last)? }.encode_to_vec();
    let mut bytes = Record { kind: STATE, sum: checksum(sum, &data), data }.encode_to_vec();
    let (length, padding) = (bytes.len() as u64, bytes.len().wrapping_neg() % 8);
    bytes.resize(bytes.len() + padding, 0);
    let mark = if padding == 0 { 0 } else { (0x80 | padding as u64) << 56 };
    Some(([&(length | mark).to_le_bytes()[..], &bytes].concat(), end))
}

/// Only ever on a copy of the log's directory.
pub(crate) fn commit_all(dir: &Path) -> io::Result<()> {
    let files = std::fs::read_dir(dir)?.flatten().map(|file| file.path());
    let mut files: Vec<_> = files.filter(|path| path.extension().is_some_and(|ending| ending == "wal")).collect();
    files.sort();
    let Some(newest) = files.pop() else { return Ok(()) };
    let before = files.pop().map(|path| coracle_host::fs::read(&path)).transpose()?.unwrap_or_default();
    match closing(&coracle_host::fs::read(&newest)?, &before) {
        Some((bytes, at)) => std::fs::File::options().write(true).open(newest)?.write_all_at(&bytes, at as u64),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(records: &[(i64, Vec<u8>)]) -> Vec<u8> {
        let (mut log, mut sum) = (Vec::new(), 0);
        for (kind, data) in records {
            sum = checksum(sum, data);
            let bytes = Record { kind: *kind, sum, data: data.clone() }.encode_to_vec();
            log.extend((bytes.len() as u64).to_le_bytes().into_iter().chain(bytes));
        }
        log
    }

    #[test]
    fn the_last_entry_is_committed_whichever_file_holds_it() {
        let entry = |index: u64| (ENTRY, Entry { index }.encode_to_vec());
        let state = |commit: u64| (STATE, State { term: 2, vote: 1, commit }.encode_to_vec());
        let committed = |log: &[u8], before: &[u8]| {
            let (added, _) = record(&closing(log, before)?.0, 0)?;
            Some(State::decode(&added.data[..]).unwrap().commit)
        };
        let before = file(&[entry(6), entry(7), state(6)]);
        assert_eq!(committed(&before, &[]), Some(7));
        assert_eq!(committed(&file(&[state(6)]), &before), Some(7));
        assert_eq!(committed(&file(&[state(6), entry(8)]), &before), Some(8));
        assert_eq!(committed(&file(&[state(7)]), &before), None);
    }
}
