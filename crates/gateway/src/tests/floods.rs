//! Callers without a credential, however many and however slow, do not keep an administrator out.

use std::net::IpAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rig::{Rig, assert_closes, fed, next_chunk, soon};
use crate::Limits;
use crate::proxy::Io;
use crate::strangers::{Seat, Strangers};

const HTTP1: &str = "http/1.1";
const HTTP2: &str = "h2";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A POST with a wrong token, in HPACK.
fn post(stream: u32, path: &str, flags: u8) -> Vec<u8> {
    let block = [b"\x83\x87\x01\x01a\x04", &[path.len() as u8][..], path.as_bytes(), b"\x0f\x08\x0aBearer bad"];
    frame(HEADERS, flags, stream, &block.concat())
}

/// What a caller says before it falls silent.
#[derive(Clone, Copy, Debug)]
enum Stall {
    Nothing,
    HalfAHandshake,
    NoRequest(&'static str),
    HalfAHead(&'static str),
    WrongToken(&'static str),
    /// With a wrong token, to a path that waits for the rest.
    HalfABody(&'static str, &'static str),
}

impl Stall {
    /// Those that the gateway ends by time. The body of a local route is that route's to limit.
    fn after_the_handshake() -> impl Iterator<Item = Self> {
        let each = |it| [Self::NoRequest(it), Self::HalfAHead(it), Self::WrongToken(it), Self::HalfABody(it, "/")];
        [HTTP1, HTTP2].into_iter().flat_map(each)
    }

    async fn open(self, rig: &Rig) -> Box<dyn Io> {
        let http1 = |path, rest| format!("POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer bad\r\n{rest}");
        let (protocol, bytes) = match self {
            Self::Nothing => (None, Vec::new()),
            Self::HalfAHandshake => (None, b"\x16\x03\x01\x02\x00\x01".into()),
            Self::NoRequest(protocol) => (Some(protocol), Vec::new()),
            Self::HalfAHead(HTTP1) => (Some(HTTP1), http1("/", "Padding: ").into()),
            Self::WrongToken(HTTP1) => (Some(HTTP1), http1("/denied", "\r\n").into()),
            Self::HalfABody(HTTP1, path) => (Some(HTTP1), http1(path, "Content-Length: 9\r\n\r\nhalf").into()),
            Self::HalfAHead(_) => (Some(HTTP2), post(1, "/", 0)),
            Self::WrongToken(_) => (Some(HTTP2), post(1, "/denied", END_HEADERS | END_STREAM)),
            Self::HalfABody(_, path) => (Some(HTTP2), post(1, path, END_HEADERS)),
        };
        let mut stream: Box<dyn Io> = match protocol {
            Some(protocol) => Box::new(rig.raw(None, protocol).await),
            None => Box::new(TcpStream::connect(rig.address).await.unwrap()),
        };
        let preface = if protocol == Some(HTTP2) { PREFACE } else { &[] };
        // On a busy machine a short time limit has passed already.
        let _ = stream.write_all(&[preface, &bytes].concat()).await;
        stream
    }
}

async fn assert_administrators_get_in(rig: &Rig) {
    let admin = rig.user("admin", &[]);
    for (who, headers) in [(Some(&admin), &[][..]), (None, &[("Authorization", "Bearer good")])] {
        rig.http1(who).await.seen(headers).await;
        rig.http2(who).await.seen(headers).await;
    }
}

#[tokio::test]
async fn administrators_get_in_while_stalled_callers_of_any_kind_hold_every_seat() {
    let at_local_routes = [HTTP1, HTTP2].map(|protocol| Stall::HalfABody(protocol, "/local/read"));
    let early = [Stall::Nothing, Stall::HalfAHandshake];
    for stall in early.into_iter().chain(Stall::after_the_handshake()).chain(at_local_routes) {
        println!("{stall:?}");
        let rig = Rig::with(|config| config.limits.unproven_connections = 4).await;
        let mut flood = Vec::new();
        for _ in 0..10 {
            flood.push(stall.open(&rig).await);
        }
        assert_administrators_get_in(&rig).await;
        soon(futures::future::select_all(flood.into_iter().map(|it| Box::pin(assert_closes(it))))).await;
    }
}

#[tokio::test]
async fn stalled_callers_of_any_kind_are_dropped_in_time() {
    let short = Duration::from_millis(50);
    let rig = Rig::with(|config| config.limits.handshake_timeout = short).await;
    assert_closes(Stall::HalfAHandshake.open(&rig).await).await;

    let rig = Rig::with(|config| (config.limits.header_timeout, config.limits.body_timeout) = (short, short)).await;
    for stall in Stall::after_the_handshake() {
        println!("{stall:?}");
        assert_closes(stall.open(&rig).await).await;
    }
}

#[tokio::test]
async fn an_endless_head_is_cut_off() {
    let rig = Rig::start().await;
    let accept_encoding_again_and_again = frame(CONTINUATION, 0, 1, &[0x90; 1000]);
    for (protocol, more) in [(HTTP1, vec![b'x'; 16 << 10]), (HTTP2, accept_encoding_again_and_again)] {
        let mut stream = Stall::HalfAHead(protocol).open(&rig).await;
        let endless = async { while stream.write_all(&more).await.is_ok() {} };
        tokio::join!(soon(endless), assert_administrators_get_in(&rig));
    }
}

#[tokio::test]
async fn one_connection_with_a_flood_of_requests_is_closed() {
    let rig = Rig::with(|config| config.limits.unproven_requests = 8).await;
    let mut modest = rig.http2(None).await;
    let (feed, body) = fed();
    let mut echo = modest.send(http::Request::post("/echo"), body).await.unwrap();
    for path in ["/", "/local/read"] {
        let mut flood = Stall::NoRequest(HTTP2).open(&rig).await;
        let requests: Vec<u8> = (0..8).flat_map(|number| post(2 * number + 1, path, END_HEADERS)).collect();
        flood.write_all(&requests).await.unwrap();
        assert_closes(flood).await;
        assert_administrators_get_in(&rig).await;
    }
    feed.unbounded_send("still here").unwrap();
    assert_eq!(next_chunk(&mut echo).await, "still here");
}

#[tokio::test]
async fn a_flood_evicts_its_own_oldest_and_nobody_with_a_credential() {
    let rig = Rig::with(|config| config.limits.unproven_connections = 8).await;
    let admin = rig.user("admin", &[]);
    let token = [("Authorization", "Bearer good")];
    let mut known = [rig.http2(Some(&admin)).await, rig.http2(None).await];
    for client in &mut known {
        client.seen(&token).await;
    }
    let (feed, body) = fed();
    let mut busy = rig.http2(None).await.send(http::Request::post("/echo"), body).await.unwrap();
    let mut rejected = rig.raw(None, "http/1.1").await;
    rejected.write_all(b"GET /denied HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer bad\r\n\r\n").await.unwrap();
    soon(rejected.read_u8()).await.unwrap();

    let mut flood = Vec::new();
    for _ in 0..40 {
        flood.push(TcpStream::connect(rig.address).await.unwrap());
    }
    rig.http2(Some(&admin)).await.seen(&[]).await;
    assert_closes(rejected).await;
    for oldest in flood.drain(..32) {
        assert_closes(oldest).await;
    }
    for client in &mut known {
        client.seen(&token).await;
    }
    feed.unbounded_send("still here").unwrap();
    assert_eq!(next_chunk(&mut busy).await, "still here");
}

fn is_evicted(seat: &Seat) -> bool {
    seat.evicted().is_cancelled()
}

#[test]
fn a_flood_of_endless_requests_does_not_evict_a_newcomer() {
    let strangers = Strangers::new(&Limits { unproven_connections: 8, ..Limits::default() });
    let admit = || strangers.admit([192, 0, 2, 1].into());
    let flood = |count| (0..count).map(|_| admit()).map(|seat| (seat.busy(), seat)).collect::<Vec<_>>();
    let before = flood(8);
    let newcomer = admit();
    let _after = flood(3);
    assert!(!is_evicted(&newcomer));
    assert_eq!(before.iter().filter(|(_, seat)| is_evicted(seat)).count(), 4);
}

#[test]
fn a_flood_from_a_few_machines_never_evicts_a_caller_from_another() {
    let floods: [fn(u16) -> IpAddr; 3] = [
        |_| [192, 0, 2, 1].into(),
        |number| [192, 0, 2, (number % 12) as u8].into(),
        |number| [0x2001, 0xdb8, 0, 0, 0, 0, 0, number].into(),
    ];
    for address in floods {
        let strangers = Strangers::new(&Limits { unproven_connections: 64, ..Limits::default() });
        let distant = strangers.admit([198, 51, 100, 1].into());
        let flood: Vec<_> = (0..1000).map(|number| strangers.admit(address(number))).collect();
        assert!(!is_evicted(&distant));
        assert_eq!(flood.iter().filter(|seat| !is_evicted(seat)).count(), 63);
    }
}
