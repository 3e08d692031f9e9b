//! Readers and watchers that stall cost the store a bounded write-ahead log and bounded memory.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;

use coracle_etcd_api::{RangeRequest, WatchResponse};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{UnixListener, UnixStream};
use tonic::Streaming;

use crate::disk_rig::*;
use crate::rig::{Served, channel, scratch};

/// 8 MiB, and the commit that passed them.
const LOG_BYTES: u64 = 10 * MIB;

/// Writes 128 KiB for each revision, and checks the write-ahead log after each. Returns the last revision.
async fn churn(kv: &Kv, directory: &Path, revisions: usize) -> i64 {
    let (value, mut revision) = (noise(1, 16 << 10), 0);
    for _ in 0..revisions {
        revision = write(kv, (0..8).map(|n| put(format!("churn/{n}"), value.clone()))).await.unwrap();
        let log = length(directory.join("state.db-wal"));
        assert!((1..=LOG_BYTES).contains(&log), "{log} bytes at revision {revision}");
    }
    revision
}

async fn populate(kv: &Kv) {
    let value = noise(2, 2048);
    for round in 0..40 {
        write(kv, (0..100).map(|n| put(format!("list/{round}/{n}"), value.clone()))).await.unwrap();
    }
}

#[tokio::test]
async fn clients_that_stall_in_a_list_do_not_grow_the_log() {
    let directory = scratch();
    let store = Served::start(&endpoint(directory.path()), &[]);
    populate(&store.kv()).await;
    let socket = directory.path().join("relay.sock");
    let relay = UnixListener::bind(&socket).unwrap();
    let mut stalled = Vec::new();
    // More of them than the store has readers. Each gets the start of its answer, and reads no further.
    for _ in 0..6 {
        let kv = Kv::new(channel(&format!("unix://{}", socket.display())));
        let listing = tokio::spawn(async move { list(&kv.max_decoding_message_size(usize::MAX)).await });
        let (mut from_client, mut to_client) = relay.accept().await.unwrap().0.into_split();
        let (mut from_store, mut to_store) = UnixStream::connect(store.socket()).await.unwrap().into_split();
        tokio::spawn(async move { copy(&mut from_client, &mut to_store).await });
        assert_eq!(copy(&mut (&mut from_store).take(30_000), &mut to_client).await.unwrap(), 30_000);
        stalled.push((listing, from_store, to_client));
    }
    churn(&store.kv(), directory.path(), 200).await;
    for (listing, mut from_store, mut to_client) in stalled {
        tokio::spawn(async move { copy(&mut from_store, &mut to_client).await });
        assert_eq!(listing.await.unwrap().unwrap().kvs.len(), 4000);
    }
}

#[tokio::test]
async fn reads_that_overlap_without_end_do_not_grow_the_log() {
    let directory = scratch();
    let store = Served::start(&endpoint(directory.path()), &[]);
    let (kv, done) = (store.kv(), Cell::new(false));
    populate(&kv).await;
    // Sorting by value reads every value and sends next to nothing, so the store's readers never rest.
    let request = RangeRequest { sort_target: 4, limit: 1, keys_only: true, ..everything() };
    let reader = async |_| {
        while !done.get() {
            assert!(kv.clone().range(request.clone()).await.unwrap().into_inner().count >= 4000);
        }
    };
    let writer = async {
        churn(&store.kv(), directory.path(), 200).await;
        done.set(true);
    };
    tokio::join!(join_all((0..8).map(reader)), writer);
}

#[tokio::test]
async fn no_other_program_can_hold_a_read_on_the_live_file() {
    let directory = scratch();
    let mut store = Served::start(&endpoint(directory.path()), &[]);
    let count = || {
        let mut sqlite = Command::new("sqlite3");
        let output = sqlite.arg(directory.path().join("state.db")).arg("SELECT count(*) FROM log").output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(count().contains("locked"));
    let revision = churn(&store.kv(), directory.path(), 70).await;
    list(&store.kv()).await.unwrap();
    compact(&store.kv(), revision).await;
    assert!(count().contains("locked"));
    store.stop();
    assert_eq!(count().trim(), "8");
}

fn anonymous_memory(store: &Served) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", store.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// Checks that no event from `from` on is missing. True if they reached `to`, and false if they were compacted first.
async fn resume(watcher: &mut Streaming<WatchResponse>, from: i64, to: i64) -> bool {
    let mut seen = 0;
    while seen < (to - from + 1) * 8 {
        let response = next(watcher).await;
        if response.canceled {
            assert!(response.compact_revision > from + seen / 8);
            return false;
        }
        for event in response.events {
            assert_eq!(event.kv.unwrap().mod_revision, from + seen / 8);
            seen += 1;
        }
    }
    true
}

#[tokio::test]
async fn watchers_that_stop_reading_hold_bounded_memory_and_miss_nothing() {
    const CROWD: u64 = 50;
    let directory = scratch();
    let store = Served::start(&endpoint(directory.path()), &[]);
    let (kv, crowded) = (store.kv(), store.channel());
    let start = churn(&kv, directory.path(), 100).await;
    let before = anonymous_memory(&store);
    let mut lone = watch(store.channel(), start + 1).await;
    // These begin far behind, and so stall with full pages of events.
    let mut crowd = Vec::new();
    for _ in 0..CROWD {
        crowd.push(unconfirmed_watch(crowded.clone(), 2).await);
    }
    let mut attentive = watch(store.channel(), start + 1).await;

    // Each of them falls 50 MiB behind.
    let end = start + 400;
    assert_eq!(tokio::join!(churn(&kv, directory.path(), 400), resume(&mut attentive, start + 1, end)), (end, true));
    let held = anonymous_memory(&store).saturating_sub(before);
    println!("{held} bytes for {CROWD} stalled watchers");
    assert!(held < 16 * MIB + CROWD * 3 * MIB / 2, "{held}");

    assert!(resume(&mut lone, start + 1, end).await);
    compact(&kv, end).await;
    let complete = join_all(crowd.iter_mut().map(|watcher| resume(watcher, 2, end))).await;
    assert_eq!(complete, [false; CROWD as usize]);
}
