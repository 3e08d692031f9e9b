use std::sync::atomic::Ordering::Relaxed;

use coracle_etcd_api::alarm_request::AlarmAction;
use coracle_etcd_api::maintenance_server::Maintenance;
use coracle_etcd_api::*;
use tonic::{Request, Response, Status};

use super::{Answer, Responses, Service};

/// The etcd release whose behaviour the store follows. Below 3.5.13 kube-apiserver distrusts progress requests, and
/// consistent lists bypass its cache.
const ETCD_VERSION: &str = "3.5.16";
const NO_HASHES: &str =
    "this datastore has one copy of its data, and no hashes to compare; use `etcdctl endpoint status` for its revision";

#[tonic::async_trait]
impl Maintenance for Service {
    type SnapshotStream = Responses<SnapshotResponse>;

    async fn status(&self, _: Request<StatusRequest>) -> Answer<StatusResponse> {
        self.store.catch_up_if_possible().await;
        let (shared, revision) = (self.store.shared(), self.store.revision());
        let size = shared.size_bytes.load(Relaxed) as i64;
        let alarm = shared.disk_full.load(Relaxed).then(|| format!("memberID:{} alarm:NOSPACE ", shared.identity));
        Ok(Response::new(StatusResponse {
            header: self.store.header(revision),
            version: ETCD_VERSION.into(),
            db_size: size,
            // Free pages go back to the disk as part of each compaction.
            db_size_in_use: size,
            leader: shared.identity,
            raft_index: revision.unsigned_abs(),
            raft_applied_index: revision.unsigned_abs(),
            raft_term: 1,
            errors: Vec::from_iter(alarm.or_else(|| shared.trouble.borrow().clone())),
            is_learner: false,
        }))
    }

    /// The one alarm reports a full disk. It blocks nothing, and clears with the next commit.
    async fn alarm(&self, request: Request<AlarmRequest>) -> Answer<AlarmResponse> {
        let (shared, request) = (self.store.shared(), request.into_inner());
        let raised = match AlarmAction::try_from(request.action) {
            Ok(AlarmAction::Get) => request.alarm() != AlarmType::Corrupt && shared.disk_full.load(Relaxed),
            Ok(AlarmAction::Deactivate) => {
                request.alarm() == AlarmType::Nospace && shared.disk_full.swap(false, Relaxed)
            }
            _ => return Err(Status::unimplemented("alarms can be listed and disarmed, but not raised by hand")),
        };
        let alarm = raised.then_some(AlarmMember { member_id: shared.identity, alarm: AlarmType::Nospace.into() });
        let header = self.store.header(self.store.revision());
        Ok(Response::new(AlarmResponse { header, alarms: Vec::from_iter(alarm) }))
    }

    async fn defragment(&self, _: Request<DefragmentRequest>) -> Answer<DefragmentResponse> {
        self.store.sweep().await?;
        Ok(Response::new(DefragmentResponse { header: self.store.header(self.store.revision()) }))
    }

    async fn snapshot(&self, _: Request<SnapshotRequest>) -> Answer<Self::SnapshotStream> {
        Err(Status::unimplemented("this datastore has no snapshots in etcd's format; use `coracle snapshot save`"))
    }

    async fn move_leader(&self, _: Request<MoveLeaderRequest>) -> Answer<MoveLeaderResponse> {
        Err(Status::unimplemented("this datastore has no leader to move; any of its servers may be stopped"))
    }

    async fn hash(&self, _: Request<Unread>) -> Answer<Unread> {
        Err(Status::unimplemented(NO_HASHES))
    }

    async fn hash_kv(&self, _: Request<Unread>) -> Answer<Unread> {
        Err(Status::unimplemented(NO_HASHES))
    }

    async fn downgrade(&self, _: Request<Unread>) -> Answer<Unread> {
        Err(Status::unimplemented(
            "this datastore has no etcd version to lower; run the release of coracle that you want",
        ))
    }
}
