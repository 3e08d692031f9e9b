//! Seeded random histories get the same answers from the store as from the model.

use std::fmt::Debug;

use fastrand::Rng;
use proptest::prelude::{ProptestConfig, any, proptest};
use proptest::test_runner::RngSeed;

use super::model::{Model, Refusal};
use super::*;

pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    }
}

/// Draws requests near the model's present, where they are most likely to matter.
struct Draw<'a> {
    rng: &'a mut Rng,
    now: i64,
    /// A request may put a key only once, and not where it deletes.
    touched: Vec<(Bytes, Bytes)>,
}

impl Draw<'_> {
    fn rarely(&mut self) -> bool {
        self.rng.u8(..6) == 0
    }

    fn key(&mut self) -> Bytes {
        bytes(&format!("{}{}", self.rng.char('a'..='f'), ["", "\0", "/", "/x"][self.rng.usize(..4)]))
    }

    fn span(&mut self) -> (Bytes, Bytes) {
        let end = [Bytes::new(), bytes("\0"), self.key(), self.key()];
        (self.key(), end[self.rng.usize(..4)].clone())
    }

    fn value(&mut self) -> Bytes {
        bytes(&"v".repeat(self.rng.usize(..4)))
    }

    fn revision(&mut self) -> i64 {
        self.rng.i64((self.now - 15).max(1)..=self.now + 1)
    }

    fn maybe_revision(&mut self) -> i64 {
        if self.rarely() { self.revision() } else { 0 }
    }

    fn claim(&mut self, start: &Bytes, end: &Bytes) -> bool {
        let end = match &end[..] {
            [] => [start, &b"\0"[..]].concat().into(),
            [0] => bytes("z"),
            _ => end.clone(),
        };
        let free = self.touched.iter().all(|(from, to)| end <= from || start >= to);
        self.touched.push((start.clone(), end));
        free
    }

    fn range(&mut self) -> RangeRequest {
        let (key, range_end) = self.span();
        RangeRequest {
            key,
            range_end,
            limit: self.rng.i64(0..5),
            revision: if self.rng.bool() { self.revision() } else { 0 },
            sort_order: self.rng.i32(0..3),
            sort_target: self.rng.i32(0..5),
            serializable: self.rng.bool(),
            keys_only: self.rarely(),
            count_only: self.rarely(),
            min_mod_revision: self.maybe_revision(),
            max_mod_revision: self.maybe_revision(),
            min_create_revision: self.maybe_revision(),
            max_create_revision: self.maybe_revision(),
        }
    }

    fn put(&mut self) -> PutRequest {
        let (ignore_value, ignore_lease) = (self.rarely() && self.rng.bool(), self.rarely() && self.rng.bool());
        let value = if ignore_value { Bytes::new() } else { self.value() };
        let lease = if !ignore_lease && self.rarely() { self.rng.i64(1..3) } else { 0 };
        PutRequest { key: self.key(), value, lease, prev_kv: self.rng.bool(), ignore_value, ignore_lease }
    }

    fn compare(&mut self) -> Compare {
        let operand = match self.rng.u8(..5) {
            0 => TargetUnion::Version(self.rng.i64(0..3)),
            1 => TargetUnion::CreateRevision(self.maybe_revision()),
            2 => TargetUnion::ModRevision(self.revision()),
            3 => TargetUnion::Value(self.value()),
            _ => TargetUnion::Lease(self.rng.i64(0..3)),
        };
        let (key, range_end) = self.span();
        Compare { key, range_end, result: self.rng.i32(0..4), ..equals("", operand) }
    }

    fn op(&mut self, depth: u8) -> Option<Request> {
        match self.rng.u8(..12) {
            0 if depth < 2 => Some(Request::RequestTxn(self.txn(depth + 1))),
            1 => {
                let (key, range_end) = self.span();
                let delete = DeleteRangeRequest { key, range_end, prev_kv: self.rng.bool() };
                self.claim(&delete.key, &delete.range_end).then_some(Request::RequestDeleteRange(delete))
            }
            2..6 => Some(Request::RequestRange(self.range())),
            _ => Some(self.put()).filter(|put| self.claim(&put.key, &Bytes::new())).map(Request::RequestPut),
        }
    }

    fn txn(&mut self, depth: u8) -> TxnRequest {
        let compare = (0..self.rng.u8(..3)).map(|_| self.compare()).collect();
        let [success, failure] = [(); 2].map(|()| ops((0..self.rng.u8(1..4)).filter_map(|_| self.op(depth))));
        TxnRequest { compare, success, failure }
    }

    fn watch(&mut self) -> WatchCreateRequest {
        let (key, end) = self.span();
        let range_end = if end <= key && !end.is_empty() { bytes("\0") } else { end };
        let start_revision = if self.rng.bool() { self.revision() } else { 0 };
        WatchCreateRequest { key, range_end, start_revision, prev_kv: self.rng.bool(), ..Default::default() }
    }
}

