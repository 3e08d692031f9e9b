//! The life of one caller's connection: handshake, HTTP, and every reason to end it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::gateway::Door;
use crate::proxy::{PING_INTERVAL, PING_TIMEOUT, dial};
use crate::session::{Session, unix_now};
use crate::strangers::Seat;

/// Kubernetes clients present a renewed certificate only on a new connection, so they are asked for one this early.
const SECONDS_BEFORE_EXPIRY: i64 = 10;
/// Lets an answer that is on its way get out. Watches never finish, so waiting longer gains nothing.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(200);
const MOST_HTTP1_HEADERS: usize = 500;

pub async fn run(door: Arc<Door>, tcp: TcpStream, address: SocketAddr, seat: Seat) {
    // A dual-stack listener reports IPv4 callers as ::ffff:a.b.c.d.
    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
    let evicted = seat.evicted().clone();
    if let Some(Err(error)) = evicted.run_until_cancelled(serve(door, tcp, address, seat)).await {
        tracing::debug!(%address, "connection failed: {error}");
    }
}

async fn serve(door: Arc<Door>, tcp: TcpStream, address: SocketAddr, seat: Seat) -> Result<(), crate::BoxError> {
    let config = &door.shared.config;
    dial::tune(&tcp)?;
    let handshake = Box::pin(timeout(config.limits.handshake_timeout, door.shared.generation().acceptor.accept(tcp)));
    let Some(tls) = door.shutdown.run_until_cancelled(handshake).await else { return Ok(()) };
    let tls = Box::new(tls??);

    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let presented = tls.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let (tls, is_revoked) = crate::revoked::guard(tls, presented.first(), door.shared.revoked.as_ref());
    let session = Arc::new(Session::new(door.clone(), address, presented, is_revoked, seat));
    let service = service_fn(|request| {
        let session = session.clone();
        async move { Ok::<_, Infallible>(session.answer(request).await) }
    });

    if is_http2 {
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_concurrent_streams(config.policy.streams_per_connection)
            .max_header_list_size(config.limits.header_bytes)
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size(1 << 20)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .serve_connection(TokioIo::new(tls), service);
        Ok(drive(&door, &session, connection, |connection| connection.graceful_shutdown()).await?)
    } else {
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(config.limits.header_timeout)
            .max_header_size(config.limits.header_bytes as usize)
            .max_headers(MOST_HTTP1_HEADERS)
            .serve_connection(TokioIo::new(tls), service)
            .with_upgrades();
        let wind_down = |connection: Pin<&mut http1::UpgradeableConnection<_, _>>| {
            // hyper would put `Connection: close` on the 101, and the caller would reject it.
            if !session.is_upgrading() {
                connection.graceful_shutdown();
            }
        };
        Ok(drive(&door, &session, connection, wind_down).await?)
    }
}

/// `wind_down` tells the caller to send no more requests here; those that are running go on.
async fn drive<C: Future<Output = hyper::Result<()>>>(
    door: &Door,
    session: &Session,
    connection: C,
    wind_down: impl Fn(Pin<&mut C>),
) -> hyper::Result<()> {
    let mut connection = pin!(connection);
    let mut shutdown = pin!(door.shutdown.cancelled());
    let mut abandoned = pin!(abandoned(session, door.shared.config.limits.header_timeout));
    let mut spent = pin!(async {
        tokio::select! {
            () = session.spent.cancelled() => {}
            () = near_expiry(session.certificate_expiry()) => {}
        }
    });
    let mut winding_down = false;
    loop {
        tokio::select! {
            ended = &mut connection => return ended,
            () = &mut spent, if !winding_down => {
                winding_down = true;
                wind_down(connection.as_mut());
            }
            () = &mut abandoned => break,
            () = &mut shutdown => break,
        }
    }
    wind_down(connection.as_mut());
    timeout(SHUTDOWN_GRACE, connection).await.unwrap_or(Ok(()))
}

/// Resolves when a caller with no credential has asked for nothing for a while. HTTP/2 has no other header time-out.
async fn abandoned(session: &Session, patience: Duration) {
    while !session.seat.is_proven() {
        sleep(patience).await;
        if session.seat.stayed_idle() && !session.seat.is_proven() {
            return;
        }
    }
    std::future::pending().await
}

async fn near_expiry(expires: Option<i64>) {
    let Some(expires) = expires else { return std::future::pending().await };
    let left = expires - unix_now();
    // One who connects this late has nothing newer to show, and would only come straight back.
    let wait = if left > SECONDS_BEFORE_EXPIRY { left - SECONDS_BEFORE_EXPIRY } else { left };
    sleep(Duration::from_secs(wait.max(0).unsigned_abs())).await;
}
