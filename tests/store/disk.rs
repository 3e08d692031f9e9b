//! A full disk.

use coracle_etcd_api::AlarmRequest;
use coracle_etcd_api::maintenance_client::MaintenanceClient;
use futures::future::join_all;
use tonic::{Code, Status};

use crate::disk_rig::*;
use crate::rig::Served;

#[track_caller]
fn assert_full(status: &Status) {
    assert_eq!(
        (status.code(), status.message()),
        (Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded")
    );
}

/// Returns how many writes were taken, of 32 keys each.
async fn write_until_full(kv: &Kv, prefix: &str) -> i64 {
    let value = noise(1, 2048);
    for round in 0..10_000 {
        if let Err(status) = write(kv, (0..32).map(|n| put(format!("{prefix}/{round}/{n}"), value.clone()))).await {
            assert_full(&status);
            return round;
        }
    }
    panic!("the disk never filled");
}

async fn alarms(store: &Served) -> usize {
    MaintenanceClient::new(store.channel()).alarm(AlarmRequest::default()).await.unwrap().into_inner().alarms.len()
}

#[tokio::test]
async fn on_a_full_disk_reads_and_watches_go_on_and_writes_resume_with_space() {
    let disk = Disk::new(32 * MIB);
    let store = Served::start(&endpoint(&disk.path()), &[]);
    let kv = store.kv();
    let first = write(&kv, [put("first", "1")]).await.unwrap();
    let mut early = watch(store.channel(), first).await;
    disk.fill();
    let taken = write_until_full(&kv, "a").await;
    assert_full(&write(&kv, [put("refused", "")]).await.unwrap_err());
    assert_eq!(alarms(&store).await, 1);
    assert!(store.log().contains("is full"), "{}", store.log());
    assert_eq!(list(&kv).await.unwrap().kvs.len() as i64, 1 + 32 * taken);
    let mut late = watch(store.channel(), first).await;

    disk.free();
    let last = write(&kv, [put("last", "")]).await.unwrap();
    assert_eq!((last, alarms(&store).await), (first + taken + 1, 0));
    for watcher in [&mut early, &mut late] {
        let mut keys = Vec::new();
        while keys.last().is_none_or(|key| key != "last") {
            keys.extend(next(watcher).await.events.into_iter().map(|event| event.kv.unwrap().key));
        }
        assert_eq!(keys.len() as i64, 2 + 32 * taken);
    }
}

#[tokio::test]
async fn a_store_starts_on_a_full_disk_after_a_stop_or_a_crash() {
    for crash in [false, true] {
        let disk = Disk::new(32 * MIB);
        let mut store = Served::start(&endpoint(&disk.path()), &[]);
        write(&store.kv(), [put("a", noise(1, 500_000)), put("b", "")]).await.unwrap();
        if crash {
            store.kill();
        } else {
            assert!(store.stop().success());
        }
        // The second start follows a stop that had no room to empty the write-ahead log.
        for _ in 0..2 {
            disk.fill();
            store = Served::start(&endpoint(&disk.path()), &[]);
            assert_full(&write(&store.kv(), [put("c", "")]).await.unwrap_err());
            // A deletion is let through to the disk, which refuses it itself.
            assert_full(&write(&store.kv(), [delete("b")]).await.unwrap_err());
            assert_eq!(list(&store.kv()).await.unwrap().kvs[0].value, noise(1, 500_000));
            assert!(store.stop().success());
        }
        let store = Served::start(&endpoint(&disk.path()), &[]);
        disk.free();
        assert_eq!(write(&store.kv(), [put("c", "")]).await.unwrap(), 3);
    }
}

#[tokio::test]
async fn deleting_and_compacting_free_a_disk_that_the_store_filled() {
    let disk = Disk::new(48 * MIB);
    let store = Served::start(&endpoint(&disk.path()), &[]);
    let kv = store.kv();
    let taken = write_until_full(&kv, "a").await;
    assert!(taken > 200, "{taken}");
    let mut revision = 0;
    for round in 0..taken {
        // As in a cluster, refused writes keep arriving beside the deletions.
        let refused = join_all((0..3).map(|_| write(&kv, [put("b", noise(1, 8))])));
        let deletion = write(&kv, (1..32).map(|n| delete(format!("a/{round}/{n}"))));
        revision = tokio::join!(refused, deletion).1.unwrap();
    }
    // kube-apiserver writes this key before it compacts.
    write(&kv, [put("compact_rev_key", revision.to_string())]).await.unwrap();
    assert_eq!(alarms(&store).await, 1);
    compact(&kv, revision).await;
    assert!(length(disk.path().join("state.db")) < 4 * MIB);
    assert!(write_until_full(&kv, "c").await > taken * 3 / 4);
}
