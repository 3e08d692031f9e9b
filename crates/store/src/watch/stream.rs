//! One client's watch stream, which carries any number of watches.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coracle_etcd_api::watch_create_request::FilterType;
use coracle_etcd_api::watch_request::RequestUnion;
use coracle_etcd_api::{Event, EventType, WatchCreateRequest, WatchRequest, WatchResponse};
use futures::{Stream, StreamExt};
use prost::Message;
use tokio::sync::{Notify, mpsc, watch};
use tonic::Status;

use super::history::{self, Query};
use super::hub::StreamId;
use super::revision_of;
use crate::change::KeyRange;
use crate::error::Error;
use crate::store::Store;
use crate::validate::MAX_WRITE_BYTES;

const MAX_WATCHES: usize = 100_000;
/// Stands for every watch in a progress notice, and for none in a refusal.
const NO_WATCH: i64 = -1;
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);

type Responses = mpsc::Sender<Result<WatchResponse, Status>>;

struct Watch {
    range: KeyRange,
    start: i64,
    /// The compacted revision when the watch began. As in etcd, an event at it has no previous value.
    compacted: i64,
    skip_puts: bool,
    skip_deletes: bool,
    with_previous: bool,
    fragment: bool,
    wants_progress: bool,
    /// The newest revision that the client has heard of through this watch.
    told: i64,
}

impl Watch {
    fn shape(&self, mut event: Event) -> Option<Event> {
        if !self.with_previous || revision_of(&event) <= self.compacted {
            event.prev_kv = None;
        }
        let skip = if event.r#type() == EventType::Put { self.skip_puts } else { self.skip_deletes };
        (!skip).then_some(event)
    }

    /// A client resumes after the last notice, so one from before the start would move the watch backwards.
    fn has_begun(&self, revision: i64) -> bool {
        self.start <= revision + 1
    }
}

struct Session {
    store: Store,
    id: StreamId,
    responses: Responses,
    watches: BTreeMap<i64, Watch>,
    /// The next revision to read, for each watch that may have events to send.
    behind: BTreeMap<i64, i64>,
    /// Watches that compaction has ended. As in etcd, their IDs stay taken until the client cancels them.
    ended: BTreeSet<i64>,
    next_watch_id: i64,
    progress_requested: bool,
}

/// Runs until the client goes away or sends something unreadable.
pub async fn serve(
    store: Store,
    requests: impl Stream<Item = Result<WatchRequest, Status>>,
    responses: Responses,
) -> Result<(), Status> {
    let wake = Arc::new(Notify::new());
    let (id, revisions) = {
        let mut hub = store.shared().hub.lock();
        (hub.open(wake.clone()), hub.revisions())
    };
    let interval = store.options().progress_interval;
    let (watches, behind, ended) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    let mut session =
        Session { store, id, responses, watches, behind, ended, next_watch_id: 0, progress_requested: false };
    // A client that has finished asking still listens.
    let mut requests = pin!(requests.chain(futures::stream::pending()));
    let mut notice = pin!(notice_due(revisions.clone(), 0, interval));
    let mut notices_wanted = false;
    loop {
        let mut notify = false;
        tokio::select! {
            Some(request) = requests.next() => match request?.request_union {
                Some(RequestUnion::CreateRequest(create)) => {
                    if create.progress_notify && !notices_wanted {
                        notices_wanted = true;
                        notice.set(notice_due(revisions.clone(), 0, interval));
                    }
                    session.store.catch_up_if_possible().await;
                    session.create(create).await?;
                }
                Some(RequestUnion::CancelRequest(cancel)) => session.cancel(cancel.watch_id, 0).await?,
                Some(RequestUnion::ProgressRequest(_)) => {
                    session.store.catch_up_if_possible().await;
                    session.progress_requested = true;
                }
                None => {}
            },
            () = wake.notified() => {}
            () = std::future::ready(()), if !session.behind.is_empty() => {}
            () = &mut notice, if notices_wanted => notify = true,
        }
        let revision = session.deliver().await?;
        session.answer_progress_request(revision).await?;
        if notify {
            notices_wanted = session.send_notices(revision).await?;
            let seen = if session.behind.is_empty() { revision } else { 0 };
            notice.set(notice_due(revisions.clone(), seen, interval));
        }
    }
}

