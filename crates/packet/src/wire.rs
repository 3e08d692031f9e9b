//! Frames on the control socket: a byte for the kind, four for the length (big-endian), and the payload.
//!
//! Between releases only the hand-over is spoken, and it must stay as it is: on every connection the packet
//! server sends `Hello` and then its `Descriptor`s, and it obeys `Retire`. All else stays within one build.

use std::any::type_name;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::{LONGEST_MESSAGE, MOST_DESCRIPTORS};

pub(crate) const PROTOCOL: u32 = 1;
const HEADER: usize = 5;

pub(crate) type Descriptors = BTreeMap<String, Arc<OwnedFd>>;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub protocol: u32,
    /// How many follow.
    pub descriptors: usize,
    #[serde(default)]
    pub fed: bool,
}

pub(crate) enum Frame {
    Hello(Hello),
    Descriptor(String, Arc<OwnedFd>),
    Retire,
    Adopt,
    Message(Vec<u8>),
    DescriptorGone(String),
    Ping,
    Pong,
}

impl Frame {
    pub fn message(message: &impl Serialize) -> io::Result<Self> {
        let json = serde_json::to_vec(message)?;
        check_length(json.len())?;
        Ok(Self::Message(json))
    }

    fn encode(self) -> Outgoing {
        let (kind, payload, descriptor) = match self {
            Self::Hello(hello) => (1, serde_json::to_vec(&hello).unwrap_or_default(), None),
            Self::Descriptor(name, descriptor) => (2, name.into_bytes(), Some(descriptor)),
            Self::Retire => (3, Vec::new(), None),
            Self::Adopt => (16, Vec::new(), None),
            Self::Message(json) => (17, json, None),
            Self::DescriptorGone(name) => (18, name.into_bytes(), None),
            Self::Ping => (19, Vec::new(), None),
            Self::Pong => (20, Vec::new(), None),
        };
        let [a, b, c, d] = (payload.len() as u32).to_be_bytes();
        Outgoing { header: [kind, a, b, c, d], payload, descriptor, sent: 0 }
    }

    fn decode(kind: u8, payload: Vec<u8>, descriptor: Option<OwnedFd>) -> io::Result<Self> {
        let name = |payload| String::from_utf8(payload).map_err(|_| invalid("a descriptor's name is not text"));
        Ok(match (kind, descriptor) {
            (1, _) => Self::Hello(parse(&payload)?),
            (2, Some(descriptor)) => Self::Descriptor(name(payload)?, Arc::new(descriptor)),
            (2, None) => return Err(invalid("a descriptor did not arrive; raise the limit on open files")),
            (3, _) => Self::Retire,
            (16, _) => Self::Adopt,
            (17, _) => Self::Message(payload),
            (18, _) => Self::DescriptorGone(name(payload)?),
            (19, _) => Self::Ping,
            (20, _) => Self::Pong,
            _ => return Err(invalid(format!("a frame is of the unknown kind {kind}"))),
        })
    }
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.into())
}

/// The error quotes nothing, since a message may hold a key.
pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| invalid(format!("a message is no {} (at byte {})", type_name::<T>(), error.column())))
}

fn check_length(length: usize) -> io::Result<usize> {
    match length {
        ..=LONGEST_MESSAGE => Ok(length),
        _ => Err(invalid(format!("a message of {length} bytes is over the limit of {} MiB", LONGEST_MESSAGE >> 20))),
    }
}

struct Outgoing {
    header: [u8; HEADER],
    payload: Vec<u8>,
    descriptor: Option<Arc<OwnedFd>>,
    sent: usize,
}

#[derive(Default)]
pub(crate) struct Incoming {
    header: [u8; HEADER],
    payload: Vec<u8>,
    descriptor: Option<OwnedFd>,
    received: usize,
}

impl Incoming {
    /// Never reads past the frame's end, so a descriptor belongs to the frame that it came with.
    pub fn read(&mut self, socket: &UnixStream) -> io::Result<Frame> {
        loop {
            let missing = match self.received.checked_sub(HEADER) {
                None => &mut self.header[self.received..],
                Some(have) => {
                    let [kind, length @ ..] = self.header;
                    self.payload.resize(check_length(u32::from_be_bytes(length) as usize)?, 0);
                    if have == self.payload.len() {
                        let whole = std::mem::take(self);
                        return Frame::decode(kind, whole.payload, whole.descriptor);
                    }
                    &mut self.payload[have..]
                }
            };
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut extra = RecvAncillaryBuffer::new(&mut space);
            let got =
                rustix::net::recvmsg(socket, &mut [IoSliceMut::new(missing)], &mut extra, RecvFlags::CMSG_CLOEXEC)?;
            for message in extra.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptor = descriptors.last();
                }
            }
            if got.bytes == 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "the control socket was closed"));
            }
            self.received += got.bytes;
        }
    }
}

