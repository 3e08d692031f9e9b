//! Groups, failures and compaction, seen through a backend that counts, holds and fails SQLite's calls.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures::future::join_all;
use futures::poll;

use super::*;
use crate::backend::sqlite::Sqlite;
use crate::backend::{Backend, Batch, News, Reader, Values, Writer};
use crate::change::Position;
use crate::error::Error;
use crate::state::Replay;
use crate::writer::{Write, Written};

#[derive(Default)]
struct Controls {
    commits: AtomicUsize,
    hold: AtomicBool,
    crash: AtomicBool,
    deletes: AtomicUsize,
    failing_delete: AtomicUsize,
}

struct Tapped<T> {
    inner: T,
    controls: Arc<Controls>,
}

struct Tap {
    sqlite: Sqlite,
    settings: &'static str,
}

impl Backend for Tapped<Tap> {
    fn writer(&self) -> Result<Box<dyn Writer>, Error> {
        let inner = self.inner.sqlite.writer_with(self.inner.settings)?;
        Ok(Box::new(Tapped { inner, controls: self.controls.clone() }))
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        self.inner.sqlite.reader()
    }
}

impl Values for Tapped<Box<dyn Writer>> {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        self.inner.values(positions)
    }
}

impl Writer for Tapped<Box<dyn Writer>> {
    fn begin(&mut self) -> Result<News, Error> {
        self.inner.begin()
    }

    fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        self.controls.commits.fetch_add(1, SeqCst);
        while self.controls.hold.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(!self.controls.crash.load(SeqCst), "a planted crash");
        self.inner.commit(batch)
    }

    fn rollback(&mut self) {
        self.inner.rollback();
    }

    fn delete(&mut self, positions: &[Position]) -> Result<(), Error> {
        if self.controls.deletes.fetch_add(1, SeqCst) + 1 == self.controls.failing_delete.load(SeqCst) {
            return Err(Error::NoSpace);
        }
        self.inner.delete(positions)
    }

    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error> {
        self.inner.reclaim()
    }

    fn size_bytes(&mut self) -> Result<u64, Error> {
        self.inner.size_bytes()
    }
}

async fn tapped(settings: &'static str) -> (Server, Arc<Controls>) {
    let (directory, controls, options) = (directory(), Arc::<Controls>::default(), Options::default());
    let mut replay = Replay::default();
    let (sqlite, summary) = Sqlite::open(&database(&directory), &mut replay).unwrap();
    let backend = Arc::new(Tapped { inner: Tap { sqlite, settings }, controls: controls.clone() });
    let store = Store::start(backend, replay.finish(summary, options.ring_bytes), options, Vec::new()).unwrap();
    (Server::serve(store, directory).await, controls)
}

fn write(request: PutRequest) -> Write {
    Write::Kv(Request::RequestPut(request))
}

/// Queues the writes behind a held commit of the key `first`, so that they form one group.
async fn as_one_group(server: &Server, controls: &Controls, writes: Vec<Write>) -> Vec<Result<Written, Error>> {
    let commits = controls.commits.load(SeqCst);
    controls.hold.store(true, SeqCst);
    let mut first = Box::pin(server.store.write(write(put("first", ""))));
    assert!(poll!(&mut first).is_pending());
    until(|| controls.commits.load(SeqCst) > commits).await;
    let mut rest: Vec<_> = writes.into_iter().map(|write| Box::pin(server.store.write(write))).collect();
    for write in &mut rest {
        assert!(poll!(write).is_pending());
    }
    controls.hold.store(false, SeqCst);
    first.await.unwrap();
    join_all(rest).await
}

#[tokio::test]
async fn writes_that_arrive_during_a_commit_share_the_next() {
    let (server, controls) = tapped("").await;
    let writes = (0..200).map(|number| write(put("a", &number.to_string()))).collect();
    let written = as_one_group(&server, &controls, writes).await;
    assert!(written.into_iter().map(|written| written.unwrap().revision).eq(3..203));
    assert_eq!(controls.commits.load(SeqCst), 2);

    let refused = TxnRequest {
        compare: vec![equals("a", TargetUnion::Version(1))],
        ..all_of([Request::RequestPut(put("a", ""))])
    };
    assert!(!server.txn(refused).await.succeeded);
    assert_eq!(controls.commits.load(SeqCst), 2, "a request that changes nothing needs no sync");
}

#[tokio::test]
async fn a_request_sees_the_earlier_ones_of_its_group() {
    let (server, controls) = tapped("").await;
    let mut watcher = server.watch(WatchCreateRequest { key: bytes("a"), prev_kv: true, ..Default::default() }).await;
    let leased = |key| write(PutRequest { lease: 7, ..put(key, "x") });
    let grant = || Write::Grant { id: 7, ttl: 600 };
    let writes = vec![grant(), leased("a"), Write::Revoke { id: 7 }, leased("b"), grant(), leased("c")];
    let errors: Vec<_> = as_one_group(&server, &controls, writes).await.into_iter().map(Result::err).collect();
    assert_eq!(errors, [None, None, None, Some(Error::LeaseNotFound), None, None]);
    assert_eq!(watcher.drain().await.0[1].prev_kv.as_ref().unwrap().value, "x");
    assert_eq!(server.store.shared().leases.lock().get(7).unwrap().keys, [bytes("c")].into());
}

