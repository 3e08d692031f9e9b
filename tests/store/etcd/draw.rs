//! Random requests, good and bad, near the revisions where they matter.

use bytes::Bytes;
use coracle_etcd_api::compare::TargetUnion;
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::*;
use fastrand::Rng;

use super::side::Ask;

/// With the key that settles watches these are twelve. Past that etcd's sort leaves ties in no defined order.
const KEYS: [&[u8]; 11] = [b"\0", b"A", b"a", b"a\0", b"a ", b"a/", b"a/%", b"a/_", b"b", b"\xc3\xa9", b"\xff\xff"];
const VALUES: [&[u8]; 6] = [b"", b"\0", b"v", b"v ", b"'; --\\", b"\xff\xfe"];
const LEASES: [i64; 4] = [1, 2, -1, i64::MAX];
const LONGEST_TTL: i64 = 9_000_000_000;

pub fn ops(requests: impl IntoIterator<Item = Request>) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

pub struct Draw {
    rng: Rng,
    now: i64,
    compacted: i64,
    /// etcd crashes on a transaction that deletes to the end and then keeps a deleted key's value or lease. So each
    /// request may do one or the other.
    may_keep: bool,
}

impl Draw {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), now: 0, compacted: 0, may_keep: false }
    }

    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.u8(..chances) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// One of an enumeration's `count` values, or now and then none of them.
    fn variant(&mut self, count: i32) -> i32 {
        if self.one_in(60) { self.pick(&[-1, count]) } else { self.rng.i32(0..count) }
    }

    fn key(&mut self) -> Bytes {
        if self.one_in(100) { Bytes::new() } else { self.pick(&KEYS).into() }
    }

    fn end(&mut self) -> Bytes {
        let key = self.key();
        self.pick(&[Bytes::new(), "\0".into(), key.clone(), key])
    }

    fn revision(&mut self) -> i64 {
        match self.rng.u8(..20) {
            0 => self.pick(&[-1, -2, i64::MIN, i64::MAX, 1]),
            1..4 => self.compacted + self.rng.i64(-1..=1),
            4..7 => self.now + self.rng.i64(-1..=2),
            _ => self.rng.i64(self.compacted.min(self.now)..=self.now),
        }
    }

    fn revision_or_zero(&mut self, one_in: u8) -> i64 {
        if self.one_in(one_in) { self.revision() } else { 0 }
    }

    fn range(&mut self) -> RangeRequest {
        RangeRequest {
            key: self.key(),
            range_end: self.end(),
            limit: self.pick(&[0, 0, 0, 1, 1, 2, 3, 5, -1, i64::MAX]),
            revision: self.revision_or_zero(3),
            // The store refuses unknown ones, as etcd does from 3.6. In 3.5 they can crash it.
            sort_order: self.rng.i32(0..3),
            sort_target: self.rng.i32(0..5),
            serializable: self.one_in(4),
            keys_only: self.one_in(5),
            count_only: self.one_in(8),
            min_mod_revision: self.revision_or_zero(8),
            max_mod_revision: self.revision_or_zero(8),
            min_create_revision: self.revision_or_zero(8),
            max_create_revision: self.revision_or_zero(8),
        }
    }

    fn put(&mut self) -> PutRequest {
        let [ignore_value, ignore_lease] = [(); 2].map(|()| self.may_keep && self.one_in(4));
        let value = if ignore_value && !self.one_in(5) { Bytes::new() } else { self.pick(&VALUES).into() };
        let lease = if self.one_in(5) { self.pick(&LEASES) } else { 0 };
        PutRequest { key: self.key(), value, lease, prev_kv: self.rng.bool(), ignore_value, ignore_lease }
    }

    fn delete(&mut self) -> DeleteRangeRequest {
        let range_end = Some(self.end()).filter(|end| self.one_in(2) && !(self.may_keep && end == "\0"));
        DeleteRangeRequest { key: self.key(), range_end: range_end.unwrap_or_default(), prev_kv: self.rng.bool() }
    }

    fn compare(&mut self) -> Compare {
        let target = self.variant(5);
        let target_union = match if self.one_in(15) { self.rng.i32(0..6) } else { target } {
            0 => Some(TargetUnion::Version(self.rng.i64(-1..4))),
            1 => Some(TargetUnion::CreateRevision(self.revision_or_zero(2))),
            2 => Some(TargetUnion::ModRevision(self.revision())),
            3 => Some(TargetUnion::Value(self.pick(&VALUES).into())),
            4 => Some(TargetUnion::Lease(self.rng.i64(-1..3))),
            _ => None,
        };
        let range_end = if self.one_in(3) { self.end() } else { Bytes::new() };
        Compare { result: self.variant(4), target, key: self.key(), range_end, target_union }
    }

    fn operation(&mut self, depth: u8) -> Request {
        match self.rng.u8(..10) {
            0..2 if depth < 3 => Request::RequestTxn(self.txn(depth + 1)),
            2 => Request::RequestDeleteRange(self.delete()),
            3..6 => Request::RequestPut(self.put()),
            _ => Request::RequestRange(self.range()),
        }
    }

    fn txn(&mut self, depth: u8) -> TxnRequest {
        let compare = (0..self.rng.u8(..3)).map(|_| self.compare()).collect();
        let [success, failure] = [(); 2].map(|()| {
            let count = self.rng.u8(..5 - depth);
            (0..count).map(|_| RequestOp { request: (!self.one_in(200)).then(|| self.operation(depth)) }).collect()
        });
        TxnRequest { compare, success, failure }
    }

    fn watch_id(&mut self) -> i64 {
        self.rng.i64(1..5) * 1_000_000
    }

    fn watch(&mut self) -> WatchCreateRequest {
        WatchCreateRequest {
            key: self.key(),
            range_end: self.end(),
            // Releases of etcd 3.5 disagree about a negative one, and the comparison must be able to reach the start.
            start_revision: self.revision_or_zero(2).clamp(0, self.now + 3),
            progress_notify: self.one_in(4),
            filters: (0..self.pick(&[0, 0, 0, 1, 1, 2])).map(|_| self.variant(2)).collect(),
            prev_kv: self.rng.bool(),
            watch_id: if self.one_in(2) { self.watch_id() } else { 0 },
            fragment: self.one_in(4),
        }
    }

    pub fn ask(&mut self, now: i64, compacted: i64) -> Ask {
        (self.now, self.compacted, self.may_keep) = (now, compacted, self.rng.bool());
        let id = self.pick(&LEASES);
        match self.rng.u8(..200) {
            0..8 => Ask::Grant(LeaseGrantRequest { id, ttl: self.pick(&[86_400, LONGEST_TTL]) }),
            8..11 => Ask::GrantAndRevoke { ttl: self.pick(&[-1, 0, 1, 2, 3, LONGEST_TTL + 1, i64::MAX]) },
            11..14 => Ask::Revoke(LeaseRevokeRequest { id: if self.one_in(8) { 0 } else { id } }),
            14..17 => Ask::KeepAlive(LeaseKeepAliveRequest { id }),
            17..22 => Ask::TimeToLive(LeaseTimeToLiveRequest { id, keys: !self.one_in(4) }),
            22..24 => Ask::Leases,
            24..27 => Ask::Compact(CompactionRequest { revision: self.revision(), physical: self.one_in(3) }),
            27..35 => Ask::Watch(self.watch()),
            35 => Ask::Cancel(self.watch_id()),
            36..70 => Ask::Kv(Request::RequestPut(self.put())),
            70..76 => Ask::Kv(Request::RequestDeleteRange(self.delete())),
            76..120 => Ask::Kv(Request::RequestRange(self.range())),
            _ => Ask::Kv(Request::RequestTxn(self.txn(0))),
        }
    }
}
