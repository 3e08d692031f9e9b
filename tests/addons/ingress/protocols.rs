//! What is not plain HTTP/1.1, from one node's door to a pod on another.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv6Addr, TcpListener};

use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::{PutRequest, WatchCreateRequest, WatchRequest, watch_request};
use coracle_store::{Endpoint, Store};
use futures::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use serde_json::json;

use super::kit::*;
use crate::harness::{PATIENCE, Sandbox, eventually};
use crate::world::world;

/// Routes `NAME.test` to listeners in both pods, and returns once the route and its endpoints are there.
fn route(cluster: &Sandbox, name: &str, port: u16, protocol: &str, serve: impl Fn(TcpListener)) -> Door {
    for pod in pods(cluster) {
        serve(pod.net.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap()));
    }
    let ports = json!([{"port": 80, "targetPort": port, "appProtocol": protocol}]);
    let service = object("v1", "Service", name, json!({"spec": {"selector": {"role": "backend"}, "ports": ports}}));
    apply(cluster, &[service, site(name, &format!("{name}.test"), name)]);
    let door = Door::of(cluster, "server-1");
    // Another test's default backend may answer first, and it is no HTTP/2 server and makes no upgrade.
    eventually("the route", PATIENCE, || {
        let reply = door.send("GET", &format!("{name}.test/"), "")?;
        let is_ours = reply.head.contains("grpc-status") || reply.status == 426;
        if is_ours { Ok(()) } else { Err(reply.head) }
    });
    door
}

#[test]
fn a_websocket_carries_bytes_both_ways() {
    let cluster = world();
    let echo = |stream: std::net::TcpStream| -> std::io::Result<()> {
        let mut reader = BufReader::new(&stream);
        let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        if !head.iter().any(|line| line.eq_ignore_ascii_case("upgrade: websocket")) {
            return (&stream).write_all(b"HTTP/1.1 426 Upgrade Required\r\nConnection: close\r\n\r\n");
        }
        (&stream)
            .write_all(b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")?;
        std::io::copy(&mut reader, &mut &stream).map(drop)
    };
    let door = route(&cluster, "socket", 8901, "kubernetes.io/ws", |listener| {
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|it| drop(std::thread::spawn(move || echo(it))))
        });
    });
    let stream = door.connect(80).unwrap();
    let mut lines = BufReader::new(&stream).lines().map(Result::unwrap);
    (&stream)
        .write_all(b"GET / HTTP/1.1\r\nHost: socket.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .unwrap();
    let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    assert!(head[0].starts_with("HTTP/1.1 101"), "{head:?}");
    for word in ["there", "and back"] {
        writeln!(&stream, "{word}").unwrap();
        assert_eq!(lines.next().unwrap(), word);
    }
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "socket"]);
}

/// The datastore stands in for an application.
#[test]
fn grpc_calls_streams_and_errors_pass_over_http2() {
    let (cluster, runtime, directory) =
        (world(), tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let store = runtime.block_on(Store::open(&Endpoint::sqlite(directory.path().join("state.db")))).unwrap();
    let door = route(&cluster, "grpc", 8902, "kubernetes.io/h2c", |listener| {
        listener.set_nonblocking(true).unwrap();
        let store = store.clone();
        runtime.spawn(async move { store.serve_tcp(listener.try_into().unwrap(), Default::default()).await });
    });
    let mut connection = Some(door.connect(80).unwrap());
    let connector = tower::service_fn(move |_| {
        let connection = connection.take().expect("one connection");
        connection.set_nonblocking(true).unwrap();
        std::future::ready(tokio::net::TcpStream::from_std(connection).map(TokioIo::new))
    });
    let calls = async {
        let address = tonic::transport::Endpoint::from_static("http://grpc.test");
        let channel = address.connect_with_connector(connector).await.unwrap();
        let create = WatchCreateRequest { key: "a".into(), ..Default::default() };
        let request = WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(create)) };
        let requests = stream::iter([request]).chain(stream::pending());
        let mut events = WatchClient::new(channel.clone()).watch(requests).await.unwrap().into_inner();
        assert!(events.message().await.unwrap().unwrap().created);
        let mut kv = KvClient::new(channel);
        kv.put(PutRequest { key: "a".into(), value: "b".into(), ..Default::default() }).await.unwrap();
        assert_eq!(events.message().await.unwrap().unwrap().events[0].kv.as_ref().unwrap().value, "b");
        assert_eq!(kv.put(PutRequest::default()).await.unwrap_err().code(), tonic::Code::InvalidArgument);
    };
    runtime.block_on(async { tokio::time::timeout(PATIENCE, calls).await }).unwrap();
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "grpc"]);
}
