//! The ring of recent events, and which watchers have some waiting.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_etcd_api::Event;
use prost::Message;
use tokio::sync::{Notify, watch};

use super::routes::Routes;
use super::{Page, RESPONSE_BYTES, revision_of};
use crate::change::{Change, KeyRange};

/// A watcher that keeps up needs no older event, and an idle cluster would fill the ring for nothing.
const KEPT_FOR: Duration = Duration::from_secs(60);

pub struct Published {
    at: Instant,
    event: Event,
    pub bytes: usize,
}

impl Published {
    pub fn new(event: Event) -> Self {
        Self { bytes: event.encoded_len() + size_of::<Self>(), event, at: Instant::now() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(u64);

struct Mailbox {
    wake: Arc<Notify>,
    /// For each watch with news, the first revision of it. Every other watch has seen all that concerns it.
    news: BTreeMap<i64, i64>,
}

pub struct Hub {
    revision: watch::Sender<i64>,
    ring: VecDeque<Published>,
    ring_bytes: usize,
    capacity: usize,
    /// The ring holds every event after this revision.
    floor: i64,
    routes: Routes<(StreamId, i64)>,
    mailboxes: HashMap<StreamId, Mailbox>,
    streams_opened: u64,
    watches: usize,
}

impl Hub {
    pub fn new(revision: i64, capacity: usize) -> Self {
        Self {
            revision: watch::Sender::new(revision),
            ring: VecDeque::new(),
            ring_bytes: 0,
            capacity,
            floor: revision,
            routes: Routes::new(),
            mailboxes: HashMap::new(),
            streams_opened: 0,
            watches: 0,
        }
    }

    /// How many bytes of events one commit may bring; `None` if nobody would read them.
    pub fn room(&self) -> Option<usize> {
        (!self.routes.is_empty()).then_some(self.capacity)
    }

    pub fn publish(&mut self, changes: &[&Change], events: Option<Vec<Published>>) {
        let Some(revision) = changes.last().map(|change| change.record.revision()) else { return };
        if let Some(events) = events {
            self.ring_bytes += events.iter().map(|event| event.bytes).sum::<usize>();
            self.ring.extend(events);
            while (self.ring_bytes > self.capacity || self.ring.front().is_some_and(|it| it.at.elapsed() > KEPT_FOR))
                && let Some(oldest) = self.ring.pop_front()
            {
                self.ring_bytes -= oldest.bytes;
                self.floor = revision_of(&oldest.event);
            }
        } else {
            self.ring.clear();
            (self.ring_bytes, self.floor) = (0, revision);
        }
        self.revision.send_replace(revision);
        for change in changes {
            tell(&mut self.mailboxes, self.routes.of(&change.key), change.record.revision());
        }
    }

    /// Moves on without the events between, for which every watcher must look in the database.
    pub fn skip_to(&mut self, revision: i64) {
        let next = self.revision.send_replace(revision) + 1;
        self.ring.clear();
        (self.ring_bytes, self.floor) = (0, revision);
        if next <= revision {
            self.routes.all().for_each(|watchers| tell(&mut self.mailboxes, watchers, next));
        }
    }

    pub fn watches(&self) -> usize {
        self.watches
    }

    pub(super) fn revision(&self) -> i64 {
        *self.revision.borrow()
    }

    pub(super) fn revisions(&self) -> watch::Receiver<i64> {
        self.revision.subscribe()
    }

    pub(super) fn open(&mut self, wake: Arc<Notify>) -> StreamId {
        self.streams_opened += 1;
        let id = StreamId(self.streams_opened);
        self.mailboxes.insert(id, Mailbox { wake, news: BTreeMap::new() });
        id
    }

    pub(super) fn close(&mut self, stream: StreamId) {
        self.mailboxes.remove(&stream);
    }

    pub(super) fn subscribe(&mut self, stream: StreamId, watch: i64, range: &KeyRange) {
        self.watches += 1;
        self.routes.insert(range, (stream, watch));
    }

    pub(super) fn unsubscribe(&mut self, stream: StreamId, watch: i64, range: &KeyRange) {
        self.watches -= 1;
        self.routes.remove(range, (stream, watch));
        if let Some(mailbox) = self.mailboxes.get_mut(&stream) {
            mailbox.news.remove(&watch);
        }
    }

    pub(super) fn take_news(&mut self, stream: StreamId) -> BTreeMap<i64, i64> {
        self.mailboxes.get_mut(&stream).map(|mailbox| std::mem::take(&mut mailbox.news)).unwrap_or_default()
    }

    /// `None` if the ring does not reach back to `from`.
    pub(super) fn page(&self, range: &KeyRange, from: i64, to: i64) -> Option<Page> {
        if from <= self.floor {
            return None;
        }
        let first = self.ring.partition_point(|published| revision_of(&published.event) < from);
        let (mut events, mut size, mut last) = (Vec::new(), 0, 0);
        for Published { event, bytes, .. } in self.ring.range(first..) {
            let revision = revision_of(event);
            if revision > to {
                break;
            }
            if size >= RESPONSE_BYTES && revision > last {
                return Some(Page { events, through: last });
            }
            if event.kv.as_ref().is_some_and(|kv| range.contains(&kv.key)) {
                events.push(event.clone());
                (size, last) = (size + bytes, revision);
            }
        }
        Some(Page { events, through: to })
    }
}

fn tell(mailboxes: &mut HashMap<StreamId, Mailbox>, watchers: &[(StreamId, i64)], revision: i64) {
    for (stream, watch) in watchers {
        let Some(mailbox) = mailboxes.get_mut(stream) else { continue };
        if mailbox.news.is_empty() {
            mailbox.wake.notify_one();
        }
        mailbox.news.entry(*watch).or_insert(revision);
    }
}
