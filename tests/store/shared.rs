//! Several stores on one database: what one does, the others know.

use std::process::Command;

use bytes::Bytes;
use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::*;
use futures::{StreamExt, stream};
use rustix::process::Signal;
use tonic::{Code, Streaming};

use crate::rig::{Database, Engine, PATIENCE, Served, scratch};

fn pair(engine: Engine) -> (String, Served, Served) {
    let name = Database::fresh_name();
    let endpoint = engine.server().endpoint(&name);
    (name, Served::start(&endpoint, &[]), Served::start(&endpoint, &[]))
}

fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

async fn put_leased(store: &Served, key: &str, value: &str, lease: i64) -> Result<i64, Code> {
    let request = PutRequest { key: bytes(key), value: bytes(value), lease, ..Default::default() };
    store.kv().put(request).await.map(|reply| reply.into_inner().header.unwrap().revision).map_err(|error| error.code())
}

async fn put(store: &Served, key: &str, value: &str) -> i64 {
    put_leased(store, key, value, 0).await.unwrap()
}

async fn get(store: &Served, key: &str) -> Option<Bytes> {
    let request = RangeRequest { key: bytes(key), ..Default::default() };
    store.kv().range(request).await.unwrap().into_inner().kvs.pop().map(|kv| kv.value)
}

async fn compact(store: &Served, revision: i64) {
    store.kv().compact(CompactionRequest { revision, physical: true }).await.unwrap();
}

async fn grant(store: &Served, ttl: i64) -> i64 {
    LeaseClient::new(store.channel()).lease_grant(LeaseGrantRequest { ttl, id: 0 }).await.unwrap().into_inner().id
}

async fn watch(store: &Served, key: &str) -> Streaming<WatchResponse> {
    let create = WatchCreateRequest { key: bytes(key), prev_kv: true, ..Default::default() };
    let request = WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(create)) };
    let requests = stream::iter([request]).chain(stream::pending());
    let mut replies = WatchClient::new(store.channel()).watch(requests).await.unwrap().into_inner();
    assert!(next(&mut replies).await.created);
    replies
}

async fn next(replies: &mut Streaming<WatchResponse>) -> WatchResponse {
    tokio::time::timeout(PATIENCE, replies.message()).await.unwrap().unwrap().unwrap()
}

#[tokio::test]
async fn a_watch_hears_of_another_stores_write_without_being_asked() {
    for engine in Engine::SHARED {
        let (_, one, two) = pair(engine);
        put(&two, "a", "old").await;
        let mut replies = watch(&two, "a").await;
        let revision = put(&one, "a", "new").await;
        let Event { kv, prev_kv, .. } = next(&mut replies).await.events.remove(0);
        let (kv, previous) = (kv.unwrap(), prev_kv.unwrap());
        assert_eq!((kv.mod_revision, kv.value, previous.value), (revision, bytes("new"), bytes("old")));
    }
}

