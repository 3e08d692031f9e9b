//! The writer's connection to a shared database: it takes the lock, commits, and hears of others' commits.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use coracle_sql::{Commit, Connection, Head, Since, Wake};
use tokio_util::task::AbortOnDropHandle;

use super::follower::{Fit, Follower, Prepared};
use super::{Remote, ids, load};
use crate::backend::{Batch, News, Values, Writer};
use crate::change::{MAX_REVISION, Position};
use crate::error::Error;

/// A database that pushes is still asked this often, which shows that it is there.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// One that cannot is asked soon after news, and ever less often without.
const SOONEST_POLL: Duration = Duration::from_millis(5);
const LATEST_POLL: Duration = Duration::from_millis(200);
const RECONNECT: Duration = Duration::from_millis(250);
const MEASURE_EVERY: Duration = Duration::from_secs(5);
/// A server that had seen even more jumps again. A restore must land further on, so this is well below its jump.
const JUMP: i64 = 1_000_000;

type Sql<T> = Result<T, coracle_sql::Error>;

pub struct SharedWriter {
    remote: Remote,
    follower: Follower,
    /// Only `begin` and `refresh` connect, so nothing is written to a database whose head has not been checked.
    connection: Option<Box<dyn Connection>>,
    wake: Option<Wake>,
    pushes: bool,
    is_locked: bool,
    looked: Instant,
    pause: Duration,
    /// The size, when it was measured and at how many commits.
    size: Option<(u64, Instant, i64)>,
    has_deleted: bool,
    vacuum: Option<AbortOnDropHandle<()>>,
}

impl SharedWriter {
    pub(super) fn new(remote: Remote, follower: Follower) -> Self {
        Self {
            remote,
            follower,
            connection: None,
            wake: None,
            pushes: false,
            is_locked: false,
            looked: Instant::now() - RECONNECT,
            pause: SOONEST_POLL,
            size: None,
            has_deleted: false,
            vacuum: None,
        }
    }

    fn connect(&mut self) -> Result<(), Error> {
        if self.connection.is_some() {
            return Ok(());
        }
        let connected = self.remote.runtime.block_on(async {
            let mut connection = self.remote.address.connect().await?;
            let pushes = match &self.wake {
                Some(wake) => connection.listen(wake.clone()).await?,
                None => false,
            };
            Ok((Some(connection), pushes))
        });
        (self.connection, self.pushes) = connected.map_err(|error| self.remote.failure(error))?;
        self.remote.generation.fetch_add(1, SeqCst);
        Ok(())
    }

    fn with<T>(&mut self, work: impl AsyncFnOnce(&mut dyn Connection, &mut Follower) -> Sql<T>) -> Result<T, Error> {
        let outcome = self.remote.runtime.block_on(async {
            let lost = || coracle_sql::Error::Unavailable("the connection was lost".into());
            let mut connection = self.connection.take().ok_or_else(lost)?;
            let answer = work(&mut *connection, &mut self.follower).await?;
            self.connection = Some(connection);
            Ok(answer)
        });
        self.is_locked &= outcome.is_ok();
        outcome.map_err(|error| self.remote.failure(error))
    }

    fn look(&mut self, lock: bool) -> Result<News, Error> {
        let commits = self.follower.head().commits;
        let outcome = self
            .connect()
            .and_then(|()| self.with(async |connection, follower| catch_up(connection, follower, lock).await));
        self.looked = Instant::now();
        let is_news = self.follower.head().commits != commits;
        self.pause =
            if is_news { SOONEST_POLL } else { self.pause.mul_f32(if lock { 1.0 } else { 1.5 }) }.min(LATEST_POLL);
        self.is_locked = lock && matches!(outcome, Ok(News::Commits(_)));
        outcome
    }
}

async fn catch_up(connection: &mut dyn Connection, follower: &mut Follower, lock: bool) -> Sql<News> {
    let since = follower.since();
    let news = if lock { connection.lock(since).await? } else { connection.peek(since).await? };
    let mut fit = follower.fit(&news);
    if fit == Fit::Follows {
        return Ok(News::Commits(follower.follow(news, false)));
    }
    if lock {
        connection.unlock().await?;
    }
    if fit == Fit::LacksLeases {
        let news = connection.peek(Since { commits: -1, ..since }).await?;
        fit = follower.fit(&news);
        if fit == Fit::LacksLeases {
            return Ok(News::Unlocked(follower.follow(news, true)));
        }
    }
    if fit == Fit::Foreign {
        return Err(another_history());
    }
    if fit == Fit::Rewound {
        jump(connection, follower).await?;
    }
    let (loaded, replay, summary) = load(connection).await?;
    if loaded.head().identity != follower.head().identity {
        return Err(another_history());
    }
    *follower = loaded;
    Ok(News::Everything(Box::new(replay), summary))
}

