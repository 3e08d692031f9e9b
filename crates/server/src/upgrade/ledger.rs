//! What a cluster records of itself in its datastore, and so in its snapshots.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coracle_components::skew::{Member, Survey};
use coracle_components::{Minor, UNRECORDED};
use coracle_control_plane::{Datastore, Plan};
use coracle_etcd_api::client::describe;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::{RangeRequest, TxnRequest};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use super::Objects;

pub(super) const KEY: &str = "/coracle/cluster";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Cluster {
    format: u32,
    /// The newest minor that any server has run.
    pub(super) kubernetes: Minor,
    /// What each server last started. It may be gone since.
    started: BTreeMap<String, Minor>,
    /// By the setting. Empty until a server has been accepted with them.
    pub(super) ranges: BTreeMap<String, String>,
    pub(super) way_back: Option<WayBack>,
}

/// The snapshot from before an upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WayBack {
    /// In words.
    pub(super) before: String,
    pub(super) kubernetes: Minor,
    pub(super) node: String,
    pub(super) location: String,
}

impl Cluster {
    pub(super) fn new(kubernetes: Minor, ranges: BTreeMap<String, String>) -> Self {
        Self { format: FORMAT, kubernetes, started: BTreeMap::new(), ranges, way_back: None }
    }

    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let cluster = serde_json::from_slice::<Self>(json).ok().filter(|cluster| cluster.format == FORMAT);
        cluster.context(
            "a newer release of Coracle has run this cluster; install that, or restore the snapshot from before it",
        )
    }

    /// Whether a start of this server is only a restart.
    pub(super) fn is_settled(&self, server: &str, minor: Minor) -> bool {
        self.started.get(server) == Some(&minor) && minor <= self.kubernetes && !self.ranges.is_empty()
    }

    pub(super) fn admit(&mut self, server: &str, minor: Minor, way_back: Option<WayBack>) {
        if minor > self.kubernetes {
            self.started.retain(|_, started| *started >= self.kubernetes);
            self.kubernetes = minor;
        }
        self.started.insert(server.to_owned(), minor);
        // Midway, the way back to the old minor matters more than that to another server's old release.
        let is_midway = self.started.values().any(|started| *started < self.kubernetes);
        let replaces = |new: &WayBack| new.kubernetes < self.kubernetes || !is_midway || self.way_back.is_none();
        if let Some(way_back) = way_back.filter(replaces) {
            self.way_back = Some(way_back);
        }
    }

    /// A server counts while it has a Lease or a Node: one that is only switched off will be back.
    pub(super) fn servers(&self, objects: &Objects) -> BTreeMap<String, Minor> {
        let mut servers: BTreeMap<_, _> = objects.live_servers.iter().map(|name| (name.clone(), UNRECORDED)).collect();
        for node in &objects.nodes {
            if node.is_server || servers.contains_key(&node.name) || self.started.contains_key(&node.name) {
                servers.insert(node.name.clone(), node.kubelet.unwrap_or(UNRECORDED));
            }
        }
        for (name, minor) in &mut servers {
            *minor = self.started.get(name).copied().unwrap_or(*minor);
        }
        servers
    }

    /// Without `has_peers`, the Node of another server is a relic of a restore or of a change of name.
    pub(super) fn survey(&self, objects: &Objects, except: Option<&str>, has_peers: bool) -> Survey {
        let oldest = |members: Vec<(String, Minor)>| {
            let others = members.into_iter().filter(|(name, _)| Some(name.as_str()) != except);
            others.min_by_key(|(_, minor)| *minor).map(|(name, minor)| Member { name, minor })
        };
        let kubelets = objects.nodes.iter().filter_map(|node| Some((node.name.clone(), node.kubelet?)));
        Survey {
            cluster: self.kubernetes,
            oldest_server: oldest(self.servers(objects).into_iter().filter(|_| has_peers).collect()),
            oldest_kubelet: oldest(kubelets.collect()),
        }
    }
}

/// Requests take the shapes that Kubernetes uses, since the endpoint may be kine.
#[derive(Clone)]
pub(crate) struct Ledger {
    channel: Channel,
    /// Of kube-apiserver's keys.
    prefix: String,
    pub(super) has_peers: bool,
}

impl Ledger {
    pub(super) fn new(datastore: &Datastore, plan: &Plan) -> Self {
        let prefix = format!("/{}", plan.apiserver.get("etcd-prefix").unwrap_or("registry").trim_matches('/'));
        Self { channel: datastore.channel(), prefix, has_peers: datastore.is_shared() }
    }

