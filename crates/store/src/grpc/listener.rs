//! Turns listening sockets into connections that are ready for HTTP/2.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, stream};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tonic::transport::server::Connected;

use super::tls::MutualTls;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// One more ends the oldest, so that peers that say nothing keep nobody out.
const MAX_HANDSHAKES: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);
/// For a peer that vanishes before HTTP/2 and its pings begin.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

pub enum Listener {
    Unix(UnixListener),
    /// Whoever can connect has all the data.
    Tcp(TcpListener),
    Tls(TcpListener, Arc<MutualTls>),
}

/// The URL by which a client reached the store, and so one that it can use again.
#[derive(Clone)]
pub(super) struct Reached(pub Option<Arc<str>>);

pub(super) struct Connection<S> {
    stream: S,
    reached: Reached,
}

async fn accepted<S>(outcome: io::Result<S>) -> Option<S> {
    if let Err(error) = &outcome {
        // Running out of descriptors passes, and must neither end the server nor spin it.
        tracing::warn!(%error, "the datastore cannot accept a connection");
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
    outcome.ok()
}

pub(super) fn unix(listener: UnixListener) -> impl Stream<Item = Connection<UnixStream>> {
    let path = listener.local_addr().ok().and_then(|address| std::path::absolute(address.as_pathname()?).ok());
    // A path too long for a socket is bound by a detour that only this process can take.
    let url = path.filter(|path| !path.starts_with("/proc/self")).map(|path| format!("unix://{}", path.display()));
    let reached = Reached(url.map(Arc::from));
    let streams = UnixListenerStream::new(listener).filter_map(accepted);
    streams.map(move |stream| Connection { stream, reached: reached.clone() })
}

fn prepare(stream: &TcpStream) -> io::Result<SocketAddr> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)?;
    let local = stream.local_addr()?;
    Ok(SocketAddr::new(local.ip().to_canonical(), local.port()))
}

pub(super) fn tcp(listener: TcpListener) -> impl Stream<Item = Connection<TcpStream>> {
    TcpListenerStream::new(listener).filter_map(|outcome| async {
        let stream = accepted(outcome).await?;
        let reached = Reached(Some(format!("http://{}", prepare(&stream).ok()?).into()));
        Some(Connection { stream, reached })
    })
}

type Secured = Connection<TlsStream<TcpStream>>;

pub(super) fn tls(listener: TcpListener, tls: Arc<MutualTls>) -> impl Stream<Item = Secured> {
    let handshakes = Handshakes { listener, tls, tasks: JoinSet::new(), by_age: VecDeque::new(), complained: None };
    stream::unfold(handshakes, |mut handshakes| async { Some((handshakes.next().await, handshakes)) })
}

struct Handshakes {
    listener: TcpListener,
    tls: Arc<MutualTls>,
    tasks: JoinSet<(SocketAddr, io::Result<Secured>)>,
    by_age: VecDeque<AbortHandle>,
    complained: Option<Instant>,
}

impl Handshakes {
    async fn next(&mut self) -> Secured {
        loop {
            tokio::select! {
                biased;
                Some(finished) = self.tasks.join_next() => match finished {
                    Ok((_, Ok(connection))) => return connection,
                    Ok((peer, Err(error))) => self.complain(peer, &error),
                    Err(_) => {}
                },
                outcome = self.listener.accept() => {
                    if let Some((stream, peer)) = accepted(outcome).await {
                        self.begin(stream, peer);
                    }
                }
            }
        }
    }

    fn begin(&mut self, stream: TcpStream, peer: SocketAddr) {
        self.by_age.retain(|task| !task.is_finished());
        if self.by_age.len() >= MAX_HANDSHAKES
            && let Some(oldest) = self.by_age.pop_front()
        {
            oldest.abort();
        }
        let timed = tokio::time::timeout(HANDSHAKE_TIME, handshake(stream, self.tls.clone()));
        let task = async move { (peer, timed.await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))) };
        self.by_age.push_back(self.tasks.spawn(task));
    }

    fn complain(&mut self, peer: SocketAddr, error: &io::Error) {
        // A balancer's health check connects and hangs up.
        let probe = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        if probe || self.complained.is_some_and(|at| at.elapsed() < COMPLAINT_INTERVAL) {
            tracing::debug!("the datastore's TLS handshake with {peer} failed: {error}");
        } else {
            let is_old = error.to_string().contains("UnsupportedCertVersion");
            let fix = if is_old { "; its certificate must be X.509 version 3, so sign it with extensions" } else { "" };
            tracing::warn!("the datastore's TLS handshake with {peer} failed: {error}{fix}");
            self.complained = Some(Instant::now());
        }
    }
}

async fn handshake(stream: TcpStream, tls: Arc<MutualTls>) -> io::Result<Secured> {
    let local = prepare(&stream)?;
    // The files are read only for a peer that says something.
    if stream.peek(&mut [0]).await? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let stream = TlsAcceptor::from(spawn_blocking(move || tls.current()).await?).accept(stream).await?;
    // The certificate may be good for the name that the client asked for, and for no address.
    let url = match stream.get_ref().1.server_name() {
        Some(name) => format!("https://{name}:{}", local.port()),
        None => format!("https://{local}"),
    };
    Ok(Connection { stream, reached: Reached(Some(url.into())) })
}

impl<S> Connected for Connection<S> {
    type ConnectInfo = Reached;

    fn connect_info(&self) -> Reached {
        self.reached.clone()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Connection<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Connection<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
