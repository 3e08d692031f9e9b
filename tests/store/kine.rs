//! A cluster's keys move out of a real kine, and back into it.

use std::collections::BTreeMap;
use std::process::Command;

use coracle_backup::Snapshot;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::*;
use coracle_migrate::kine::{Kine, Standing};
use coracle_store::Endpoint;
use futures::{FutureExt, StreamExt};
use tempfile::TempDir;
use tonic::transport::Channel;

use crate::rig::{Engine, Process, Served, channel, eventually, kine_program, scratch};

const PREFIX: &str = "/registry/things/";
const TTL: i64 = 3600;

/// Each key's value, and whether it has a lease.
type Keys = BTreeMap<Vec<u8>, (Vec<u8>, bool)>;

struct RealKine {
    _process: Process,
    dir: TempDir,
}

impl RealKine {
    fn start(endpoint: &str) -> Self {
        let (dir, mut kine) = (scratch(), Command::new(kine_program()));
        let socket = dir.path().join("kine.sock");
        kine.args(["--endpoint", endpoint, "--metrics-bind-address", "0", "--listen-address"]);
        let mut process = Process::spawn(kine.arg(format!("unix://{}", socket.display())).current_dir(dir.path()));
        process.wait_until(|log| log.contains("Kine available at")).unwrap();
        eventually("kine's socket", || socket.exists().then_some(()));
        Self { _process: process, dir }
    }

    fn channel(&self) -> Channel {
        channel(&format!("unix://{}/kine.sock", self.dir.path().display()))
    }
}

async fn list(to: Channel) -> (i64, Vec<KeyValue>) {
    let request = RangeRequest { key: PREFIX.into(), range_end: "/registry/things0".into(), ..Default::default() };
    let answer = KvClient::new(to).max_decoding_message_size(usize::MAX).range(request).await.unwrap().into_inner();
    (answer.header.unwrap().revision, answer.kvs)
}

fn contents(listed: &[KeyValue]) -> Keys {
    listed.iter().map(|key| (key.key.to_vec(), (key.value.to_vec(), key.lease != 0))).collect()
}

/// Creates, updates, deletes and creates again, with the transactions of kube-apiserver.
async fn churn(to: Channel, seed: u64, steps: usize, keys: &mut Keys) {
    let (mut draw, mut kv) = (fastrand::Rng::with_seed(seed), KvClient::new(to.clone()));
    let lease = LeaseClient::new(to).lease_grant(LeaseGrantRequest { ttl: TTL, id: 0 }).await.unwrap().into_inner().id;
    for step in 0..steps {
        let key = bytes::Bytes::from(format!("{PREFIX}it's\"{}", draw.u32(..80)));
        let read = RangeRequest { key: key.clone(), ..Default::default() };
        let revision = kv.range(read.clone()).await.unwrap().into_inner().kvs.first().map_or(0, |key| key.mod_revision);
        let change = if revision != 0 && draw.u8(..3) == 0 {
            keys.remove(&key[..]);
            request_op::Request::RequestDeleteRange(DeleteRangeRequest { key: key.clone(), ..Default::default() })
        } else {
            let length = if step == 55 { 1_400_000 } else { draw.usize(1..200) };
            let (value, has_lease) = (Vec::from_iter((0..length).map(|_| draw.u8(..))), draw.u8(..4) == 0);
            keys.insert(key.to_vec(), (value.clone(), has_lease));
            let (key, value, lease) = (key.clone(), value.into(), if has_lease { lease } else { 0 });
            request_op::Request::RequestPut(PutRequest { key, value, lease, ..Default::default() })
        };
        let (target, target_union) =
            (compare::CompareTarget::Mod.into(), Some(compare::TargetUnion::ModRevision(revision)));
        let otherwise = (revision != 0).then_some(RequestOp { request: Some(request_op::Request::RequestRange(read)) });
        let request = TxnRequest {
            compare: vec![Compare { key, target, target_union, ..Default::default() }],
            success: vec![RequestOp { request: Some(change) }],
            failure: otherwise.into_iter().collect(),
        };
        assert!(kv.txn(request).await.unwrap().into_inner().succeeded, "step {step} of seed {seed}");
    }
}

fn snapshot_of(store: &Served) -> (Snapshot, TempDir) {
    let (dir, mut save) = (scratch(), Command::new(env!("CARGO_BIN_EXE_coracle")));
    save.env_clear().env("CORACLE_CONFIG_FILE", "/dev/null").args(["snapshot", "save", "--endpoint", &store.address()]);
    assert!(save.arg("--dir").arg(dir.path()).output().unwrap().status.success());
    let mut files = std::fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
    (files.find_map(|path| Snapshot::open(&path, |_| ()).ok()).unwrap(), dir)
}

