//! Connections to one upstream, shared by many callers.
//!
//! A request never queues behind another: an HTTP/2 connection takes only as many as the upstream allows at once,
//! and then another is opened. Dropping the pool lets running streams finish; cancelling `cut` does not.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::Version;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::dial::{Dial, Io};
use super::sever::Severable;
use super::spares::Spares;
use super::{CUT, Options, PING_INTERVAL, PING_TIMEOUT};
use crate::{Body, BoxError};

const MOST_STREAMS: u32 = 1000;
/// In an answer. kube-apiserver sends one for each warning.
const MOST_HTTP1_HEADERS: usize = 4096;
/// The most that is held for a caller who has stopped reading.
const STREAM_WINDOW: u32 = 512 << 10;
/// Wide enough for every stream to stall at once, so that none waits for another's reader. Twice that,
/// because what has been read is handed back to the window only in large steps.
const CONNECTION_WINDOW: u32 = 2 * MOST_STREAMS * STREAM_WINDOW;

type Links = Mutex<Vec<Arc<Link>>>;

pub struct Pool {
    pub cut: CancellationToken,
    pub spares: Spares,
    /// Kept apart, since only [`super::brief`] may write to these.
    pub brief_spares: Spares,
    pub brief_turns: Arc<Semaphore>,
    links: Arc<Links>,
    /// A burst of requests waits for one new connection instead of opening one each.
    dialling: tokio::sync::Mutex<()>,
    /// Whether the latest wish for HTTP/2 was met with HTTP/1.1, whose connections are not worth waiting for.
    got_http1: AtomicBool,
}

struct Link {
    sender: http2::SendRequest<Body>,
    streams: usize,
    room: AtomicUsize,
    retired: AtomicBool,
    used_lately: AtomicBool,
}

/// The right to one stream on a connection.
pub struct Slot(Arc<Link>);

pub enum Lane {
    Shared(Slot),
    Whole(http1::SendRequest<Body>),
}

impl Pool {
    pub fn new(cut: CancellationToken) -> Self {
        let (spares, brief_spares, links, dialling, got_http1) = Default::default();
        let brief_turns = Arc::new(Semaphore::new(super::brief::AT_ONCE));
        Self { cut, spares, brief_spares, brief_turns, links, dialling, got_http1 }
    }

    pub async fn lane(&self, dialer: &dyn Dial, options: &Options) -> Result<Lane, BoxError> {
        match self.vacant() {
            Some(lane) => Ok(lane),
            // Boxed so that the futures of the requests that never get here stay small.
            None => Box::pin(self.unless_cut(self.open(dialer, options))).await,
        }
    }

    /// An HTTP/1.1 connection that no other request has used.
    pub async fn fresh(&self, dialer: &dyn Dial) -> Result<http1::SendRequest<Body>, BoxError> {
        self.unless_cut(async { self.http1(dialer.dial(Version::HTTP_11).await?.0).await }).await
    }

    async fn unless_cut<T>(&self, attempt: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
        self.cut.run_until_cancelled(attempt).await.unwrap_or_else(|| Err(CUT.into()))
    }

    /// The newest connection is the likeliest to have room.
    fn vacant(&self) -> Option<Lane> {
        let take = |link: &Link| link.room.try_update(Relaxed, Relaxed, |room| room.checked_sub(1)).is_ok();
        let slot = self.links.lock().iter().rev().find(|link| link.is_open() && take(link)).cloned().map(Slot);
        slot.map(Lane::Shared).or_else(|| self.spares.take().map(Lane::Whole))
    }

    async fn open(&self, dialer: &dyn Dial, options: &Options) -> Result<Lane, BoxError> {
        let _turn = Some(self.dialling.lock().await).filter(|_| !self.got_http1.load(Relaxed));
        if let Some(lane) = self.vacant() {
            return Ok(lane);
        }
        let (io, spoken) = dialer.dial(Version::HTTP_2).await?;
        self.got_http1.store(spoken != Version::HTTP_2, Relaxed);
        match spoken {
            Version::HTTP_2 => self.http2(io, options).await.map(Lane::Shared),
            _ => self.http1(io).await.map(Lane::Whole),
        }
    }

    async fn http1(&self, io: Box<dyn Io>) -> Result<http1::SendRequest<Body>, BoxError> {
        let (sender, connection) =
            http1::Builder::new().max_headers(MOST_HTTP1_HEADERS).handshake(TokioIo::new(io)).await?;
        tokio::spawn(self.cut.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }

    async fn http2(&self, io: Box<dyn Io>, options: &Options) -> Result<Slot, BoxError> {
        // hyper drives the socket from a task of its own, which only the socket can end.
        let io = TokioIo::new(Severable::new(io, self.cut.clone()));
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_max_send_streams(0)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(64 << 10)
            .max_header_list_size(1 << 20)
            .keep_alive_interval(options.pings.then_some(PING_INTERVAL))
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .handshake(io)
            .await?;
        // The upstream's limit is in its first frame, of whose arrival hyper gives no notice.
        let began = tokio::time::Instant::now();
        while connection.current_max_send_streams() == 0 {
            let pause = (began.elapsed() / 16).max(Duration::from_millis(1));
            if let Ok(ended) = tokio::time::timeout(pause, &mut connection).await {
                ended?;
                return Err("the connection was closed at once".into());
            }
        }
        let streams = connection.current_max_send_streams().min(MOST_STREAMS as usize);
        let (room, retired, used_lately) = (AtomicUsize::new(streams - 1), false.into(), true.into());
        let link = Arc::new(Link { sender, streams, room, retired, used_lately });
        let mut links = self.links.lock();
        links.retain(|link| link.is_open());
        links.push(link.clone());
        tokio::spawn(connection);
        if let Some(idle) = options.idle {
            tokio::spawn(close_when_idle(Arc::downgrade(&self.links), Arc::downgrade(&link), idle));
        }
        Ok(Slot(link))
    }
}

/// A connection closes when its link is dropped.
async fn close_when_idle(links: Weak<Links>, link: Weak<Link>, idle: Duration) -> Option<()> {
    loop {
        tokio::time::sleep(idle / 2).await;
        let (links, link) = (links.upgrade()?, link.upgrade()?);
        // Slots are taken under this lock.
        let mut links = links.lock();
        if link.room.load(Relaxed) == link.streams && !link.used_lately.swap(false, Relaxed) {
            links.retain(|other| !Arc::ptr_eq(other, &link));
            return None;
        }
    }
}

impl Link {
    fn is_open(&self) -> bool {
        !self.retired.load(Relaxed) && !self.sender.is_closed()
    }
}

impl Slot {
    pub fn sender(&self) -> http2::SendRequest<Body> {
        self.0.sender.clone()
    }

    /// Sends no further request over this connection.
    pub fn retire_connection(&self) {
        self.0.retired.store(true, Relaxed);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.used_lately.store(true, Relaxed);
        self.0.room.fetch_add(1, Relaxed);
    }
}
