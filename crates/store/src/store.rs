//! The handle to an open store: it sends writes to the writer's thread and runs reads beside it.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::{Duration, Instant};
use std::{io, thread};

use coracle_etcd_api::ResponseHeader;
use coracle_etcd_api::request_op::Request;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::backend::shared::{Opened, SharedDatabase};
use crate::backend::sqlite::Sqlite;
use crate::backend::{Backend, Batch, Reader};
use crate::endpoint::{Endpoint, Place};
use crate::error::{Error, OpenError};
use crate::eval::Eval;
use crate::metrics::Metrics;
use crate::state::{Replay, Shared, Stats};
use crate::validate;
use crate::writer::{Job, Reply, Write, WriterThread, Written};

const READERS: usize = 4;
const QUEUED_WRITES: usize = 5000;

#[derive(Clone, Debug)]
pub struct Options {
    /// How often a quiet watch that asked for it hears that the revision has moved on.
    pub progress_interval: Duration,
    /// The memory kept for recent events. A watcher that is further behind reads the database.
    pub ring_bytes: usize,
    pub metrics: Metrics,
}

impl Default for Options {
    fn default() -> Self {
        Self { progress_interval: Duration::from_secs(5), ring_bytes: 4 << 20, metrics: Metrics::default() }
    }
}

#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    options: Options,
    jobs: Arc<SyncSender<Job>>,
    is_shared: bool,
    warnings: Vec<String>,
    /// `None` once the store has closed.
    pool: Arc<Mutex<Option<Pool>>>,
    reading: Arc<Semaphore>,
    closing: CancellationToken,
    closed: CancellationToken,
}

struct Pool {
    idle: Vec<Box<dyn Reader>>,
    backend: Arc<dyn Backend>,
}

impl Store {
    pub async fn open(endpoint: &Endpoint) -> Result<Self, OpenError> {
        Self::open_with(endpoint, Options::default()).await
    }

    pub async fn open_with(endpoint: &Endpoint, options: Options) -> Result<Self, OpenError> {
        match endpoint.place() {
            Place::File(path) => {
                let file = path.clone();
                let open = spawn_blocking(move || {
                    let mut replay = Replay::default();
                    let (backend, summary) = Sqlite::open(&file, &mut replay)?;
                    let shared = replay.finish(summary, options.ring_bytes);
                    let started = Self::start(Arc::new(backend), shared, options, Vec::new());
                    started.map_err(|source| OpenError::Io { path: file, source })
                });
                open.await.map_err(|error| OpenError::Io { path: path.clone(), source: error.into() })?
            }
            Place::Database(address) => {
                let failed = |source| OpenError::Database { endpoint: endpoint.to_string(), source };
                let Opened { database, replay, summary, warnings } =
                    SharedDatabase::open(address).await.map_err(failed)?;
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                let shared = replay.finish(summary, options.ring_bytes);
                let started = Self::start(Arc::new(database), shared, options, warnings);
                started.map_err(|error| failed(coracle_sql::Error::Unavailable(error.to_string())))
            }
        }
    }

    pub(crate) fn start(
        backend: Arc<dyn Backend>,
        shared: Shared,
        options: Options,
        warnings: Vec<String>,
    ) -> io::Result<Self> {
        let (shared, is_shared) = (Arc::new(shared), backend.is_shared());
        options.metrics.follow(&shared);
        let (jobs, queue) = mpsc::sync_channel(QUEUED_WRITES);
        let (jobs, database) = (Arc::new(jobs), backend.writer().map_err(io::Error::other)?);
        let writer = WriterThread::new(shared.clone(), database, options.metrics.clone(), Arc::downgrade(&jobs));
        let pool = Arc::new(Mutex::new(Some(Pool { idle: Vec::new(), backend: backend.clone() })));
        let (closing, closed) = (CancellationToken::new(), CancellationToken::new());
        let guards = (closed.clone().drop_guard(), closing.clone().drop_guard());
        thread::Builder::new().name("store-writer".into()).spawn(move || {
            let _guards = guards;
            let _backend = backend; // Holds the file's lock until the last connection has closed.
            let queue = queue;
            writer.run(&queue);
        })?;
        let reading = Arc::new(Semaphore::new(READERS));
        Ok(Self(Arc::new(Inner { shared, options, jobs, is_shared, warnings, pool, reading, closing, closed })))
    }

    /// Finishes the writes already accepted and releases the file. Every clone refuses requests from then on.
    pub async fn close(&self) {
        let inner = &self.0;
        inner.closing.cancel();
        // Readers close first, so that the writer, as the last connection, folds the write-ahead log into the file.
        let readers = inner.reading.acquire_many(READERS as u32).await;
        inner.pool.lock().take();
        inner.reading.close();
        drop(readers);
        let jobs = inner.jobs.clone();
        let _ = spawn_blocking(move || jobs.send(Job::Stop).is_ok()).await;
        inner.closed.cancelled().await;
    }

