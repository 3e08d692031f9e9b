//! What each request means. Readers and the writer run the same code; only the writer's batch ever fills.

use std::collections::BTreeSet;

use bytes::Bytes;
use coracle_etcd_api::compare::{CompareResult, CompareTarget, TargetUnion};
use coracle_etcd_api::range_request::{SortOrder, SortTarget};
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::response_op::Response;
use coracle_etcd_api::*;

use crate::backend::{Batch, Values};
use crate::change::{Change, KeyRange, MAX_CHANGES_PER_REVISION, MAX_REVISION, Position, Record};
use crate::error::Error;
use crate::state::{Shared, State};

/// One request's view of the store. Its changes all get the revision after `base`.
pub struct Eval<'a> {
    shared: &'a Shared,
    database: &'a mut dyn Values,
    batch: &'a mut Batch,
    base: i64,
    first_change: usize,
}

fn header(revision: i64) -> Option<ResponseHeader> {
    Some(ResponseHeader { revision, ..Default::default() })
}

fn branch(txn: &TxnRequest, succeeded: bool) -> impl Iterator<Item = &Request> {
    let ops = if succeeded { &txn.success } else { &txn.failure };
    ops.iter().filter_map(|op| op.request.as_ref())
}

impl<'a> Eval<'a> {
    pub fn new(shared: &'a Shared, database: &'a mut dyn Values, batch: &'a mut Batch, committed: i64) -> Self {
        let base = batch.changes.last().map_or(committed, |change| change.record.revision());
        Self { shared, database, first_change: batch.changes.len(), batch, base }
    }

    pub fn revision(&self) -> i64 {
        self.base + i64::from(self.batch.changes.len() > self.first_change)
    }

    /// Takes back this request's changes.
    pub fn undo(self) {
        undo(self.shared, self.batch, self.first_change);
    }

    pub fn request(&mut self, request: &Request) -> Result<Response, Error> {
        let mut path = Vec::new();
        if let Request::RequestTxn(txn) = request {
            let mut reads = Vec::new();
            self.choose_path(txn, &mut path, &mut reads)?;
            // Of several faults, etcd names a put's before a read's. Only here is a negative revision not "now".
            for revision in reads.into_iter().filter(|&revision| revision != 0) {
                self.look(revision, |_| if revision > self.base { Err(Error::FutureRevision) } else { Ok(()) })??;
            }
        }
        self.apply(request, &mut path.into_iter())
    }

    /// As in etcd, every comparison and check, however deeply nested, sees the store as it was before the request.
    fn choose_path(&mut self, txn: &TxnRequest, path: &mut Vec<bool>, reads: &mut Vec<i64>) -> Result<(), Error> {
        let mut succeeded = true;
        for compare in &txn.compare {
            succeeded = succeeded && self.compare(compare)?;
        }
        path.push(succeeded);
        for request in branch(txn, succeeded) {
            match request {
                Request::RequestTxn(nested) => self.choose_path(nested, path, reads)?,
                Request::RequestPut(put) => self.check_kept(put).and_then(|()| self.check_lease(put))?,
                Request::RequestRange(range) => reads.push(range.revision),
                Request::RequestDeleteRange(_) => {}
            }
        }
        Ok(())
    }

    fn apply(&mut self, request: &Request, path: &mut impl Iterator<Item = bool>) -> Result<Response, Error> {
        Ok(match request {
            Request::RequestRange(range) => Response::ResponseRange(self.range(range)?),
            Request::RequestPut(put) => Response::ResponsePut(self.put(put)?),
            Request::RequestDeleteRange(delete) => Response::ResponseDeleteRange(self.delete_range(delete)?),
            Request::RequestTxn(txn) => {
                let succeeded = path.next() == Some(true);
                let responses = branch(txn, succeeded)
                    .map(|request| Ok(ResponseOp { response: Some(self.apply(request, path)?) }))
                    .collect::<Result<_, Error>>()?;
                Response::ResponseTxn(TxnResponse { header: header(0), succeeded, responses })
            }
        })
    }

    fn compacted(&self, state: &State) -> i64 {
        self.batch.compacted.unwrap_or(state.compacted)
    }