/// Starts no timer until there is something to tell, so an idle store wakes nobody.
async fn notice_due(mut revisions: watch::Receiver<i64>, seen: i64, interval: Duration) {
    let _ = revisions.wait_for(|&revision| revision > seen).await;
    tokio::time::sleep(interval).await;
}

impl Session {
    fn response(&self, watch_id: i64, revision: i64) -> WatchResponse {
        WatchResponse { header: self.store.header(revision), watch_id, ..Default::default() }
    }

    async fn send(&self, response: WatchResponse) -> Result<(), Status> {
        self.responses.send(Ok(response)).await.map_err(|_| Status::cancelled("the client has gone"))
    }

    async fn create(&mut self, request: WatchCreateRequest) -> Result<(), Status> {
        // Copies, since slices of the request would keep the connection's buffer alive.
        let key = Bytes::copy_from_slice(if request.key.is_empty() { &[0] } else { &request.key });
        let range = KeyRange::new(&key, &Bytes::copy_from_slice(&request.range_end));
        if let Some(reason) = self.refusal(&request, &range) {
            let response = self.response(NO_WATCH, self.store.revision());
            return self.send(WatchResponse { created: true, canceled: true, cancel_reason: reason, ..response }).await;
        }
        let id = if request.watch_id == 0 { self.unused_id() } else { request.watch_id };
        let (revision, compacted) = {
            let mut hub = self.store.shared().hub.lock();
            hub.subscribe(self.id, id, &range);
            (hub.revision(), self.store.shared().state.read().compacted)
        };
        let start = if request.start_revision == 0 { revision + 1 } else { request.start_revision };
        let watch = Watch {
            range,
            start,
            compacted,
            skip_puts: request.filters().any(|filter| filter == FilterType::Noput),
            skip_deletes: request.filters().any(|filter| filter == FilterType::Nodelete),
            with_previous: request.prev_kv,
            fragment: request.fragment,
            wants_progress: request.progress_notify,
            told: 0,
        };
        self.watches.insert(id, watch);
        self.send(WatchResponse { created: true, ..self.response(id, revision) }).await?;
        if start < compacted {
            return self.cancel(id, compacted).await;
        }
        if start <= revision {
            self.behind.insert(id, start.max(1));
        }
        Ok(())
    }

    fn refusal(&self, request: &WatchCreateRequest, range: &KeyRange) -> Option<String> {
        if range.is_empty() {
            Some("mvcc: watcher range is empty".into())
        } else if request.watch_id != 0 && self.is_taken(request.watch_id) {
            Some("mvcc: duplicate watch ID provided on the WatchStream".into())
        } else if self.watches.len() + self.ended.len() >= MAX_WATCHES {
            Some(format!("a stream carries at most {MAX_WATCHES} watches"))
        } else {
            None
        }
    }

    fn is_taken(&self, id: i64) -> bool {
        self.watches.contains_key(&id) || self.ended.contains(&id)
    }

    fn unused_id(&mut self) -> i64 {
        loop {
            let id = self.next_watch_id;
            self.next_watch_id += 1;
            if !self.is_taken(id) {
                return id;
            }
        }
    }

    async fn cancel(&mut self, id: i64, compact_revision: i64) -> Result<(), Status> {
        if let Some(watch) = self.watches.remove(&id) {
            self.behind.remove(&id);
            self.store.shared().hub.lock().unsubscribe(self.id, id, &watch.range);
            self.ended.extend((compact_revision != 0).then_some(id));
        } else if !self.ended.remove(&id) {
            return Ok(());
        }
        let revision = if compact_revision == 0 { self.store.revision() } else { 0 };
        self.send(WatchResponse { canceled: true, compact_revision, ..self.response(id, revision) }).await
    }

