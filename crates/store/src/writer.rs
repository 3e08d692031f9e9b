//! The one thread that writes.
//!
//! Requests that arrive during a sync share the next one. No reply leaves before its group is durable, not even a
//! refusal, since it may rest on an earlier request of the group. With nothing due, the thread sleeps without a timer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::response_op::Response;
use tokio::sync::oneshot;

use crate::backend::{Batch, Writer};
use crate::change::Change;
use crate::compaction::Sweep;
use crate::error::Error;
use crate::eval::{self, Eval};
use crate::state::Shared;
use crate::watch::{Published, to_event};

const GROUP_REQUESTS: usize = 512;
const GROUP_BYTES: usize = 4 << 20;
const EXPIRIES_PER_GROUP: usize = 128;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub enum Write {
    Kv(Request),
    Grant { id: i64, ttl: i64 },
    Revoke { id: i64 },
    Compact { revision: i64 },
}

pub struct Written {
    pub revision: i64,
    pub response: Option<Response>,
}

pub type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub enum Job {
    Write(Write, Reply<Written>),
    /// Replies when compacted rows are gone and their space is back.
    Sweep(Reply<()>),
    Stop,
}

pub struct WriterThread {
    shared: Arc<Shared>,
    database: Box<dyn Writer>,
    sweep: Sweep,
    awaiting_sweep: Vec<Reply<()>>,
    /// After a failure, work that nobody asked for waits until then.
    expire_after: Instant,
    sweep_after: Instant,
    failure: Option<Error>,
}

impl WriterThread {
    pub fn new(shared: Arc<Shared>, database: Box<dyn Writer>) -> Self {
        let mut sweep = Sweep::default();
        if shared.state.read().compacted > 0 {
            sweep.restart();
        }
        let now = Instant::now();
        Self { shared, database, sweep, awaiting_sweep: Vec::new(), expire_after: now, sweep_after: now, failure: None }
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        let mut stopping = false;
        while !stopping {
            let first = match self.next_due() {
                Some(due) => jobs.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => jobs.recv().map_err(RecvTimeoutError::from),
            };
            stopping = matches!(first, Err(RecvTimeoutError::Disconnected));
            let mut writes = Vec::new();
            let mut bytes = 0;
            for job in first.into_iter().chain(jobs.try_iter()) {
                match job {
                    Job::Write(write, reply) => {
                        bytes += if let Write::Kv(request) = &write { request.encoded_len() } else { 0 };
                        writes.push((write, Some(reply)));
                    }
                    Job::Sweep(reply) => {
                        if self.sweep.is_idle() {
                            self.sweep.restart();
                        }
                        self.awaiting_sweep.push(reply);
                    }
                    Job::Stop => stopping = true,
                }
                if stopping || writes.len() >= GROUP_REQUESTS || bytes >= GROUP_BYTES {
                    break;
                }
            }
            self.write_group(writes);
            self.sweep_a_little();
        }
    }

    fn next_due(&self) -> Option<Instant> {
        let expiry = self.shared.leases.lock().next_deadline().map(|deadline| deadline.max(self.expire_after));
        expiry.into_iter().chain((!self.sweep.is_idle()).then_some(self.sweep_after)).min()
    }

    fn write_group(&mut self, mut writes: Vec<(Write, Option<Reply<Written>>)>) {
        let now = Instant::now();
        if now >= self.expire_after {
            // Expiries go first, so that one cannot hit a lease that the group grants under the same id.
            let leases = self.shared.leases.lock();
            writes.splice(..0, leases.expired(now).take(EXPIRIES_PER_GROUP).map(|id| (Write::Revoke { id }, None)));
        }
        if writes.is_empty() {
            return;
        }
        let mut batch = Batch::default();
        let outcomes = self.commit(writes.iter().map(|(write, _)| write), &mut batch).unwrap_or_else(|error| {
            self.database.rollback();
            eval::undo(&self.shared, &mut batch, 0);
            self.report(Some(&error));
            writes.iter().map(|_| Err(error.clone())).collect()
        });
        for ((_, reply), outcome) in writes.into_iter().zip(outcomes) {
            match reply {
                Some(reply) => drop(reply.send(outcome)),
                None if outcome.is_err() => self.expire_after = Instant::now() + RETRY_AFTER,
                None => {}
            }
        }
    }

