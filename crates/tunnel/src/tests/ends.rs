//! Our agent and our server together, over TLS on loopback.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::EgressMode;
use coracle_pki::Subject;
use coracle_watch::{Items, Node};
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::sync::watch;

use super::rig::{Pki, assert_echoes, assert_receives, kubelet, listen, open, soon, stall_a_copy, until};
use crate::nodes::route::NodeIndex;
use crate::session::{self, WINDOW_BYTES};
use crate::{Dial, NodeDialer, splice};

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_copy_of_a_gigabyte_holds_one_window_and_stalls_nothing_else() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let server = pki.server().await;
    let _agent = pki.agent("a", &[server.address], kubelet);
    assert!(stall_a_copy(&server.session("a").await, kubelet, 1024).await <= WINDOW_BYTES);
}

#[tokio::test]
async fn only_the_kubelet_is_reached_wherever_it_is_bound_and_a_refusal_cuts_no_other_stream() {
    let (pki, kubelet, (other, other_address)) = (Pki::new(), kubelet("127.0.0.2").await, listen().await);
    let server = pki.server().await;
    let _agent = pki.agent("a", &[server.address], kubelet);
    let session = server.session("a").await;
    let earlier = open(&session, kubelet);
    let refusal = soon(open(&session, other_address).read_u8()).await.unwrap_err();
    assert_eq!(refusal.to_string(), format!("the node does not allow tcp/{other_address}"));
    assert!(other.accept().now_or_never().is_none());
    assert_echoes(earlier, 1).await;
}

#[tokio::test]
async fn output_is_whole_even_if_input_goes_on_after_the_far_end_has_closed() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let server = pki.server().await;
    let _agent = pki.agent("a", &[server.address], kubelet);
    let session = server.session("a").await;
    let mut far = open(&session, kubelet);
    far.write_u64(1).await.unwrap();
    until(|| far.write(&[]).now_or_never()?.err()).await;

    let (mut user, near) = tokio::io::duplex(1024);
    tokio::spawn(splice(near, far));
    soon(user.write_all(&[0; 100_000])).await.unwrap();
    assert_receives(&mut user, 1).await;
}

#[tokio::test]
async fn only_a_kubelets_certificate_opens_a_tunnel_and_only_under_its_own_name() {
    let pki = Pki::new();
    let server = pki.server().await;
    let others = [
        None,
        Some(Subject::client("system:admin", Some("system:masters"))),
        Some(Subject::client("system:node:a", None)),
        Some(Subject::client("a", Some("system:nodes"))),
        Some(Subject::client("system:node:", Some("system:nodes"))),
    ];
    for who in others {
        let refusal = session::connect(pki.secure(server.address, who.as_ref()).await, server.url()).await.err();
        assert!(refusal.unwrap().to_string().contains("403"));
    }
    let tls = pki.secure(server.address, Some(&Subject::kubelet_client("b"))).await;
    let _link = session::connect(tls, server.url() + "?node=a").await.unwrap();
    server.session("b").await;
    assert!(!server.tunnels.heard_within("a", Duration::MAX));
}

#[tokio::test]
async fn a_new_tunnel_replaces_a_dead_one_whose_end_leaves_the_new_one_in_place() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let server = pki.server().await;
    let tls = pki.secure(server.address, Some(&Subject::kubelet_client("a"))).await;
    let _never_run = session::connect(tls, server.url()).await.unwrap();
    let old = server.session("a").await;
    let mut hanging = open(&old, kubelet);

    let _agent = pki.agent("a", &[server.address], kubelet);
    let new = until(|| server.tunnels.session("a").filter(|session| *session != old)).await;
    soon(hanging.read_u8()).await.unwrap_err();
    assert!(!old.heard_within(Duration::from_secs(1)) && old.heard_within(Duration::from_secs(59)));
    assert!(server.tunnels.session("a") == Some(new.clone()));
    assert_echoes(open(&new, kubelet), 1).await;
}

#[tokio::test]
async fn an_agent_follows_the_list_past_a_hanging_server_and_keeps_the_last_when_it_empties() {
    let (pki, kubelet, (_hanging, hanging)) = (Pki::new(), kubelet("127.0.0.1").await, listen().await);
    let (first, second) = (pki.server().await, pki.server().await);
    let mut agent = pki.agent("a", &[hanging, first.address], kubelet);
    soon(agent.tunnels.first_connection()).await;
    let session = first.session("a").await;

    agent.servers.send_replace(BTreeSet::new());
    assert_echoes(open(&session, kubelet), 1).await;

    agent.servers.send_replace([second.address].into());
    until(|| first.tunnels.session("a").is_none().then_some(())).await;
    assert_echoes(open(&second.session("a").await, kubelet), 1).await;

    agent.supervisor.stop().await;
    until(|| second.tunnels.session("a").is_none().then_some(())).await;
}

#[tokio::test]
async fn a_servers_node_gives_up_a_dead_address_when_only_its_own_is_listed() {
    let (pki, kubelet, socket) = (Pki::new(), kubelet("127.0.0.1").await, TcpSocket::new_v4().unwrap());
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let own: std::net::SocketAddr = "127.0.0.2:6443".parse().unwrap();
    let agent = pki.agent_on(Some(own.ip()), "a", &[socket.local_addr().unwrap()], kubelet);
    until(|| (agent.tunnels.healths.borrow().len() == 1).then_some(())).await;
    agent.servers.send_replace([own].into());
    until(|| agent.tunnels.healths.borrow().is_empty().then_some(())).await;
}

#[tokio::test]
async fn an_agent_names_what_it_waits_for_and_a_servers_stop_ends_its_tunnels() {
    let (pki, kubelet, socket) = (Pki::new(), kubelet("127.0.0.1").await, TcpSocket::new_v4().unwrap());
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let agent = pki.agent("a", &[socket.local_addr().unwrap()], kubelet);
    let mut tunnels = agent.tunnels.clone();
    let waiting = tokio::spawn(async move { tunnels.first_connection().await });
    let cause = until(|| agent.supervisor.board().report().waiting.pop()?.cause).await;
    assert!(cause.contains("Connection refused"), "{cause}");

    let server = pki.server_on(socket.listen(8).unwrap());
    soon(waiting).await.unwrap();
    assert_eq!(agent.supervisor.board().report().waiting, []);
    let mut stream = open(&server.session("a").await, kubelet);
    server.supervisor.stop().await;
    soon(stream.read_u8()).await.unwrap_err();
    assert!(server.tunnels.session("a").is_none());
}

#[tokio::test]
async fn a_dial_names_a_node_that_has_no_tunnel_and_works_once_it_has() {
    let (pki, kubelet) = (Pki::new(), kubelet("127.0.0.1").await);
    let server = pki.server().await;
    let node = Node { has_agent: true, kubelet_port: Some(kubelet.port()), ..Node::default() };
    let dialer = NodeDialer {
        mode: EgressMode::Agent,
        own_node: None,
        nodes: watch::channel(Some(Arc::new(NodeIndex::new(&Items::from([("a".to_owned(), node)]))))).1,
        pods: watch::channel(Some(Arc::default())).1,
        tunnels: server.tunnels.clone(),
    };
    let refusal = dialer.dial("a", kubelet.port()).await.err().unwrap().to_string();
    assert!(refusal.starts_with("node a has no tunnel"), "{refusal}");
    let _agent = pki.agent("a", &[server.address], kubelet);
    server.session("a").await;
    assert_echoes(dialer.dial("a", kubelet.port()).await.unwrap(), 1).await;
}
