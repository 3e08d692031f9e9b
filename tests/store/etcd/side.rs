//! One of the two things compared, as a client sees it, with what may differ taken out of its answers.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::watch_request::RequestUnion;
use coracle_etcd_api::*;
use futures::channel::mpsc;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::rig::PATIENCE;

#[derive(Clone, Debug)]
pub enum Ask {
    Kv(Request),
    Compact(CompactionRequest),
    Grant(LeaseGrantRequest),
    /// Under an ID of the server's choice. It is revoked at once, as the two would not expire together.
    GrantAndRevoke {
        ttl: i64,
    },
    Revoke(LeaseRevokeRequest),
    KeepAlive(LeaseKeepAliveRequest),
    TimeToLive(LeaseTimeToLiveRequest),
    Leases,
    Watch(WatchCreateRequest),
    /// Answered among the watch's news, if at all.
    Cancel(i64),
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Range(RangeResponse),
    Put(PutResponse),
    Delete(DeleteRangeResponse),
    Txn(TxnResponse),
    Compact(CompactionResponse),
    Grant(LeaseGrantResponse),
    Revoke(LeaseRevokeResponse),
    KeepAlive(LeaseKeepAliveResponse),
    TimeToLive(LeaseTimeToLiveResponse),
    Leases(LeaseLeasesResponse),
    Watch(WatchResponse),
    None,
}

pub type Outcome = Result<Answer, (Code, String)>;

/// What one watch has heard. How events are spread over responses is a matter of timing.
#[derive(Debug, Default, PartialEq)]
pub struct News {
    pub events: Vec<Event>,
    fragmented: bool,
    pub endings: Vec<WatchResponse>,
}

pub struct Side {
    servers: Vec<Channel>,
    requests: mpsc::UnboundedSender<WatchRequest>,
    responses: Streaming<WatchResponse>,
    pub news: BTreeMap<i64, News>,
    /// The revision in the latest answer.
    pub revision: i64,
}

fn keep_revision(header: &mut Option<ResponseHeader>) -> i64 {
    *header = header.map(|header| ResponseHeader { revision: header.revision, ..Default::default() });
    header.map_or(0, |header| header.revision)
}

impl Side {
    /// All watches share one stream, to the first server.
    pub async fn new(servers: Vec<Channel>) -> Self {
        let (requests, outgoing) = mpsc::unbounded();
        // etcd sends no headers before its first response, and no progress on a stream without a watch.
        let all = WatchCreateRequest { key: "\0".into(), range_end: "\0".into(), prev_kv: true, ..Default::default() };
        requests.unbounded_send(WatchRequest { request_union: Some(RequestUnion::CreateRequest(all)) }).unwrap();
        let mut watches = WatchClient::new(servers[0].clone()).max_decoding_message_size(usize::MAX);
        let responses = watches.watch(outgoing).await.unwrap().into_inner();
        let mut side = Self { servers, requests, responses, news: BTreeMap::new(), revision: 1 };
        side.until(|response| response.created).await;
        side
    }

    /// `turn` picks the server.
    pub async fn ask(&mut self, ask: &Ask, turn: usize) -> Outcome {
        self.answer(ask.clone(), turn).await.map_err(|status| (status.code(), status.message().to_owned()))
    }

