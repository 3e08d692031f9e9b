//! How far this server has followed the shared log, and whether what the database says next fits that.

use std::collections::BTreeSet;

use bytes::Bytes;
use coracle_sql::{Head, LeaseRow, News, Row, Since};

use super::record_of;
use crate::backend::Batch;
use crate::change::{Change, Position};

/// A server that is further behind loads everything, which holds no lock and needs no more memory.
const MOST_ROWS: i64 = if cfg!(test) { 50 } else { 100_000 };

pub struct Follower {
    head: Head,
    leases: BTreeSet<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Follows,
    /// The rows follow, but a compaction may have removed the trace of a revoked lease.
    LacksLeases,
    /// Rows in between are gone, or too many.
    FarAhead,
    /// The database has lost commits that this server has seen.
    Rewound,
    /// Another database, or this one made anew or restored.
    Foreign,
}

/// The rows that store a batch, and the head that they lead to.
pub struct Prepared {
    pub head: Head,
    pub rows: Vec<Row>,
    pub leases: Vec<LeaseRow>,
}

impl Follower {
    pub fn new(head: Head, leases: BTreeSet<i64>) -> Self {
        Self { head, leases }
    }

    pub fn head(&self) -> Head {
        self.head
    }

    pub fn since(&self) -> Since {
        Since { id: Position::new(self.head.revision + 1, 0).0, commits: self.head.commits, limit: MOST_ROWS }
    }

    pub fn fit(&self, news: &News) -> Fit {
        let (ours, theirs) = (self.head, news.head);
        let sum = news.rows.iter().fold(ours.sum, |sum, row| sum.wrapping_add(row.mark));
        let last = news.rows.last().map_or(ours.revision, |row| Position(row.id).revision());
        let is_whole = (sum, last) == (theirs.sum, theirs.revision)
            && theirs.commits >= ours.commits
            && theirs.compacted >= ours.compacted;
        match is_whole {
            _ if theirs.identity != ours.identity => Fit::Foreign,
            true if theirs.compacted > ours.revision => Fit::LacksLeases,
            true => Fit::Follows,
            false if theirs.compacted > ours.revision => Fit::FarAhead,
            false if news.rows.len() as i64 >= MOST_ROWS => Fit::FarAhead,
            false => Fit::Rewound,
        }
    }

    /// Takes news that fits. With `all_leases` it lists every lease, and one that it lacks was revoked.
    pub fn follow(&mut self, mut news: News, all_leases: bool) -> Batch {
        let mut batch = Batch::default();
        if all_leases {
            let listed: BTreeSet<i64> = news.leases.iter().map(|lease| lease.id).collect();
            batch.leases.extend(self.leases.difference(&listed).map(|&id| (id, None)));
            news.leases.retain(|lease| lease.commits > self.head.commits);
        }
        batch.leases.extend(news.leases.iter().map(|lease| (lease.id, (lease.ttl > 0).then_some(lease.ttl))));
        batch.compacted = (news.head.compacted > self.head.compacted).then_some(news.head.compacted);
        let change = |row: Row| Change { record: record_of(&row), key: row.key, value: Bytes::new(), previous: None };
        batch.changes = news.rows.into_iter().map(change).collect();
        self.advance(news.head, &batch);
        batch
    }

    pub fn prepare(&self, batch: &Batch) -> Prepared {
        let row = |Change { key, record, value, .. }: &Change| Row {
            id: record.position.0,
            key: key.clone(),
            created: record.created,
            version: record.version,
            lease: record.lease,
            mark: fastrand::i64(..),
            value: value.clone(),
        };
        let rows: Vec<Row> = batch.changes.iter().map(row).collect();
        let head = Head {
            identity: self.head.identity,
            commits: self.head.commits + 1,
            revision: batch.changes.last().map_or(self.head.revision, |change| change.record.revision()),
            compacted: batch.compacted.unwrap_or(self.head.compacted),
            sum: rows.iter().fold(self.head.sum, |sum, row| sum.wrapping_add(row.mark)),
        };
        let Head { commits, revision, .. } = head;
        let lease = |(&id, &ttl): (&i64, &Option<i64>)| LeaseRow { id, ttl: ttl.unwrap_or(0), commits, revision };
        Prepared { head, rows, leases: batch.leases.iter().map(lease).collect() }
    }

    pub fn advance(&mut self, head: Head, batch: &Batch) {
        self.head = head;
        for (&id, ttl) in &batch.leases {
            if ttl.is_some() {
                self.leases.insert(id);
            } else {
                self.leases.remove(&id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::change::Record;

    /// Commits one revision of each size, and returns the news for a server that saw none of them.
    fn commit(writer: &mut Follower, sizes: &[usize]) -> News {
        let mut rows = Vec::new();
        for &size in sizes {
            let change = |step| {
                let record = Record::deletion(Position::new(writer.head.revision + 1, step));
                Change { key: Bytes::from_static(b"k"), record, value: Bytes::new(), previous: None }
            };
            let batch = Batch { changes: (0..size).map(change).collect(), ..Batch::default() };
            let prepared = writer.prepare(&batch);
            writer.advance(prepared.head, &batch);
            rows.extend(prepared.rows);
        }
        News { head: writer.head, rows, leases: Vec::new() }
    }

    fn fresh() -> Follower {
        Follower::new(Head { identity: 7, revision: 1, compacted: -1, ..Head::default() }, BTreeSet::new())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_whole_of_the_same_history_follows(sizes in prop::collection::vec(1..4usize, 1..12), hole: usize) {
            let (mut writer, mut follower, mut rival) = (fresh(), fresh(), fresh());
            let news = commit(&mut writer, &sizes);
            let mut holed = news.clone();
            holed.rows.remove(hole % news.rows.len());
            prop_assert_eq!(follower.fit(&holed), Fit::Rewound);
            holed.head.compacted = holed.head.revision;
            prop_assert_eq!(follower.fit(&holed), Fit::FarAhead);

            prop_assert_eq!(follower.fit(&news), Fit::Follows);
            prop_assert_eq!(follower.follow(news, false).changes.len(), sizes.iter().sum::<usize>());
            prop_assert_eq!(follower.fit(&commit(&mut writer, &[1])), Fit::Follows);
            // The same keys at the same revisions, from a database that went back and on again.
            commit(&mut rival, &sizes);
            prop_assert_eq!(follower.fit(&commit(&mut rival, &[1])), Fit::Rewound);
        }
    }

    #[test]
    fn more_news_than_one_look_brings_is_no_loss() {
        let mut news = commit(&mut fresh(), &[1; 60]);
        news.rows.truncate(MOST_ROWS as usize);
        assert_eq!(fresh().fit(&news), Fit::FarAhead);
    }
}
