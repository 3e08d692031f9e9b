//! Slow callers, and a kube-apiserver that is not there.

use std::time::Duration;

use futures::future::{Either, select};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::rig::{Rig, assert_closes, fed, json_of};
use crate::pace::paced;

async fn assert_try_again(response: Response<Incoming>, cause: &str) {
    assert_eq!((response.status().as_u16(), response.headers()["retry-after"].to_str().unwrap()), (503, "1"));
    let status = json_of(response).await;
    assert_eq!(status["kind"], "Status");
    assert!(status["message"].as_str().unwrap().contains(cause), "{status}");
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

#[tokio::test(start_paused = true)]
async fn a_body_may_take_any_time_if_it_keeps_its_pace_or_its_caller_is_known() {
    for (bytes_a_second, is_stranger, arrives) in [(1000, true, true), (500, true, false), (1, false, true)] {
        let ((feed, content), chunk) = (fed(), &*"x".repeat(bytes_a_second).leak());
        tokio::spawn(async move {
            for _ in 0..100 {
                let _ = feed.unbounded_send(chunk);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        let outcome = paced(content, Duration::from_secs(32), move || is_stranger).collect().await;
        assert_eq!(outcome.is_ok(), arrives, "{bytes_a_second}");
    }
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