    async fn answer(&mut self, ask: Ask, turn: usize) -> Result<Answer, Status> {
        macro_rules! plain {
            ($variant:ident, $response:expr) => {{
                let mut response = $response;
                self.revision = self.revision.max(keep_revision(&mut response.header));
                Answer::$variant(response)
            }};
        }
        let server = turn % self.servers.len();
        let mut kv = KvClient::new(self.servers[server].clone()).max_decoding_message_size(usize::MAX);
        let mut leases = LeaseClient::new(self.servers[server].clone());
        Ok(match ask {
            Ask::Kv(Request::RequestRange(request)) => plain!(Range, kv.range(request).await?.into_inner()),
            Ask::Kv(Request::RequestPut(request)) => plain!(Put, kv.put(request).await?.into_inner()),
            Ask::Kv(Request::RequestDeleteRange(request)) => {
                plain!(Delete, kv.delete_range(request).await?.into_inner())
            }
            Ask::Kv(Request::RequestTxn(request)) => plain!(Txn, kv.txn(request).await?.into_inner()),
            Ask::Compact(request) => plain!(Compact, kv.compact(request).await?.into_inner()),
            Ask::Grant(request) => plain!(Grant, leases.lease_grant(request).await?.into_inner()),
            Ask::GrantAndRevoke { ttl } => {
                let granted = leases.lease_grant(LeaseGrantRequest { id: 0, ttl }).await?.into_inner();
                match leases.lease_revoke(LeaseRevokeRequest { id: granted.id }).await {
                    Err(status) if status.code() != Code::NotFound => return Err(status),
                    _ => plain!(Grant, LeaseGrantResponse { id: granted.id.signum(), ..granted }),
                }
            }
            Ask::Revoke(request) => plain!(Revoke, leases.lease_revoke(request).await?.into_inner()),
            Ask::KeepAlive(request) => {
                let mut renewals = leases.lease_keep_alive(futures::stream::iter([request])).await?.into_inner();
                plain!(KeepAlive, renewals.message().await?.unwrap())
            }
            Ask::TimeToLive(request) => {
                let mut lease = leases.lease_time_to_live(request).await?.into_inner();
                if lease.ttl > 0 && (0..3600).contains(&(lease.granted_ttl - lease.ttl)) {
                    lease.ttl = lease.granted_ttl;
                }
                lease.keys.sort();
                plain!(TimeToLive, lease)
            }
            Ask::Leases => {
                let mut list = leases.lease_leases(LeaseLeasesRequest {}).await?.into_inner();
                list.leases.sort_by_key(|lease| lease.id);
                plain!(Leases, list)
            }
            Ask::Watch(request) => {
                self.send(RequestUnion::CreateRequest(request));
                plain!(Watch, self.until(|response| response.created).await)
            }
            Ask::Cancel(watch_id) => {
                self.send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id }));
                // A refused watch is always answered, and after the requests before it.
                let refused = WatchCreateRequest { key: "b".into(), range_end: "a".into(), ..Default::default() };
                self.send(RequestUnion::CreateRequest(refused));
                self.until(|response| response.created).await;
                Answer::None
            }
        })
    }

    fn send(&self, request: RequestUnion) {
        self.requests.unbounded_send(WatchRequest { request_union: Some(request) }).unwrap();
    }

    /// Files the news that comes, up to the first response that is `wanted`.
    pub async fn until(&mut self, wanted: impl Fn(&WatchResponse) -> bool) -> WatchResponse {
        loop {
            let next = timeout(PATIENCE, self.responses.message()).await.expect("the watch stream is silent");
            let mut response = next.unwrap().expect("the watch stream has ended");
            keep_revision(&mut response.header);
            let (found, ending) = (wanted(&response), response.canceled && !response.created);
            if ending || !response.events.is_empty() {
                let news = self.news.entry(response.watch_id).or_default();
                news.events.append(&mut response.events);
                news.fragmented |= response.fragment;
                news.endings.extend(ending.then(|| response.clone()));
            }
            if found {
                return response;
            }
        }
    }

    /// Returns when every watch has had all events up to the latest revision.
    pub async fn catch_up(&mut self) {
        let revision = self.revision;
        let progress = |response: &WatchResponse| {
            response.watch_id == -1 && response.header.is_some_and(|header| header.revision >= revision)
        };
        // etcd drops the request while any watch is behind.
        let asking = async {
            loop {
                self.send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
                if timeout(Duration::from_millis(25), self.until(progress)).await.is_ok() {
                    break;
                }
            }
        };
        timeout(PATIENCE, asking).await.expect("no progress was reported");
    }
}
