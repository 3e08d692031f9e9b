//! How requests and answers cross.

use bytes::Bytes;
use http::Request;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{self, Pki, Rig, UPSTREAM_STREAMS, assert_echoes, fed, json_of, next_chunk, soon};
use crate::body;

#[tokio::test]
async fn host_path_and_query_arrive_byte_for_byte() {
    let rig = Rig::start().await;
    for mut client in [rig.http1(None).await, rig.http2(None).await] {
        for target in ["//a/../%2e%2E/b%2Fc/./", "/a?", "/a?x=1;y=%zz&&z=+%20&s={a|b}", "/é?é"] {
            let seen = json_of(client.get(target, &[]).await).await;
            assert_eq!((&seen["host"], &seen["target"]), (&json!("api.test"), &json!(target)));
        }
    }
}

#[tokio::test]
async fn bodies_stream_both_ways_without_waiting_for_their_end() {
    let rig = Rig::start().await;
    for mut client in [rig.http1(None).await, rig.http2(None).await] {
        let (feed, body) = fed();
        let mut response = client.send(Request::post("/echo"), body).await.unwrap();
        for word in ["one", "two"] {
            feed.unbounded_send(word).unwrap();
            assert_eq!(next_chunk(&mut response).await, word);
        }
        drop(feed);
        let large = "x".repeat(3 << 20);
        soon(http_body_util::BodyExt::collect(response)).await.unwrap();
        let seen = json_of(client.send(Request::put("/"), body::full(large.clone())).await.unwrap()).await;
        assert!(seen["body"] == large);
    }
}

#[tokio::test]
async fn stalled_readers_and_full_connections_hold_up_nobody() {
    let rig = Rig::start().await;
    let mut stalled = rig.http2(None).await;
    let mut unread = Vec::new();
    for _ in 0..2 * UPSTREAM_STREAMS - 1 {
        unread.push(stalled.get("/endless", &[]).await);
    }
    let mut client = rig.http2(None).await;
    let mut download = client.get("/endless", &[]).await;
    // Long enough for every other stream on its connection to have filled its window.
    let mut received = 0;
    while received < 4 << 20 {
        received += next_chunk(&mut download).await.len();
    }
    for _ in 0..2 * UPSTREAM_STREAMS {
        assert_eq!(client.seen(&[]).await["link"]["number"], 2, "two connections are full, and one more is enough");
    }
}

#[tokio::test]
async fn upgrades_carry_bytes_and_the_callers_identity() {
    let rig = Rig::start().await;
    let alice = rig.user("alice", &[]);
    for (path, protocol) in [("/upgrade", "SPDY/3.1"), ("/upgrade", "websocket"), ("/local/upgrade", "websocket")] {
        let headers = [("Connection", "keep-alive, Upgrade, X-Remote-User"), ("Upgrade", protocol)];
        let response = rig.http1(Some(&alice)).await.get(path, &headers).await;
        assert_eq!(response.status(), 101);
        assert_eq!(response.headers()["upgrade"], protocol);
        assert_eq!(response.headers().get("x-remote-user").is_some_and(|user| user == "alice"), path == "/upgrade");
        let mut stream = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        assert_echoes(&mut stream).await;

        stream.write_all(b"last words").await.unwrap();
        stream.shutdown().await.unwrap();
        let mut rest = String::new();
        soon(stream.read_to_string(&mut rest)).await.unwrap();
        assert_eq!(rest, "last words");
    }
}

#[tokio::test]
async fn a_refused_upgrade_leaves_the_caller_no_raw_connection() {
    let rig = Rig::start().await;
    let mut client = rig.http1(Some(&rig.user("alice", &[]))).await;
    let refused = client.seen(&[("Connection", "Upgrade"), ("Upgrade", "websocket")]).await;
    let next = client.seen(&[("X-Remote-User", "root")]).await;
    assert_eq!(next["headers"]["x-remote-user"], json!(["alice"]));
    assert_ne!(next["link"]["number"], refused["link"]["number"]);
}