async fn there_and_back(engine: Engine) {
    let (theirs, mut keys) = (engine.endpoint(), Keys::new());
    let ours = if engine == Engine::Sqlite { engine.endpoint() } else { theirs.clone() };
    let (source, target): (Endpoint, Endpoint) = (theirs.parse().unwrap(), ours.parse().unwrap());
    let open = async || Kine::open(&source).await.unwrap();
    let shared = |standing: Standing| if engine == Engine::Sqlite { Standing::NotMoved } else { standing };

    for round in 0..2 {
        let as_in_k3s = if engine == Engine::Sqlite && round == 1 { "?_journal=WAL&cache=shared" } else { "" };
        let kine = RealKine::start(&format!("{theirs}{as_in_k3s}"));
        churn(kine.channel(), round, 150, &mut keys).await;
        let mut busy = open().await;
        let refused = std::cell::Cell::new(false);
        let (refusal, ()) = tokio::join!(busy.ensure_unused().inspect(|_| refused.set(true)), async {
            while !refused.get() {
                churn(kine.channel(), 10, 2, &mut keys).await;
            }
        });
        assert!(refusal.unwrap_err().to_string().contains("stop k3s"));
        let (revision, listed) = list(kine.channel()).await;
        drop((kine, busy));

        assert!(Served::try_start(&theirs, &[]).err().unwrap().contains("coracle migrate"));
        assert_eq!(open().await.standing().await.unwrap(), Standing::NotMoved);
        let file = || {
            source.file().map(|path| [path.to_owned(), path.with_extension("db-wal")].map(|it| std::fs::read(it).ok()))
        };
        let (original, moved) = (file(), open().await.move_into(&target).await.unwrap());
        assert!(original == file(), "kine's file has changed");
        assert_eq!((moved.from.revision, moved.from.keys), (revision, keys.len()));
        assert_eq!(open().await.standing().await.unwrap(), shared(Standing::Moved));
        assert_eq!(open().await.has_store_beside().await.unwrap(), engine != Engine::Sqlite);

        let mut store = Served::start(&ours, &[]);
        let (later, served) = list(store.channel()).await;
        let facts =
            |key: &KeyValue| (key.key.clone(), key.value.clone(), key.create_revision, key.mod_revision, key.lease);
        assert!(later > revision && served.iter().map(facts).eq(listed.iter().map(facts)));
        churn(store.channel(), round + 100, 60, &mut keys).await;
        let (snapshot, _dir) = snapshot_of(&store);
        if engine != Engine::Sqlite && round == 0 {
            assert!(Kine::write_back(&source, &snapshot).await.unwrap_err().to_string().contains("stop every server"));
        }
        store.stop();

        if round == 1 {
            // Someone has started k3s by mistake.
            churn(RealKine::start(&theirs).channel(), 7, 20, &mut Keys::new()).await;
            assert_eq!(open().await.standing().await.unwrap(), shared(Standing::Diverged));
        }
        let written = Kine::write_back(&source, &snapshot).await.unwrap().unwrap();
        assert!(written.created > 0 && written.updated > 0 && written.deleted > 0, "{written:?}");
        assert!(written.created + written.updated < keys.len(), "what has not changed is not written");
        assert!(!open().await.has_store_beside().await.unwrap());

        let kine = RealKine::start(&theirs);
        let (revision, listed) = list(kine.channel()).await;
        assert!(revision > snapshot.header.revision && contents(&listed) == keys);
        assert!(listed.iter().all(|key| [0, TTL].contains(&key.lease)));
        let watch = WatchCreateRequest {
            key: PREFIX.into(),
            range_end: "/registry/things0".into(),
            start_revision: revision + 1,
            ..Default::default()
        };
        let watch = WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(watch)) };
        let requests = futures::stream::iter([watch]).chain(futures::stream::pending());
        let mut events = WatchClient::new(kine.channel()).watch(requests).await.unwrap().into_inner();
        churn(kine.channel(), round + 200, 30, &mut keys).await;
        while events.message().await.unwrap().unwrap().events.is_empty() {}
        assert_eq!(Kine::write_back(&source, &snapshot).await.unwrap(), None);
        assert!(contents(&list(kine.channel()).await.1) == keys);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_move_from_sqlite_and_back() {
    there_and_back(Engine::Sqlite).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_move_within_postgres_and_back() {
    there_and_back(Engine::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_move_within_mariadb_and_back() {
    there_and_back(Engine::Mariadb).await;
}
