//! The requests that kube-apiserver makes, and the errors that it matches.

use super::*;

fn guarded(key: &str, operand: TargetUnion, then: Request) -> TxnRequest {
    TxnRequest {
        compare: vec![equals(key, operand)],
        success: ops([then]),
        failure: ops([Request::RequestRange(get(key))]),
    }
}

fn current(response: &TxnResponse) -> &KeyValue {
    assert!(!response.succeeded);
    let Some(Response::ResponseRange(range)) = &response.responses[0].response else { panic!("{response:?}") };
    &range.kvs[0]
}

#[tokio::test]
async fn an_empty_store_is_healthy_at_revision_one() {
    let server = Server::start().await;
    let health = server.range(RangeRequest { limit: 1, ..get("/registry/health") }).await;
    assert_eq!((revision(&health.header), health.count), (1, 0));
    let status = server.maintenance().status(StatusRequest {}).await.unwrap().into_inner();
    let version: Vec<u32> = status.version.split('.').map(|part| part.parse().unwrap()).collect();
    assert!(version >= vec![3, 5, 13]);
    assert_eq!(status.db_size as u64, std::fs::metadata(database(&server.directory)).unwrap().len());
}

#[tokio::test]
async fn create_update_and_delete_succeed_only_at_the_expected_revision() {
    let server = Server::start().await;
    let write = |at, value| guarded("/a", TargetUnion::ModRevision(at), Request::RequestPut(put("/a", value)));
    let remove = |at| guarded("/a", TargetUnion::ModRevision(at), Request::RequestDeleteRange(delete("/a")));
    assert!(server.txn(write(0, "one")).await.succeeded);
    assert_eq!(current(&server.txn(write(0, "again")).await).value, "one");
    assert_eq!(revision(&server.txn(write(2, "two")).await.header), 3);
    let stale = server.txn(remove(2)).await;
    let KeyValue { create_revision, mod_revision, version, .. } = *current(&stale);
    assert_eq!((create_revision, mod_revision, version, revision(&stale.header)), (2, 3, 2, 3));
    assert!(server.txn(remove(3)).await.succeeded);
    assert_eq!(server.range(get("/a")).await.kvs, []);
}

#[tokio::test]
async fn pages_show_one_revision_and_count_all_that_remain() {
    let server = Server::start().await;
    let keys: Vec<_> = (0..50).map(|number| format!("/pods/{number:02}")).collect();
    server.txn(all_of(keys.iter().map(|key| Request::RequestPut(put(key, "old"))))).await;
    let at = server.put("/pods0", "outside").await;
    let mut page = RangeRequest { range_end: bytes("/pods0"), limit: 7, revision: at, ..get("/pods/") };
    let mut listed = Vec::new();
    while listed.len() < keys.len() {
        server.put(&format!("/pods/{:02}x", listed.len()), "new").await;
        server.kv().delete_range(delete(&keys[49 - listed.len()])).await.unwrap();
        let response = server.range(page.clone()).await;
        assert_eq!(response.count as usize, keys.len() - listed.len());
        assert_eq!(response.more, response.count > 7);
        page.key = [&response.kvs.last().unwrap().key[..], b"\0"].concat().into();
        listed.extend(response.kvs.into_iter().map(|kv| kv.key));
    }
    assert_eq!(listed, keys);
    let counted = server.range(RangeRequest { count_only: true, ..everything() }).await;
    assert_eq!((counted.count, counted.kvs.len(), server.store.stats().keys), (51, 0, 51));
}

#[tokio::test]
async fn the_compactor_takes_turns_by_version_and_old_reads_then_fail() {
    let server = Server::start().await;
    let key = "compact_rev_key";
    let mut watcher = server.watch(WatchCreateRequest { key: bytes(key), ..Default::default() }).await;
    let turn = |version| guarded(key, TargetUnion::Version(version), Request::RequestPut(put(key, "3")));
    assert!(server.txn(turn(0)).await.succeeded);
    assert_eq!(current(&server.txn(turn(0)).await).version, 1);
    assert!(server.txn(turn(1)).await.succeeded);
    assert_eq!(watcher.drain().await.0.len(), 2);
    server.compact(3).await;

    let compacted = "etcdserver: mvcc: required revision has been compacted";
    let future = "etcdserver: mvcc: required revision is a future revision";
    for (revision, message) in [(2, compacted), (4, future)] {
        assert_refused(server.kv().range(RangeRequest { revision, ..get(key) }).await, Code::OutOfRange, message);
        let compaction = CompactionRequest { revision, physical: false };
        assert_refused(server.kv().compact(compaction).await, Code::OutOfRange, message);
    }
    let ended = server.watch(watch_all(2)).await.next().await;
    assert_eq!((ended.canceled, ended.compact_revision), (true, 3));
}

#[tokio::test]
async fn bad_requests_get_etcds_errors_and_change_nothing() {
    let server = Server::start().await;
    let sized = |size| Request::RequestPut(put("a", &"x".repeat(size)));
    let numbered = |count| all_of((0..count).map(|number| Request::RequestPut(put(&format!("{number}"), ""))));
    let one = |request| all_of([Request::RequestPut(request)]);
    let cases = [
        (one(put("", "")), "key is not provided"),
        (one(PutRequest { ignore_value: true, ..put("a", "b") }), "value is provided"),
        (one(PutRequest { ignore_lease: true, lease: 1, ..put("a", "") }), "lease is provided"),
        (one(PutRequest { ignore_value: true, ..put("a", "") }), "key not found"),
        (all_of([sized(1), sized(2)]), "duplicate key given in txn request"),
        (all_of([sized(1), Request::RequestDeleteRange(delete("a"))]), "duplicate key given in txn request"),
        (all_of([Request::RequestRange(RangeRequest { sort_order: 9, ..get("a") })]), "invalid sort option"),
        (all_of([sized(1536 << 10)]), "request is too large"),
        (numbered(129), "too many operations in txn request"),
        (all_of([Request::RequestTxn(numbered(128))]), "too many operations in txn request"),
    ];
    for (request, message) in cases {
        assert_refused(server.kv().txn(request).await, Code::InvalidArgument, &format!("etcdserver: {message}"));
    }
    assert_eq!(server.kv().txn(all_of([sized(3 << 20)])).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(server.store.stats().revision, 1);
    assert!(server.txn(numbered(128)).await.succeeded);
    assert!(server.txn(all_of([sized(1535 << 10)])).await.succeeded);
}
