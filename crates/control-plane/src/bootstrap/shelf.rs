//! The keys under `/bootstrap/`. Requests take the shapes that Kubernetes uses, since the endpoint may be kine.

use coracle_etcd_api::client::{changed, describe};
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::{KeyValue, RangeRequest, RangeResponse, TxnRequest};
use coracle_pki::bootstrap::KEY_PREFIX;
use coracle_supervise::{Backoff, Supervisor};
use tonic::transport::Channel;

use crate::Datastore;

const KEY_END: &str = "/bootstrap0";

/// Every request is repeated until the datastore answers.
pub(super) struct Shelf {
    channel: Channel,
    supervisor: Supervisor,
}

impl Shelf {
    pub(super) fn new(datastore: &Datastore, supervisor: &Supervisor) -> Self {
        Self { channel: datastore.channel(), supervisor: supervisor.clone() }
    }

    pub(super) async fn list(&self) -> RangeResponse {
        self.range(RangeRequest { key: KEY_PREFIX.into(), range_end: KEY_END.into(), ..Default::default() }).await
    }

    /// Returns when `listing` may be out of date.
    pub(super) async fn changed(&self, listing: &RangeResponse) {
        changed(self.channel.clone(), KEY_PREFIX, KEY_END, listing.header.unwrap_or_default().revision).await;
    }

    pub(super) async fn get(&self, key: &'static str) -> Option<KeyValue> {
        self.range(RangeRequest { key: key.into(), ..Default::default() }).await.kvs.pop()
    }

    /// False if the key is no longer at `revision`.
    pub(super) async fn put(&self, key: &str, revision: i64, value: Vec<u8>) -> bool {
        self.txn(TxnRequest::put_if_unchanged(key.as_bytes(), revision, value)).await
    }

    /// Unless it has changed.
    pub(super) async fn delete(&self, entry: &KeyValue) {
        self.txn(TxnRequest::delete_if_unchanged(&entry.key, entry.mod_revision)).await;
    }

    /// First servers with different tokens write different keys, and both succeed. The later one withdraws.
    pub(super) async fn keep_if_first(&self, key: &str) -> bool {
        let entries = self.list().await.kvs;
        let first = entries.iter().min_by_key(|entry| entry.create_revision);
        let Some(late) = entries.iter().find(|entry| entry.key == key && Some(*entry) != first) else { return true };
        self.delete(late).await;
        false
    }

    async fn range(&self, request: RangeRequest) -> RangeResponse {
        self.insist(|| async { KvClient::new(self.channel.clone()).range(request.clone()).await }).await
    }

    async fn txn(&self, request: TxnRequest) -> bool {
        self.insist(|| async { KvClient::new(self.channel.clone()).txn(request.clone()).await }).await.succeeded
    }

    /// Only a request that has failed shows as a wait: a running server asks now and then too.
    async fn insist<T, Run>(&self, request: impl Fn() -> Run) -> T
    where
        Run: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        if let Ok(reply) = request().await {
            return reply.into_inner();
        }
        let attempt = || async { request().await.map_err(describe) };
        self.supervisor.retry("the datastore", Backoff::REMOTE, attempt).await.into_inner()
    }
}
