use std::cell::Cell;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::rig::*;
use super::streams::{assert_echoes, echo, upgrade};
use crate::table::{Options, Protocol, Routes};
use crate::{PortState, Ports};

#[test]
fn it_serves_without_a_supervisor_and_is_adopted_and_succeeded_without_a_loss() {
    within(async |rig| {
        let (_pod, done) = (echo(1).await, Cell::new(false));
        rig.endpoints("web", Protocol::Http1, &[1]);
        let hosts = [("old.test".into(), vec![prefix("/", refuse(410))])].into();
        rig.publish(Routes { hosts, default: Some(to("web")) }).await;
        let (mut socket, _) = upgrade("websocket").await;
        let mut idle = TcpStream::connect(HTTP).await.unwrap();
        tokio::io::AsyncWriteExt::write_all(&mut idle, b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").await.unwrap();
        read_head(&mut idle).await;
        let load = async {
            while !done.get() {
                assert_eq!(get("a.test", "/").await.0, 200);
            }
        };
        let changes = async {
            rig.restart("1").await;
            assert_eq!(get("old.test", "/").await.0, 410);
            rig.serve(Protocol::Http1, &[1], Options::default()).await;
            assert_eq!(get("old.test", "/").await.0, 200);
            rig.restart("2").await;
            rig.serve(Protocol::Http1, &[1], Options::default()).await;
            done.set(true);
        };
        tokio::join!(load, changes);
        // The predecessor lets go of what is idle, and of nothing else.
        assert_eq!(idle.read(&mut [0]).await.unwrap(), 0);
        assert_echoes(&mut socket).await;
    });
}

#[test]
fn a_port_is_left_to_its_holder_taken_when_free_and_given_up_on_request() {
    within(async |rig| {
        let holder = std::net::TcpListener::bind(HTTP).unwrap();
        rig.router.publish();
        let mut status = rig.router.status();
        let first = status.wait_for(|status| status.https == PortState::Serving).await.unwrap().clone();
        let ending = format!("(process {}) has port 80", std::process::id());
        assert!(matches!(&first.http, PortState::Failed(why) if why.ends_with(&ending)), "{first:?}");
        drop(holder);
        status.wait_for(|status| status.http == PortState::Serving).await.unwrap();
        assert_eq!(get("a.test", "/").await.0, 404);

        rig.router.set_ports(Ports { http: false, https: true });
        rig.router.publish();
        status.wait_for(|status| status.http == PortState::Off).await.unwrap();
        eventually(async || std::net::TcpListener::bind(HTTP).is_ok()).await;
        assert!(std::net::TcpListener::bind(HTTPS).is_err());
        tokio::spawn(rig.router.clone().stop());
        eventually(async || std::net::TcpListener::bind(HTTPS).is_ok()).await;
    });
}
