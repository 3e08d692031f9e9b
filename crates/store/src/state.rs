//! What the writer, readers and watchers share. Lock order: `hub`, `state`, `leases`.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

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
    pub fn finish(mut self, summary: Summary, ring_bytes: usize) -> Shared {
        let revision = self.revision.max(summary.compacted).max(1);
        let now = Instant::now();
        for id in self.leases.ids().collect::<Vec<_>>() {
            let ttl = self.leases.get(id).map_or(0, |lease| lease.ttl);
            self.leases.grant(id, ttl, now); // The time spent loading does not count.
        }
        for (key, record) in self.index.scan(&KeyRange::all(), revision) {
            self.leases.reattach(key, 0, record.lease);
        }
        Shared {
            identity: summary.identity,
            state: RwLock::new(State { index: self.index, revision, compacted: summary.compacted }),
            leases: Mutex::new(self.leases),
            hub: Mutex::new(Hub::new(revision, ring_bytes)),
            size_bytes: AtomicU64::new(summary.size_bytes),
            disk_full: AtomicBool::new(false),
        }
    }
}