/// Serving it could show every kubelet an empty cluster.
fn another_history() -> coracle_sql::Error {
    coracle_sql::Error::Refused(
        "it is no longer the database that this server started on, and is left as it is; lead the endpoint back to \
         that one, or after a restore, restart this server"
            .into(),
    )
}

/// Clients hold revisions that the database has lost, and would give out again for other changes. So the log moves
/// past them all and counts as compacted, which makes every client list again.
async fn jump(connection: &mut dyn Connection, follower: &Follower) -> Sql<()> {
    let (ours, news) = (follower.head(), connection.lock(follower.since()).await?);
    if follower.fit(&news) != Fit::Rewound {
        return connection.unlock().await;
    }
    let revision = (ours.revision.max(news.head.revision) + JUMP).min(MAX_REVISION);
    let commits = ours.commits.max(news.head.commits) + 1;
    let head = Head { commits, revision, compacted: revision, ..news.head };
    connection.commit(Commit { after: news.head.commits, head, rows: &[], leases: &[], forget_revoked: true }).await?;
    tracing::error!(
        "the database has lost commits: this server had seen revision {}, and it has another history up to {}. Was it \
         restored, or did a replica that lagged take over? Going on at revision {revision}, so that clients list again",
        ours.revision,
        news.head.revision
    );
    Ok(())
}

impl Values for SharedWriter {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        self.with(async |connection, _| super::values(connection, positions).await)
    }
}

impl Writer for SharedWriter {
    fn begin(&mut self) -> Result<News, Error> {
        self.look(true)
    }

    fn refresh(&mut self) -> Result<News, Error> {
        self.look(false)
    }

    fn wake_on_news(&mut self, wake: Wake) {
        self.wake = Some(wake);
    }

    fn next_refresh(&self) -> Option<Instant> {
        let pause = match self.connection {
            None => RECONNECT,
            Some(_) if self.pushes => HEARTBEAT,
            Some(_) => self.pause,
        };
        Some(self.looked + pause)
    }

    fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        self.with(async |connection, follower| {
            let (after, forget_revoked) = (follower.head().commits, batch.compacted.is_some());
            let Prepared { head, rows, leases } = follower.prepare(batch);
            connection.commit(Commit { after, head, rows: &rows, leases: &leases, forget_revoked }).await?;
            follower.advance(head, batch);
            Ok(())
        })?;
        self.is_locked = false;
        Ok(())
    }

    fn rollback(&mut self) {
        if std::mem::take(&mut self.is_locked) {
            // A failure drops the connection, and that frees the lock too.
            let _ = self.with(async |connection, _| connection.unlock().await);
        }
    }

    fn delete(&mut self, positions: &[Position]) -> Result<(), Error> {
        self.has_deleted = true;
        self.with(async |connection, _| connection.delete(&ids(positions)).await)
    }

    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error> {
        if self.has_deleted && self.vacuum.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let address = self.remote.address.clone();
            self.has_deleted = false;
            self.vacuum = Some(AbortOnDropHandle::new(self.remote.runtime.spawn(async move {
                if let Err(error) = async { address.connect().await?.vacuum().await }.await {
                    tracing::warn!(%error, "cannot vacuum the datastore's tables; the next compaction tries again");
                }
            })));
        }
        self.size = None;
        Ok(ControlFlow::Break(()))
    }

    fn size_bytes(&mut self) -> Result<u64, Error> {
        let commits = self.follower.head().commits;
        match self.size {
            Some((size, measured, at)) if at == commits || measured.elapsed() < MEASURE_EVERY => Ok(size),
            _ => {
                let size = self.with(async |connection, _| connection.size_bytes().await)?;
                self.size = Some((size, Instant::now(), commits));
                Ok(size)
            }
        }
    }
}

impl Drop for SharedWriter {
    fn drop(&mut self) {
        let _drivers_may_spawn = self.remote.runtime.enter();
        self.connection = None;
    }
}
