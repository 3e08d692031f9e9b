//! The few requests that managing members takes. Each failure is etcd's own words.

use std::collections::BTreeSet;
use std::time::Duration;

pub use coracle_etcd_api::Member;
use coracle_etcd_api::alarm_request::AlarmAction;
use coracle_etcd_api::client::{Access, describe};
use coracle_etcd_api::cluster_client::ClusterClient;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::maintenance_client::MaintenanceClient;
use coracle_etcd_api::{
    AlarmRequest, AlarmType, CompactionRequest, DefragmentRequest, DeleteRangeRequest, MemberAddRequest,
    MemberAddResponse, MemberListRequest, MemberPromoteRequest, MemberRemoveRequest, MoveLeaderRequest, PutRequest,
    RangeRequest, RangeResponse, StatusRequest, StatusResponse,
};
use tonic::transport::Channel;

use crate::home::Known;

/// Longer than an election, and shorter than etcd's own patience.
const ANSWER: Duration = Duration::from_secs(6);
/// One key per member, by its name, once the member's Node has been seen.
const HAD_NODE: &str = "coracle/etcd-nodes/";
const HAD_NODE_END: &str = "coracle/etcd-nodes0";

#[derive(Clone)]
pub(crate) struct Cluster(pub(crate) Channel);

pub(crate) struct Roll {
    pub(crate) cluster_id: u64,
    pub(crate) members: Vec<Member>,
}

impl Roll {
    pub(crate) fn known_to(&self, member_id: u64) -> Known {
        let (own, others): (Vec<_>, Vec<_>) = self.members.iter().partition(|member| member.id == member_id);
        let listed_at = own.iter().flat_map(|member| member.peer_ur_ls.clone()).collect();
        let other_nodes =
            others.iter().filter_map(|member| crate::home::node_of(&member.name)).map(Into::into).collect();
        Known { cluster_id: self.cluster_id, member_id, others: voter_urls(others), listed_at, other_nodes }
    }
}

/// Needs no quorum.
pub async fn members(etcd: &Access) -> Result<Vec<Member>, String> {
    Ok(Cluster::at(etcd).local_roll().await?.members)
}

/// Learners answer next to nothing, so only these are worth asking.
fn voter_urls<'a>(members: impl IntoIterator<Item = &'a Member>) -> Vec<String> {
    let voters = members.into_iter().filter(|member| !member.is_learner);
    voters.flat_map(|member| member.client_ur_ls.clone()).collect::<BTreeSet<_>>().into_iter().collect()
}

async fn answer<T>(request: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T, String> {
    let silence = |_| "no answer; more than half of the servers that run etcd must be up and reach one another";
    tokio::time::timeout(ANSWER, request).await.map_err(silence)?.map(tonic::Response::into_inner).map_err(describe)
}

impl Cluster {
    pub(crate) fn at(access: &Access) -> Self {
        Self(access.channel())
    }

    pub(crate) async fn status(&self) -> Result<StatusResponse, String> {
        answer(MaintenanceClient::new(self.0.clone()).status(StatusRequest {})).await
    }

    /// The members that a quorum agrees on.
    pub(crate) async fn roll(&self) -> Result<Roll, String> {
        self.list(true).await
    }

    /// The members as the answering one last heard of them.
    pub(crate) async fn local_roll(&self) -> Result<Roll, String> {
        self.list(false).await
    }

    async fn list(&self, linearizable: bool) -> Result<Roll, String> {
        let reply = answer(self.members().member_list(MemberListRequest { linearizable })).await?;
        Ok(Roll { cluster_id: reply.header.unwrap_or_default().cluster_id, members: reply.members })
    }

    pub(crate) async fn add_learner(&self, peer_urls: Vec<String>) -> Result<MemberAddResponse, String> {
        answer(self.members().member_add(MemberAddRequest { peer_ur_ls: peer_urls, is_learner: true })).await
    }

    /// Fails until the learner has caught up.
    pub(crate) async fn promote(&self, id: u64) -> Result<(), String> {
        answer(self.members().member_promote(MemberPromoteRequest { id })).await.map(drop)
    }

    pub(crate) async fn remove(&self, id: u64) -> Result<(), String> {
        answer(self.members().member_remove(MemberRemoveRequest { id })).await.map(drop)
    }

    pub(crate) async fn move_leader(&self, target_id: u64) -> Result<(), String> {
        answer(MaintenanceClient::new(self.0.clone()).move_leader(MoveLeaderRequest { target_id })).await.map(drop)
    }

    /// Returns when the older revisions are gone from the file.
    pub(crate) async fn compact(&self, revision: i64) -> Result<(), String> {
        match answer(self.keys().compact(CompactionRequest { revision, physical: true })).await {
            Err(cause) if !cause.contains("has been compacted") => Err(cause),
            _ => Ok(()),
        }
    }

    pub(crate) async fn defragment(&self) -> Result<(), String> {
        answer(MaintenanceClient::new(self.0.clone()).defragment(DefragmentRequest {})).await.map(drop)
    }

    pub(crate) async fn clear_space_alarms(&self) -> Result<(), String> {
        let (mut client, alarm) = (MaintenanceClient::new(self.0.clone()), AlarmType::Nospace.into());
        let request = |action: AlarmAction, member_id| AlarmRequest { action: action.into(), member_id, alarm };
        for raised in answer(client.alarm(request(AlarmAction::Get, 0))).await?.alarms {
            answer(client.alarm(request(AlarmAction::Deactivate, raised.member_id))).await?;
        }
        Ok(())
    }

    pub(crate) async fn range(&self, key: &str, range_end: &str) -> Result<RangeResponse, String> {
        let (key, range_end) = (key.to_owned().into(), range_end.to_owned().into());
        answer(self.keys().range(RangeRequest { key, range_end, ..Default::default() })).await
    }

    pub(crate) async fn put(&self, key: String, value: Vec<u8>) -> Result<(), String> {
        answer(self.keys().put(PutRequest { key: key.into(), value: value.into(), ..Default::default() }))
            .await
            .map(drop)
    }

    /// The names of the members that are known to have had a Node.
    pub(crate) async fn had_nodes(&self) -> Result<BTreeSet<String>, String> {
        let keys = self.range(HAD_NODE, HAD_NODE_END).await?.kvs;
        Ok(keys
            .iter()
            .filter_map(|kv| Some(str::from_utf8(&kv.key).ok()?.strip_prefix(HAD_NODE)?.to_owned()))
            .collect())
    }

    pub(crate) async fn set_had_node(&self, member: &str, had: bool) -> Result<(), String> {
        let key = format!("{HAD_NODE}{member}");
        if had {
            return self.put(key, Vec::new()).await;
        }
        answer(self.keys().delete_range(DeleteRangeRequest { key: key.into(), ..Default::default() })).await.map(drop)
    }

    fn members(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.0.clone())
    }

    fn keys(&self) -> KvClient<Channel> {
        KvClient::new(self.0.clone())
    }
}

#[cfg(test)]
pub(crate) fn member(id: u64, name: &str, is_learner: bool) -> Member {
    let url = |port: u16| vec![format!("https://192.0.2.{id}:{port}")];
    Member { id, name: name.to_owned(), peer_ur_ls: url(2380), client_ur_ls: url(2379), is_learner }
}
