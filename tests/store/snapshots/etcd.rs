//! etcd's own files, judged by a real etcd: the snapshots that it writes, and the database that a restore gives it.

use coracle_etcd_api::client::socket_channel;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::maintenance_client::MaintenanceClient;
use coracle_pki::bootstrap::storage_key;
use tonic::transport::Channel;

use super::*;
use crate::rig::{Process, program};

fn start_etcd(dir: &Path) -> (Process, Channel) {
    fs::create_dir_all(dir).unwrap();
    let mut command = Command::new(program("etcd"));
    command.env_clear().current_dir(dir).args(["--data-dir=.", "--listen-peer-urls=unix://peers:0"]);
    command.args(["--listen-client-urls=unix://clients:0", "--advertise-client-urls=unix://clients:0"]);
    let mut etcd = Process::spawn(&mut command);
    etcd.wait_until(|log| log.contains("serving client traffic")).unwrap();
    (etcd, socket_channel(dir.join("clients:0")))
}

fn all(revision: i64) -> RangeRequest {
    RangeRequest { key: "/".into(), range_end: "0".into(), revision, ..Default::default() }
}

#[tokio::test]
async fn a_snapshot_of_k3s_restores_into_sqlite_and_into_a_database_that_etcd_can_use() {
    let desk = Desk::new();
    let (_etcd, channel) = start_etcd(&desk.path("first"));
    let mut kv = KvClient::new(channel.clone()).max_decoding_message_size(64 << 20);
    for batch in 0..6 {
        let puts = (0..125).map(|key| put_request(&format!("/many/{key}/{}", batch % 5), noise(key * 40)));
        kv.txn(together(puts)).await.unwrap();
    }
    kv.compact(CompactionRequest { revision: 3, physical: true }).await.unwrap();
    LeaseClient::new(channel.clone()).lease_grant(LeaseGrantRequest { id: 77, ttl: 3600 }).await.unwrap();
    kv.put(PutRequest { lease: 77, ..put_request("/leased", noise(1_000_000)) }).await.unwrap();
    kv.put(put_request(&storage_key("word"), tokens::keys(&desk, "word").seal("word").unwrap())).await.unwrap();
    let some = DeleteRangeRequest { key: "/many/11".into(), range_end: "/many/12".into(), ..Default::default() };
    kv.delete_range(some).await.unwrap();
    let before = kv.range(all(0)).await.unwrap().into_inner();
    let (revision, keys) = (before.header.unwrap().revision, before.kvs);

    let stream = MaintenanceClient::new(channel).snapshot(SnapshotRequest {}).await.unwrap().into_inner();
    let bytes: Vec<u8> = stream.map(|part| part.unwrap().blob.to_vec()).concat().await;
    fs::write(desk.path("native"), &bytes).unwrap();
    fs::write(desk.path("cut"), &bytes[..bytes.len() / 2]).unwrap();
    let zipped = "on-demand-k3s-1790000000.zip";
    assert!(
        Command::new("zip")
            .args(["-q", "-fd", zipped, "native"])
            .current_dir(desk.0.path())
            .status()
            .unwrap()
            .success()
    );

    desk.refuse("restore cut --endpoint sqlite://state.db --token word", "truncated");
    assert!(
        desk.run(&format!("restore {zipped} --endpoint sqlite://state.db --token word")).contains("as of 2026-09-21")
    );
    assert!(everything(&Served::start(&desk.sqlite("state.db"), &[]), 0).await.1 == keys);

    let restore = "restore native --data-dir data --cluster-init";
    desk.refuse(&format!("{restore} --token mistaken"), "not the one");
    assert!(!desk.path("data").exists());
    desk.run(&format!("{restore} --token word"));
    desk.refuse(restore, "add --force");
    desk.run(&format!("{restore} --force"));
    fs::create_dir_all(desk.path("second/member/snap")).unwrap();
    fs::copy(desk.path("data/server/db/etcd/seed"), desk.path("second/member/snap/db")).unwrap();
    let (_etcd, channel) = start_etcd(&desk.path("second"));
    let mut kv = KvClient::new(channel.clone()).max_decoding_message_size(64 << 20);
    let after = kv.range(all(0)).await.unwrap().into_inner();
    let jumped = after.header.unwrap().revision;
    assert!(jumped > revision + 1_000_000 && after.kvs == keys);
    assert!(kv.range(all(jumped - 1)).await.unwrap_err().message().contains("compacted"));
    let lease =
        LeaseClient::new(channel.clone()).lease_time_to_live(LeaseTimeToLiveRequest { id: 77, keys: true }).await;
    assert_eq!(lease.map(|lease| (lease.get_ref().granted_ttl, lease.get_ref().keys.len())).unwrap(), (3600, 1));

    // This takes every page of the tree apart.
    let many = DeleteRangeRequest { key: "/many/".into(), range_end: "/many0".into(), ..Default::default() };
    kv.delete_range(many).await.unwrap();
    kv.put(put_request("/new", "")).await.unwrap();
    kv.compact(CompactionRequest { revision: jumped + 2, physical: true }).await.unwrap();
    MaintenanceClient::new(channel).defragment(DefragmentRequest {}).await.unwrap();
    assert_eq!(kv.range(all(0)).await.unwrap().into_inner().count, 3);

    // And back out of etcd.
    let back = "restore native --data-dir data --datastore-endpoint sqlite://db/state.db";
    desk.refuse(back, "add --force");
    assert!(desk.run(&format!("{back} --force")).contains("The etcd data that was there is kept"));
    assert!(!desk.path("data/server/db/etcd").exists());
    assert_eq!(everything(&Served::start(&desk.sqlite("data/server/db/state.db"), &[]), 0).await.1.len(), keys.len());
}
