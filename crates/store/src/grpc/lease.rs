use std::time::Instant;

use coracle_etcd_api::lease_server::Lease;
use coracle_etcd_api::*;
use tonic::{Request, Response, Streaming};

use super::{Answer, Responses, Service};
use crate::error::Error;
use crate::lease::{MAX_TTL, MIN_TTL};
use crate::writer::Write;

#[tonic::async_trait]
impl Lease for Service {
    type LeaseKeepAliveStream = Responses<LeaseKeepAliveResponse>;

    async fn lease_grant(&self, request: Request<LeaseGrantRequest>) -> Answer<LeaseGrantResponse> {
        let LeaseGrantRequest { id, ttl } = request.into_inner();
        if ttl > MAX_TTL {
            return Err(Error::LeaseTooLong.into());
        }
        let (id, ttl) = (if id == 0 { fastrand::i64(1..) } else { id }, ttl.max(MIN_TTL));
        let header = self.store.header(self.store.write(Write::Grant { id, ttl }).await?.revision);
        Ok(Response::new(LeaseGrantResponse { header, id, ttl, error: String::new() }))
    }

    async fn lease_revoke(&self, request: Request<LeaseRevokeRequest>) -> Answer<LeaseRevokeResponse> {
        let written = self.store.write(Write::Revoke { id: request.into_inner().id }).await?;
        Ok(Response::new(LeaseRevokeResponse { header: self.store.header(written.revision) }))
    }

    async fn lease_keep_alive(
        &self,
        request: Request<Streaming<LeaseKeepAliveRequest>>,
    ) -> Answer<Self::LeaseKeepAliveStream> {
        let (store, mut requests) = (self.store.clone(), request.into_inner());
        Ok(self.stream(|responses| async move {
            while let Some(LeaseKeepAliveRequest { id }) = requests.message().await? {
                let ttl = store.renew(id).await?.unwrap_or(0);
                let header = store.header(store.revision());
                if responses.send(Ok(LeaseKeepAliveResponse { header, id, ttl })).await.is_err() {
                    break;
                }
            }
            Ok(())
        }))
    }

    async fn lease_time_to_live(&self, request: Request<LeaseTimeToLiveRequest>) -> Answer<LeaseTimeToLiveResponse> {
        let LeaseTimeToLiveRequest { id, keys } = request.into_inner();
        self.store.catch_up().await?;
        let header = self.store.header(self.store.revision());
        let mut response = LeaseTimeToLiveResponse { header, id, ttl: -1, ..Default::default() };
        if let Some(lease) = self.store.shared().leases.lock().get(id) {
            response.ttl = lease.deadline.saturating_duration_since(Instant::now()).as_secs() as i64;
            response.granted_ttl = lease.ttl;
            if keys {
                response.keys = lease.keys.iter().cloned().collect();
            }
        }
        Ok(Response::new(response))
    }

    async fn lease_leases(&self, _: Request<LeaseLeasesRequest>) -> Answer<LeaseLeasesResponse> {
        self.store.catch_up().await?;
        let header = self.store.header(self.store.revision());
        let leases = self.store.shared().leases.lock().ids().map(|id| LeaseStatus { id }).collect();
        Ok(Response::new(LeaseLeasesResponse { header, leases }))
    }
}
