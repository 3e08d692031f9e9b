//! The router's process.

mod activity;
mod backend;
pub mod connection;
pub mod dial;
mod exchange;
mod forward;
mod headers;
mod kept;
mod lookup;
mod page;
pub mod routes;
pub mod seats;
pub mod state;
pub mod tls;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use coracle_packet::{Control, Event};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until};

use crate::feed::{self, Counts, Feed};
use crate::limits;
use state::{Staged, State};

/// Also keeps a timer ahead of those of the requests, each of which would otherwise wake the runtime to be noted.
const REPORT_AFTER: Duration = Duration::from_secs(1);

/// Returns when the supervisor has retired this process, and its connections have ended.
pub fn serve(control: Control) -> anyhow::Result<()> {
    coracle_host::allow_many_open_files();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = LocalSet::new();
    // As a task, or it would be polled along with every request.
    work.block_on(&runtime, work.spawn_local(follow(control.draining_for(limits::DRAIN))))??;
    Ok(())
}

async fn follow(mut control: Control) -> io::Result<()> {
    let (state, mut staged) = (Rc::new(State::default()), Staged::default());
    let (mut lent, mut serving) = (BTreeMap::new(), BTreeMap::new());
    let (mut has_table, mut report_at) = (false, None);
    loop {
        tokio::select! {
            event = control.next() => match event {
                Event::Connected => state.counted.notify_one(),
                Event::Message(Feed::Commit) => {
                    if state.commit(std::mem::take(&mut staged)) {
                        coracle_host::release_free_memory();
                    }
                    has_table = true;
                }
                Event::Message(feed) => {
                    staged.take(feed);
                    // Reading a key takes a while.
                    tokio::task::yield_now().await;
                }
                Event::Descriptor(name, socket) => drop(lent.insert(name, socket)),
                Event::DescriptorGone(name) => drop((lent.remove(&name), serving.remove(&name))),
                Event::Retire => break,
            },
            () = state.counted.notified(), if report_at.is_none() => report_at = Some(Instant::now() + REPORT_AFTER),
            () = sleep_until(report_at.unwrap_or_else(Instant::now)), if report_at.is_some() => {
                report_at = None;
                // A supervisor that is away hears of them when it is back.
                if state.counts.get() != Counts::default() && control.send(&state.counts.get()).is_ok() {
                    state.counts.take();
                }
                if state.seats.are_empty() {
                    coracle_host::release_free_memory();
                }
            }
        }
        while has_table && let Some((name, socket)) = lent.pop_first() {
            let listening = Listening::start(socket, name == feed::HTTPS, state.clone())?;
            serving.insert(name, listening);
        }
    }
    drop((lent, serving));
    state.retiring.cancel();
    let end = Instant::now() + limits::DRAIN;
    while !state.seats.are_empty() && Instant::now() < end {
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

/// Takes connections until it is dropped. Those that it has taken go on.
struct Listening(JoinHandle<()>);

impl Listening {
    fn start(socket: OwnedFd, secure: bool, state: Rc<State>) -> io::Result<Self> {
        let listener = TcpListener::from_std(socket.into())?;
        Ok(Self(spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((tcp, caller)) => match state.seats.take(caller.ip().to_canonical()) {
                        Some(seat) => drop(spawn_local(connection::run(state.clone(), tcp, seat, secure))),
                        None => state.count(|counts| counts.refused_connections += 1),
                    },
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        state.complain(format_args!("Cannot accept a connection: {error}"));
                        sleep(Duration::from_millis(50)).await;
                    }
                }
            }
        })))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.abort();
    }
}
