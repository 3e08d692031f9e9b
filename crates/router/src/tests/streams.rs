use std::convert::Infallible;

use bytes::Bytes;
use coracle_gateway::body;
use futures::channel::mpsc::unbounded;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rig::*;
use crate::table::{Options, Protocol};

/// Sends back what it gets as it comes, also after an upgrade.
pub async fn echo(number: u8) -> Pod {
    Pod::start(number, |mut request| async move {
        let Some(protocol) = request.headers().get("upgrade").cloned() else {
            return Response::new(body::boxed(request.into_body()));
        };
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(hyper::upgrade::on(&mut request).await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        let response = Response::builder().status(101).header("connection", "upgrade").header("upgrade", protocol);
        response.body(body::empty()).unwrap()
    })
    .await
}

pub async fn upgrade(protocol: &str) -> (TcpStream, String) {
    let mut tcp = TcpStream::connect(HTTP).await.unwrap();
    let request = format!("GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n");
    tcp.write_all(request.as_bytes()).await.unwrap();
    let head = read_head(&mut tcp).await;
    (tcp, head)
}

pub async fn assert_echoes(tcp: &mut TcpStream) {
    tcp.write_u32(7).await.unwrap();
    assert_eq!(tcp.read_u32().await.unwrap(), 7);
}

#[test]
fn bodies_stream_both_ways_at_once_and_http2_keeps_its_trailers() {
    within(async |rig| {
        let _pod = echo(1).await;
        for (protocol, is_http2) in [(Protocol::H2c, true), (Protocol::Https, true), (Protocol::Http1, false)] {
            rig.serve(protocol, &[1], Options::default()).await;
            let (sender, frames) = unbounded::<Result<Frame<Bytes>, Infallible>>();
            let request = Request::post("http://a.test/Chat").header("te", "trailers");
            let mut client = Client::plain(is_http2).await;
            let mut answer = client.send(request, body::boxed(StreamBody::new(frames))).await.into_body();
            for message in [vec![1; 5], vec![2; 3 << 20], vec![3; 5]] {
                sender.unbounded_send(Ok(Frame::data(message.clone().into()))).unwrap();
                let mut heard = Vec::new();
                while heard.len() < message.len() {
                    heard.extend_from_slice(&answer.frame().await.unwrap().unwrap().into_data().unwrap());
                }
                assert!(heard == message);
            }
            let trailer = |name: &str| (name.parse::<http::HeaderName>().unwrap(), http::HeaderValue::from(0));
            let trailers = HeaderMap::from_iter(["grpc-status", "x-real-ip"].map(trailer));
            sender.unbounded_send(Ok(Frame::trailers(trailers))).unwrap();
            drop(sender);
            let expected = is_http2.then(|| HeaderMap::from_iter([trailer("grpc-status")]));
            assert_eq!(answer.collect().await.unwrap().trailers(), expected.as_ref());
        }
    });
}

#[test]
fn a_websocket_is_carried_but_no_switch_to_http2_that_would_pass_by_the_routes() {
    within(async |rig| {
        let _pod = echo(1).await;
        for protocol in [Protocol::Http1, Protocol::Https] {
            rig.serve(protocol, &[2, 1], Options::default()).await;
            let (mut tcp, head) = upgrade("websocket").await;
            assert!(head.starts_with("HTTP/1.1 101") && head.contains("upgrade: websocket"), "{head}");
            assert_echoes(&mut tcp).await;
            assert!(upgrade("websocket, H2C").await.1.starts_with("HTTP/1.1 200"));
        }
    });
}

#[test]
fn a_silent_websocket_or_answer_is_ended() {
    within(async |rig| {
        let _pod = echo(1).await;
        rig.serve(Protocol::Http1, &[1], Options { silence_timeout: Some(2), ..Options::default() }).await;
        let ((mut tcp, head), began) = (upgrade("websocket").await, std::time::Instant::now());
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        let (_, page) = raw(HTTP, "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 9\r\n\r\npart").await;
        assert!(page.ends_with("part") && began.elapsed().as_secs_f32() > 1.9, "{page}");
        assert_eq!(tcp.read(&mut [0]).await.unwrap(), 0);
    });
}
