use coracle_etcd_api::cluster_server::Cluster;
use coracle_etcd_api::*;
use tonic::{Request, Response, Status};

use super::listener::Reached;
use super::{Answer, Service};

fn no_membership<T>() -> Answer<T> {
    Err(Status::unimplemented(
        "this datastore has no members to change; for several servers, start each on one PostgreSQL or MySQL database",
    ))
}

#[tonic::async_trait]
impl Cluster for Service {
    /// A client with auto-sync replaces its endpoints by the answer, so a wildcard or another listener would strand it.
    async fn member_list(&self, request: Request<MemberListRequest>) -> Answer<MemberListResponse> {
        let reached = request.extensions().get::<Reached>().and_then(|reached| reached.0.as_deref());
        let client_ur_ls = match &*self.advertised {
            [] => Vec::from_iter(reached.map(String::from)),
            urls => urls.to_vec(),
        };
        let header = self.store.header(self.store.revision());
        let id = header.map_or(0, |header| header.member_id);
        // Clients take a member without a name for one that has not started.
        let member = Member { id, name: "coracle".into(), client_ur_ls, ..Default::default() };
        Ok(Response::new(MemberListResponse { header, members: vec![member] }))
    }

    async fn member_add(&self, _: Request<MemberAddRequest>) -> Answer<MemberAddResponse> {
        no_membership()
    }

    async fn member_remove(&self, _: Request<MemberRemoveRequest>) -> Answer<MemberRemoveResponse> {
        no_membership()
    }

    async fn member_update(&self, _: Request<MemberUpdateRequest>) -> Answer<MemberUpdateResponse> {
        no_membership()
    }

    async fn member_promote(&self, _: Request<MemberPromoteRequest>) -> Answer<MemberPromoteResponse> {
        no_membership()
    }
}
