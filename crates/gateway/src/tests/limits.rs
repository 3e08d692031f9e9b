//! Floods, slow callers, and a kube-apiserver that is not there.

use std::time::Duration;

use futures::future::{Either, select};
use http::Response;
use hyper::body::Incoming;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rig::{Rig, fed, json_of, next_chunk, soon};
use crate::strangers::Strangers;

async fn assert_closes(mut stream: impl AsyncRead + Unpin) {
    // With or without an error, the read ends.
    let _ = soon(stream.read_to_end(&mut Vec::new())).await;
}

async fn assert_try_again(response: Response<Incoming>, cause: &str) {
    assert_eq!((response.status().as_u16(), response.headers()["retry-after"].to_str().unwrap()), (503, "1"));
    let status = json_of(response).await;
    assert_eq!(status["kind"], "Status");
    assert!(status["message"].as_str().unwrap().contains(cause), "{status}");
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

#[test]
fn a_flood_of_endless_requests_does_not_evict_a_newcomer() {
    let strangers = Strangers::new(8);
    let flood = |count| (0..count).map(|_| strangers.admit()).map(|seat| (seat.busy(), seat)).collect::<Vec<_>>();
    let before = flood(8);
    let newcomer = strangers.admit();
    let _after = flood(3);
    assert!(!newcomer.evicted().is_cancelled());
    assert_eq!(before.iter().filter(|(_, seat)| seat.evicted().is_cancelled()).count(), 4);
}

#[tokio::test]
async fn callers_who_never_finish_their_greeting_are_dropped() {
    let rig = Rig::with(|config| config.limits.handshake_timeout = Duration::from_millis(50)).await;
    assert_closes(TcpStream::connect(rig.address).await.unwrap()).await;

    let rig = Rig::with(|config| config.limits.header_timeout = Duration::from_millis(50)).await;
    assert_closes(rig.raw(None, "h2").await).await;
    let mut slow = rig.raw(Some(&rig.user("alice", &[])), "http/1.1").await;
    // On a busy machine it has been dropped already.
    let _ = slow.write_all(b"GET / HTTP/1.1\r\nHo").await;
    assert_closes(slow).await;
}

#[tokio::test]
async fn an_oversized_head_gets_431() {
    let rig = Rig::with(|config| config.limits.header_bytes = 2000).await;
    for mut client in [rig.http1(None).await, rig.http2(None).await] {
        assert_eq!(client.get("/", &[("Padding", &"x".repeat(1000))]).await.status(), 200);
        assert_eq!(client.get("/", &[("Padding", &"x".repeat(3000))]).await.status(), 431);
    }
}

#[tokio::test]
async fn a_bounded_number_of_requests_wait_for_readiness() {
    let rig = Rig::with(|config| config.limits.held_requests = 1).await;
    rig.ready.send_replace(false);
    let (mut one, mut other) = (rig.http2(None).await, rig.http2(None).await);
    let (Either::Left((surplus, held)) | Either::Right((surplus, held))) =
        select(Box::pin(one.get("/", &[])), Box::pin(other.get("/", &[]))).await;
    assert_try_again(surplus, "not ready").await;
    rig.ready.send_replace(true);
    assert_eq!(held.await.status(), 200);
}

#[tokio::test]
async fn without_kube_apiserver_callers_are_told_to_try_again() {
    let rig = Rig::with(|config| config.limits.hold_time = Duration::from_millis(10)).await;
    rig.ready.send_replace(false);
    assert_try_again(rig.http2(None).await.get("/", &[]).await, "not ready").await;

    let rig = Rig::with(|config| config.upstream = None).await;
    assert_try_again(rig.http2(None).await.get("/", &[]).await, "runs no kube-apiserver").await;

    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let rig = Rig::with(|config| config.upstream = not_listening.local_addr().ok()).await;
    assert_try_again(rig.http2(None).await.get("/", &[]).await, "cannot reach").await;
}

#[tokio::test]
async fn an_upstream_of_another_ca_is_told_nothing() {
    let pki = super::rig::Pki::new();
    let (listener, address) = super::rig::listen().await;
    let impostor = super::rig::acceptor(&super::rig::Pki::new());
    let rig = Rig::before(pki, address, |_| {}).await;
    let mut client = rig.http2(None).await;
    let accept = async { impostor.accept(listener.accept().await.unwrap().0).await };
    let (response, accepted) = tokio::join!(client.get("/", &[]), accept);
    assert!(accepted.is_err());
    assert_try_again(response, "certificate").await;
}
