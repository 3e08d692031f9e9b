//! What the writer, readers and watchers share. Lock order: `hub`, `state`, `leases`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::backend::{Loader, Summary};
use crate::change::{KeyRange, Record};
use crate::index::Index;
use crate::lease::Leases;
use crate::watch::Hub;

pub struct State {
    /// Also holds the writer's uncommitted records. They lie above `revision`, where no reader looks.
    pub index: Index,
    pub revision: i64,
    /// As in etcd, -1 until the first compaction.
    pub compacted: i64,
}

pub struct Shared {
    pub identity: u64,
    pub state: RwLock<State>,
    pub leases: Mutex<Leases>,
    pub hub: Mutex<Hub>,
    pub size_bytes: AtomicU64,
    pub disk_full: AtomicBool,
    pub unswept: AtomicU64,
    /// Why the store cannot write now.
    pub trouble: watch::Sender<Option<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    pub revision: i64,
    /// Zero until the first compaction.
    pub compacted: i64,
    pub size_bytes: u64,
    pub keys: u64,
    /// Revisions since the last compaction.
    pub uncompacted: u64,
    /// Rows that are compacted and not yet removed.
    pub unswept: u64,
}

impl Shared {
    pub fn stats(&self) -> Stats {
        let state = self.state.read();
        Stats {
            revision: state.revision,
            compacted: state.compacted.max(0),
            size_bytes: self.size_bytes.load(Relaxed),
            keys: state.index.count(&KeyRange::all(), state.revision) as u64,
            uncompacted: state.revision.abs_diff(state.compacted.max(1)),
            unswept: self.unswept.load(Relaxed),
        }
    }
}

/// Builds the memory's picture from the database's rows.
#[derive(Default)]
pub struct Replay {
    index: Index,
    leases: Leases,
    revision: i64,
}

impl Loader for Replay {
    fn lease(&mut self, id: i64, ttl: i64) {
        self.leases.grant(id, ttl, Instant::now());
    }

    fn change(&mut self, key: &[u8], record: Record) {
        self.index.push(key, record);
        self.revision = record.revision();
    }
}

impl Replay {
    pub fn into_state(mut self, summary: &Summary) -> (State, Leases) {
        let revision = self.revision.max(summary.compacted).max(1);
        let now = Instant::now();
        for id in self.leases.ids().collect::<Vec<_>>() {
            let ttl = self.leases.get(id).map_or(0, |lease| lease.ttl);
            self.leases.grant(id, ttl, now); // The time spent loading does not count.
        }
        for (key, record) in self.index.scan(&KeyRange::all(), revision) {
            self.leases.reattach(key, 0, record.lease);
        }
        (State { index: self.index, revision, compacted: summary.compacted }, self.leases)
    }

    pub fn finish(self, summary: Summary, ring_bytes: usize) -> Shared {
        let (state, leases) = self.into_state(&summary);
        Shared {
            identity: summary.identity,
            hub: Mutex::new(Hub::new(state.revision, ring_bytes)),
            state: RwLock::new(state),
            leases: Mutex::new(leases),
            unswept: AtomicU64::new(0),
            trouble: watch::Sender::new(None),
            size_bytes: AtomicU64::new(summary.size_bytes),
            disk_full: AtomicBool::new(false),
        }
    }
}