#[tokio::test]
async fn a_lease_that_one_store_renews_is_not_ended_by_another() {
    let run = async |engine| {
        let (_, one, mut two) = pair(engine);
        let (kept, clock) = (grant(&one, 8).await, grant(&one, 9).await);
        put_leased(&two, "kept", "x", kept).await.unwrap();
        put_leased(&two, "clock", "x", clock).await.unwrap();
        let (mut clock, mut watched) = (watch(&one, "clock").await, watch(&one, "kept").await);
        let renew = async {
            let beats = stream::repeat(LeaseKeepAliveRequest { id: kept }).then(async |beat| {
                tokio::time::sleep(std::time::Duration::from_millis(200)).await;
                beat
            });
            let mut replies = LeaseClient::new(two.channel()).lease_keep_alive(beats).await.unwrap().into_inner();
            while replies.message().await.unwrap().unwrap().ttl == 8 {}
        };
        tokio::select! {
            () = renew => panic!("{engine:?}: the lease ended while it was renewed"),
            ended = next(&mut clock) => assert_eq!(ended.events[0].r#type(), EventType::Delete),
        }
        assert!(get(&one, "kept").await.is_some());
        // The store that is left ends it.
        two.kill();
        assert_eq!(next(&mut watched).await.events[0].r#type(), EventType::Delete);
    };
    tokio::join!(run(Engine::Postgres), run(Engine::Mariadb));
}

#[tokio::test]
async fn a_store_that_slept_through_a_compaction_catches_up() {
    for engine in Engine::SHARED {
        let (_, one, two) = pair(engine);
        let (revoked, kept) = (grant(&one, 600).await, grant(&one, 600).await);
        let mut replies = watch(&two, "a").await;

        // Every row that it lacks is still there, but the trace of the lease is not.
        two.process.signal(Signal::STOP);
        LeaseClient::new(one.channel()).lease_revoke(LeaseRevokeRequest { id: revoked }).await.unwrap();
        compact(&one, put(&one, "a", "1").await).await;
        two.process.signal(Signal::CONT);
        assert_eq!(put_leased(&two, "b", "x", revoked).await, Err(Code::NotFound));
        put_leased(&two, "b", "x", kept).await.unwrap();
        assert_eq!(next(&mut replies).await.events.len(), 1);

        // Now rows are gone too.
        two.process.signal(Signal::STOP);
        put(&one, "a", "2").await;
        one.kv().delete_range(DeleteRangeRequest { key: bytes("b"), ..Default::default() }).await.unwrap();
        let revision = put(&one, "a", "3").await;
        compact(&one, revision).await;
        two.process.signal(Signal::CONT);
        assert_eq!((get(&two, "a").await, get(&two, "b").await), (Some(bytes("3")), None));
        assert_eq!(next(&mut replies).await.compact_revision, revision);
        assert_eq!(put(&two, "a", "4").await, revision + 1);
    }
}

#[tokio::test]
async fn a_database_that_loses_commits_never_gives_out_a_revision_twice() {
    for engine in Engine::SHARED {
        let (name, one, two) = pair(engine);
        let ask = |sql: &str| engine.server().ask(&name, sql);
        let kept = put(&one, "a", "kept").await;
        ask("CREATE TABLE earlier AS SELECT * FROM coracle_head");
        let lost = put(&one, "a", "lost").await;
        let mut watches = [watch(&one, "a").await, watch(&two, "a").await];

        // As when a replica that lagged takes over.
        ask(&format!(
            "BEGIN; DELETE FROM coracle_head; INSERT INTO coracle_head SELECT * FROM earlier; \
             DELETE FROM coracle_log WHERE id >= {}; COMMIT",
            (kept + 1) << 24
        ));
        for replies in &mut watches {
            assert!(next(replies).await.compact_revision > lost);
        }
        assert_eq!((get(&one, "a").await, get(&two, "a").await), (Some(bytes("kept")), Some(bytes("kept"))));
        assert!(put(&two, "a", "new").await > lost + 1);
        assert!((one.log() + &two.log()).contains("has lost commits"));
    }
}

#[tokio::test]
async fn a_running_store_leaves_another_clusters_database_alone() {
    for engine in Engine::SHARED {
        let name = Database::fresh_name();
        let store = Served::start(&engine.server().endpoint(&name), &[]);
        let ask = |sql: &str| engine.server().ask(&name, sql);
        let revision = put(&store, "a", "ours").await;
        ask("UPDATE coracle_head SET identity = identity - 1");
        assert_eq!(put_leased(&store, "a", "x", 0).await, Err(Code::Unavailable));
        assert!(store.log().contains("no longer the database"), "{}", store.log());
        assert_eq!(ask("SELECT revision FROM coracle_head"), revision.to_string());
        ask("UPDATE coracle_head SET identity = identity + 1");
        assert_eq!(put(&store, "a", "again").await, revision + 1);
    }
}

#[tokio::test]
async fn a_damaged_database_is_refused_until_it_is_restored() {
    for engine in Engine::SHARED {
        let (name, directory) = (Database::fresh_name(), scratch());
        let endpoint = engine.server().endpoint(&name);
        let snapshot = |words: &[&str]| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_coracle"));
            command.current_dir(&directory).arg("snapshot").args(words).args(["--endpoint", &endpoint]);
            let output = command.output().unwrap();
            output.status.success().then_some(()).ok_or_else(|| String::from_utf8(output.stderr).unwrap())
        };
        let mut store = Served::start(&endpoint, &[]);
        let hole = format!("DELETE FROM coracle_log WHERE id = {}", put(&store, "a", "x").await << 24);
        put(&store, "b", "x").await;
        store.stop();
        snapshot(&["save"]).unwrap();
        let file = std::fs::read_dir(&directory).unwrap().next().unwrap().unwrap().file_name().into_string().unwrap();
        for damage in [&hole, "DROP TABLE coracle_log", "DELETE FROM coracle_head"] {
            engine.server().ask(&name, damage);
            let refusal = Served::try_start(&endpoint, &[]).err().unwrap();
            assert!(refusal.contains("coracle snapshot restore"), "{refusal}");
            assert!(snapshot(&["restore", &file]).unwrap_err().contains("--force"));
            snapshot(&["restore", &file, "--force"]).unwrap();
            let mut store = Served::start(&endpoint, &[]);
            assert_eq!(get(&store, "a").await, Some(bytes("x")), "{damage}");
            store.stop();
        }
    }
}
