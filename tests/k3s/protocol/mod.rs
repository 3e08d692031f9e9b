//! Joining, against a client and a supervisor that were written from a description of k3s's protocol alone.
//! They share no code with Coracle, so a mistake that both of its ends make shows here.

mod client;
mod mock;
mod pki;
mod tunnel;
mod wire;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Host, PATIENCE, Sandbox};
use client::Client;
use mock::Mock;
use pki::{Cluster, Pair};
use tunnel::{DATA, PAUSE};
use wire::request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    /// As in 2020: shared keys, no lists in the configuration, five types of frame, and a supervisor port of its own.
    Old,
    New,
}

#[test]
fn clients_and_supervisors_of_both_styles_work_with_ours() {
    let sandbox = Sandbox::bare("protocol", &["--agents", "2"]);
    let server = sandbox.host("server-1");
    server.start_with(&["--", "--disable-agent"]);
    let cluster = Arc::new(Cluster::of(&server));
    let token = server.read("/var/lib/coracle/server/agent-token");

    // Every socket of the clients and the mocks is the server host's.
    server.net().enter(|| {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let agents = [(Style::Old, "agent-1"), (Style::New, "agent-2")].map(|(style, name)| {
            let (agent, mock) = (sandbox.host(name), runtime.block_on(Mock::start(style, cluster.clone())));
            start_behind(&agent, &mock, cluster.address);
            (agent, mock)
        });
        for style in [Style::Old, Style::New] {
            runtime.block_on(patiently("a client's join", their_client_joins(style, &cluster, token.trim())));
        }
        for (agent, mock) in agents {
            agent.await_ready();
            sandbox.kubectl(&["wait", "node", agent.name(), "--for=condition=Ready", "--timeout=180s"]);
            runtime.block_on(patiently("the mock's dials", our_agent_serves(&mock, &cluster, agent.name())));
        }
    });
}

async fn patiently(what: &str, work: impl Future<Output = ()>) {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} for {what}"));
}

/// The agent will learn the real server's address from the API, so on its host that address leads to the mock too.
fn start_behind(agent: &Host<'_>, mock: &Mock, server: Ipv4Addr) {
    agent.sh(&format!(
        "nft 'add table ip mock; add chain ip mock out {{ type nat hook output priority -150; }}
         add rule ip mock out ip daddr {server} tcp dport 6443 dnat to {server}:{}'",
        mock.api_port
    ));
    let url = format!("https://{server}:{}", mock.supervisor_port());
    agent.write("/etc/mock-token", mock.token());
    agent.start_with(&["--no-wait", "--", "--server", &url, "--token-file", "/etc/mock-token"]);
}

async fn their_client_joins(style: Style, cluster: &Cluster, token: &str) {
    let server = SocketAddr::from((cluster.address, 6443));
    // No host has this address, so only the tunnel leads to the client.
    let [a, b, c, _] = cluster.address.octets();
    let (name, address) = (format!("{style:?}-client").to_lowercase(), Ipv4Addr::new(a, b, c, 200 + style as u8));
    let client = Client::join(style, server, token, &name, address).await;
    assert_eq!(client.network, ["10.42.0.0/16", "10.43.0.0/16", "10.43.0.10", "cluster.local"], "{style:?}");

    let api = async |pair: &Pair, method, path: &str, body: Value| {
        let request = request(method, path, &[("content-type", "application/json")], body.to_string());
        let (status, reply) = wire::call(server, cluster.server_ca.trust(Some(pair)), request).await;
        assert!(status.is_success(), "{style:?}: {path}: {status} {}", String::from_utf8_lossy(&reply));
        serde_json::from_slice::<Value>(&reply).unwrap()
    };
    let node = format!("system:node:{name}");
    for (pair, user) in
        [(&client.kubelet, &*node), (&client.proxy, "system:kube-proxy"), (&client.controller, "system:k3s-controller")]
    {
        let review = api(pair, Method::POST, "/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await;
        assert_eq!(review["status"]["userInfo"]["username"], user, "{style:?}");
    }
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": address}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    });
    api(&client.kubelet, Method::POST, "/api/v1/nodes", json!({"metadata": {"name": name}, "status": status})).await;

    let session = client.serve().await;
    let path = format!("/api/v1/nodes/{name}/proxy/stream");
    let reply = loop {
        // The server hears of the Node a moment after the API has it.
        let stream = wire::connect(server, cluster.server_ca.trust(Some(&cluster.admin))).await;
        let reply = wire::send(stream, request(Method::GET, &path, &[], "")).await.unwrap();
        if reply.status() == StatusCode::OK {
            break reply;
        }
        eprintln!("{style:?}: {path}: {:?}", reply.into_body().collect().await.unwrap().to_bytes());
        tokio::time::sleep(wire::RETRY).await;
    };
    // Nothing is read until the server asks for a pause, which an old client does not understand.
    session.heard(|heard| heard.kinds.contains(&PAUSE)).await;
    if style == Style::New {
        session.sync_connections();
    }
    let body = reply.into_body().collect().await.unwrap().to_bytes();
    assert!(body == *client::STREAM, "{style:?}: the stream was changed; {} bytes came", body.len());
}

async fn our_agent_serves(mock: &Mock, cluster: &Cluster, name: &str) {
    let style = mock.style;
    let kubelet_config = async |session: &Arc<tunnel::Session>| {
        let trust = cluster.server_ca.trust(Some(&cluster.apiserver));
        let stream = wire::secure(session.dial("tcp/127.0.0.1:10250"), trust, name).await;
        let reply = wire::send(stream, request(Method::GET, "/configz", &[], "")).await.unwrap();
        assert_eq!(reply.status(), StatusCode::OK, "{style:?}");
        let body = reply.into_body().collect().await.unwrap().to_bytes();
        serde_json::from_slice::<Value>(&body).unwrap()["kubeletconfig"].take()
    };
    let first = mock.next_session(name).await;
    let config = kubelet_config(&first).await;
    assert_eq!((&config["clusterDNS"], &config["clusterDomain"]), (&json!([mock::DNS]), &json!(mock::DOMAIN)));

    first.send(999, DATA, b"for no connection");
    first.heard(|heard| heard.closed.contains(&999) && heard.is_pinged).await;

    // k3s's agent would end the session for this. Ours closes the one connection, as after a failed dial.
    let mut forbidden = first.dial("tcp/127.0.0.1:10248");
    forbidden.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
    assert_eq!(forbidden.read(&mut [0]).await.unwrap(), 0, "{style:?}");
    assert_eq!(kubelet_config(&first).await, config, "{style:?}");

    first.end();
    assert_eq!(kubelet_config(&mock.next_session(name).await).await, config, "{style:?}");
    assert_eq!(*mock.complaints.lock(), [""; 0], "{style:?}");
}