#[derive(Default)]
struct Outbox {
    frames: VecDeque<Outgoing>,
    bytes: usize,
}

impl Outbox {
    fn write(&mut self, socket: &UnixStream) -> io::Result<()> {
        while let Some(frame) = self.frames.front_mut() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut extra = SendAncillaryBuffer::new(&mut space);
            let descriptor = frame.descriptor.as_ref().filter(|_| frame.sent == 0).map(AsFd::as_fd);
            if descriptor.is_some() {
                extra.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
            }
            let rest = [&frame.header[frame.sent.min(HEADER)..], &frame.payload[frame.sent.saturating_sub(HEADER)..]];
            let sent = rustix::net::sendmsg(socket, &rest.map(IoSlice::new), &mut extra, SendFlags::NOSIGNAL)?;
            self.bytes -= sent;
            frame.sent += sent;
            if frame.sent == HEADER + frame.payload.len() {
                self.frames.pop_front();
            }
        }
        Ok(())
    }
}

/// One end of a control connection. Half-read and half-written frames stay here, so every wait is cancel-safe.
pub(crate) struct Wire {
    socket: AsyncFd<UnixStream>,
    incoming: Incoming,
    outbox: Outbox,
}

impl Wire {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // SAFETY: the stream owns its descriptor, and is never replaced.
        let socket = unsafe { AsyncFd::register(socket) }?;
        Ok(Self { socket, incoming: Incoming::default(), outbox: Outbox::default() })
    }

    /// Writes what the socket takes at once. The rest, and any error, is left to the next wait.
    pub fn queue(&mut self, frame: Frame) {
        let frame = frame.encode();
        self.outbox.bytes += HEADER + frame.payload.len();
        self.outbox.frames.push_back(frame);
        let _ = self.outbox.write(self.socket.get_ref());
    }

    pub fn unsent(&self) -> usize {
        self.outbox.bytes
    }

    /// The next frame, or `None` when the last of what was queued has just been written.
    pub async fn advance(&mut self) -> io::Result<Option<Frame>> {
        poll_fn(|context| match self.poll_read(context) {
            Poll::Ready(frame) => Poll::Ready(frame.map(Some)),
            Poll::Pending if self.unsent() == 0 => Poll::Pending,
            Poll::Pending => self.poll_write(context).map_ok(|()| None),
        })
        .await
    }

    pub async fn next(&mut self) -> io::Result<Frame> {
        loop {
            if let Some(frame) = self.advance().await? {
                return Ok(frame);
            }
        }
    }

    /// What a packet server of any release says first.
    pub async fn greeting(&mut self) -> io::Result<(Hello, Descriptors)> {
        let Frame::Hello(hello) = self.next().await? else { return Err(invalid("it did not say hello")) };
        if hello.protocol != PROTOCOL {
            return Err(invalid(format!("it speaks hand-over protocol {}, not {PROTOCOL}", hello.protocol)));
        }
        if hello.descriptors > MOST_DESCRIPTORS {
            return Err(invalid(format!("it holds more than {MOST_DESCRIPTORS} descriptors")));
        }
        let mut held = Descriptors::new();
        for _ in 0..hello.descriptors {
            let Frame::Descriptor(name, descriptor) = self.next().await? else {
                return Err(invalid("it sent fewer descriptors than it announced"));
            };
            held.insert(name, descriptor);
        }
        Ok((hello, held))
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Frame>> {
        loop {
            let mut ready = ready!(self.socket.poll_read_ready(context))?;
            if let Ok(frame) = ready.try_io(|socket| self.incoming.read(socket.get_ref())) {
                return Poll::Ready(frame);
            }
        }
    }

    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.socket.poll_write_ready(context))?;
            if let Ok(written) = ready.try_io(|socket| self.outbox.write(socket.get_ref())) {
                return Poll::Ready(written);
            }
        }
    }
}