    fn commit<'a>(
        &mut self,
        writes: impl Iterator<Item = &'a Write>,
        batch: &mut Batch,
    ) -> Result<Vec<Result<Written, Error>>, Error> {
        self.database.begin()?;
        let committed = self.shared.state.read().revision;
        let outcomes = writes
            .map(|write| evaluate(Eval::new(&self.shared, &mut *self.database, batch, committed), write))
            .collect();
        if batch.is_empty() {
            self.database.rollback();
            return Ok(outcomes);
        }
        let events = self.events(batch);
        self.database.commit(batch)?;
        self.publish(batch, events);
        self.report(None);
        self.measure();
        Ok(outcomes)
    }

    /// The batch as watch events, unless nobody watches or the ring has no room; watchers then read the database.
    fn events(&mut self, batch: &Batch) -> Option<Vec<Published>> {
        let mut room = self.shared.hub.lock().room()?;
        let event = |change: &Change| {
            let previous = match change.previous {
                Some(record) => {
                    let value = eval::values(&mut *self.database, batch, &[record.position]).ok()?.pop()??;
                    Some((record, value))
                }
                None => None,
            };
            let event = Published::new(to_event(change.key.clone(), change.record, change.value.clone(), previous));
            room = room.checked_sub(event.bytes)?;
            Some(event)
        };
        batch.changes.iter().map(event).collect()
    }

    /// Makes a durable batch visible. The hub stays locked throughout, so no client can see a revision by reading
    /// and not by watching, or the other way round.
    fn publish(&mut self, batch: &Batch, events: Option<Vec<Published>>) {
        let mut hub = self.shared.hub.lock();
        {
            let mut state = self.shared.state.write();
            state.revision = batch.changes.last().map_or(state.revision, |change| change.record.revision());
            state.compacted = batch.compacted.unwrap_or(state.compacted);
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
        hub.publish(&batch.changes, events);
        if batch.compacted.is_some() {
            self.sweep.restart();
        }
    }

    fn sweep_a_little(&mut self) {
        if self.sweep.is_idle() || Instant::now() < self.sweep_after {
            return;
        }
        let outcome = self.sweep.step(&self.shared, &mut *self.database);
        self.measure();
        if let Err(error) = &outcome {
            self.report(Some(error));
            self.sweep_after = Instant::now() + RETRY_AFTER;
        }
        if outcome.is_err() || self.sweep.is_idle() {
            for reply in self.awaiting_sweep.drain(..) {
                let _ = reply.send(outcome.clone());
            }
        }
    }

    fn measure(&mut self) {
        if let Ok(size) = self.database.size_bytes() {
            self.shared.size_bytes.store(size, Relaxed);
        }
    }

    /// Logs when writing starts or stops failing, not each time it does.
    fn report(&mut self, failure: Option<&Error>) {
        self.shared.disk_full.store(failure == Some(&Error::NoSpace), Relaxed);
        if self.failure.as_ref() == failure {
            return;
        }
        match failure {
            Some(Error::NoSpace) => tracing::error!("the datastore's disk is full; writes fail until space is freed"),
            Some(error) => tracing::error!(%error, "the datastore cannot write"),
            None => tracing::info!("the datastore can write again"),
        }
        self.failure = failure.cloned();
    }
}

fn evaluate(mut eval: Eval<'_>, write: &Write) -> Result<Written, Error> {
    let outcome = match *write {
        Write::Kv(ref request) => eval.request(request).map(Some),
        Write::Grant { id, ttl } => eval.grant(id, ttl).map(|()| None),
        Write::Revoke { id } => eval.revoke(id).map(|()| None),
        Write::Compact { revision } => eval.compact(revision).map(|()| None),
    };
    let revision = eval.revision();
    if outcome.is_err() {
        eval.undo();
    }
    outcome.map(|response| Written { revision, response })
}
