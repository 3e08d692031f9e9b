//! Carries bytes both ways between two connections.

use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Stream;
use crate::frame::DATA_BYTES;

/// Closing on one who is still sending resets the connection, which may lose the last of what it was sent.
const LINGER: Duration = Duration::from_secs(10);

/// The directions end apart: input that can no longer be delivered must not cut the output short.
pub async fn splice(one: impl Stream, other: impl Stream) {
    let ((from_one, to_one), (from_other, to_other)) = (tokio::io::split(one), tokio::io::split(other));
    let (mut there, mut back) = (pin!(pump(from_one, to_other)), pin!(pump(from_other, to_one)));
    tokio::select! {
        delivered = &mut there => finish(delivered, back).await,
        delivered = &mut back => finish(delivered, there).await,
    }
}

async fn finish(first_was_delivered: bool, second: impl Future) {
    if first_was_delivered {
        let _ = tokio::time::timeout(LINGER, second).await;
    } else {
        second.await;
    }
}

/// Reads to the end, even when nobody listens any more, lest the sender block and stop reading in turn.
/// Says whether everything was delivered.
async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> bool {
    let (mut buffer, mut delivering) = (Vec::with_capacity(DATA_BYTES), true);
    while let Ok(1..) = from.read_buf(&mut buffer).await.inspect_err(|error| tracing::debug!("stream ended: {error}")) {
        delivering = delivering && to.write_all(&buffer).await.is_ok() && to.flush().await.is_ok();
        buffer.clear();
    }
    // A peer that is already gone needs no telling.
    let _ = to.shutdown().await;
    delivering
}
