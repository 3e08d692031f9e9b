//! Carries the bytes of an upgraded connection.

use std::pin::pin;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Closing on a caller who is still sending resets the connection, which may lose the last of the output.
const LINGER: Duration = Duration::from_secs(10);

pub async fn splice(caller: OnUpgrade, upstream: OnUpgrade) {
    let Ok((caller, upstream)) = tokio::try_join!(caller, upstream) else { return };
    let (from_caller, to_caller) = tokio::io::split(TokioIo::new(caller));
    let (from_upstream, to_upstream) = tokio::io::split(TokioIo::new(upstream));
    let mut input = pin!(pump(from_caller, to_upstream));
    let mut output = pin!(pump(from_upstream, to_caller));
    // The directions end apart: input that can no longer be delivered must not cut the output short.
    tokio::select! {
        () = &mut input => output.await,
        () = &mut output => drop(tokio::time::timeout(LINGER, input).await),
    }
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    // One TLS record.
    let mut buffer = vec![0; 16 << 10];
    while let Ok(read @ 1..) = from.read(&mut buffer).await {
        if to.write_all(&buffer[..read]).await.is_err() || to.flush().await.is_err() {
            return;
        }
    }
    // A peer that is already gone needs no telling.
    let _ = to.shutdown().await;
}
