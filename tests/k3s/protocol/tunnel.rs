//! Either end of the tunnel.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::Style;
use super::wire::Stream;

pub const DATA: i64 = 1;
const CONNECT: i64 = 2;
const ERROR: i64 = 3;
pub const PAUSE: i64 = 6;
const RESUME: i64 = 7;
const SYNC_CONNECTIONS: i64 = 8;

const CHUNK: usize = 32 << 10;
/// Frames that may wait for the socket. A pause would mean nothing behind a long queue.
const QUEUED: usize = 8;

/// What has come from the other end.
#[derive(Default)]
pub struct Heard {
    pub kinds: BTreeSet<i64>,
    pub closed: BTreeSet<i64>,
    pub is_pinged: bool,
    pub is_over: bool,
}

struct Connection {
    incoming: mpsc::UnboundedSender<Vec<u8>>,
    paused: watch::Sender<bool>,
}

pub struct Session {
    style: Style,
    outgoing: mpsc::UnboundedSender<(Message, Option<OwnedSemaphorePermit>)>,
    room: Arc<Semaphore>,
    connections: Mutex<BTreeMap<i64, Connection>>,
    heard: watch::Sender<Heard>,
    next_frame: AtomicI64,
    next_connection: AtomicI64,
}

impl Session {
    /// `accept` gets the target and the stream of each connection that the other end dials.
    pub fn start(
        style: Style,
        socket: WebSocketStream<impl Stream>,
        accept: impl Fn(&str, DuplexStream) + Send + 'static,
    ) -> Arc<Self> {
        let ((mut sink, mut source), (outgoing, mut queue)) = (socket.split(), mpsc::unbounded_channel());
        let session = Arc::new(Self {
            style,
            outgoing,
            room: Semaphore::new(QUEUED).into(),
            connections: Mutex::default(),
            heard: watch::Sender::default(),
            // So large that it takes all ten bytes of a varint.
            next_frame: AtomicI64::new(i64::MAX - (1 << 32)),
            next_connection: AtomicI64::new(2),
        });
        tokio::spawn(async move {
            while let Some((message, _room)) = queue.recv().await
                && sink.send(message).await.is_ok()
            {}
        });
        let this = session.clone();
        tokio::spawn(async move {
            while let Some(Ok(message)) = source.next().await {
                match message {
                    Message::Binary(frame) => this.take(&frame, &accept),
                    Message::Ping(payload) => this.heard.send_modify(|heard| heard.is_pinged = payload.is_empty()),
                    Message::Pong(_) => {}
                    _ => break,
                }
            }
            this.connections.lock().clear();
            this.heard.send_modify(|heard| heard.is_over = true);
        });
        session
    }

    pub async fn heard(&self, enough: impl Fn(&Heard) -> bool) {
        let mut heard = self.heard.subscribe();
        let heard = heard.wait_for(|heard| heard.is_over || enough(heard)).await.unwrap();
        assert!(enough(&heard), "the {:?} session ended early", self.style);
    }

    pub fn dial(self: &Arc<Self>, target: &str) -> DuplexStream {
        let id = self.next_connection.fetch_add(1, Ordering::Relaxed);
        let stream = self.open(id);
        self.send(id, CONNECT, target.as_bytes());
        stream
    }

    /// Says whether the session still stands.
    pub fn ping(&self) -> bool {
        self.outgoing.send((Message::Ping(Vec::new().into()), None)).is_ok()
    }

    pub fn end(&self) {
        let _ = self.outgoing.send((Message::text("a text message ends a session"), None));
    }

    pub fn sync_connections(&self) {
        let live: Vec<u8> = self.connections.lock().keys().flat_map(|id| id.to_le_bytes()).collect();
        self.send(0, SYNC_CONNECTIONS, &live);
    }

    pub fn send(&self, connection: i64, kind: i64, payload: &[u8]) {
        let _ = self.outgoing.send((self.frame(connection, kind, payload), None));
    }

    fn frame(&self, connection: i64, kind: i64, payload: &[u8]) -> Message {
        let header = header(self.next_frame.fetch_add(1, Ordering::Relaxed), connection, kind);
        Message::binary([&header, payload].concat())
    }

    fn take(self: &Arc<Self>, mut frame: &[u8], accept: &impl Fn(&str, DuplexStream)) {
        let [_, id, kind] = [(); 3].map(|()| varint(&mut frame));
        if matches!(kind, DATA | CONNECT) {
            varint(&mut frame);
        }
        self.heard.send_modify(|heard| {
            heard.kinds.insert(kind);
            heard.closed.extend((kind == ERROR).then_some(id));
        });
        match kind {
            DATA => match self.connections.lock().get(&id) {
                Some(connection) => drop(connection.incoming.send(frame.to_vec())),
                None => self.send(id, ERROR, b"connection not found"),
            },
            CONNECT => accept(&String::from_utf8_lossy(frame), self.open(id)),
            ERROR => drop(self.connections.lock().remove(&id)),
            PAUSE | RESUME if self.style == Style::New => {
                self.connections.lock().get(&id).map(|connection| connection.paused.send_replace(kind == PAUSE));
            }
            _ => {}
        }
    }

    fn open(self: &Arc<Self>, id: i64) -> DuplexStream {
        let (near, far) = tokio::io::duplex(CHUNK);
        let (mut reader, mut writer) = tokio::io::split(near);
        let ((incoming, mut arrived), (paused, mut pause)) = (mpsc::unbounded_channel(), watch::channel(false));
        self.connections.lock().insert(id, Connection { incoming, paused });
        tokio::spawn(async move {
            while let Some(bytes) = arrived.recv().await
                && writer.write_all(&bytes).await.is_ok()
            {}
            writer.shutdown().await
        });
        let this = self.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; CHUNK];
            while let Ok(length @ 1..) = reader.read(&mut buffer).await
                && pause.wait_for(|is_paused| !is_paused).await.is_ok()
            {
                let room = this.room.clone().acquire_owned().await.ok();
                let _ = this.outgoing.send((this.frame(id, DATA, &buffer[..length]), room));
            }
            this.connections.lock().remove(&id);
            this.send(id, ERROR, b"EOF");
        });
        far
    }
}

fn header(frame: i64, connection: i64, kind: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    for number in [frame, connection, kind].into_iter().chain(matches!(kind, DATA | CONNECT).then_some(15_000)) {
        let mut rest = ((number << 1) ^ (number >> 63)) as u64;
        while rest >= 0x80 {
            bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        bytes.push(rest as u8);
    }
    bytes
}

fn varint(bytes: &mut &[u8]) -> i64 {
    let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| *byte < 0x80).expect("a whole header") + 1);
    *bytes = rest;
    let zigzag = digits.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f));
    (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
}

#[test]
fn the_header_is_the_one_that_k3s_sends() {
    let mut bytes: &[u8] = &[0x02, 0x04, 0x04, 0xb0, 0xea, 0x01];
    assert_eq!(header(1, 2, CONNECT), bytes);
    assert_eq!([(); 4].map(|()| varint(&mut bytes)), [1, 2, CONNECT, 15_000]);
}
