//! The life of one caller's connection: handshake, HTTP, and every reason to end it.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use coracle_gateway::proxy::{Io, dial};
use futures::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::activity::{Moment, Watched};
use super::exchange;
use super::headers::Origin;
use super::seats::Seat;
use super::state::State;
use crate::limits;

/// In place of [`limits::IDLE`] in a router that was replaced. A busy caller is told in an answer instead, since
/// closing might cross with its next request.
const RETIRING_IDLE: Duration = Duration::from_secs(2);
/// For the last bytes to get out of a connection that was idle too long.
const CLOSING: Duration = Duration::from_secs(5);
/// The most that is held for one stream whose reader is slow.
const BUFFER: usize = 128 << 10;

pub struct Caller {
    pub state: Rc<State>,
    pub origin: Origin,
    /// The name in its TLS handshake.
    pub greeted: Option<String>,
    /// Ends an upgraded connection, and tells of its end.
    pub closed: CancellationToken,
    seat: Seat,
    moved: Arc<Moment>,
    /// Requests whose answer has not begun. Each has a time-out of its own.
    waiting: Cell<u32>,
    answering: Cell<u32>,
    /// The longest that those which are being answered allow.
    silence: Cell<Duration>,
    next_request_by: Cell<Instant>,
    is_upgraded: Cell<bool>,
}

/// A request that is under way.
pub struct Turn {
    caller: Rc<Caller>,
    is_answered: bool,
}

impl Turn {
    pub fn take(caller: &Rc<Caller>) -> Option<Self> {
        caller.seat.begin_request().then(|| {
            caller.waiting.update(|count| count + 1);
            Self { caller: caller.clone(), is_answered: false }
        })
    }

    pub fn answer(&mut self, silence: Duration, is_upgrade: bool) {
        let caller = &self.caller;
        self.is_answered = true;
        caller.silence.update(|others| if caller.answering.get() == 0 { silence } else { silence.max(others) });
        caller.waiting.update(|count| count - 1);
        caller.answering.update(|count| count + 1);
        caller.is_upgraded.set(is_upgrade);
        caller.moved.renew();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let caller = &self.caller;
        if self.is_answered { &caller.answering } else { &caller.waiting }.update(|count| count - 1);
        caller.next_request_by.set(Instant::now() + limits::IDLE);
        caller.seat.end_request();
    }
}

impl Caller {
    fn is_idle(&self) -> bool {
        self.waiting.get() == 0 && self.answering.get() == 0 && !self.is_upgraded.get()
    }

    fn deadline(&self, is_retiring: bool) -> Option<Instant> {
        match (self.is_idle(), is_retiring) {
            (true, false) => Some(self.next_request_by.get()),
            (true, true) => Some(self.next_request_by.get().min(self.moved.get() + RETIRING_IDLE)),
            (false, _) => (self.waiting.get() == 0).then(|| self.moved.get() + self.silence.get()),
        }
    }
}

