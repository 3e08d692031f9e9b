//! The specification: the whole key space, copied at every revision.

use std::collections::{BTreeMap, BTreeSet};

use coracle_etcd_api::compare::CompareResult;
use coracle_etcd_api::range_request::{SortOrder, SortTarget};

use super::*;

type Keys = BTreeMap<Bytes, KeyValue>;
/// The end of etcd's message.
pub type Refusal = &'static str;

pub struct Model {
    /// Indexed by revision.
    history: Vec<Keys>,
    events: Vec<Event>,
    pub compacted: i64,
    leases: BTreeSet<i64>,
}

/// A revision in the making.
struct Draft {
    /// The first read to fail. A failed put is named before it.
    failed_read: Option<Refusal>,
    keys: Keys,
    events: Vec<Event>,
}

fn within(key: &Bytes, start: &Bytes, end: &Bytes) -> bool {
    if end.is_empty() { key == start } else { key >= start && (end == "\0" || key < end) }
}

fn select(keys: &Keys, start: &Bytes, end: &Bytes) -> Vec<KeyValue> {
    keys.values().filter(|kv| within(&kv.key, start, end)).cloned().collect()
}

impl Model {
    pub fn new() -> Self {
        Self { history: vec![Keys::new(); 2], events: Vec::new(), compacted: -1, leases: BTreeSet::new() }
    }

    pub fn revision(&self) -> i64 {
        self.history.len() as i64 - 1
    }

    fn present(&self) -> &Keys {
        self.history.last().unwrap()
    }

    fn draft(&self) -> Draft {
        Draft { failed_read: None, keys: self.present().clone(), events: Vec::new() }
    }

    fn commit(&mut self, draft: Draft) {
        if !draft.events.is_empty() {
            self.history.push(draft.keys);
            self.events.extend(draft.events);
        }
    }

    pub fn txn(&mut self, txn: &TxnRequest) -> Result<TxnResponse, Refusal> {
        let mut draft = self.draft();
        let response = self.branch(txn, &mut draft)?;
        draft.failed_read.map_or(Ok(()), Err)?;
        self.commit(draft);
        Ok(TxnResponse { header: Some(ResponseHeader { revision: self.revision(), ..Default::default() }), ..response })
    }

    fn branch(&self, txn: &TxnRequest, draft: &mut Draft) -> Result<TxnResponse, Refusal> {
        let succeeded = txn.compare.iter().all(|compare| self.holds(compare));
        let mut responses = Vec::new();
        for op in if succeeded { &txn.success } else { &txn.failure } {
            let header = |draft: &Draft| {
                let revision = self.revision() + i64::from(!draft.events.is_empty());
                Some(ResponseHeader { revision, ..Default::default() })
            };
            let response = match op.request.as_ref().unwrap() {
                Request::RequestTxn(nested) => Response::ResponseTxn(self.branch(nested, draft)?),
                Request::RequestRange(range) => {
                    let found = self.range(range, draft);
                    draft.failed_read = draft.failed_read.or(found.as_ref().err().copied());
                    Response::ResponseRange(RangeResponse { header: header(draft), ..found.unwrap_or_default() })
                }
                Request::RequestPut(put) => {
                    let prev_kv = self.put(put, draft)?.filter(|_| put.prev_kv);
                    Response::ResponsePut(PutResponse { header: header(draft), prev_kv })
                }
                Request::RequestDeleteRange(delete) => {
                    let found = select(&draft.keys, &delete.key, &delete.range_end);
                    found.iter().for_each(|kv| self.delete(kv, draft));
                    let (deleted, prev_kvs) = (found.len() as i64, if delete.prev_kv { found } else { Vec::new() });
                    Response::ResponseDeleteRange(DeleteRangeResponse { header: header(draft), deleted, prev_kvs })
                }
            };
            responses.push(ResponseOp { response: Some(response) });
        }
        Ok(TxnResponse { header: Some(ResponseHeader::default()), succeeded, responses })
    }

    fn holds(&self, compare: &Compare) -> bool {
        let operand = compare.target_union.as_ref().unwrap();
        let mut found = select(self.present(), &compare.key, &compare.range_end);
        if found.is_empty() {
            if matches!(operand, TargetUnion::Value(_)) {
                return false;
            }
            found.push(KeyValue::default());
        }
        found.iter().all(|kv| {
            let order = match operand {
                TargetUnion::Version(version) => kv.version.cmp(version),
                TargetUnion::CreateRevision(revision) => kv.create_revision.cmp(revision),
                TargetUnion::ModRevision(revision) => kv.mod_revision.cmp(revision),
                TargetUnion::Value(value) => kv.value.cmp(value),
                TargetUnion::Lease(lease) => kv.lease.cmp(lease),
            };
            match compare.result() {
                CompareResult::Equal => order.is_eq(),
                CompareResult::Greater => order.is_gt(),
                CompareResult::Less => order.is_lt(),
                CompareResult::NotEqual => order.is_ne(),
            }
        })
    }

