//! Each of our ends against the other end from the Go library that k3s uses.

use std::net::SocketAddr;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::rig::{Pki, assert_echoes, assert_receives, kubelet, open, soon, stall_a_copy};
use crate::session::MOST_STREAM_BYTES;

/// The running peer, and the first line that it printed.
async fn peer(pki: &Pki, role: &str, arguments: &[&str]) -> (Child, String) {
    let program = pki.dir.path().join("peer");
    let mut build = Command::new("go");
    build.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/peers/remotedialer")).env("CGO_ENABLED", "0");
    let built = build.args(["build", "-buildvcs=false", "-o"]).arg(&program).status().await;
    assert!(built.expect("Go, which scripts/setup installs").success());

    let mut command = Command::new(program);
    command.arg(role).arg(pki.dir.path()).args(arguments).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap();
    let line = soon(BufReader::new(child.stdout.take().unwrap()).lines().next_line()).await;
    (child, line.unwrap().expect("a line from the peer"))
}

#[tokio::test(flavor = "multi_thread")]
async fn our_server_works_with_remotedialers_client() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let server = pki.server().await;
    let _peer = peer(&pki, "agents", &[&server.address.to_string(), "1"]).await;
    let session = server.session("node-0").await;
    assert!(stall_a_copy(&session, kubelet, 64).await < MOST_STREAM_BYTES);

    let refusing = tokio::net::TcpSocket::new_v4().unwrap();
    refusing.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let failure = soon(open(&session, refusing.local_addr().unwrap()).read_u8()).await.unwrap_err();
    assert!(failure.to_string().contains("connection refused"), "{failure}");
}

#[tokio::test(flavor = "multi_thread")]
async fn our_agent_works_with_remotedialers_server() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let (_peer, line) = peer(&pki, "server", &[&kubelet.to_string()]).await;
    let addresses: Vec<SocketAddr> = line.split(' ').map(|address| address.parse().unwrap()).collect();
    let mut agent = pki.agent("a", &addresses[..1], kubelet);
    soon(agent.tunnels.first_connection()).await;
    let through = async || TcpStream::connect(addresses[1]).await.unwrap();

    // The peer lists a tunnel a moment after accepting it, and until then hangs up.
    let mut stalled = soon(async {
        loop {
            let mut stream = through().await;
            if stream.write_u64(64).await.is_ok() && matches!(stream.peek(&mut [0]).await, Ok(1)) {
                return stream;
            }
        }
    })
    .await;
    for _ in 0..32 {
        assert_echoes(through().await, 1).await;
    }
    assert_receives(&mut stalled, 64).await;
    assert_eq!(soon(stalled.read(&mut [0])).await.unwrap(), 0);
}
