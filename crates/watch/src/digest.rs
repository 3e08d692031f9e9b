//! A server's view of the Nodes, passed on to its agents.
//!
//! Every kubelet rewrites its Node every few minutes, so with a watch from each agent the traffic would grow with the
//! square of their count. The digest has only the fields of [`Node`], and is silent until one of those changes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use coracle_supervise::{Backoff, Supervisor, Tier};
use futures::{AsyncBufReadExt, Stream, StreamExt, stream};
use http::Request;
use kube::runtime::watcher;
use serde::{Deserialize, Serialize};

use crate::{Changed, Feed, Items, Node, View};

/// Agents ask as `system:kube-proxy`, which may watch Nodes anyway.
pub const NODE_DIGEST_PATH: &str = "/v1-coracle/nodes";

/// Times the count of Nodes, the pause after each line. The more readers there are, the more changes share a line.
const PAUSE_PER_NODE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// One line of JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line<Name: Ord, N> {
    All(BTreeMap<Name, N>),
    /// One that has gone is null.
    Changed(BTreeMap<Name, Option<N>>),
}

/// Every Node, and then each change. It never ends, and holds nothing for a reader that stalls.
pub fn node_digest(nodes: &View<Node>) -> impl Stream<Item = Bytes> + use<> {
    stream::unfold((nodes.clone(), Duration::ZERO), async |(mut nodes, pause)| {
        tokio::time::sleep(pause).await;
        let (line, count) = nodes.next_changes(|items, changed| (write(items, changed), items.len())).await;
        let pause = PAUSE_PER_NODE.saturating_mul(count.try_into().unwrap_or(u32::MAX)).min(LONGEST_PAUSE);
        Some((line, (nodes, pause)))
    })
}

fn write(nodes: &Items<Node>, changed: Changed<'_>) -> Bytes {
    let line = match changed {
        Changed::All => Line::All(nodes.iter().map(|(name, node)| (name.as_str(), node)).collect()),
        Changed::Keys(names) => Line::Changed(names.into_iter().map(|name| (name, nodes.get(name))).collect()),
    };
    let mut text = serde_json::to_vec(&line).unwrap_or_default();
    text.push(b'\n');
    text.into()
}

/// All Nodes, from the server's digest, or from a watch if the server has none.
pub fn follow_nodes(supervisor: &Supervisor, client: kube::Client) -> View<Node> {
    let ((feed, view), board) = (View::manual(), supervisor.board().clone());
    supervisor.background(Tier::Client, async move {
        tokio::select! {
            () = feed.unread() => return,
            () = read_while_served(&client, &feed) => tracing::debug!("the server has no digest of Nodes; watching them"),
        }
        crate::view::fill(feed, board, kube::Api::all(client), watcher::Config::default(), Node::slim).await;
    });
    view
}

async fn read_while_served(client: &kube::Client, feed: &Feed<Node>) {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    loop {
        let Ok(request) = Request::get(NODE_DIGEST_PATH).body(Vec::new()) else { return };
        match client.request_stream(request).await {
            Ok(answer) => {
                let mut lines = std::pin::pin!(answer.lines());
                while let Some(Ok(line)) = lines.next().await {
                    if read(&line, feed).is_err() {
                        return;
                    }
                    backoff.reset();
                }
            }
            // The server has no such route, or there is a fault that the watch will name.
            Err(error @ kube::Error::Api(_)) if !crate::has_code(&error, 503) => return,
            // Whoever waits for the servers already says that they are away.
            Err(_) => {}
        }
        backoff.sleep().await;
    }
}

fn read(line: &str, feed: &Feed<Node>) -> serde_json::Result<()> {
    match serde_json::from_str::<Line<String, Node>>(line)? {
        Line::All(nodes) => feed.replace(nodes),
        Line::Changed(nodes) => {
            // Those that have gone first, since a newcomer may have the pod range of one.
            nodes.iter().filter(|(_, node)| node.is_none()).for_each(|(name, _)| feed.remove(name));
            nodes
                .into_iter()
                .filter_map(|(name, node)| Some((name, node?)))
                .for_each(|(name, node)| feed.set(name, node));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use http::Response;
    use http_body_util::Full;

    use super::*;

    fn node(random: &mut fastrand::Rng) -> Node {
        Node {
            pod_ranges: vec![format!("10.42.{}.0/24", random.u8(..3)).parse().unwrap()],
            internal_addresses: vec!["2001:db8::1".parse().unwrap()],
            flannel: [("backend-data".to_owned(), "{\"a\":\n\"b\"}".repeat(random.usize(..2)))].into(),
            ..Default::default()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_ends_with_the_servers_nodes_and_hears_nothing_while_they_rest() {
        let ((servers, at_server), (agents, at_agent)) = (View::manual(), View::manual());
        let (mut random, mut digest) = (fastrand::Rng::with_seed(9), node_digest(&at_server).boxed());
        servers.replace(Items::new());
        for _ in 0..200 {
            let burst = if random.u8(..20) == 0 { 4000 } else { random.usize(..5) };
            for _ in 0..burst {
                let name = random.u8(..20).to_string();
                if random.bool() { servers.set(name, node(&mut random)) } else { servers.remove(&name) }
            }
            if random.u8(..10) == 0 {
                digest = node_digest(&at_server).boxed();
            }
            if let Ok(line) = tokio::time::timeout(LONGEST_PAUSE, digest.next()).await {
                read(std::str::from_utf8(&line.unwrap()).unwrap().lines().next().unwrap(), &agents).unwrap();
            }
            assert_eq!(at_agent.read(Items::clone), at_server.read(Items::clone));
            servers.replace(at_server.read(Items::clone).unwrap());
            assert!(tokio::time::timeout(Duration::from_secs(3600), digest.next()).await.is_err());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_server_without_a_digest_that_is_understood_ends_the_asking() {
        let later = r#"{"all":{"a":{"pod_ranges":["10.42.1.0/24"],"of_a_later_release":1}}}"#;
        for last in [(401, ""), (403, "{}"), (404, "no such page"), (200, "<html>")] {
            let (answers, asked) = ([(503, ""), (200, later), (503, ""), last], Arc::new(AtomicUsize::new(0)));
            let count = asked.clone();
            let server = tower::service_fn(move |_| {
                let (status, text) = answers[count.fetch_add(1, Relaxed)];
                async move {
                    Ok::<_, Infallible>(Response::builder().status(status).body(Full::<Bytes>::from(text)).unwrap())
                }
            });
            let (feed, view) = View::manual();
            read_while_served(&kube::Client::new(server, "default"), &feed).await;
            assert_eq!(asked.load(Relaxed), answers.len());
            assert_eq!(view.read(|nodes| nodes["a"].pod_ranges[0].to_string()).unwrap(), "10.42.1.0/24");
        }
    }
}
