//! What snapshots are called, and which of them are old.

use jiff::Timestamp;

use crate::Header;
use crate::schedule::CORRECTION;

/// k3s's own snapshots have no such ending, and may lie in the same place.
pub(crate) const ENDING: &str = ".snapshot";

/// A snapshot in a directory or a bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub file_name: String,
    /// A path, or `s3://BUCKET/KEY`.
    pub location: String,
    pub size: u64,
    pub header: Header,
}

pub(crate) fn stem(name: &str, node: &str) -> String {
    // A node's name can be as long as a whole file name. The header has all of it.
    format!("{name}-{}-", &node[..node.floor_char_boundary(120)])
}

pub(crate) fn file_name(header: &Header, second: i64) -> String {
    format!("{}{second}{ENDING}", stem(&header.name, &header.node))
}

impl Entry {
    /// One that a person has renamed is theirs.
    pub(crate) fn is_of(&self, name: &str, node: &str) -> bool {
        let second = self.file_name.strip_prefix(&stem(name, node)).and_then(|rest| rest.strip_suffix(ENDING));
        self.header.name == name && self.header.node == node && second.is_some_and(|text| text.parse::<u64>().is_ok())
    }
}

/// Those of one name and node, newest first. One that is dated well after `now` is from before the clock was set back.
pub(crate) fn series(mut entries: Vec<Entry>, name: &str, node: &str, now: Timestamp) -> Vec<Entry> {
    entries.retain(|entry| entry.is_of(name, node));
    entries.sort_by_key(|entry| {
        std::cmp::Reverse((entry.header.time.duration_since(now) <= CORRECTION, entry.header.time))
    });
    entries
}

/// What of a series is beyond the retention. Zero keeps all.
pub(crate) fn surplus(series: &[Entry], keep: u32) -> &[Entry] {
    series.get(keep as usize..).filter(|_| keep > 0).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str, node: &str, second: i64) -> Entry {
        let (time, (coracle, kubernetes)) = (Timestamp::from_second(second).unwrap(), Default::default());
        let header = Header { name: name.into(), node: node.into(), time, revision: 1, coracle, kubernetes };
        Entry { file_name: file_name(&header, second), location: String::new(), size: 0, header }
    }

    fn doomed(entries: &[Entry], keep: u32, now: i64) -> Vec<i64> {
        let series = series(entries.to_vec(), "a-b", "c", Timestamp::from_second(now).unwrap());
        surplus(&series, keep).iter().map(|entry| entry.header.time.as_second()).collect()
    }

    #[test]
    fn only_old_snapshots_of_the_same_name_and_node_are_surplus() {
        let renamed = Entry { file_name: "a-b-c-keep.snapshot".into(), ..entry("a-b", "c", 3) };
        let mut entries = vec![entry("a", "b-c", 1), entry("a-b", "d", 2), renamed];
        entries.extend([20, 10, 40, 30].map(|second| entry("a-b", "c", second)));
        assert_eq!(doomed(&entries, 2, 40), [20, 10]);
        assert!(doomed(&entries, 0, 40).is_empty() && doomed(&entries, 9, 40).is_empty());
    }

    #[test]
    fn snapshots_from_a_clock_that_ran_ahead_do_not_push_out_new_ones() {
        assert_eq!(doomed(&[900, 901, 10, 20].map(|second| entry("a-b", "c", second)), 3, 20), [900]);
    }
}