    fn look<T>(&self, revision: i64, read: impl FnOnce(&State) -> T) -> Result<T, Error> {
        let state = self.shared.state.read();
        if revision < self.compacted(&state) { Err(Error::Compacted) } else { Ok(read(&state)) }
    }

    fn select(&self, range: &KeyRange, revision: i64) -> Result<Vec<(Bytes, Record)>, Error> {
        self.look(revision, |state| state.index.scan(range, revision).map(owned).collect())
    }

    /// The values of records that are live at `revision`.
    fn values(&mut self, records: impl Iterator<Item = Record>, revision: i64) -> Result<Vec<Bytes>, Error> {
        let positions: Vec<_> = records.map(|record| record.position).collect();
        let found = values(self.database, self.batch, &positions)?;
        let value = |(value, position): (Option<Bytes>, Position)| match value {
            Some(value) => Ok(value),
            None => Err(self.look(revision, |_| Error::missing_value(position.revision()))?),
        };
        found.into_iter().zip(positions).map(value).collect()
    }

    fn key_values(&mut self, found: Vec<(Bytes, Record)>, revision: i64) -> Result<Vec<KeyValue>, Error> {
        let values = self.values(found.iter().map(|(_, record)| *record), revision)?;
        Ok(found.into_iter().zip(values).map(|((key, record), value)| record.key_value(key, value)).collect())
    }

    fn compare(&mut self, compare: &Compare) -> Result<bool, Error> {
        let mut records: Vec<_> = self.look(self.base, |State { index, .. }| match &compare.range_end[..] {
            [] => Vec::from_iter(index.get(&compare.key, self.base)),
            _ => {
                let range = KeyRange::new(&compare.key, &compare.range_end);
                index.scan(&range, self.base).map(|(_, record)| record).collect()
            }
        })?;
        let holds = |order: std::cmp::Ordering| match CompareResult::try_from(compare.result) {
            Ok(CompareResult::Equal) => order.is_eq(),
            Ok(CompareResult::NotEqual) => order.is_ne(),
            Ok(CompareResult::Greater) => order.is_gt(),
            Ok(CompareResult::Less) => order.is_lt(),
            Err(_) => true,
        };
        let operand = compare.target_union.as_ref();
        let target = CompareTarget::try_from(compare.target);
        if target == Ok(CompareTarget::Value) {
            let wanted = if let Some(TargetUnion::Value(value)) = operand { &value[..] } else { &[] };
            let values = self.values(records.into_iter(), self.base)?;
            return Ok(!values.is_empty() && values.iter().all(|value| holds(value[..].cmp(wanted))));
        }
        if records.is_empty() {
            records.push(Record::deletion(Position(0))); // A missing key compares as all zeroes.
        }
        let wanted = match (target, operand) {
            (Ok(CompareTarget::Version), Some(TargetUnion::Version(number)))
            | (Ok(CompareTarget::Create), Some(TargetUnion::CreateRevision(number)))
            | (Ok(CompareTarget::Mod), Some(TargetUnion::ModRevision(number)))
            | (Ok(CompareTarget::Lease), Some(TargetUnion::Lease(number))) => *number,
            _ => 0,
        };
        let actual = |record: &Record| match target {
            Ok(CompareTarget::Version) => record.version,
            Ok(CompareTarget::Create) => record.created,
            Ok(CompareTarget::Mod) => record.revision(),
            Ok(CompareTarget::Lease) => record.lease,
            _ => 0,
        };
        Ok(records.iter().all(|record| holds(actual(record).cmp(&wanted))))
    }