#[derive(Clone, Copy)]
enum Fault {
    Refuse,
    GoAway,
    HangUp,
}

/// The first connections each meet their first request with a fault, once its body has begun.
async fn faulty(faults: &'static [Fault]) -> Rig {
    let pki = Pki::new();
    let (listener, address) = rig::listen().await;
    let acceptor = rig::acceptor(&pki);
    tokio::spawn(async move {
        for number in 0.. {
            let tls = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            match faults.get(number) {
                Some(&fault) => tokio::spawn(fail(tls, fault)),
                None => tokio::spawn(rig::serve_stand_in(tls, number)),
            };
        }
    });
    Rig::before(pki, address, |_| {}).await
}

async fn fail(mut tls: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin, fault: Fault) {
    const EMPTY_SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];
    const REFUSE_STREAM_1: &[u8] = &[0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, 7];
    const GO_AWAY_AFTER_NOTHING: &[u8] = &[0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    tls.write_all(EMPTY_SETTINGS).await.unwrap();
    tls.read_exact(&mut [0; 24]).await.unwrap();
    loop {
        let mut head = [0; 9];
        tls.read_exact(&mut head).await.unwrap();
        tls.read_exact(&mut vec![0; usize::from(head[1]) << 8 | usize::from(head[2])]).await.unwrap();
        // DATA, or HEADERS that end the stream.
        if head[3] == 0 || (head[3] == 1 && head[4] & 1 == 1) {
            break;
        }
    }
    match fault {
        Fault::Refuse => tls.write_all(REFUSE_STREAM_1).await.unwrap(),
        Fault::GoAway => tls.write_all(GO_AWAY_AFTER_NOTHING).await.unwrap(),
        Fault::HangUp => return,
    }
    let _ = tokio::io::copy(&mut tls, &mut tokio::io::sink()).await;
}

#[tokio::test]
async fn a_write_that_the_upstream_did_not_take_is_sent_again_whole() {
    let cases: [&[Fault]; 3] = [&[Fault::Refuse], &[Fault::GoAway], &[Fault::GoAway, Fault::Refuse]];
    for faults in cases {
        let rig = faulty(faults).await;
        let text = "0123456789".repeat(10_000);
        let content = body::full(Bytes::from(text.clone()));
        let seen = json_of(rig.http2(None).await.send(Request::post("/"), content).await.unwrap()).await;
        assert_eq!(seen["link"]["number"], faults.len());
        assert!(seen["body"] == text);
    }
}

#[tokio::test]
async fn a_slow_body_with_a_wrong_token_does_not_hold_the_turn_of_a_last_try() {
    let rig = faulty(&[Fault::GoAway, Fault::GoAway]).await;
    let (feed, content) = fed();
    feed.unbounded_send("and no more").unwrap();
    let head = Request::post("/denied").header("authorization", "Bearer bad");
    assert_eq!(rig.http2(None).await.send(head, content).await.unwrap().status(), 401);
}

#[tokio::test]
async fn after_a_broken_connection_a_read_is_repeated_and_a_write_is_not() {
    let rig = faulty(&[Fault::HangUp]).await;
    assert_eq!(rig.http2(None).await.seen(&[]).await["link"]["number"], 1);

    let rig = faulty(&[Fault::HangUp]).await;
    let response = rig.http2(None).await.send(Request::post("/"), body::full("once")).await.unwrap();
    assert_eq!(response.status(), 502);
    assert!(!response.headers().contains_key("retry-after"));
}

#[tokio::test]
async fn shutdown_does_not_wait_for_streams_or_upgrades() {
    let rig = Rig::start().await;
    let _watch = rig.http2(None).await.get("/endless", &[]).await;
    let _silent = tokio::net::TcpStream::connect(rig.address).await.unwrap();
    let exec = rig.http1(None).await.get("/upgrade", &[("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1")]).await;
    let mut exec = TokioIo::new(hyper::upgrade::on(exec).await.unwrap());
    rig.shutdown.cancel();
    soon(rig.serving).await.unwrap();
    assert!(soon(exec.read_u8()).await.is_err());
}
