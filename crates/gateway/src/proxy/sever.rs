//! A connection that can be cut from outside, whoever holds it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;

use super::dial::Io;

/// For use by one task: only the latest to wait on it is woken by the cut.
pub struct Severable {
    io: Option<Box<dyn Io>>,
    cut: futures::future::BoxFuture<'static, ()>,
}

impl Severable {
    pub fn new(io: Box<dyn Io>, cut: CancellationToken) -> Self {
        Self::when(io, cut.cancelled_owned())
    }

    pub fn when(io: Box<dyn Io>, cut: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { io: Some(io), cut: Box::pin(cut) }
    }

    fn intact(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut Box<dyn Io>>> {
        self.io.take_if(|_| self.cut.as_mut().poll(cx).is_ready());
        self.io.as_mut().map(Pin::new).ok_or_else(|| io::Error::new(io::ErrorKind::ConnectionAborted, super::CUT))
    }
}

impl AsyncRead for Severable {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.intact(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Severable {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.intact(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.intact(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.as_ref().is_some_and(AsyncWrite::is_write_vectored)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.intact(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.intact(cx)?.poll_shutdown(cx)
    }
}
