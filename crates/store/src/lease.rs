//! The committed leases. Deadlines are not stored: as in etcd, a restart gives every lease its whole time again,
//! so neither downtime nor a wrong clock expires one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub const MIN_TTL: i64 = 2;
pub const MAX_TTL: i64 = 9_000_000_000;
const REPRIEVE_SECONDS: i64 = 10;

pub struct Lease {
    pub ttl: i64,
    pub deadline: Instant,
    pub keys: BTreeSet<Bytes>,
}

#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<i64, Lease>,
    by_deadline: BTreeSet<(Instant, i64)>,
}

fn deadline(now: Instant, ttl: i64) -> Instant {
    now + Duration::from_secs(ttl.clamp(0, MAX_TTL).unsigned_abs())
}

impl Leases {
    pub fn get(&self, id: i64) -> Option<&Lease> {
        self.by_id.get(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = i64> {
        self.by_deadline.iter().map(|&(_, id)| id)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// A lease that exists keeps its keys.
    pub fn grant(&mut self, id: i64, ttl: i64, now: Instant) {
        let deadline = deadline(now, ttl);
        let lease = self.by_id.entry(id).or_insert(Lease { ttl, deadline, keys: BTreeSet::new() });
        self.by_deadline.remove(&(lease.deadline, id));
        (lease.ttl, lease.deadline) = (ttl, deadline);
        self.by_deadline.insert((deadline, id));
    }

    /// After a time in which nobody could renew a lease, gives its holder the chance to.
    pub fn reprieve(&mut self, now: Instant) {
        for (id, lease) in &mut self.by_id {
            self.by_deadline.remove(&(lease.deadline, *id));
            lease.deadline = lease.deadline.max(deadline(now, lease.ttl.min(REPRIEVE_SECONDS)));
            self.by_deadline.insert((lease.deadline, *id));
        }
    }

    pub fn remove(&mut self, id: i64) {
        if let Some(lease) = self.by_id.remove(&id) {
            self.by_deadline.remove(&(lease.deadline, id));
        }
    }

    /// A lease past its deadline stays expired, since the writer may already be deleting its keys.
    pub fn renew(&mut self, id: i64, now: Instant) -> Option<i64> {
        let lease = self.by_id.get_mut(&id).filter(|lease| lease.deadline > now)?;
        self.by_deadline.remove(&(lease.deadline, id));
        lease.deadline = deadline(now, lease.ttl);
        self.by_deadline.insert((lease.deadline, id));
        Some(lease.ttl)
    }

    /// Moves a key between leases. Zero is no lease.
    pub fn reattach(&mut self, key: &[u8], from: i64, to: i64) {
        if let Some(lease) = self.by_id.get_mut(&from) {
            lease.keys.remove(key);
        }
        if let Some(lease) = self.by_id.get_mut(&to) {
            lease.keys.insert(Bytes::copy_from_slice(key));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.by_deadline.first().map(|&(deadline, _)| deadline)
    }

    pub fn expired(&self, now: Instant) -> impl Iterator<Item = i64> {
        self.by_deadline.range(..=(now, i64::MAX)).map(|&(_, id)| id)
    }
}
