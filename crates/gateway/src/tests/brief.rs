//! Small requests to the API, which callers send in turn over one HTTP/1.1 connection.

use std::collections::BTreeSet;

use http::Request;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{self, Client, Pki, Rig, fed, json_of};
use crate::body;

const PODS: &str = "/api/v1/pods";

async fn post(client: &mut Client, path: &str, content: &str) -> Value {
    let head = Request::post(path).header("expect", "100-continue");
    json_of(client.send(head, body::full(content.to_owned())).await.unwrap()).await
}

fn came_by_http1(seen: &Value) -> bool {
    assert!(seen["link"].is_object(), "{seen}");
    seen["host"].is_null()
}

#[tokio::test]
async fn callers_take_turns_on_a_connection_and_keep_their_names_and_bodies() {
    let rig = Rig::start().await;
    let (ann, bob) = (rig.user("ann", &[]), rig.user("bob", &[]));
    let mut callers = [("ann", rig.http2(Some(&ann)).await), ("bob", rig.http1(Some(&bob)).await)];
    let (mut random, mut links) = (fastrand::Rng::with_seed(3), BTreeSet::new());
    for _ in 0..200 {
        let (name, client) = &mut callers[random.usize(..2)];
        let content = "\r\n0\r\n\r\nGET / HTTP/1.1\r\n\r\n".repeat(random.usize(..3));
        let seen = post(client, PODS, &content).await;
        assert_eq!((&seen["headers"]["x-remote-user"], &seen["body"]), (&json!([name]), &json!(content)));
        links.extend(came_by_http1(&seen).then(|| seen["link"]["number"].to_string()));
    }
    assert!((1..20).contains(&links.len()), "{links:?}");
}

#[tokio::test]
async fn a_body_that_falls_short_of_its_length_takes_nothing_from_the_next_caller() {
    let rig = Rig::start().await;
    let (ann, bob) = (rig.user("ann", &[]), rig.user("bob", &[]));
    let mut next = rig.http2(Some(&bob)).await;
    for _ in 0..10 {
        let short = Request::post(PODS).header("content-length", "40");
        let _ = rig.http2(Some(&ann)).await.send(short, body::empty()).await;
        let mut cut = rig.raw(Some(&ann), "http/1.1").await;
        cut.write_all(b"POST /api/v1/pods HTTP/1.1\r\nHost: a\r\nContent-Length: 40\r\n\r\nabc").await.unwrap();
        cut.shutdown().await.unwrap();
        let seen = post(&mut next, PODS, "whole").await;
        assert_eq!((&seen["headers"]["x-remote-user"], &seen["body"]), (&json!(["bob"]), &json!("whole")));
    }
}

#[tokio::test]
async fn what_is_large_slow_lasting_or_a_strangers_goes_the_usual_way() {
    let rig = Rig::start().await;
    let mut client = rig.http2(Some(&rig.user("ann", &[]))).await;
    assert!(came_by_http1(&json_of(client.get(PODS, &[]).await).await));
    for lasting in ["/api/v1/pods?watch=1", "/api/v1/watch/pods", "/api/v1/nodes/a/proxy/x", "/api/log?follow=true"] {
        assert!(!came_by_http1(&json_of(client.get(lasting, &[]).await).await), "{lasting}");
    }
    assert!(!came_by_http1(&post(&mut client, PODS, &"x".repeat(40 << 10)).await));
    assert!(!came_by_http1(&post(&mut rig.http2(None).await, PODS, "").await));

    let (feed, content) = fed();
    feed.unbounded_send("ab").unwrap();
    let late = async move {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        feed.unbounded_send("cd").unwrap();
    };
    let (answer, ()) = tokio::join!(client.send(Request::post(PODS).header("content-length", "4"), content), late);
    assert_eq!(json_of(answer.unwrap()).await["body"], "abcd");
}

#[tokio::test]
async fn an_answer_keeps_its_hundreds_of_warnings() {
    let rig = Rig::start().await;
    let answer = rig.http2(Some(&rig.user("ann", &[]))).await.get("/api/warnings", &[]).await;
    assert_eq!(answer.headers().get_all("warning").iter().count(), 500);
}

/// Its first connection hangs up on a request.
async fn hanging_up() -> Client {
    let pki = Pki::new();
    let ((listener, address), acceptor) = (rig::listen().await, rig::acceptor(&pki));
    tokio::spawn(async move {
        for number in 0.. {
            let mut tls = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            match number {
                0 => assert!(tls.read_u8().await.is_ok()),
                _ => _ = tokio::spawn(rig::serve_stand_in(tls, number)),
            }
        }
    });
    let rig = Rig::before(pki, address, |_| {}).await;
    rig.http2(Some(&rig.user("ann", &[]))).await
}

#[tokio::test]
async fn after_a_broken_connection_a_read_is_repeated_and_a_write_is_not() {
    assert_eq!(json_of(hanging_up().await.get(PODS, &[]).await).await["link"]["number"], 1);
    assert_eq!(hanging_up().await.send(Request::delete(PODS), body::empty()).await.unwrap().status(), 502);
}
