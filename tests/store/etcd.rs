//! The store answers as real etcd does, IDs, raft terms and sizes aside.

mod draw;
mod pair;
mod side;

use coracle_etcd_api::request_op::Request::{RequestDeleteRange, RequestPut, RequestRange, RequestTxn};
use coracle_etcd_api::*;
use draw::{Draw, ops};
use pair::{Difference, Pair};
use side::Ask;

use crate::rig::{Engine, scale};

const STEPS: u64 = 500;
const WRITE_LIMIT: usize = 1536 << 10;
const MESSAGE_LIMIT: usize = 2 << 20;

/// A round that never met one of these has not compared it.
const REFUSALS: &[&str] = &[
    "key is not provided",
    "key not found",
    "value is provided",
    "lease is provided",
    "too many operations",
    "duplicate key",
    "has been compacted",
    "future revision",
    "lease not found",
    "lease already exists",
    "too large lease TTL",
    "request is too large",
    "larger than max",
    "watcher range is empty",
    "duplicate watch ID",
];

fn put(key: &str, value: impl Into<bytes::Bytes>) -> request_op::Request {
    RequestPut(PutRequest { key: key.to_owned().into(), value: value.into(), ..Default::default() })
}

fn txn(success: impl IntoIterator<Item = request_op::Request>) -> request_op::Request {
    RequestTxn(TxnRequest { success: ops(success), ..Default::default() })
}

async fn random_requests(pair: &mut Pair, seed: u64, steps: u64) -> Result<(), Difference> {
    let mut draw = Draw::new(seed);
    for _ in 0..steps {
        pair.ask(draw.ask(pair.revision(), pair.compacted())).await?;
    }
    pair.settle().await
}

/// Only a deletion without an end may share a transaction with a put that it covers.
async fn one_key_changed_twice(pair: &mut Pair) -> Result<(), Difference> {
    let start_revision = pair.revision() + 1;
    let delete =
        || RequestDeleteRange(DeleteRangeRequest { key: "twice".into(), range_end: "\0".into(), prev_kv: true });
    for request in [
        put("twice", "1"),
        txn([delete(), put("twice", "2")]),
        txn([put("twice", "3"), delete()]),
        txn([put("twice", "4"), delete()]),
        // Together larger than the ring, so that the watch below reads the database.
        put("large", vec![b'x'; 1400 << 10]),
        put("large", vec![b'x'; 1400 << 10]),
        put("large", ""),
    ] {
        pair.ask(Ask::Kv(request)).await?;
    }
    let watch = WatchCreateRequest { key: "twice".into(), start_revision, prev_kv: true, ..Default::default() };
    pair.ask(Ask::Watch(watch)).await?;
    pair.settle().await
}

async fn operations_at_the_limit(pair: &mut Pair) -> Result<(), Difference> {
    let puts = |count| (0..count).map(|number| put(&format!("many/{number}"), ""));
    for count in [127, 128, 129] {
        let compare = vec![Compare { key: "a".into(), ..Default::default() }; count];
        for request in [
            txn(puts(count)),
            RequestTxn(TxnRequest { failure: ops(puts(count)), ..Default::default() }),
            RequestTxn(TxnRequest { compare, ..Default::default() }),
            txn([txn(puts(count))]),
        ] {
            pair.ask(Ask::Kv(request)).await?;
        }
    }
    let many = DeleteRangeRequest { key: "many/".into(), range_end: "many0".into(), prev_kv: true };
    pair.ask(Ask::Kv(RequestDeleteRange(many))).await?;
    pair.settle().await
}

async fn sizes_at_the_limit(pair: &mut Pair) -> Result<(), Difference> {
    let (key, range_end) = (bytes::Bytes::from("big/"), bytes::Bytes::from("big0"));
    let watch =
        WatchCreateRequest { key: key.clone(), range_end: range_end.clone(), prev_kv: true, ..Default::default() };
    pair.ask(Ask::Watch(WatchCreateRequest { fragment: true, ..watch })).await?;
    // Such a put is 11 bytes longer than its value, and etcd adds 15 to 18, depending on the member's ID.
    let sized = |key, size: usize| put(key, vec![b'x'; size - 11]);
    let read = |size: usize| RequestRange(RangeRequest { key: vec![b'x'; size - 4].into(), ..Default::default() });
    for request in [
        sized("big/1", WRITE_LIMIT - 18),
        sized("big/2", WRITE_LIMIT - 14),
        txn([sized("big/2", WRITE_LIMIT - 8 - 18)]),
        txn([sized("big/3", WRITE_LIMIT - 8 - 14)]),
        sized("big/3", MESSAGE_LIMIT),
        sized("big/3", MESSAGE_LIMIT + 1),
        read(MESSAGE_LIMIT),
        read(MESSAGE_LIMIT + 1),
        txn([read(WRITE_LIMIT + 100)]),
        txn([txn([read(WRITE_LIMIT + 100)])]),
        RequestDeleteRange(DeleteRangeRequest { key, range_end, prev_kv: true }),
    ] {
        pair.ask(Ask::Kv(request)).await?;
    }
    pair.settle().await
}

async fn answers_as_etcd_does(engine: Engine, seed: u64) {
    let mut pair = Pair::start(engine, &[]).await;
    random_requests(&mut pair, seed, STEPS * scale()).await.unwrap();
    pair.close_watches().await.unwrap();
    one_key_changed_twice(&mut pair).await.unwrap();
    operations_at_the_limit(&mut pair).await.unwrap();
    sizes_at_the_limit(&mut pair).await.unwrap();
    for refusal in REFUSALS {
        assert!(pair.refusals.iter().any(|met| met.contains(refusal)), "no request was refused with {refusal:?}");
    }
    assert!(pair.events > STEPS as usize / 2, "only {} events were compared", pair.events);
}

#[tokio::test]
async fn sqlite_answers_as_etcd_does() {
    answers_as_etcd_does(Engine::Sqlite, 1).await;
}

#[tokio::test]
async fn two_servers_on_postgres_answer_as_etcd_does() {
    answers_as_etcd_does(Engine::Postgres, 2).await;
}

#[tokio::test]
async fn two_servers_on_mariadb_answer_as_etcd_does() {
    answers_as_etcd_does(Engine::Mariadb, 3).await;
}

#[tokio::test]
async fn the_comparison_notices_another_limit_another_event_and_another_value() {
    let mut pair = Pair::start(Engine::Sqlite, &["--max-txn-ops=127"]).await;
    pair.etcd.ask(&Ask::Kv(put("a", "one")), 0).await.unwrap();
    pair.store.ask(&Ask::Kv(put("a", "another")), 0).await.unwrap();
    assert!(pair.settle().await.unwrap_err().0.contains("watch"));
    let read = RequestRange(RangeRequest { key: "a".into(), ..Default::default() });
    assert!(pair.ask(Ask::Kv(read)).await.unwrap_err().0.contains("another"));
    assert!(operations_at_the_limit(&mut pair).await.unwrap_err().0.contains("too many operations"));
}