pub async fn run(state: Rc<State>, tcp: TcpStream, seat: Seat, secure: bool) {
    let Ok(local) = dial::tune(&tcp).and_then(|()| tcp.local_addr()) else { return };
    let greeting = Box::pin(timeout(limits::HANDSHAKE, greet(&state, tcp, secure))).await;
    let Ok(Ok(Greeting { io, is_http2, name })) = greeting else { return };
    let caller = Rc::new(Caller {
        state,
        origin: Origin::new(seat.caller, local, secure),
        greeted: name,
        closed: CancellationToken::new(),
        seat,
        moved: Arc::new(Moment::now()),
        waiting: Cell::new(0),
        answering: Cell::new(0),
        silence: Cell::new(limits::SILENCE),
        next_request_by: Cell::new(Instant::now() + limits::FIRST_REQUEST),
        is_upgraded: Cell::new(false),
    });
    let io = TokioIo::new(Watched { io, moved: caller.moved.clone(), _closed: caller.closed.clone().drop_guard() });
    let asker = caller.clone();
    let service = service_fn(move |request| exchange::answer(asker.clone(), request).map(Ok::<_, Infallible>));
    if is_http2 {
        let connection = http2::Builder::new(OnThisThread)
            .max_concurrent_streams(limits::STREAMS)
            .max_header_list_size(limits::HEADER_BYTES as u32)
            .initial_stream_window_size(512 << 10)
            .initial_connection_window_size(2 << 20)
            .max_send_buf_size(BUFFER)
            .serve_connection(io, service);
        drive(&caller, Box::pin(connection), true, |connection| connection.graceful_shutdown()).await;
    } else {
        // hyper's own limit on the number of headers is ours, and setting it would cost an allocation each time.
        let connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_header_size(limits::HEADER_BYTES)
            .max_buf_size(BUFFER)
            .serve_connection(io, service)
            .with_upgrades();
        drive(&caller, Box::pin(connection), false, |connection| connection.graceful_shutdown()).await;
        if caller.is_upgraded.get() {
            drive(&caller, Box::pin(caller.closed.cancelled()), false, |_| ()).await;
        }
    }
    caller.closed.cancel();
    caller.state.counted.notify_one();
}

struct Greeting {
    io: Box<dyn Io>,
    is_http2: bool,
    name: Option<String>,
}

async fn greet(state: &State, tcp: TcpStream, secure: bool) -> io::Result<Greeting> {
    if secure {
        let tls = state.tls.acceptor().accept(tcp).await?;
        let session = tls.get_ref().1;
        let name = session.server_name().map(|name| name.trim_end_matches('.').to_owned());
        return Ok(Greeting { is_http2: session.alpn_protocol() == Some(b"h2"), name, io: Box::new(tls) });
    }
    const HTTP2: [u8; 4] = *b"PRI ";
    let mut start = [0; HTTP2.len()];
    // A part of it stays readable, so there is nothing to wait on.
    while let length @ 1..4 = tcp.peek(&mut start).await?
        && HTTP2.starts_with(&start[..length])
    {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(Greeting { io: Box::new(tcp), is_http2: start == HTTP2, name: None })
}

/// Runs `connection` until it ends or is overdue. `wind_down` tells the caller to send no more requests.
async fn drive<C: Future>(caller: &Caller, mut connection: Pin<Box<C>>, is_http2: bool, wind_down: fn(Pin<&mut C>)) {
    let (mut retired, mut is_retiring) = (pin!(caller.state.retiring.cancelled()), false);
    // Only ever moved forward when it rings, so that a request costs no work on timers.
    let mut alarm = pin!(sleep_until(caller.next_request_by.get()));
    let overdue = poll_fn(|cx| {
        if !is_retiring && retired.as_mut().poll(cx).is_ready() {
            is_retiring = true;
            if is_http2 {
                wind_down(connection.as_mut());
            }
        }
        if connection.as_mut().poll(cx).is_ready() {
            return Poll::Ready(false);
        }
        let deadline = caller.deadline(is_retiring);
        if let Some(sooner) = deadline.filter(|deadline| *deadline < alarm.deadline()) {
            alarm.as_mut().reset(sooner);
        }
        while alarm.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Poll::Ready(true);
            }
            // An HTTP/2 stream may end without this task's being woken.
            let look_again = now + limits::IDLE;
            alarm.as_mut().reset(deadline.map_or(look_again, |deadline| deadline.min(look_again)));
        }
        Poll::Pending
    });
    if overdue.await && caller.is_idle() {
        wind_down(connection.as_mut());
        // A request that crossed with our notice is still answered.
        while timeout(CLOSING, connection.as_mut()).await.is_err()
            && !caller.is_idle()
            && caller.deadline(false).is_none_or(|deadline| deadline > Instant::now())
        {}
    }
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, work: F) {
        tokio::task::spawn_local(work);
    }
}
