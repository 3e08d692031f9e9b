//! One connection inside a session.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::Session;
use super::state::EOF;
use crate::frame::StreamId;

/// The protocol has no half-close: a shutdown ends both directions, as a drop does, after what was written.
pub struct TunnelStream {
    session: Session,
    id: StreamId,
}

impl TunnelStream {
    pub(super) fn new(session: Session, id: StreamId) -> Self {
        Self { session, id }
    }

    /// Ends the stream, and gives the peer's reader this error.
    pub fn fail(self, reason: &str) {
        self.session.0.lock().close(self.id, reason);
    }
}

/// Like a socket, a busy stream makes its task yield now and then.
fn cooperate<T>(cx: &mut Context<'_>, attempt: impl FnOnce(&Context<'_>) -> Poll<T>) -> Poll<T> {
    let budget = ready!(coop::poll_proceed(cx));
    let outcome = ready!(attempt(cx));
    budget.made_progress();
    Poll::Ready(outcome)
}

impl AsyncRead for TunnelStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        cooperate(cx, |cx| self.session.0.lock().read(self.id, cx.waker(), into))
    }
}

impl AsyncWrite for TunnelStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        cooperate(cx, |cx| self.session.0.lock().write(self.id, cx.waker(), data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.session.0.lock().close(self.id, EOF);
        Poll::Ready(Ok(()))
    }
}

impl Drop for TunnelStream {
    fn drop(&mut self) {
        self.session.0.lock().forget(self.id);
    }
}
