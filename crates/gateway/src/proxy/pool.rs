//! HTTP/2 connections to one upstream, shared by many callers.
//!
//! A request never queues behind another: a connection takes only as many as the upstream allows at once,
//! and then another is opened. Idle ones are left for the upstream to close. Dropping the pool lets
//! running streams finish.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::dial::Dialer;
use super::{PING_INTERVAL, PING_TIMEOUT};
use crate::{Body, BoxError};

const MOST_STREAMS: u32 = 1000;
/// The most that is held for a caller who has stopped reading.
const STREAM_WINDOW: u32 = 512 << 10;
/// Wide enough for every stream to stall at once, so that none waits for another's reader. Twice that,
/// because what has been read is handed back to the window only in large steps.
const CONNECTION_WINDOW: u32 = 2 * MOST_STREAMS * STREAM_WINDOW;

#[derive(Default)]
pub struct Pool {
    links: Mutex<Vec<Arc<Link>>>,
    /// A burst of requests waits for one new connection instead of opening one each.
    dialling: tokio::sync::Mutex<()>,
}

struct Link {
    sender: SendRequest<Body>,
    room: AtomicUsize,
    retired: AtomicBool,
}

/// The right to one stream on a connection.
pub struct Slot(Arc<Link>);

impl Pool {
    pub async fn slot(&self, dialer: &Dialer) -> Result<Slot, BoxError> {
        if let Some(slot) = self.vacant() {
            return Ok(slot);
        }
        let _turn = self.dialling.lock().await;
        if let Some(slot) = self.vacant() {
            return Ok(slot);
        }
        // Boxed so that the futures of the requests that never get here stay small.
        let slot = Box::pin(connect(dialer)).await?;
        let mut links = self.links.lock();
        links.retain(|link| link.is_open());
        links.push(slot.0.clone());
        Ok(slot)
    }

    /// The newest connection is the likeliest to have room.
    fn vacant(&self) -> Option<Slot> {
        let take = |link: &Link| link.room.try_update(Relaxed, Relaxed, |room| room.checked_sub(1)).is_ok();
        self.links.lock().iter().rev().find(|link| link.is_open() && take(link)).cloned().map(Slot)
    }
}

impl Link {
    fn is_open(&self) -> bool {
        !self.retired.load(Relaxed) && !self.sender.is_closed()
    }
}

impl Slot {
    pub fn sender(&self) -> SendRequest<Body> {
        self.0.sender.clone()
    }

    /// Sends no further request over this connection.
    pub fn retire_connection(&self) {
        self.0.retired.store(true, Relaxed);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.room.fetch_add(1, Relaxed);
    }
}

async fn connect(dialer: &Dialer) -> Result<Slot, BoxError> {
    let (sender, mut connection) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_max_send_streams(0)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(64 << 10)
        .max_header_list_size(1 << 20)
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(dialer.http2().await?)
        .await?;
    // The upstream's limit is in its first frame, of whose arrival hyper gives no notice.
    while connection.current_max_send_streams() == 0 {
        if let Ok(ended) = tokio::time::timeout(Duration::from_millis(1), &mut connection).await {
            ended?;
            return Err("the connection was closed at once".into());
        }
    }
    let streams = connection.current_max_send_streams().min(MOST_STREAMS as usize);
    tokio::spawn(connection);
    Ok(Slot(Arc::new(Link { sender, room: AtomicUsize::new(streams - 1), retired: AtomicBool::new(false) })))
}
