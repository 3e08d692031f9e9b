//! Delivers committed changes to watchers.
//!
//! The writer appends each commit to a shared ring and marks the watchers that it concerns. Each reads at its own
//! pace, and one that falls off the ring's end catches up from the database, so a slow client never delays a write.
//!
//! kube-apiserver relies on two promises:
//!
//! - A watcher gets each matching change once, in order, or is told that it was compacted. A revision is never split.
//! - Progress at revision N follows every event up to N, and precedes every later one.

mod history;
mod hub;
mod routes;
mod stream;

use bytes::Bytes;
use coracle_etcd_api::{Event, EventType};

pub use self::hub::{Hub, Published};
pub use self::stream::serve;
use crate::change::Record;

/// A response ends with the revision that takes it past this size. A stream that has stalled holds about three.
const RESPONSE_BYTES: usize = 256 << 10;

/// The matching events of every revision from the one asked for up to `through`.
struct Page {
    events: Vec<Event>,
    through: i64,
}

pub fn to_event(key: Bytes, record: Record, value: Bytes, previous: Option<(Record, Bytes)>) -> Event {
    let kind = if record.is_live() { EventType::Put } else { EventType::Delete };
    let prev_kv = previous.map(|(record, value)| record.key_value(key.clone(), value));
    Event { r#type: kind.into(), kv: Some(record.key_value(key, value)), prev_kv }
}

fn revision_of(event: &Event) -> i64 {
    event.kv.as_ref().map_or(0, |kv| kv.mod_revision)
}