    fn range(&self, range: &RangeRequest, draft: &Draft) -> Result<RangeResponse, Refusal> {
        let keys = match range.revision {
            0 => &draft.keys,
            revision if revision < self.compacted => return Err("has been compacted"),
            revision => self.history.get(revision as usize).ok_or("is a future revision")?,
        };
        let mut kvs = select(keys, &range.key, &range.range_end);
        let count = kvs.len() as i64;
        kvs.retain(|kv| {
            !range.count_only
                && kv.mod_revision >= range.min_mod_revision
                && kv.create_revision >= range.min_create_revision
                && (range.max_mod_revision == 0 || kv.mod_revision <= range.max_mod_revision)
                && (range.max_create_revision == 0 || kv.create_revision <= range.max_create_revision)
        });
        let bounds =
            [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
        if range.limit > 0 && range.sort_order() == SortOrder::None && bounds == [0; 4] {
            kvs.truncate(range.limit as usize + 1);
        }
        kvs.sort_by(|a, b| {
            let (a, b) = if range.sort_order() == SortOrder::Descend { (b, a) } else { (a, b) };
            match range.sort_target() {
                SortTarget::Key => a.key.cmp(&b.key),
                SortTarget::Version => a.version.cmp(&b.version),
                SortTarget::Create => a.create_revision.cmp(&b.create_revision),
                SortTarget::Mod => a.mod_revision.cmp(&b.mod_revision),
                SortTarget::Value => a.value.cmp(&b.value),
            }
        });
        let more = range.limit > 0 && kvs.len() > range.limit as usize;
        if more {
            kvs.truncate(range.limit as usize);
        }
        if range.keys_only {
            kvs.iter_mut().for_each(|kv| kv.value.clear());
        }
        Ok(RangeResponse { header: None, kvs, more, count })
    }

    fn put(&self, put: &PutRequest, draft: &mut Draft) -> Result<Option<KeyValue>, Refusal> {
        let (old, revision) = (draft.keys.get(&put.key).cloned(), self.revision() + 1);
        if (put.ignore_value || put.ignore_lease) && old.is_none() {
            return Err("key not found");
        }
        if put.lease != 0 && !self.leases.contains(&put.lease) {
            return Err("lease not found");
        }
        let mut kv =
            old.clone().unwrap_or(KeyValue { key: put.key.clone(), create_revision: revision, ..Default::default() });
        (kv.mod_revision, kv.version) = (revision, kv.version + 1);
        if !put.ignore_value {
            kv.value = put.value.clone();
        }
        if !put.ignore_lease {
            kv.lease = put.lease;
        }
        draft.keys.insert(put.key.clone(), kv.clone());
        draft.events.push(Event { r#type: EventType::Put.into(), kv: Some(kv), prev_kv: old.clone() });
        Ok(old)
    }

    fn delete(&self, old: &KeyValue, draft: &mut Draft) {
        draft.keys.remove(&old.key);
        let kv = KeyValue { key: old.key.clone(), mod_revision: self.revision() + 1, ..Default::default() };
        draft.events.push(Event { r#type: EventType::Delete.into(), kv: Some(kv), prev_kv: Some(old.clone()) });
    }

    pub fn grant(&mut self, id: i64) -> Result<(), Refusal> {
        self.leases.insert(id).then_some(()).ok_or("lease already exists")
    }

    pub fn revoke(&mut self, id: i64) -> Result<(), Refusal> {
        self.leases.take(&id).ok_or("lease not found")?;
        let mut draft = self.draft();
        self.present().values().filter(|kv| kv.lease == id).for_each(|kv| self.delete(kv, &mut draft));
        self.commit(draft);
        Ok(())
    }

    pub fn compact(&mut self, revision: i64) -> Result<(), Refusal> {
        if revision <= self.compacted {
            return Err("has been compacted");
        }
        self.history.get(revision as usize).ok_or("is a future revision")?;
        self.compacted = revision;
        Ok(())
    }

    pub fn events(&self, watch: &WatchCreateRequest, from: i64) -> Vec<Event> {
        let matches = |kv: &KeyValue| kv.mod_revision >= from && within(&kv.key, &watch.key, &watch.range_end);
        let mut events: Vec<_> = self.events.iter().filter(|event| matches(kv_of(event))).cloned().collect();
        for event in &mut events {
            if !watch.prev_kv || kv_of(event).mod_revision <= self.compacted {
                event.prev_kv = None;
            }
        }
        events
    }

    /// What a finished compaction leaves in the log: the keys live at its revision, and every change from it on.
    pub fn rows(&self) -> usize {
        let kept = self.history[self.compacted.max(0) as usize].values().filter(|kv| kv.mod_revision < self.compacted);
        kept.count() + self.events.iter().filter(|event| kv_of(event).mod_revision >= self.compacted).count()
    }
}
