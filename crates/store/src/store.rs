//! The handle to an open store: it sends writes to the writer's thread and runs reads beside it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::Duration;
use std::{io, thread};

use coracle_etcd_api::ResponseHeader;
use coracle_etcd_api::request_op::Request;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::backend::sqlite::Sqlite;
use crate::backend::{Backend, Batch, Reader};
use crate::change::KeyRange;
use crate::endpoint::Endpoint;
use crate::error::{Error, OpenError};
use crate::eval::Eval;
use crate::state::{Replay, Shared};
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
}

impl Default for Options {
    fn default() -> Self {
        Self { progress_interval: Duration::from_secs(5), ring_bytes: 4 << 20 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    pub revision: i64,
    /// Zero until the first compaction.
    pub compacted: i64,
    pub size_bytes: u64,
    pub keys: u64,
}

#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    options: Options,
    jobs: SyncSender<Job>,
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
        let path = endpoint.path().to_owned();
        let open = spawn_blocking(move || {
            let mut replay = Replay::default();
            let (backend, summary) = Sqlite::open(&path, &mut replay)?;
            let shared = replay.finish(summary, options.ring_bytes);
            Self::start(Arc::new(backend), shared, options).map_err(|source| OpenError::Io { path, source })
        });
        open.await.map_err(|error| OpenError::Io { path: endpoint.path().into(), source: error.into() })?
    }

    pub(crate) fn start(backend: Arc<dyn Backend>, shared: Shared, options: Options) -> io::Result<Self> {
        let shared = Arc::new(shared);
        let writer = WriterThread::new(shared.clone(), backend.writer().map_err(io::Error::other)?);
        let (jobs, queue) = mpsc::sync_channel(QUEUED_WRITES);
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
        Ok(Self(Arc::new(Inner { shared, options, jobs, pool, reading, closing, closed })))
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
        let state = self.0.shared.state.read();
        Stats {
            revision: state.revision,
            compacted: state.compacted.max(0),
            size_bytes: self.0.shared.size_bytes.load(Relaxed),
            keys: state.index.count(&KeyRange::all(), state.revision) as u64,
        }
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
        self.read(move |shared, reader| {
            loop {
                let revision = shared.state.read().revision;
                match Eval::new(shared, reader, &mut Batch::default(), revision).request(&request) {
                    // A compaction overtook the read, which is no fault of the caller's.
                    Err(Error::Compacted) if shared.state.read().compacted > revision => {}
                    outcome => return outcome.map(|response| Written { revision, response: Some(response) }),
                }
            }
        })
        .await
    }

    pub(crate) async fn write(&self, write: Write) -> Result<Written, Error> {
        self.submit(|reply| Job::Write(write, reply)).await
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
