use super::*;

async fn with_ring(ring_bytes: usize) -> Server {
    Server::open(directory(), Options { ring_bytes, ..Options::default() }).await
}

#[tokio::test]
async fn a_watcher_that_stops_reading_delays_no_write_and_misses_nothing() {
    let server = with_ring(256 << 10).await;
    let mut watcher = server.watch(watch_all(0)).await;
    // Far more than the ring and the connection's buffers hold. Written past the connection, whose window is full.
    let value = |number: i64| format!("{number:03}{}", "x".repeat(60_000));
    for number in 0..200 {
        patiently(server.store.request(Request::RequestPut(put("a", &value(number))))).await.unwrap();
    }
    let (events, progress) = watcher.drain().await;
    assert_eq!((events.len(), revision(&progress.header)), (200, 201));
    for (number, event) in (0..).zip(&events) {
        assert!(kv_of(event).mod_revision == number + 2 && kv_of(event).value == value(number));
        assert!(event.prev_kv.as_ref().map(|kv| kv.value.clone()) == (number > 0).then(|| bytes(&value(number - 1))));
    }
}

#[tokio::test]
async fn a_watcher_overtaken_by_compaction_is_told_so() {
    let server = with_ring(0).await;
    let mut watcher = server.watch(watch_all(0)).await;
    for _ in 0..60 {
        server.store.request(Request::RequestPut(put("a", &"x".repeat(300_000)))).await.unwrap();
    }
    server.store.write(crate::writer::Write::Compact { revision: 61 }).await.unwrap();
    let (events, end) = watcher.drain().await;
    assert!(events.iter().map(|event| kv_of(event).mod_revision).eq(2..2 + events.len() as i64));
    assert_eq!((end.canceled, end.compact_revision), (true, 61));
}

#[tokio::test]
async fn a_quiet_watcher_outlives_the_ring_and_compaction() {
    let server = with_ring(500).await;
    let mut watcher = server.watch(WatchCreateRequest { key: bytes("quiet"), ..Default::default() }).await;
    for _ in 0..20 {
        server.put("busy", "x").await;
    }
    server.compact(21).await;
    server.put("quiet", "x").await;
    assert_eq!(kv_of(&watcher.next().await.events[0]).mod_revision, 22);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn progress_is_never_ahead_of_events_nor_behind_a_read() {
    for ring_bytes in [0, 1 << 20] {
        let server = with_ring(ring_bytes).await;
        let mut watcher = server.watch(watch_all(0)).await;
        let writers = futures::future::join_all(["a", "b", "c", "d"].map(async |key| {
            for _ in 0..50 {
                server.put(key, "x").await;
            }
        }));
        let reader = async {
            let mut seen = 1;
            while seen < 201 {
                let read = revision(&server.range(get("a")).await.header);
                let (events, progress) = watcher.drain().await;
                let progress = revision(&progress.header);
                assert!(events.iter().map(|event| kv_of(event).mod_revision).eq(seen + 1..=progress));
                assert!(progress >= read);
                seen = progress;
            }
        };
        tokio::join!(writers, reader);
    }
}

#[tokio::test]
async fn notices_tell_a_quiet_watcher_that_the_revision_moved() {
    let options = Options { progress_interval: Duration::from_millis(10), ..Options::default() };
    let server = Server::open(directory(), options).await;
    let request = WatchCreateRequest { key: bytes("quiet"), progress_notify: true, watch_id: 7, ..Default::default() };
    let mut watcher = server.watch(request).await;
    for expected in 1..4 {
        let notice = watcher.next().await;
        assert_eq!((notice.watch_id, revision(&notice.header), notice.events.len()), (7, expected, 0));
        server.put("busy", "x").await;
    }
}

#[tokio::test]
async fn one_stream_carries_watches_that_start_filter_and_end_apart() {
    let server = Server::start().await;
    let mut watcher = server.watch(watch_all(0)).await;
    let deletes = vec![watch_create_request::FilterType::Noput.into()];
    let later = WatchCreateRequest { watch_id: 9, ..watch_all(3) };
    let backwards = WatchCreateRequest { key: bytes("b"), range_end: bytes("a"), ..Default::default() };
    let cases = [
        (WatchCreateRequest { filters: deletes, ..watch_all(0) }, 1, ""),
        (later.clone(), 9, ""),
        (later, -1, "mvcc: duplicate watch ID provided on the WatchStream"),
        (backwards, -1, "mvcc: watcher range is empty"),
    ];
    for (request, id, reason) in cases {
        watcher.send(RequestUnion::CreateRequest(request));
        let response = watcher.next().await;
        assert_eq!((response.watch_id, &*response.cancel_reason), (id, reason));
    }
    watcher.send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id: 0 }));
    assert!(watcher.next().await.canceled);
    server.put("a", "x").await;
    server.kv().delete_range(delete("a")).await.unwrap();
    let (events, _) = watcher.drain().await;
    assert_eq!(events.iter().map(Event::r#type).collect::<Vec<_>>(), [EventType::Delete; 2]);

    drop(watcher);
    until(|| server.store.shared().hub.lock().room().is_none()).await;
}

#[tokio::test]
async fn a_large_revision_comes_whole_unless_fragments_are_asked_for() {
    let server = Server::start().await;
    for key in ["a", "b", "c"] {
        server.put(key, &"x".repeat(1 << 20)).await;
    }
    server.kv().delete_range(DeleteRangeRequest { range_end: bytes("\0"), ..delete("a") }).await.unwrap();
    assert_eq!(server.watch(watch_all(5)).await.next().await.events.len(), 3);
    let mut watcher = server.watch(WatchCreateRequest { fragment: true, ..watch_all(5) }).await;
    for more in [true, true, false] {
        let part = watcher.next().await;
        assert_eq!((part.events.len(), part.fragment), (1, more));
    }
}

#[tokio::test]
async fn shutdown_ends_open_watches_with_an_error_that_clients_retry() {
    let server = Server::start().await;
    let mut watcher = server.watch(watch_all(0)).await;
    let store = server.store.clone();
    server.stop().await;
    assert_refused(watcher.responses.message().await, Code::Unavailable, "etcdserver: server stopped");
    for request in [Request::RequestRange(get("a")), Request::RequestPut(put("a", ""))] {
        assert_eq!(store.request(request).await.err(), Some(crate::error::Error::Stopped));
    }
}

#[tokio::test]
async fn a_wait_for_a_change_leaves_nothing_behind_at_either_end() {
    let server = Server::start().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    server.store.request(Request::RequestPut(put("a", "1"))).await.unwrap();
    for _ in 0..50 {
        patiently(client::changed(server.channel.clone(), "a", "", 1)).await;
    }
    patiently(async {
        while tasks() >= 25 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