fn assert_same<T: Debug + PartialEq>(actual: Result<T, Status>, expected: Result<T, Refusal>, request: &dyn Debug) {
    match (&actual, &expected) {
        (Ok(actual), Ok(expected)) => assert_eq!(actual, expected, "{request:?}"),
        (Err(status), Err(ending)) if status.message().ends_with(ending) => {}
        _ => panic!("{request:?} got {actual:?}, not {expected:?}"),
    }
}

struct Followed {
    request: WatchCreateRequest,
    next: i64,
    watcher: Watcher,
}

async fn check_watches(model: &Model, watches: &mut Vec<Followed>) {
    for followed in watches {
        let (events, progress) = followed.watcher.drain().await;
        assert_eq!(events, model.events(&followed.request, followed.next), "{:?}", followed.request);
        assert_eq!((progress.canceled, revision(&progress.header)), (false, model.revision()));
        followed.next = model.revision() + 1;
    }
}

async fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let ring_bytes = [0, 2000, 1 << 20][rng.usize(..3)];
    let mut server = Server::open(directory(), Options { ring_bytes, ..Options::default() }).await;
    let mut model = Model::new();
    let mut watches = Vec::new();
    for _ in 0..200 {
        let mut draw = Draw { rng: &mut rng, now: model.revision(), touched: Vec::new() };
        let id = draw.rng.i64(1..3);
        match draw.rng.u8(..50) {
            0..3 => {
                let actual = server.leases().lease_grant(LeaseGrantRequest { id, ttl: 3600 }).await;
                assert_same(actual.map(drop), model.grant(id), &id);
            }
            3..5 => {
                let actual = server.leases().lease_revoke(LeaseRevokeRequest { id }).await;
                assert_same(actual.map(drop), model.revoke(id), &id);
            }
            5..8 => {
                check_watches(&model, &mut watches).await;
                let request = CompactionRequest { revision: draw.revision(), physical: draw.rng.bool() };
                assert_same(server.kv().compact(request).await.map(drop), model.compact(request.revision), &request);
            }
            8..12 => {
                let request = draw.watch();
                let next = if request.start_revision == 0 { model.revision() + 1 } else { request.start_revision };
                let mut watcher = server.watch(request.clone()).await;
                if next < model.compacted {
                    assert_eq!(watcher.next().await.compact_revision, model.compacted);
                } else {
                    watches.push(Followed { request, next, watcher });
                }
                if watches.len() > 4 {
                    check_watches(&model, &mut watches).await;
                    watches.swap_remove(rng.usize(..5));
                }
            }
            12 => {
                check_watches(&model, &mut watches).await;
                watches.clear();
                server = server.restart().await;
            }
            _ => {
                let request = draw.txn(0);
                let actual = server.kv().txn(request.clone()).await.map(|response| {
                    let response = response.into_inner();
                    let header = ResponseHeader { revision: revision(&response.header), ..Default::default() };
                    TxnResponse { header: Some(header), ..response }
                });
                assert_same(actual, model.txn(&request), &request);
            }
        }
    }
    check_watches(&model, &mut watches).await;
    drop(watches);
    server.maintenance().defragment(DefragmentRequest {}).await.unwrap();
    assert_eq!(rows(&database(&server.stop().await), "log") as usize, model.rows());
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn the_store_answers_as_the_model_does(seed in any::<u64>()) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(run(seed));
    }
}
