//! The one thread that writes.
//!
//! Requests that arrive during a sync share the next one. No reply leaves before its group is durable, not even a
//! refusal, since it may rest on an earlier request of the group. With nothing due, the thread sleeps without a timer.

mod full;
mod publish;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::response_op::Response;
use tokio::sync::oneshot;

use crate::backend::{Batch, News, Writer};
use crate::change::Change;
use crate::compaction::Sweep;
use crate::error::Error;
use crate::eval::{self, Eval};
use crate::metrics::Metrics;
use crate::state::Shared;

const GROUP_REQUESTS: usize = 512;
const GROUP_BYTES: usize = 4 << 20;
const EXPIRIES_PER_GROUP: usize = 128;
/// Each try but the last was spent on catching up with other servers.
const TRIES_TO_LOCK: usize = 20;
/// A database that can be read may still refuse writes, so one that has failed counts for this long.
const FAILED_WRITE_COUNTS: Duration = Duration::from_secs(15);
/// Renewals of leases may have been held up by a wait as long as this.
const LONG_WAIT: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub enum Write {
    Kv(Request),
    Grant { id: i64, ttl: i64 },
    Renew { id: i64 },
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
    /// Replies when all that other servers had committed is visible here.
    CatchUp(Reply<()>),
    /// The database says that another server has committed.
    Wake,
    Stop,
}

pub struct WriterThread {
    shared: Arc<Shared>,
    database: Box<dyn Writer>,
    metrics: Metrics,
    /// Other servers' changes that are in the index, and not yet published.
    foreign: Vec<Change>,
    /// Set by the database, and cleared before each look at it.
    woken: Arc<AtomicBool>,
    sweep: Sweep,
    awaiting_sweep: Vec<Reply<()>>,
    /// After a failure, work that nobody asked for waits until then.
    expire_after: Instant,
    sweep_after: Instant,
    failure: Option<Error>,
    write_failed: Option<Instant>,
    was_full: Option<Instant>,
}

#[derive(Default)]
struct Group {
    writes: Vec<(Write, Option<Reply<Written>>)>,
    readers: Vec<Reply<()>>,
    is_last: bool,
}

