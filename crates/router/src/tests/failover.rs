use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::rig::*;
use super::streams::{assert_echoes, echo, upgrade};
use crate::limits;
use crate::table::{Options, Protocol, Routes};

const EMPTY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

#[test]
fn endpoints_take_turns_and_one_that_refuses_loses_no_request() {
    within(async |rig| {
        let _pods = (Pod::mirror(1).await, Pod::mirror(2).await);
        for protocol in [Protocol::Http1, Protocol::H2c, Protocol::Https] {
            rig.serve(protocol, &[1, 3, 2, 4], Options::default()).await;
            let (mut client, mut served) = (Client::plain(false).await, String::new());
            for _ in 0..6 {
                let (_, seen) = client.ask("POST", "http://a.test/", "sent").await;
                assert!(seen.ends_with("\nsent"), "{seen}");
                served += &seen[..1];
            }
            assert!(served == "121212" || served == "212121", "{served}");
        }
    });
}

#[test]
fn a_pod_that_has_vanished_loses_no_request() {
    within(async |rig| {
        let _pods = (Pod::mirror(1).await, Pod::mirror(2).await);
        rig.serve(Protocol::Http1, &[1, 2], Options::default()).await;
        let mut client = Client::plain(false).await;
        let mut ask_each = async |method| {
            for _ in 0..2 {
                assert_eq!(client.ask(method, "http://a.test/", "sent").await.0, 200);
            }
        };
        ask_each("GET").await;
        rig.net.sh("nft 'table ip gone { chain in { type filter hook input priority 0
                    ip daddr { 10.42.0.2, 10.42.0.3 } tcp dport 8080 drop; }; }'");
        // With a kept connection, and then without.
        ask_each("PUT").await;
        rig.serve(Protocol::Http1, &[1, 3], Options::default()).await;
        ask_each("POST").await;
    });
}

#[test]
fn a_vanished_pod_is_given_up_also_over_http2_and_for_a_post() {
    within(async |rig| {
        let _pods = (Pod::mirror(1).await, Pod::mirror(2).await);
        rig.endpoints("one", Protocol::Http1, &[1, 2]);
        rig.endpoints("two", Protocol::H2c, &[1, 2]);
        let paths = vec![prefix("/one", to("one")), prefix("/two", to("two"))];
        rig.publish(Routes { hosts: [("a.test".into(), paths)].into(), default: None }).await;
        let ask_each = async |method, url| {
            let mut client = Client::plain(false).await;
            client.ask(method, url, "").await.0.max(client.ask(method, url, "").await.0)
        };
        let both = async || tokio::join!(ask_each("POST", "http://a.test/one"), ask_each("GET", "http://a.test/two"));
        assert_eq!(both().await, (200, 200));
        rig.net.sh("nft 'table ip gone { chain in { type filter hook input priority 0
                    ip daddr 10.42.0.2 tcp dport 8080 drop; }; }'");
        assert_eq!(both().await, (502, 200));
    });
}

#[test]
fn only_an_idempotent_request_is_repeated_once_a_pod_may_have_acted_on_it() {
    within(async |rig| {
        let (listener, heard) = (TcpListener::bind(pod_address(1)).await.unwrap(), Arc::new(AtomicUsize::new(0)));
        let count = heard.clone();
        tokio::spawn(async move {
            while let Ok((mut tcp, _)) = listener.accept().await {
                read_head(&mut tcp).await;
                count.fetch_add(1, SeqCst);
            }
        });
        rig.serve(Protocol::Http1, &[1], Options::default()).await;
        let mut client = Client::plain(false).await;
        for (method, times) in [("POST", 1), ("GET", 1 + limits::REPEATS)] {
            assert_eq!((client.ask(method, "http://a.test/", "").await.0, heard.swap(0, SeqCst)), (502, times));
        }
    });
}

#[test]
fn a_post_that_crosses_with_the_closing_of_a_kept_connection_is_sent_again() {
    within(async |rig| {
        let listener = TcpListener::bind(pod_address(1)).await.unwrap();
        rig.serve(Protocol::Http1, &[1], Options::default()).await;
        let mut client = Client::plain(false).await;
        let answer = async || {
            let (mut tcp, _) = listener.accept().await.unwrap();
            read_head(&mut tcp).await;
            assert_eq!(tcp.read_u8().await.unwrap(), b'x');
            tcp.write_all(EMPTY).await.unwrap();
            tcp
        };
        let (_, kept) = tokio::join!(client.ask("POST", "http://a.test/", "x"), answer());
        // Holds the next request on its way, for the FIN to pass it.
        let port = kept.peer_addr().unwrap().port();
        rig.net.sh(&format!(
            "nft 'table ip slow {{ chain in {{ type filter hook input priority 0
             tcp sport {port} tcp flags psh counter drop; }}; }}'"
        ));
        let close = async {
            eventually(async || !rig.net.sh("nft list table ip slow").contains("packets 0")).await;
            drop(kept);
            answer().await
        };
        assert_eq!(tokio::join!(client.ask("POST", "http://a.test/", "x"), close).0.0, 200);
    });
}

#[test]
fn pods_that_are_replaced_under_load_drop_no_request() {
    within(async |rig| {
        for protocol in [Protocol::Http1, Protocol::H2c] {
            let (mut old, done, answered) = (Pod::mirror(1).await, Cell::new(false), Cell::new(0));
            rig.serve(protocol, &[1], Options::default()).await;
            let load = async |is_http2| {
                let mut client = Client::plain(is_http2).await;
                while !done.get() {
                    let (status, page) = client.ask("GET", "http://a.test/", "").await;
                    assert_eq!(status, 200, "{page}");
                    answered.set(answered.get() + 1);
                }
            };
            let roll = async {
                for number in 2..8 {
                    let (new, enough) = (Pod::mirror(number).await, answered.get() + 20);
                    rig.serve(protocol, &[number - 1, number], Options::default()).await;
                    eventually(async || answered.get() > enough).await;
                    // As often happens, the pod is gone before the node hears of it.
                    std::mem::replace(&mut old, new).kill().await;
                    rig.serve(protocol, &[number], Options::default()).await;
                }
                done.set(true);
            };
            tokio::join!(roll, futures::future::join_all([false, false, true, true].map(load)));
            old.kill().await;
        }
    });
}

#[test]
fn what_is_under_way_to_a_removed_endpoint_finishes() {
    within(async |rig| {
        let _pod = echo(1).await;
        for protocol in [Protocol::Http1, Protocol::H2c] {
            rig.serve(protocol, &[1], Options::default()).await;
            let (mut socket, _) = upgrade("websocket").await;
            let mut upload = tokio::net::TcpStream::connect(HTTP).await.unwrap();
            upload.write_all(b"POST / HTTP/1.0\r\nHost: a.test\r\nContent-Length: 4\r\n\r\n").await.unwrap();
            read_head(&mut upload).await;
            rig.serve(protocol, &[], Options::default()).await;
            assert_eq!(get("a.test", "/").await.0, 503);
            assert_echoes(&mut socket).await;
            assert_echoes(&mut upload).await;
        }
    });
}
