//! The DNS process.

pub mod cache;
mod clients;
mod compose;
mod exchange;
pub mod forward;
mod hosts;
pub mod places;
mod pool;
pub mod resolver;
mod rewrite;
mod routes;
mod services;
mod state;
pub mod tcp;
mod udp;
mod zone;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use coracle_packet::{Control, DRAIN, Event};
use rustix::net::SocketType;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use crate::feed::{Feed, Notice};
use resolver::Resolver;

/// Returns when the supervisor retires this process.
pub fn serve(control: Control) -> anyhow::Result<()> {
    // Each connection and each forwarded query takes a descriptor, and their own limits add up to more than 1024.
    coracle_host::allow_many_open_files();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = LocalSet::new();
    // As a task, or it would be polled along with every query.
    work.block_on(&runtime, work.spawn_local(follow(control)))??;
    runtime.block_on(async { drop(tokio::time::timeout(DRAIN, work).await) });
    Ok(())
}

async fn follow(mut control: Control) -> io::Result<()> {
    let resolver = Resolver::new();
    let mut lent = BTreeMap::new();
    let mut serving: BTreeMap<String, Listening> = BTreeMap::new();
    let mut has_state = false;
    loop {
        let event = tokio::select! {
            event = control.next() => event,
            () = resolver.news.notified() => {
                // A supervisor that is away hears of the loops when it is back.
                let _ = control.send(&Notice::Loops(resolver.state.borrow().loops()));
                let _ = resolver.refused.take().map(|source| control.send(&Notice::Refused(source)));
                continue;
            }
        };
        match event {
            Event::Connected => resolver.news.notify_one(),
            Event::Message(feed) => {
                let is_whole = matches!(feed, Feed::End);
                has_state |= is_whole;
                resolver.state.borrow_mut().take(feed);
                if is_whole {
                    coracle_host::release_free_memory();
                }
            }
            Event::Descriptor(name, socket) => drop(lent.insert(name, socket)),
            Event::DescriptorGone(name) => drop((lent.remove(&name), serving.remove(&name))),
            Event::Retire => {
                resolver.retiring.send_replace(true);
                return Ok(());
            }
        }
        while has_state && let Some((name, socket)) = lent.pop_first() {
            serving.insert(name, Listening::start(socket, resolver.clone())?);
        }
    }
}

/// Takes queries until it is dropped. Those that it has taken are still answered.
struct Listening(JoinHandle<()>);

impl Listening {
    fn start(socket: OwnedFd, resolver: Rc<Resolver>) -> io::Result<Self> {
        let is_udp = rustix::net::sockopt::socket_type(&socket)? == SocketType::DGRAM;
        Ok(Self(spawn_local(async move {
            let end = if is_udp {
                udp::serve(socket.into(), resolver).await
            } else {
                tcp::serve(socket.into(), resolver).await
            };
            end.unwrap_or_else(|error| tracing::error!("Cannot serve a socket: {error}"));
        })))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.abort();
    }
}