impl WriterThread {
    pub fn new(
        shared: Arc<Shared>,
        mut database: Box<dyn Writer>,
        metrics: Metrics,
        jobs: Weak<SyncSender<Job>>,
    ) -> Self {
        let mut sweep = Sweep::default();
        if shared.state.read().compacted > 0 {
            sweep.restart();
        }
        let woken = Arc::new(AtomicBool::new(false));
        let flag = woken.clone();
        database.wake_on_news(Arc::new(move || {
            // A full queue wakes the writer too.
            if !flag.swap(true, SeqCst)
                && let Some(jobs) = jobs.upgrade()
            {
                let _ = jobs.try_send(Job::Wake);
            }
        }));
        Self {
            shared,
            database,
            metrics,
            foreign: Vec::new(),
            woken,
            sweep,
            awaiting_sweep: Vec::new(),
            expire_after: Instant::now(),
            sweep_after: Instant::now(),
            failure: None,
            write_failed: None,
            was_full: None,
        }
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            let Group { writes, readers, is_last } = self.gather(jobs);
            let is_due = self.database.next_refresh().is_some_and(|due| due <= Instant::now());
            let must_look = self.woken.swap(false, SeqCst) || is_due || !readers.is_empty();
            // Taking the lock is a look too.
            let looked = self.write_all(writes).or_else(|| must_look.then(|| self.refresh())).unwrap_or(Ok(()));
            for reply in readers {
                let _ = reply.send(looked.clone());
            }
            if is_last {
                return;
            }
            self.sweep_a_little();
        }
    }

    fn gather(&mut self, jobs: &Receiver<Job>) -> Group {
        let first = match self.next_due() {
            Some(due) => jobs.recv_timeout(due.saturating_duration_since(Instant::now())),
            None => jobs.recv().map_err(RecvTimeoutError::from),
        };
        let mut group = Group { is_last: matches!(first, Err(RecvTimeoutError::Disconnected)), ..Group::default() };
        let mut bytes = 0;
        for job in first.into_iter().chain(jobs.try_iter()) {
            match job {
                // After an outage the queue is full of writes whose callers gave up long ago.
                Job::Write(_, reply) if reply.is_closed() && self.failure.is_some() => {}
                Job::Write(write, reply) => {
                    bytes += if let Write::Kv(request) = &write { request.encoded_len() } else { 0 };
                    group.writes.push((write, Some(reply)));
                }
                Job::Sweep(reply) => {
                    if self.sweep.is_idle() {
                        self.sweep.restart();
                    }
                    self.awaiting_sweep.push(reply);
                }
                Job::CatchUp(reply) => group.readers.push(reply),
                Job::Wake => {}
                Job::Stop => group.is_last = true,
            }
            let is_full = group.writes.len().max(group.readers.len()) >= GROUP_REQUESTS || bytes >= GROUP_BYTES;
            if group.is_last || is_full {
                break;
            }
        }
        group
    }

    fn next_expiry(&self) -> Option<Instant> {
        self.shared.leases.lock().next_deadline().map(|deadline| deadline.max(self.expire_after))
    }

    fn next_due(&self) -> Option<Instant> {
        let sweep = (!self.sweep.is_idle()).then_some(self.sweep_after);
        [self.next_expiry(), sweep, self.database.next_refresh()].into_iter().flatten().min()
    }

    /// Returns how the look at other servers' commits went, if there was one.
    fn write_group(&mut self, mut writes: Vec<(Write, Option<Reply<Written>>)>) -> Option<Result<(), Error>> {
        let expires = self.next_expiry().is_some_and(|due| due <= Instant::now());
        if writes.is_empty() && !expires {
            return None;
        }
        let (mut batch, locked) = (Batch::default(), self.lock());
        if expires && locked.is_ok() {
            // Expiries go first, so that one cannot hit a lease that the group grants under the same id.
            let leases = self.shared.leases.lock();
            let is_renewed =
                |id| writes.iter().any(|(write, _)| matches!(write, Write::Renew { id: own } if *own == id));
            let expired = leases.expired(Instant::now()).filter(|&id| !is_renewed(id)).take(EXPIRIES_PER_GROUP);
            let revocations: Vec<_> = expired.map(|id| (Write::Revoke { id }, None)).collect();
            writes.splice(..0, revocations);
        }
        let committed = locked.clone().and_then(|()| self.commit(&writes, &mut batch));
        if let Err(error) = &committed {
            self.database.rollback();
            eval::undo(&self.shared, &mut batch, 0);
            batch = Batch::default();
            self.report(Some(error));
            self.write_failed = Some(Instant::now());
            if expires {
                self.expire_after = Instant::now() + RETRY_AFTER;
            }
        }
        self.publish(&batch);
        self.measure();
        let outcomes = committed.unwrap_or_else(|error| writes.iter().map(|_| Err(error.clone())).collect());
        for ((_, reply), outcome) in writes.into_iter().zip(outcomes) {
            match reply {
                Some(reply) => drop(reply.send(outcome)),
                None if outcome.is_err() => self.expire_after = Instant::now() + RETRY_AFTER,
                None => {}
            }
        }
        // A database that is full may refuse the lock, and still be read.
        (locked != Err(Error::NoSpace)).then_some(locked)
    }

    fn lock(&mut self) -> Result<(), Error> {
        for _ in 0..TRIES_TO_LOCK {
            let began = Instant::now();
            let news = self.database.begin()?;
            if began.elapsed() > LONG_WAIT {
                self.shared.leases.lock().reprieve(Instant::now());
            }
            let is_locked = matches!(news, News::Commits(_));
            self.take(news);
            if is_locked {
                return Ok(());
            }
            self.publish(&Batch::default());
        }
        Err(Error::TooManyRequests)
    }

    fn refresh(&mut self) -> Result<(), Error> {
        let news = self.database.refresh().inspect_err(|error| self.report(Some(error)))?;
        self.take(news);
        self.publish(&Batch::default());
        self.measure();
        Ok(())
    }

    fn take(&mut self, news: News) {
        match news {
            News::Commits(batch) | News::Unlocked(batch) => self.stage_foreign(batch),
            News::Everything(replay, summary) => {
                self.metrics.reloaded();
                self.replace(*replay, &summary);
            }
        }
        if matches!(self.failure, Some(Error::Unavailable(_))) {
            self.shared.leases.lock().reprieve(Instant::now());
            if self.write_failed.is_none_or(|failed| failed.elapsed() > FAILED_WRITE_COUNTS) {
                self.report(None);
            }
        }
    }

    fn commit(
        &mut self,
        writes: &[(Write, Option<Reply<Written>>)],
        batch: &mut Batch,
    ) -> Result<Vec<Result<Written, Error>>, Error> {
        let committed = self.committed();
        let evaluate =
            |(write, _): &(Write, _)| evaluate(Eval::new(&self.shared, &mut *self.database, batch, committed), write);
        let outcomes = writes.iter().map(evaluate).collect();
        if batch.is_empty() {
            self.database.rollback();
            return Ok(outcomes);
        }
        let began = Instant::now();
        self.database.commit(batch)?;
        self.metrics.committed(writes.len(), began.elapsed());
        // A deletion gets through on a disk that is still too full for anything else.
        if self.failure != Some(Error::NoSpace) || !batch.only_frees() {
            self.report(None);
        }
        Ok(outcomes)
    }

    fn sweep_a_little(&mut self) {
        if self.sweep.is_idle() || Instant::now() < self.sweep_after {
            return;
        }
        // Rows are garbage only in the history that this server knows, so it first checks that this still stands.
        let outcome = self.refresh().and_then(|()| {
            self.sweep.step(&self.shared, &mut *self.database).inspect_err(|error| self.report(Some(error)))
        });
        self.shared.unswept.store(self.sweep.unswept() as u64, Relaxed);
        self.measure();
        if outcome.is_err() {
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
        if failure == Some(&Error::NoSpace) {
            self.was_full = Some(Instant::now());
        }
        failure.inspect(|_| self.metrics.failed());
        self.write_failed = self.write_failed.filter(|_| failure.is_some());
        if self.failure.as_ref() == failure {
            return;
        }
        let trouble = failure.map(|error| match error {
            Error::NoSpace => "the datastore's disk is full; writes fail until space is freed".to_owned(),
            other => other.to_string(),
        });
        match &trouble {
            Some(trouble) => tracing::error!("{trouble}"),
            None => tracing::info!("the datastore can write again"),
        }
        self.shared.trouble.send_replace(trouble);
        self.failure = failure.cloned();
    }
}

fn evaluate(mut eval: Eval<'_>, write: &Write) -> Result<Written, Error> {
    let outcome = match *write {
        Write::Kv(ref request) => eval.request(request).map(Some),
        Write::Grant { id, ttl } => eval.grant(id, ttl).map(|()| None),
        Write::Renew { id } => eval.renew(id).map(|()| None),
        Write::Revoke { id } => eval.revoke(id).map(|()| None),
        Write::Compact { revision } => eval.compact(revision).map(|()| None),
    };
    let revision = eval.revision();
    if outcome.is_err() {
        eval.undo();
    }
    outcome.map(|response| Written { revision, response })
}
