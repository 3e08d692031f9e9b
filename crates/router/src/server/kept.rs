//! Kept HTTP/1.1 connections to one endpoint, which carry most requests.
//!
//! An endpoint may close one just as a request leaves. Its FIN acknowledges all that it had received, so if nothing of
//! the request is acknowledged by then, the request was not delivered, and may be sent again whatever its method.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

use coracle_gateway::Body;
use coracle_gateway::proxy::hop;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, request};
use http_body::Body as _;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::dial;
use super::exchange::Content;
use super::forward::Fault;
use crate::limits;

const BUFFER: usize = 128 << 10;

#[derive(Default)]
pub struct Kept {
    /// The most recently used is last.
    spares: RefCell<Vec<(Line, Instant)>>,
    is_swept: Cell<bool>,
}

struct Line {
    sender: SendRequest<Body>,
    wire: Rc<Wire>,
}

/// A connection in use.
pub struct Lease {
    line: Option<Line>,
    home: Weak<Kept>,
}

impl Kept {
    pub async fn send(
        self: &Rc<Self>,
        address: SocketAddr,
        head: &request::Parts,
        body: Body,
        may_reuse: bool,
    ) -> Result<Response<Content>, Fault> {
        let mut line = match may_reuse.then(|| self.take()).flatten() {
            Some(line) => line,
            None => Box::pin(open(address)).await.map_err(|error| Fault::Unreachable(error.into()))?,
        };
        line.wire.written.set(0);
        let mut answer = pin!(line.sender.send_request(request(head, body)));
        let may_repeat = head.method.is_idempotent();
        let outcome = match timeout(if may_repeat { limits::CONNECT } else { limits::VANISHED }, &mut answer).await {
            Ok(outcome) => outcome,
            // A pod that has vanished closes nothing. Only the acknowledgements may be lost, though.
            Err(_) if line.wire.is_unacknowledged() => {
                self.spares.take();
                let fault = if may_repeat { Fault::Unreachable } else { Fault::Broken };
                return Err(fault("it acknowledges nothing".into()));
            }
            Err(_) => answer.await,
        };
        let (mut head, body) = match outcome {
            Ok(response) => response.into_parts(),
            Err(error) if !error.is_user() && (line.wire.written.get() == 0 || line.wire.closed_first.get()) => {
                return Err(Fault::Stale(error.into()));
            }
            Err(error) => return Err(Fault::Broken(error.into())),
        };
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Err(Fault::Broken("it switched protocols unasked".into()));
        }
        hop::remove(&mut head.headers);
        head.version = Version::default();
        if !self.is_swept.replace(true) {
            spawn_local(sweep(Rc::downgrade(self)));
        }
        let _lease = Lease { line: Some(line), home: Rc::downgrade(self) };
        Ok(Response::from_parts(head, Content::Leased { body, _lease }))
    }

    fn take(&self) -> Option<Line> {
        let mut spares = self.spares.borrow_mut();
        std::iter::from_fn(|| spares.pop()).map(|(line, _)| line).find(|line| line.sender.is_ready())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some((line, home)) = self.line.take().zip(self.home.upgrade()) else { return };
        let mut spares = home.spares.borrow_mut();
        if !line.sender.is_closed() && spares.len() < limits::KEPT_CONNECTIONS {
            spares.push((line, Instant::now()));
        }
    }
}

/// Closes the spares that have rested too long, for as long as there is any connection.
async fn sweep(kept: Weak<Kept>) -> Option<()> {
    loop {
        sleep(limits::KEPT / 4).await;
        let kept = kept.upgrade()?;
        let mut spares = kept.spares.borrow_mut();
        spares.retain(|(line, since)| !line.sender.is_closed() && since.elapsed() < limits::KEPT);
        // Each lease holds a weak reference too.
        if spares.is_empty() && Rc::weak_count(&kept) == 1 {
            kept.is_swept.set(false);
            return None;
        }
    }
}

async fn open(address: SocketAddr) -> io::Result<Line> {
    let tcp = RefCell::new(Some(dial::connect(address).await?));
    let wire = Rc::new(Wire { tcp, written: Cell::new(0), closed_first: Cell::new(false) });
    let mut builder = Builder::new();
    builder.max_header_size(limits::HEADER_BYTES).max_buf_size(BUFFER);
    let (sender, connection) = builder.handshake(TokioIo::new(Socket(wire.clone()))).await.map_err(io::Error::other)?;
    spawn_local(connection);
    Ok(Line { sender, wire })
}

fn request(head: &request::Parts, body: Body) -> Request<Body> {
    let is_chunked = !body.is_end_stream() && !head.headers.contains_key(CONTENT_LENGTH);
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.headers_mut() = head.headers.clone();
    // hyper would leave out the body of a GET.
    if is_chunked {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    request
}

struct Wire {
    /// `None` once hyper is done with it.
    tcp: RefCell<Option<TcpStream>>,
    /// Of the present request.
    written: Cell<usize>,
    closed_first: Cell<bool>,
}

impl Wire {
    fn is_unacknowledged(&self) -> bool {
        let mut queued: libc::c_int = 0;
        self.tcp.borrow().as_ref().is_some_and(|tcp| {
            // SAFETY: the socket is open, and this request writes one int.
            let is_known = unsafe { libc::ioctl(tcp.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } == 0;
            is_known && queued > 0 && queued as usize >= self.written.get()
        })
    }

    fn with<T>(&self, act: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        act(Pin::new(self.tcp.borrow_mut().as_mut().ok_or(io::ErrorKind::NotConnected)?))
    }

    fn wrote(&self, outcome: io::Result<usize>) -> Poll<io::Result<usize>> {
        match &outcome {
            Ok(length) => self.written.update(|written| written.saturating_add(*length)),
            // What a reset becomes when a FIN came before it.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.closed_first.set(self.is_unacknowledged()),
            Err(_) => {}
        }
        Poll::Ready(outcome)
    }
}

struct Socket(Rc<Wire>);

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.tcp.take();
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(self.0.with(|tcp| tcp.poll_read(cx, buffer)))?;
        if room > 0 && buffer.remaining() == room {
            self.0.closed_first.set(self.0.is_unacknowledged());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.wrote(ready!(self.0.with(|tcp| tcp.poll_write(cx, bytes))))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.wrote(ready!(self.0.with(|tcp| tcp.poll_write_vectored(cx, slices))))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.with(|tcp| tcp.poll_shutdown(cx))
    }
}
