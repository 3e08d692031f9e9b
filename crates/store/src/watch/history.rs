//! Events from the database, for a watcher that is behind the ring.

use std::ops::ControlFlow::{Break, Continue};

use bytes::Bytes;
use prost::Message;

use super::{Page, RESPONSE_BYTES, to_event};
use crate::backend::Reader;
use crate::change::{KeyRange, Record};
use crate::error::Error;
use crate::state::Shared;

/// With these, one page holds a reader only briefly.
const SCANNED_ROWS: usize = 10_000;
const MATCHED_ROWS: usize = 1000;
/// Each fetch may cross a network, and each value may be large.
const ROWS_PER_FETCH: usize = 16;

pub(super) struct Query {
    pub range: KeyRange,
    pub from: i64,
    pub to: i64,
    pub with_previous: bool,
}

pub(super) fn page(shared: &Shared, reader: &mut dyn Reader, query: &Query) -> Result<Page, Error> {
    let compacted = || shared.state.read().compacted;
    loop {
        let before = compacted();
        if query.from < before {
            return Err(Error::Compacted);
        }
        let page = read(shared, reader, query, before);
        // A compaction that reached this page meanwhile may have taken rows from under it.
        let after = compacted();
        if after == before || after < query.from {
            return page;
        }
    }
}

fn read(shared: &Shared, reader: &mut dyn Reader, query: &Query, compacted: i64) -> Result<Page, Error> {
    let mut matched = Vec::new();
    let (mut scanned, mut last, mut through) = (0, 0, query.to);
    reader.changes(query.from..=query.to, &mut |key, record| {
        if record.revision() > last && (scanned >= SCANNED_ROWS || matched.len() >= MATCHED_ROWS) {
            through = last;
            return Break(());
        }
        (scanned, last) = (scanned + 1, record.revision());
        if query.range.contains(key) {
            matched.push((Bytes::copy_from_slice(key), record));
        }
        Continue(())
    })?;

    let (mut events, mut size, mut last) = (Vec::new(), 0, 0);
    for matched in matched.chunks(ROWS_PER_FETCH) {
        let previous = |(key, record): &(Bytes, Record)| {
            // A key that one revision deletes and creates again has no previous value.
            let wanted = query.with_previous && record.revision() > compacted && record.version != 1;
            wanted.then(|| shared.state.read().index.get(key, record.revision() - 1)).flatten()
        };
        let previous: Vec<Option<Record>> = matched.iter().map(previous).collect();
        let records = matched.iter().zip(&previous).flat_map(|((_, record), previous)| previous.iter().chain([record]));
        let positions: Vec<_> = records.filter(|record| record.is_live()).map(|record| record.position).collect();
        let mut values = reader.values(&positions)?.into_iter();
        let mut value = |record: Record| values.next().flatten().ok_or_else(|| Error::missing_value(record.revision()));
        for ((key, record), previous) in matched.iter().cloned().zip(previous) {
            if size >= RESPONSE_BYTES && record.revision() > last {
                return Ok(Page { events, through: last });
            }
            last = record.revision();
            let previous = previous.map(|record| value(record).map(|value| (record, value))).transpose()?;
            let event = to_event(key, record, if record.is_live() { value(record)? } else { Bytes::new() }, previous);
            size += event.encoded_len();
            events.push(event);
        }
    }
    Ok(Page { events, through })
}