    pub fn stats(&self) -> Stats {
        self.0.shared.stats()
    }

    /// Why the store cannot write now, or `None` while all is well.
    pub fn trouble(&self) -> watch::Receiver<Option<String>> {
        self.0.shared.trouble.subscribe()
    }

    /// The database's settings under which it could lose an acknowledged write.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn closing(&self) -> &CancellationToken {
        &self.0.closing
    }

    /// The writer's thread has ended, though nobody closed the store.
    pub(crate) fn writer_crashed(&self) -> bool {
        self.0.closed.is_cancelled() && !self.0.reading.is_closed()
    }

    pub(crate) fn revision(&self) -> i64 {
        self.0.shared.state.read().revision
    }

    pub(crate) fn header(&self, revision: i64) -> Option<ResponseHeader> {
        let identity = self.0.shared.identity;
        Some(ResponseHeader { cluster_id: identity, member_id: identity, revision, raft_term: 1 })
    }

    pub(crate) async fn request(&self, request: Request) -> Result<Written, Error> {
        if validate::request(&request)? {
            return self.write(Write::Kv(request)).await;
        }
        let began = Instant::now();
        self.catch_up().await?;
        let read = self.read(move |shared, reader| {
            loop {
                let revision = shared.state.read().revision;
                match Eval::new(shared, reader, &mut Batch::default(), revision).request(&request) {
                    // A compaction overtook the read, which is no fault of the caller's.
                    Err(Error::Compacted) if shared.state.read().compacted > revision => {}
                    outcome => return outcome.map(|response| Written { revision, response: Some(response) }),
                }
            }
        });
        let outcome = read.await;
        self.0.options.metrics.read(began.elapsed());
        outcome
    }

    pub(crate) async fn write(&self, write: Write) -> Result<Written, Error> {
        let began = Instant::now();
        let outcome = self.submit(|reply| Job::Write(write, reply)).await;
        self.0.options.metrics.wrote(began.elapsed());
        outcome
    }

    /// Returns the lease's time to live, or `None` if it is gone.
    pub(crate) async fn renew(&self, id: i64) -> Result<Option<i64>, Error> {
        let leases = &self.0.shared.leases;
        if !self.0.is_shared {
            // The clock is read under the lock, or this could renew a lease that the writer saw expire.
            return Ok(leases.lock().renew(id, Instant::now()));
        }
        // Any server may end a lease, so all must hear of its renewal.
        match self.write(Write::Renew { id }).await {
            Ok(_) | Err(Error::LeaseNotFound) => Ok(leases.lock().get(id).map(|lease| lease.ttl)),
            Err(error) => Err(error),
        }
    }

    /// Afterwards this server knows every write that any server had acknowledged before.
    pub(crate) async fn catch_up(&self) -> Result<(), Error> {
        if self.0.is_shared { self.submit(Job::CatchUp).await } else { Ok(()) }
    }

    /// For calls that should be fresh, and must also work while the database is away.
    pub(crate) async fn catch_up_if_possible(&self) {
        if self.0.shared.trouble.borrow().is_none() {
            let _ = self.catch_up().await;
        }
    }

    pub(crate) async fn sweep(&self) -> Result<(), Error> {
        self.submit(Job::Sweep).await
    }

    async fn submit<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T, Error> {
        let (reply, outcome) = oneshot::channel();
        self.0.jobs.try_send(job(reply)).map_err(|error| match error {
            TrySendError::Full(_) => Error::TooManyRequests,
            TrySendError::Disconnected(_) => Error::Stopped,
        })?;
        outcome.await.map_err(|_| Error::Stopped)?
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Shared, &mut dyn Reader) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let read = Arc::new(read);
        loop {
            let (read, compacted) = (read.clone(), self.0.shared.state.read().compacted);
            let outcome = self.read_once(move |shared, reader| read(shared, reader)).await;
            if !(self.0.is_shared && matches!(outcome, Err(Error::Damaged(_)))) {
                return outcome;
            }
            // A row that is missing may be one that another server has compacted.
            self.catch_up().await?;
            if self.0.shared.state.read().compacted == compacted {
                return outcome;
            }
        }
    }

    async fn read_once<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Shared, &mut dyn Reader) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let permit = self.0.reading.clone().acquire_owned().await.map_err(|_| Error::Stopped)?;
        let (shared, pool) = (self.0.shared.clone(), self.0.pool.clone());
        let task = spawn_blocking(move || {
            let _permit = permit;
            let mut reader = match &mut *pool.lock() {
                Some(pool) => pool.idle.pop().map_or_else(|| pool.backend.reader(), Ok)?,
                None => return Err(Error::Stopped),
            };
            let outcome = read(&shared, &mut *reader);
            if let Some(pool) = &mut *pool.lock() {
                pool.idle.push(reader);
            }
            outcome
        });
        task.await.map_err(|_| Error::Stopped)?
    }
}
