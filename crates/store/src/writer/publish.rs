//! Makes durable changes visible, whether this server committed them or another did.

use std::collections::HashMap;
use std::time::Instant;

use bytes::Bytes;

use super::WriterThread;
use crate::backend::{Batch, Summary};
use crate::change::{Change, Position, Record};
use crate::compaction::Sweep;
use crate::state::Replay;
use crate::watch::{Published, to_event};

/// How many changes have their values fetched at once. Past the ring's size no more are fetched.
const CHANGES_PER_FETCH: usize = 128;

impl WriterThread {
    /// Enters other servers' commits where the writer sees them and readers do not yet. Watchers need their values,
    /// and fetching those should wait until the database's lock is free again.
    pub(super) fn stage_foreign(&mut self, mut batch: Batch) {
        for change in &mut batch.changes {
            let index = &mut self.shared.state.write().index;
            change.previous = index.get(&change.key, i64::MAX);
            index.push(&change.key, change.record);
        }
        self.apply_leases(&batch);
        self.foreign.append(&mut batch.changes);
        if batch.compacted.is_some() {
            self.publish(&Batch { compacted: batch.compacted, ..Batch::default() });
        }
    }

    /// The newest revision that is in the database.
    pub(super) fn committed(&self) -> i64 {
        self.foreign.last().map_or_else(|| self.shared.state.read().revision, |change| change.record.revision())
    }

    /// Publishes the staged foreign changes, and then the batch. The hub stays locked meanwhile, so no client can
    /// see a revision by reading and not by watching, or the other way round.
    pub(super) fn publish(&mut self, batch: &Batch) {
        let foreign = std::mem::take(&mut self.foreign);
        if foreign.is_empty() && batch.is_empty() {
            return;
        }
        let changes: Vec<&Change> = foreign.iter().chain(&batch.changes).collect();
        let events = self.events(&changes, batch);
        let mut hub = self.shared.hub.lock();
        {
            let mut state = self.shared.state.write();
            state.revision = changes.last().map_or(state.revision, |change| change.record.revision());
            state.compacted = batch.compacted.unwrap_or(state.compacted);
            self.apply_leases(batch);
        }
        hub.publish(&changes, events);
        if batch.compacted.is_some() {
            self.sweep.restart();
        }
    }

    fn apply_leases(&self, batch: &Batch) {
        let mut leases = self.shared.leases.lock();
        for (&id, &ttl) in &batch.leases {
            match ttl {
                Some(ttl) => leases.grant(id, ttl, Instant::now()),
                None => leases.remove(id),
            }
        }
        for change in &batch.changes {
            leases.reattach(&change.key, change.previous.map_or(0, |record| record.lease), change.record.lease);
        }
    }

    /// The changes as watch events, unless nobody watches, the ring has no room or a value cannot be had; watchers
    /// then read the database.
    fn events(&mut self, changes: &[&Change], own: &Batch) -> Option<Vec<Published>> {
        let mut room = self.shared.hub.lock().room()?;
        let mut events = Vec::with_capacity(changes.len().min(CHANGES_PER_FETCH));
        for changes in changes.chunks(CHANGES_PER_FETCH) {
            let previous: Vec<_> = changes.iter().map(|change| self.before_its_revision(change)).collect();
            let records = previous.iter().flatten().copied().chain(changes.iter().map(|change| change.record));
            let mut wanted: Vec<Position> = records
                .filter(|record| record.is_live() && own.value(record.position).is_none())
                .map(|record| record.position)
                .collect();
            wanted.sort_unstable();
            wanted.dedup();
            let found = if wanted.is_empty() { Vec::new() } else { self.database.values(&wanted).ok()? };
            let fetched: HashMap<Position, Option<Bytes>> = wanted.into_iter().zip(found).collect();
            let value = |position: Position| own.value(position).or_else(|| fetched.get(&position)?.as_ref()).cloned();
            for (Change { key, record, .. }, previous) in changes.iter().zip(&previous) {
                let current = if record.is_live() { value(record.position)? } else { Bytes::new() };
                let previous = match previous {
                    Some(previous) => Some((*previous, value(previous.position)?)),
                    None => None,
                };
                let event = Published::new(to_event(key.clone(), *record, current, previous));
                room = room.checked_sub(event.bytes)?;
                events.push(event);
            }
        }
        Some(events)
    }

    /// As in etcd, an event's previous value is never one from its own revision.
    fn before_its_revision(&self, change: &Change) -> Option<Record> {
        let revision = change.record.revision();
        let earlier = change.previous?.revision() < revision;
        if earlier { change.previous } else { self.shared.state.read().index.get(&change.key, revision - 1) }
    }

    /// Swaps the memory's picture for one that was loaded anew. Watchers go on from the database, if it still has
    /// what they lack.
    pub(super) fn replace(&mut self, replay: Replay, summary: &Summary) {
        self.foreign.clear();
        let (state, leases) = replay.into_state(summary);
        let revision = state.revision;
        let mut hub = self.shared.hub.lock();
        let _outdated = std::mem::replace(&mut *self.shared.state.write(), state);
        *self.shared.leases.lock() = leases;
        hub.skip_to(revision);
        drop(hub);
        // What was garbage before may be live now.
        self.sweep = Sweep::default();
        self.sweep.restart();
    }
}