    /// Sends one page to each watch that is behind. Those no longer behind have had exactly the events up to the
    /// returned revision.
    async fn deliver(&mut self) -> Result<i64, Status> {
        let (revision, news) = {
            let mut hub = self.store.shared().hub.lock();
            (hub.revision(), hub.take_news(self.id))
        };
        for (id, from) in news {
            self.behind.entry(id).or_insert(from);
        }
        for (id, from) in std::mem::take(&mut self.behind) {
            self.deliver_page(id, from, revision).await?;
        }
        Ok(revision)
    }

    async fn deliver_page(&mut self, id: i64, from: i64, to: i64) -> Result<(), Status> {
        let Some(watch) = self.watches.get_mut(&id).filter(|watch| watch.start <= to) else { return Ok(()) };
        let from = from.max(watch.start);
        let recent = self.store.shared().hub.lock().page(&watch.range, from, to);
        let page = match recent {
            Some(page) => Ok(page),
            None => {
                let query = Query { range: watch.range.clone(), from, to, with_previous: watch.with_previous };
                self.store.read(move |shared, reader| history::page(shared, reader, &query)).await
            }
        };
        if matches!(page, Err(Error::Compacted)) {
            let compacted = self.store.shared().state.read().compacted;
            return self.cancel(id, compacted).await;
        }
        if matches!(page, Err(Error::Unavailable(_))) {
            self.behind.insert(id, from);
            tokio::time::sleep(OUTAGE_PAUSE).await;
            return Ok(());
        }
        let page = page?;
        if page.through < to {
            self.behind.insert(id, page.through + 1);
        }
        let events: Vec<_> = page.events.into_iter().filter_map(|event| watch.shape(event)).collect();
        let Some(last) = events.last() else { return Ok(()) };
        watch.told = revision_of(last);
        let mut parts = if watch.fragment { fragments(events) } else { vec![events] }.into_iter();
        while let Some(events) = parts.next() {
            self.send(WatchResponse { events, fragment: parts.len() > 0, ..self.response(id, to) }).await?;
        }
        Ok(())
    }

    async fn answer_progress_request(&mut self, revision: i64) -> Result<(), Status> {
        if !self.progress_requested || !self.behind.is_empty() {
            return Ok(());
        }
        self.progress_requested = false;
        if self.watches.values().all(|watch| watch.has_begun(revision)) {
            return self.send(self.response(NO_WATCH, revision)).await;
        }
        for (&id, _) in self.watches.iter().filter(|(_, watch)| watch.has_begun(revision)) {
            self.send(self.response(id, revision)).await?;
        }
        Ok(())
    }

    /// Returns whether any watch still wants notices.
    async fn send_notices(&mut self, revision: i64) -> Result<bool, Status> {
        let mut due = Vec::new();
        for (&id, watch) in &mut self.watches {
            if watch.wants_progress
                && watch.told < revision
                && watch.has_begun(revision)
                && !self.behind.contains_key(&id)
            {
                watch.told = revision;
                due.push(id);
            }
        }
        for id in due {
            self.send(self.response(id, revision)).await?;
        }
        Ok(self.watches.values().any(|watch| watch.wants_progress))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for (&id, watch) in &self.watches {
            self.store.shared().hub.lock().unsubscribe(self.id, id, &watch.range);
        }
        self.store.shared().hub.lock().close(self.id);
    }
}

fn fragments(events: Vec<Event>) -> Vec<Vec<Event>> {
    let mut parts: Vec<Vec<Event>> = Vec::new();
    let mut size = 0;
    for event in events {
        let bytes = event.encoded_len();
        size += bytes;
        match parts.last_mut() {
            Some(part) if size <= MAX_WRITE_BYTES => part.push(event),
            _ => {
                parts.push(vec![event]);
                size = bytes;
            }
        }
    }
    parts
}