    fn range(&mut self, request: &RangeRequest) -> Result<RangeResponse, Error> {
        let revision = if request.revision > 0 { request.revision } else { self.revision() };
        if revision > self.revision() {
            return Err(Error::FutureRevision);
        }
        let range = KeyRange::new(&request.key, &request.range_end);
        let limit = usize::try_from(request.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let descending = request.sort_order() == SortOrder::Descend;
        let target = request.sort_target();
        let in_key_order = target == SortTarget::Key && !descending;
        // Given a target but neither an order nor a filter, etcd sorts only the keys up to one past the limit.
        let bounds = [
            request.min_mod_revision,
            request.max_mod_revision,
            request.min_create_revision,
            request.max_create_revision,
        ];
        let cut_first = in_key_order || (request.sort_order() == SortOrder::None && bounds == [0; 4]);
        let wanted = match (request.count_only, cut_first) {
            (true, _) => 0,
            (false, true) => limit.saturating_add(1),
            (false, false) => usize::MAX,
        };
        let (count, mut found) = self.look(revision, |state| {
            let found = state.index.scan(&range, revision).filter(|(_, record)| passes_filters(request, record));
            (state.index.count(&range, revision), found.take(wanted).map(owned).collect::<Vec<_>>())
        })?;

        let directed = |order: std::cmp::Ordering| if descending { order.reverse() } else { order };
        match target {
            SortTarget::Key if descending => found.reverse(),
            SortTarget::Key => {}
            SortTarget::Version => found.sort_by(|a, b| directed(a.1.version.cmp(&b.1.version))),
            SortTarget::Create => found.sort_by(|a, b| directed(a.1.created.cmp(&b.1.created))),
            SortTarget::Mod => found.sort_by(|a, b| directed(a.1.revision().cmp(&b.1.revision()))),
            SortTarget::Value => {
                let values = self.values(found.iter().map(|(_, record)| *record), revision)?;
                let mut pairs: Vec<_> = values.into_iter().zip(found).collect();
                pairs.sort_by(|a, b| directed(a.0.cmp(&b.0)));
                found = pairs.into_iter().map(|(_, entry)| entry).collect();
            }
        }
        let more = found.len() > limit;
        found.truncate(limit);
        let kvs = if request.keys_only {
            found.into_iter().map(|(key, record)| record.key_value(key, Bytes::new())).collect()
        } else {
            self.key_values(found, revision)?
        };
        Ok(RangeResponse { header: header(self.revision()), kvs, more, count: count as i64 })
    }

    fn latest(&self, key: &[u8]) -> Option<Record> {
        self.shared.state.read().index.get(key, i64::MAX)
    }

    fn check_kept(&self, request: &PutRequest) -> Result<(), Error> {
        if (request.ignore_value || request.ignore_lease) && self.latest(&request.key).is_none() {
            return Err(Error::KeyNotFound);
        }
        Ok(())
    }

    fn check_lease(&self, request: &PutRequest) -> Result<(), Error> {
        if request.lease != 0 && !self.lease_exists(request.lease) {
            return Err(Error::LeaseNotFound);
        }
        Ok(())
    }

    fn put(&mut self, request: &PutRequest) -> Result<PutResponse, Error> {
        // Outside a transaction etcd looks for the lease before the key.
        self.check_lease(request)?;
        self.check_kept(request)?;
        let previous = self.latest(&request.key);
        let needed = previous.filter(|_| request.prev_kv || request.ignore_value);
        let old = self.key_values(Vec::from_iter(needed.map(|record| (request.key.clone(), record))), self.base)?.pop();
        let record = Record {
            position: self.next_position()?,
            created: previous.map_or(self.base + 1, |record| record.created),
            version: previous.map_or(1, |record| record.version + 1),
            lease: previous.filter(|_| request.ignore_lease).map_or(request.lease, |record| record.lease),
        };
        let value = old.as_ref().filter(|_| request.ignore_value).map_or(&request.value, |old| &old.value);
        // Copies, since a slice of the request would keep the connection's whole buffer alive in the ring.
        let (key, value) = (Bytes::copy_from_slice(&request.key), Bytes::copy_from_slice(value));
        self.stage(Change { key, record, value, previous });
        Ok(PutResponse { header: header(self.revision()), prev_kv: old.filter(|_| request.prev_kv) })
    }

    fn delete_range(&mut self, request: &DeleteRangeRequest) -> Result<DeleteRangeResponse, Error> {
        let found = self.select(&KeyRange::new(&request.key, &request.range_end), self.revision())?;
        let prev_kvs = if request.prev_kv { self.key_values(found.clone(), self.revision())? } else { Vec::new() };
        let deleted = found.len() as i64;
        found.into_iter().try_for_each(|(key, record)| self.delete(key, record))?;
        Ok(DeleteRangeResponse { header: header(self.revision()), deleted, prev_kvs })
    }

    fn delete(&mut self, key: Bytes, previous: Record) -> Result<(), Error> {
        let record = Record::deletion(self.next_position()?);
        self.stage(Change { key, record, value: Bytes::new(), previous: Some(previous) });
        Ok(())
    }

    fn next_position(&self) -> Result<Position, Error> {
        match self.batch.changes.len() - self.first_change {
            _ if self.base >= MAX_REVISION => Err(Error::NoSpace),
            MAX_CHANGES_PER_REVISION.. => Err(Error::RequestTooLarge),
            step => Ok(Position::new(self.base + 1, step)),
        }
    }

    fn stage(&mut self, change: Change) {
        self.shared.state.write().index.push(&change.key, change.record);
        self.batch.changes.push(change);
    }

    fn lease_exists(&self, id: i64) -> bool {
        self.batch.leases.get(&id).map_or_else(|| self.shared.leases.lock().get(id).is_some(), Option::is_some)
    }

    pub fn grant(&mut self, id: i64, ttl: i64) -> Result<(), Error> {
        if self.lease_exists(id) {
            return Err(Error::LeaseExists);
        }
        self.batch.leases.insert(id, Some(ttl));
        Ok(())
    }

    pub fn renew(&mut self, id: i64) -> Result<(), Error> {
        let stored = || self.shared.leases.lock().get(id).map(|lease| lease.ttl);
        let ttl = self.batch.leases.get(&id).map_or_else(stored, |ttl| *ttl).ok_or(Error::LeaseNotFound)?;
        self.batch.leases.insert(id, Some(ttl));
        Ok(())
    }

    pub fn revoke(&mut self, id: i64) -> Result<(), Error> {
        if !self.lease_exists(id) {
            return Err(Error::LeaseNotFound);
        }
        let mut keys: BTreeSet<_> =
            self.shared.leases.lock().get(id).map(|lease| lease.keys.clone()).unwrap_or_default();
        let staged = self.batch.changes.iter().filter(|change| change.record.lease == id);
        keys.extend(staged.map(|change| change.key.clone()));
        for key in keys {
            if let Some(record) = self.latest(&key).filter(|record| record.lease == id) {
                self.delete(key, record)?;
            }
        }
        self.batch.leases.insert(id, None);
        Ok(())
    }

    pub fn compact(&mut self, revision: i64) -> Result<(), Error> {
        if revision <= self.compacted(&self.shared.state.read()) {
            return Err(Error::Compacted);
        }
        if revision > self.base {
            return Err(Error::FutureRevision);
        }
        self.batch.compacted = Some(revision);
        Ok(())
    }
}

fn owned((key, record): (&[u8], Record)) -> (Bytes, Record) {
    (Bytes::copy_from_slice(key), record)
}

fn passes_filters(request: &RangeRequest, record: &Record) -> bool {
    let within = |value, min, max| (min == 0 || value >= min) && (max == 0 || value <= max);
    within(record.revision(), request.min_mod_revision, request.max_mod_revision)
        && within(record.created, request.min_create_revision, request.max_create_revision)
}

/// Values from the batch where they are not committed yet, and otherwise from the database.
fn values(database: &mut dyn Values, batch: &Batch, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
    let stored: Vec<_> = positions.iter().filter(|&&position| batch.value(position).is_none()).copied().collect();
    let mut stored = if stored.is_empty() { Vec::new() } else { database.values(&stored)? }.into_iter();
    let value = |&position: &Position| batch.value(position).cloned().or_else(|| stored.next().flatten());
    Ok(positions.iter().map(value).collect())
}

/// Removes all but the first `keep` changes from the batch and the index.
pub fn undo(shared: &Shared, batch: &mut Batch, keep: usize) {
    for change in batch.changes.drain(keep..).rev() {
        shared.state.write().index.pop(&change.key);
    }
}
