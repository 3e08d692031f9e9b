//! Watches as kube-apiserver opens them, and when each event came.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::client::{Answers, Client, PATIENCE, frame};
use crate::objects::{VALUE_BYTES, end_of};
use crate::wire::{WatchCreate, WatchRequest, WatchResponse};

/// An event that has not come after this much silence counts as missed.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Seen {
    /// For each watcher, revisions in rising order.
    events: RefCell<Vec<Vec<(i64, Instant)>>>,
    total: Cell<usize>,
    changed: Notify,
}

pub struct Watchers {
    seen: Rc<Seen>,
    _streams: JoinSet<()>,
}

impl Watchers {
    /// One watcher for each prefix, dealt in turn to one stream for each client.
    pub async fn open(clients: &[Client], prefixes: &[String]) -> Result<Self> {
        let seen = Rc::new(Seen { events: vec![Vec::new(); prefixes.len()].into(), ..Seen::default() });
        let mut streams = JoinSet::new();
        for (first, client) in clients.iter().enumerate().take(prefixes.len()) {
            let start_revision = client.revision().await? + 1;
            let (response, mut sender) = client.open("http://store/etcdserverpb.Watch/Watch").await?;
            let watchers = (first..prefixes.len()).step_by(clients.len());
            for prefix in watchers.clone().map(|watcher| &prefixes[watcher]) {
                let (key, range_end) = (prefix.clone().into(), end_of(prefix));
                let create = WatchCreate { key, range_end, start_revision, progress_notify: true, prev_kv: true };
                sender.send_data(frame(&WatchRequest { create })?, false)?;
            }
            let mut answers = timeout(PATIENCE, Answers::to(response)).await??;
            let mut by_id = HashMap::new();
            for watcher in watchers {
                by_id.insert(timeout(PATIENCE, created(&mut answers)).await??, watcher);
            }
            let seen = seen.clone();
            streams.spawn_local(async move {
                if let Err(error) = follow(answers, &by_id, &seen).await {
                    eprintln!("  a watch stream failed: {error:#}");
                }
                drop(sender);
            });
        }
        Ok(Self { seen, _streams: streams })
    }

    /// Waits until there have been `total` events in all. False if they stop coming.
    pub async fn reach(&self, total: usize) -> bool {
        while self.seen.total.get() < total {
            if timeout(SILENCE, self.seen.changed.notified()).await.is_err() {
                return false;
            }
        }
        true
    }

    pub fn arrival(&self, watcher: usize, revision: i64) -> Option<Instant> {
        let events = &self.seen.events.borrow()[watcher];
        events.binary_search_by_key(&revision, |event| event.0).ok().map(|index| events[index].1)
    }
}

async fn next(answers: &mut Answers) -> Result<WatchResponse> {
    let answer: WatchResponse = answers.next().await?.context("the stream ended")?;
    ensure!(!answer.canceled, "a watch was cancelled: {:?}", answer.cancel_reason);
    Ok(answer)
}

async fn created(answers: &mut Answers) -> Result<i64> {
    loop {
        let answer = next(answers).await?;
        if answer.created {
            return Ok(answer.watch_id);
        }
    }
}

async fn follow(mut answers: Answers, by_id: &HashMap<i64, usize>, seen: &Seen) -> Result<()> {
    loop {
        let answer = next(&mut answers).await?;
        let now = Instant::now();
        for event in &answer.events {
            let watcher = *by_id.get(&answer.watch_id).context("an event for no watch")?;
            let (events, revision) = (&mut seen.events.borrow_mut()[watcher], event.kv.mod_revision);
            let previous = event.prev_kv.as_ref().map_or(0, |kv| kv.value.len());
            ensure!(event.kv.value.len() == VALUE_BYTES, "revision {revision} lacks its value");
            ensure!(
                event.kv.create_revision == revision || previous == VALUE_BYTES,
                "revision {revision} lacks prev_kv"
            );
            ensure!(events.last().is_none_or(|last| last.0 < revision), "revision {revision} is out of order");
            events.push((revision, now));
        }
        seen.total.set(seen.total.get() + answer.events.len());
        seen.changed.notify_one();
    }
}
