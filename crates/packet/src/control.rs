//! The packet server's own side.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::unix::AsyncFd;

use crate::wire::{self, Descriptors, Frame, Hello, PROTOCOL, Wire};
use crate::{DRAIN, LONGEST_MESSAGE, is_packet_server, log, privileges};

/// A supervisor that dies before it has recorded its child leaves one that nobody would ever find.
const UNCLAIMED: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub enum Event<T> {
    /// A supervisor is there, and its feed begins anew.
    Connected,
    Message(T),
    /// Replaces one of the same name. A predecessor may still serve it: read it only with a complete state.
    Descriptor(String, OwnedFd),
    DescriptorGone(String),
    /// The last event: take no new work, finish the rest within [`DRAIN`], and return.
    Retire,
}

pub struct Control {
    /// `None` once retired.
    door: Option<Door>,
    wire: Option<Wire>,
    /// Copies, for the next supervisor.
    held: Descriptors,
    fed: bool,
    own_process: bool,
    drain: Duration,
}

impl Control {
    /// Makes this process the packet server `name`: gives up every privilege, and sends `tracing` to its log.
    /// Call it before any thread is started.
    pub fn enter(name: &str) -> io::Result<Self> {
        Self::enter_in_group(name, privileges::NOBODY)
    }

    /// Like [`Self::enter`], with a group by which rules can tell its connections from others.
    pub fn enter_in_group(name: &str, group: u32) -> io::Result<Self> {
        if !is_packet_server() {
            return Err(io::Error::other("a node starts its packet servers itself; run `coracle server` or `agent`"));
        }
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        // Started through /proc/self/exe, it would be listed as "exe".
        rustix::thread::set_name(&std::ffi::CString::new(format!("coracle-{name}"))?)?;
        privileges::give_up(group)?;
        // Whoever connects learns the credentials of the last caller of `listen`.
        rustix::net::listen(&listener, 16)?;
        log::install()?;
        let control = Self { own_process: true, ..Self::new(listener) };
        control.end_after(UNCLAIMED);
        Ok(control)
    }

    pub(crate) fn new(listener: UnixListener) -> Self {
        let door = Door { listener: Arc::new(listener), watched: None };
        Self { door: Some(door), wire: None, held: Descriptors::new(), fed: false, own_process: false, drain: DRAIN }
    }

    /// In place of [`DRAIN`]. The node must agree, by [`PacketServer::draining_for`](crate::PacketServer::draining_for).
    pub fn draining_for(self, drain: Duration) -> Self {
        Self { drain, ..self }
    }

    /// Waits, also through the supervisor's absence. Cancel-safe. A server that stops calling it counts as hung.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Event<T> {
        loop {
            let Some(door) = &mut self.door else { return std::future::pending().await };
            let frame = async {
                match &mut self.wire {
                    Some(wire) => wire.next().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                frame = frame => match frame.and_then(|frame| self.take(frame)) {
                    Ok(Some(event)) => return event,
                    Ok(None) => {}
                    Err(error) => self.hang_up(&error),
                },
                wire = door.accept() => self.greet(wire),
            }
        }
    }

    /// Never waits. Fails while the supervisor is away, or is far behind with reading.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        match &mut self.wire {
            None => Err(io::Error::new(ErrorKind::NotConnected, "the supervisor is away")),
            Some(wire) if wire.unsent() > LONGEST_MESSAGE => Err(io::Error::other("the supervisor does not read")),
            Some(wire) => Frame::message(message).map(|frame| wire.queue(frame)),
        }
    }

    fn greet(&mut self, mut wire: Wire) {
        self.end_after(Duration::ZERO);
        wire.queue(Frame::Hello(Hello { protocol: PROTOCOL, descriptors: self.held.len(), fed: self.fed }));
        for (name, descriptor) in &self.held {
            wire.queue(Frame::Descriptor(name.clone(), Arc::clone(descriptor)));
        }
        self.wire = Some(wire);
    }

    fn take<T: DeserializeOwned>(&mut self, frame: Frame) -> io::Result<Option<Event<T>>> {
        Ok(match frame {
            Frame::Adopt => Some(Event::Connected),
            Frame::Message(json) => {
                self.fed = true;
                Some(Event::Message(wire::parse(&json)?))
            }
            Frame::Descriptor(name, descriptor) => {
                let lent = descriptor.try_clone()?;
                self.held.insert(name.clone(), descriptor);
                Some(Event::Descriptor(name, lent))
            }
            Frame::DescriptorGone(name) => self.held.remove(&name).map(|_| Event::DescriptorGone(name)),
            Frame::Ping => {
                self.wire.iter_mut().for_each(|wire| wire.queue(Frame::Pong));
                None
            }
            Frame::Retire => {
                (self.door, self.wire, self.held) = (None, None, Descriptors::new());
                self.end_after(self.drain + Duration::from_secs(1));
                Some(Event::Retire)
            }
            Frame::Hello(_) | Frame::Pong => return Err(wire::invalid("the supervisor sent a packet server's frame")),
        })
    }

    fn hang_up(&mut self, error: &io::Error) {
        if !matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) {
            tracing::error!("Leaving the supervisor: {error}");
        }
        self.wire = None;
    }

    /// Has the kernel end the process, whatever it does by then. Zero calls that off.
    fn end_after(&self, delay: Duration) {
        if self.own_process {
            // SAFETY: neither call takes a pointer, and nothing else in the process uses this signal.
            unsafe {
                libc::signal(libc::SIGALRM, libc::SIG_DFL);
                libc::alarm(delay.as_secs() as u32);
            }
        }
    }
}

/// The listening socket. It joins a runtime at its first use, since there is none when the process starts.
struct Door {
    listener: Arc<UnixListener>,
    watched: Option<AsyncFd<Arc<UnixListener>>>,
}

impl Door {
    async fn accept(&mut self) -> Wire {
        loop {
            match self.try_accept().await {
                Ok(wire) => return wire,
                Err(error) => tracing::debug!("Cannot accept the supervisor's connection: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn try_accept(&mut self) -> io::Result<Wire> {
        let watched = match &mut self.watched {
            Some(watched) => watched,
            // SAFETY: this reference to the listener keeps its descriptor open, and is never replaced.
            unwatched => unwatched.insert(unsafe { AsyncFd::register(Arc::clone(&self.listener)) }?),
        };
        Wire::new(watched.async_io(tokio::io::Interest::READABLE, |listener| listener.accept()).await?.0)
    }
}