    /// The record if there is one, and its revision.
    pub(super) async fn read(&self) -> Result<(Option<Vec<u8>>, i64), String> {
        let request = RangeRequest { key: KEY.into(), ..Default::default() };
        let entry = KvClient::new(self.channel.clone()).range(request).await.map_err(describe)?.into_inner().kvs.pop();
        Ok(entry.map_or((None, 0), |entry| (Some(entry.value.to_vec()), entry.mod_revision)))
    }

    /// For a server that has passed the gate, and so has written it.
    pub(super) async fn cluster(&self) -> Result<(Cluster, i64), String> {
        let (json, revision) = self.read().await?;
        let json = json.ok_or("the cluster's record is gone from the datastore; restart this server")?;
        Ok((Cluster::parse(&json).map_err(|error| error.to_string())?, revision))
    }

    /// False if the record is no longer at `revision`.
    pub(super) async fn write(&self, cluster: &Cluster, revision: i64) -> Result<bool, String> {
        let value = serde_json::to_vec(cluster).map_err(|error| error.to_string())?;
        let request = TxnRequest::put_if_unchanged(KEY.as_bytes(), revision, value);
        Ok(KvClient::new(self.channel.clone()).txn(request).await.map_err(describe)?.into_inner().succeeded)
    }

    /// Returns when the record may have changed since it was read at `revision` of the whole datastore.
    pub(super) async fn changed(&self, revision: i64) {
        coracle_etcd_api::client::changed(self.channel.clone(), KEY, "", revision).await;
    }

    pub(super) async fn revision(&self) -> Result<i64, String> {
        let request = RangeRequest { key: KEY.into(), ..Default::default() };
        let reply = KvClient::new(self.channel.clone()).range(request).await.map_err(describe)?;
        Ok(reply.into_inner().header.unwrap_or_default().revision)
    }

    pub(super) async fn objects(&self) -> Result<Objects, String> {
        Objects::read(&self.channel, &self.prefix).await
    }

    /// For a machine that is about to join, or to change its minor.
    pub(crate) async fn survey(&self) -> Result<Survey, String> {
        let objects = if self.has_peers { self.objects().await? } else { Objects::default() };
        Ok(self.cluster().await?.0.survey(&objects, None, self.has_peers))
    }

    pub(crate) async fn record_ranges(&self, ranges: &BTreeMap<String, String>) -> Result<(), String> {
        loop {
            let (cluster, revision) = self.cluster().await?;
            let ranges = crate::ranges::keeping_masks(&cluster.ranges, ranges.clone());
            if cluster.ranges == ranges || self.write(&Cluster { ranges, ..cluster }, revision).await? {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::objects::Node;
    use super::*;

    const FORMAT_1: &str = r#"{"format":1,"kubernetes":"1.34","started":{"gone":"1.33","off":"1.33","up":"1.34"},
        "ranges":{"cluster-cidr":"10.42.0.0/16"},
        "wayBack":{"before":"Kubernetes 1.34","kubernetes":"1.33","node":"up","location":"/a.snapshot"}}"#;

    #[test]
    fn format_1_opens_and_another_is_refused() {
        let cluster = Cluster::parse(FORMAT_1.as_bytes()).unwrap();
        assert!(cluster.is_settled("off", Minor(33)) && !cluster.is_settled("off", Minor(34)));
        assert_eq!(cluster.way_back.unwrap().location, "/a.snapshot");
        assert!(Cluster::parse(FORMAT_1.replace(":1,", ":2,").as_bytes()).is_err());
    }

    #[test]
    fn a_server_that_is_off_counts_until_its_node_is_deleted() {
        let cluster = Cluster::parse(FORMAT_1.as_bytes()).unwrap();
        let node = |name: &str| Node { name: name.into(), kubelet: Some(Minor(33)), ..Node::default() };
        let mut objects = Objects { nodes: vec![node("agent"), node("off")], ..Objects::default() };
        objects.live_servers = ["up", "of-an-earlier-release"].map(String::from).into();
        let oldest = |objects: &Objects, has_peers| cluster.survey(objects, None, has_peers).ceiling();
        assert_eq!(cluster.survey(&objects, None, true).oldest_server.unwrap().name, "off");
        assert_eq!([oldest(&objects, true), oldest(&objects, false)], [Minor(33), Minor(34)]);
        objects.nodes.pop();
        assert_eq!(oldest(&objects, true), Minor(34));
    }
}
