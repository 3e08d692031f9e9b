//! The store as its clients see it: over gRPC on a unix socket, with a real file.

mod commits;
mod files;
mod kubernetes;
mod leases;
mod model;
mod random;
mod watches;

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use coracle_etcd_api::compare::{CompareTarget, TargetUnion};
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::maintenance_client::MaintenanceClient;
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::response_op::Response;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::watch_request::RequestUnion;
use coracle_etcd_api::*;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::{Endpoint, Options, Store};

const PATIENCE: Duration = Duration::from_secs(120);

struct Server {
    store: Store,
    channel: Channel,
    shutdown: CancellationToken,
    serving: JoinHandle<Result<(), crate::ServeError>>,
    directory: TempDir,
}

fn directory() -> TempDir {
    TempDir::with_prefix("a store ").unwrap()
}

fn database(directory: &TempDir) -> PathBuf {
    directory.path().join("state.db")
}

impl Server {
    async fn start() -> Self {
        Self::open(directory(), Options::default()).await
    }

    async fn open(directory: TempDir, options: Options) -> Self {
        Self::serve(Store::open_with(&Endpoint::sqlite(database(&directory)), options).await.unwrap(), directory).await
    }

    async fn serve(store: Store, directory: TempDir) -> Self {
        let socket = directory.path().join("store.sock");
        let _ = std::fs::remove_file(&socket);
        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        let shutdown = CancellationToken::new();
        let (served, token) = (store.clone(), shutdown.clone());
        let serving = tokio::spawn(async move { served.serve_unix(listener, token).await });
        let address = tonic::transport::Endpoint::try_from(format!("unix://{}", socket.display())).unwrap();
        Self { store, channel: address.connect().await.unwrap(), shutdown, serving, directory }
    }

    async fn stop(self) -> TempDir {
        self.shutdown.cancel();
        patiently(self.serving).await.unwrap().unwrap();
        patiently(self.store.close()).await;
        self.directory
    }

    async fn restart(self) -> Self {
        let options = self.store.options().clone();
        Self::open(self.stop().await, options).await
    }

    fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    fn leases(&self) -> LeaseClient<Channel> {
        LeaseClient::new(self.channel.clone())
    }

    fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.channel.clone())
    }

    async fn put(&self, key: &str, value: &str) -> i64 {
        revision(&self.kv().put(put(key, value)).await.unwrap().into_inner().header)
    }

    async fn range(&self, request: RangeRequest) -> RangeResponse {
        self.kv().range(request).await.unwrap().into_inner()
    }

    async fn txn(&self, request: TxnRequest) -> TxnResponse {
        self.kv().txn(request).await.unwrap().into_inner()
    }

    async fn compact(&self, revision: i64) {
        self.kv().compact(CompactionRequest { revision, physical: true }).await.unwrap();
    }

    async fn grant(&self, ttl: i64) -> i64 {
        self.leases().lease_grant(LeaseGrantRequest { ttl, id: 0 }).await.unwrap().into_inner().id
    }

    async fn watch(&self, request: WatchCreateRequest) -> Watcher {
        let (requests, receiver) = mpsc::unbounded_channel();
        requests.send(WatchRequest { request_union: Some(RequestUnion::CreateRequest(request)) }).unwrap();
        let mut client = WatchClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        let responses = client.watch(UnboundedReceiverStream::new(receiver)).await.unwrap().into_inner();
        let mut watcher = Watcher { requests, responses };
        let created = watcher.next().await;
        assert!(created.created && !created.canceled, "{created:?}");
        watcher
    }
}

struct Watcher {
    requests: mpsc::UnboundedSender<WatchRequest>,
    responses: Streaming<WatchResponse>,
}

impl Watcher {
    fn send(&self, request: RequestUnion) {
        self.requests.send(WatchRequest { request_union: Some(request) }).unwrap();
    }

    fn ask_progress(&self) {
        self.send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
    }

    async fn next(&mut self) -> WatchResponse {
        patiently(self.responses.message()).await.unwrap().unwrap()
    }

    /// Every event up to now, and the response that followed them: progress, or a cancellation.
    async fn drain(&mut self) -> (Vec<Event>, WatchResponse) {
        self.ask_progress();
        let mut events = Vec::new();
        loop {
            let response = self.next().await;
            if response.events.is_empty() {
                return (events, response);
            }
            events.extend(response.events);
        }
    }
}

async fn patiently<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("timed out")
}

async fn until(condition: impl Fn() -> bool) {
    patiently(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

fn revision(header: &Option<ResponseHeader>) -> i64 {
    header.as_ref().unwrap().revision
}

fn kv_of(event: &Event) -> &KeyValue {
    event.kv.as_ref().unwrap()
}

fn put(key: &str, value: &str) -> PutRequest {
    PutRequest { key: bytes(key), value: bytes(value), ..Default::default() }
}

fn get(key: &str) -> RangeRequest {
    RangeRequest { key: bytes(key), ..Default::default() }
}

fn delete(key: &str) -> DeleteRangeRequest {
    DeleteRangeRequest { key: bytes(key), ..Default::default() }
}

fn everything() -> RangeRequest {
    RangeRequest { range_end: bytes("\0"), ..get("\0") }
}

fn watch_all(start_revision: i64) -> WatchCreateRequest {
    WatchCreateRequest { range_end: bytes("\0"), start_revision, prev_kv: true, ..Default::default() }
}

fn ops(requests: impl IntoIterator<Item = Request>) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

fn all_of(requests: impl IntoIterator<Item = Request>) -> TxnRequest {
    TxnRequest { success: ops(requests), ..Default::default() }
}

fn equals(key: &str, operand: TargetUnion) -> Compare {
    let target = match operand {
        TargetUnion::Version(_) => CompareTarget::Version,
        TargetUnion::CreateRevision(_) => CompareTarget::Create,
        TargetUnion::ModRevision(_) => CompareTarget::Mod,
        TargetUnion::Value(_) => CompareTarget::Value,
        TargetUnion::Lease(_) => CompareTarget::Lease,
    };
    Compare { key: bytes(key), target: target.into(), target_union: Some(operand), ..Default::default() }
}

fn rows(path: &Path, table: &str) -> i64 {
    let connection = rusqlite::Connection::open(path).unwrap();
    connection.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Status>, code: Code, message: &str) {
    let status = outcome.err().expect("the request succeeded");
    assert_eq!((status.code(), status.message()), (code, message));
}