#[tokio::test]
async fn nobody_sees_a_write_before_it_is_durable() {
    let (server, controls) = tapped("").await;
    server.put("a", "old").await;
    let mut watcher = server.watch(watch_all(0)).await;
    controls.hold.store(true, SeqCst);
    let both = all_of(["a", "b"].map(|key| Request::RequestPut(put(key, "new"))));
    let mut pending = Box::pin(server.store.request(Request::RequestTxn(both)));
    assert!(poll!(&mut pending).is_pending());
    until(|| controls.commits.load(SeqCst) == 2).await;

    let read = server.range(everything()).await;
    assert_eq!((revision(&read.header), read.count, &read.kvs[0].value[..]), (2, 1, &b"old"[..]));
    let (events, progress) = watcher.drain().await;
    assert_eq!((events.len(), revision(&progress.header)), (0, 2));
    assert!(poll!(&mut pending).is_pending());
    controls.hold.store(false, SeqCst);
    assert_eq!(pending.await.unwrap().revision, 3);
}

#[tokio::test]
async fn a_crashed_writer_ends_the_server_with_an_error() {
    let (server, controls) = tapped("").await;
    controls.crash.store(true, SeqCst);
    assert_eq!(server.store.write(write(put("a", ""))).await.err(), Some(Error::Stopped));
    assert!(matches!(patiently(server.serving).await.unwrap(), Err(crate::ServeError::WriterCrashed)));
}

#[test]
fn every_commit_is_synced() {
    let directory = directory();
    let (sqlite, _) = Sqlite::open(&database(&directory), &mut Replay::default()).unwrap();
    // SQLite itself judges: the insert breaks its constraint unless the pragma reads FULL.
    let check = "CREATE TEMP TABLE t (n CHECK (n = 2)); INSERT INTO t SELECT synchronous FROM pragma_synchronous;";
    assert_eq!(sqlite.writer_with(check).err(), None);
}

#[tokio::test]
async fn a_full_database_fails_the_whole_group_and_leaves_no_trace() {
    let (server, controls) = tapped("PRAGMA max_page_count = 30;").await;
    server.put("a", "old").await;
    let mut watcher = server.watch(watch_all(0)).await;
    let huge = put("z", &"x".repeat(1 << 20));
    let mut writes: Vec<_> = ["a", "b", "c", "d", "e"].map(|key| write(put(key, "lost"))).into();
    writes.extend([Write::Grant { id: 7, ttl: 600 }, Write::Compact { revision: 2 }, write(huge.clone())]);
    for outcome in as_one_group(&server, &controls, writes).await {
        assert_eq!(outcome.err(), Some(Error::NoSpace));
    }
    assert_refused(server.kv().put(huge).await, Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded");
    let alarms = async || server.maintenance().alarm(AlarmRequest::default()).await.unwrap().into_inner().alarms.len();
    assert_eq!(alarms().await, 1);
    let stats = server.store.stats();
    assert_eq!((stats.revision, stats.keys, stats.compacted), (3, 2, 0));
    assert_eq!(server.store.shared().leases.lock().ids().count(), 0);

    assert_eq!(server.put("a", "new").await, 4);
    assert_eq!(alarms().await, 0);
    let (events, _) = watcher.drain().await;
    assert_eq!(events.iter().map(|event| kv_of(event).version).collect::<Vec<_>>(), [1, 2]);
    drop(watcher);
    let before = server.range(everything()).await;
    assert_eq!(server.restart().await.range(everything()).await, before);
}

fn count_changes(_: &crate::state::Shared, reader: &mut dyn Reader) -> Result<usize, Error> {
    let mut count = 0;
    reader.changes(1..=1000, &mut |_, _| {
        count += 1;
        ControlFlow::Continue(())
    })?;
    Ok(count)
}

#[tokio::test]
async fn an_interrupted_compaction_revives_nothing_and_resumes() {
    for restart in [true, false] {
        let (mut server, controls) = tapped("").await;
        server.txn(all_of((0..20).map(|number| Request::RequestPut(put(&format!("gone{number}"), "x"))))).await;
        server.kv().delete_range(DeleteRangeRequest { range_end: bytes("h"), ..delete("g") }).await.unwrap();
        let revision = server.put("kept", "x").await;
        controls.failing_delete.store(2, SeqCst);
        server.kv().compact(CompactionRequest { revision, physical: false }).await.unwrap();
        until(|| controls.deletes.load(SeqCst) >= 2).await;
        if restart {
            server = server.restart().await;
        }
        assert_eq!(server.range(everything()).await.count, 1);
        patiently(async {
            while server.store.read(count_changes).await.unwrap() > 1 {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        })
        .await;
        let directory = server.stop().await;
        assert_eq!(["log", "payload"].map(|table| rows(&database(&directory), table)), [1, 1]);
    }
}

#[tokio::test]
async fn compaction_gives_space_back_to_the_disk() {
    let server = Server::start().await;
    for _ in 0..40 {
        server.put("a", &"x".repeat(200_000)).await;
    }
    assert!(server.store.stats().size_bytes > 8_000_000);
    server.compact(41).await;
    let files = std::fs::read_dir(server.directory.path()).unwrap();
    let on_disk: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(on_disk < 400_000 && server.store.stats().size_bytes < 400_000, "{on_disk}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_read_of_the_present_never_fails_because_of_compaction() {
    let server = Server::start().await;
    server.put("a", "2").await;
    let churn = async {
        for next in 3..100 {
            server.compact(server.put("a", &next.to_string()).await).await;
        }
    };
    let reads = async {
        while server.store.stats().revision < 99 {
            let read = server.range(get("a")).await;
            assert_eq!(read.kvs[0].value, revision(&read.header).to_string());
        }
    };
    tokio::join!(churn, reads);
}
