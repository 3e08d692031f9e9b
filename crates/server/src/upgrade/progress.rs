//! Tells `status` which minor the cluster is on, who is still behind, and the way back.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_components::Minor;
use coracle_supervise::{Backoff, Fact, Supervisor, Tier};
use coracle_watch::{Items, Node, View};
use serde_json::json;

use super::Ledger;
use super::ledger::Cluster;

const TOPIC: &str = "versions";
const MOST_NAMED: usize = 10;
/// A server that is behind may be removed, which the record does not tell.
const SECOND_LOOK: Duration = Duration::from_secs(30);

type Minors = BTreeMap<String, Minor>;

pub(crate) fn show(ledger: Ledger, nodes: View<Node>, supervisor: &Supervisor) {
    let board = supervisor.board().clone();
    supervisor.background(Tier::Client, async move {
        let (mut pace, mut level) = (Backoff::REMOTE, None);
        loop {
            // Trouble with the datastore is reported elsewhere.
            let Ok((revision, cluster, servers)) = look(&ledger, level.as_ref()).await else {
                pace.sleep().await;
                continue;
            };
            let (is_midway, nodes) = (!servers.is_empty(), nodes.clone());
            level = (!is_midway).then(|| cluster.clone());
            board.show(TOPIC, move || fact(&cluster, &servers, nodes.read(kubelets).unwrap_or_default()));
            match (ledger.has_peers, is_midway) {
                (false, _) => return,
                (true, false) => ledger.changed(revision).await,
                (true, true) => _ = tokio::time::timeout(SECOND_LOOK, ledger.changed(revision)).await,
            }
        }
    });
}

/// With the servers that are behind. None was while the record was `level`.
async fn look(ledger: &Ledger, level: Option<&Cluster>) -> Result<(i64, Cluster, Minors), String> {
    let (revision, (cluster, _)) = (ledger.revision().await?, ledger.cluster().await?);
    let may_differ = ledger.has_peers && level != Some(&cluster);
    let mut servers = if may_differ { cluster.servers(&ledger.objects().await?) } else { Minors::new() };
    servers.retain(|_, minor| *minor < cluster.kubernetes);
    Ok((revision, cluster, servers))
}

fn kubelets(nodes: &Items<Node>) -> Minors {
    nodes.iter().filter_map(|(name, node)| Some((name.to_string(), Minor(node.kubelet_minor?)))).collect()
}

fn fact(cluster: &Cluster, servers: &Minors, mut nodes: Minors) -> Fact {
    let minor = cluster.kubernetes;
    nodes.retain(|name, kubelet| *kubelet != minor && !servers.contains_key(name));
    let is_midway = !servers.is_empty() || !nodes.is_empty();
    let mut line = format!("the cluster is {} Kubernetes {minor}", if is_midway { "midway to" } else { "on" });
    for (kind, members) in [("servers", servers), ("nodes", &nodes)].into_iter().filter(|(_, it)| !it.is_empty()) {
        let mut named: Vec<_> = members.iter().take(MOST_NAMED).map(|(name, on)| format!("{name} ({on})")).collect();
        named.extend((members.len() > MOST_NAMED).then(|| format!("and {} more", members.len() - MOST_NAMED)));
        line += &format!("; {kind} to go: {}", named.join(", "));
    }
    if let Some(way) = &cluster.way_back {
        line += &format!("; the snapshot from before {} is {} on {}", way.before, way.location, way.node);
    }
    let fields = json!({
        "cluster": minor, "midway": is_midway, "serversToGo": servers, "nodesToGo": nodes, "snapshot": cluster.way_back,
    });
    Fact { line, fields }
}
