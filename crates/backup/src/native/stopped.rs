//! The keys of an etcd that does not run: its database, and then the requests that only its log has.
//!
//! etcd writes its database some time after it has answered, and 3.5 will not start on the files of 3.6 to catch up.
//! Both lay keys and requests out alike.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::Path;

use coracle_etcd_api::compare::{CompareResult, CompareTarget, TargetUnion};
use coracle_etcd_api::request_op::Request as Operation;
use coracle_etcd_api::{
    Compare, DeleteRangeRequest, KeyValue, LeaseGrantRequest, LeaseRevokeRequest, PutRequest, TxnRequest,
};
use prost::Message;

use super::bolt;
use super::import::{Survey, survey};
use crate::save::SHORTEST_TTL;
use crate::{Error, Fault, Lease};

/// Those kinds of etcd's `InternalRaftRequest` that change keys or leases.
#[derive(Message)]
struct Request {
    #[prost(message, optional, tag = "4")]
    put: Option<PutRequest>,
    #[prost(message, optional, tag = "5")]
    delete: Option<DeleteRangeRequest>,
    #[prost(message, optional, tag = "6")]
    txn: Option<TxnRequest>,
    #[prost(message, optional, tag = "8")]
    grant: Option<LeaseGrantRequest>,
    #[prost(message, optional, tag = "9")]
    revoke: Option<LeaseRevokeRequest>,
}

pub struct StoppedEtcd {
    pub revision: i64,
    /// The index of the last entry of the log that the database has.
    pub applied: u64,
    /// Each in etcd's JSON.
    pub members: Vec<Vec<u8>>,
    file: File,
    live: BTreeMap<Vec<u8>, Place>,
    ttls: BTreeMap<i64, i64>,
}

enum Place {
    File(u64, usize),
    Memory(Box<KeyValue>),
}

impl StoppedEtcd {
    pub fn open(database: &Path) -> Result<Self, Error> {
        let file = File::open(database).map_err(|error| coracle_host::fs::context("read", database, error))?;
        Self::survey(file).map_err(|fault| fault.of(database.to_string_lossy()))
    }

    fn survey(file: File) -> Result<Self, Fault> {
        let Survey { revision, live, ttls } = survey(&file)?;
        let (reader, mut applied, mut members) = (bolt::Reader::open(&file)?, 0, Vec::new());
        reader.each("meta", &mut |name, value, _| {
            if name == b"consistent_index" {
                applied = u64::from_be_bytes(value.try_into().map_err(Fault::damaged)?);
            }
            Ok(())
        })?;
        reader.each("members", &mut |_, member, _| {
            members.push(member.to_vec());
            Ok(())
        })?;
        let live = live.into_iter().map(|(key, (at, length))| (key, Place::File(at, length))).collect();
        Ok(Self { revision, applied, members, file, live, ttls })
    }

    /// The live keys that start with `prefix`, in order.
    pub fn keys(&self, prefix: &str) -> impl Iterator<Item = io::Result<KeyValue>> {
        let wanted = self.live.iter().filter(move |(key, _)| key.starts_with(prefix.as_bytes()));
        wanted.map(|(_, place)| self.fetch(place))
    }

    pub fn leases(&self) -> Vec<Lease> {
        self.ttls.iter().map(|(&id, &ttl)| Lease { id, ttl }).collect()
    }

    /// Does what etcd would with the data of the next entry of its log.
    pub fn apply(&mut self, entry: &[u8]) -> io::Result<()> {
        // As in etcd, what does not decode is a request of the API before v3, which had keys of its own.
        let Ok(request) = Request::decode(entry) else { return Ok(()) };
        let mut steps = Vec::from_iter(request.put.map(Operation::RequestPut));
        steps.extend(request.delete.map(Operation::RequestDeleteRange));
        if let Some(txn) = request.txn {
            self.choose(txn, &mut steps)?;
        }
        if let Some(grant) = request.grant {
            self.ttls.entry(grant.id).or_insert(grant.ttl.max(SHORTEST_TTL));
        }
        if let Some(revoke) = request.revoke.filter(|revoke| self.ttls.remove(&revoke.id).is_some()) {
            for key in self.keys("") {
                let KeyValue { key, lease, .. } = key?;
                let delete = DeleteRangeRequest { key, ..Default::default() };
                steps.extend((lease == revoke.id).then_some(Operation::RequestDeleteRange(delete)));
            }
        }
        if steps.iter().any(|step| matches!(step, Operation::RequestPut(put) if self.is_refused(put))) {
            return Ok(());
        }
        let next = self.revision + 1;
        steps.into_iter().try_for_each(|step| self.take(step, next))
    }

    fn is_refused(&self, put: &PutRequest) -> bool {
        (put.lease != 0 && !self.ttls.contains_key(&put.lease))
            || ((put.ignore_value || put.ignore_lease) && !self.live.contains_key(&put.key[..]))
    }

    /// All comparisons, also inner ones, see the keys as they were before the transaction.
    fn choose(&self, txn: TxnRequest, steps: &mut Vec<Operation>) -> io::Result<()> {
        let mut succeeds = true;
        for compare in &txn.compare {
            let found = self.range(&compare.key, &compare.range_end).map(|(_, place)| self.fetch(place));
            let found = found.collect::<io::Result<Vec<_>>>()?;
            succeeds &= match found.is_empty() {
                true => compare.target() != CompareTarget::Value && holds(compare, &KeyValue::default()),
                false => found.iter().all(|key| holds(compare, key)),
            };
        }
        for step in (if succeeds { txn.success } else { txn.failure }).into_iter().filter_map(|step| step.request) {
            match step {
                Operation::RequestTxn(inner) => self.choose(inner, steps)?,
                step => steps.push(step),
            }
        }
        Ok(())
    }

    fn take(&mut self, step: Operation, revision: i64) -> io::Result<()> {
        match step {
            Operation::RequestPut(put) => {
                let old = self.live.get(&put.key[..]).map(|place| self.fetch(place)).transpose()?;
                let old = old.unwrap_or(KeyValue { create_revision: revision, ..KeyValue::default() });
                let new = KeyValue {
                    key: put.key,
                    create_revision: old.create_revision,
                    mod_revision: revision,
                    version: old.version.saturating_add(1),
                    value: if put.ignore_value { old.value } else { put.value },
                    lease: if put.ignore_lease { old.lease } else { put.lease },
                };
                self.live.insert(new.key.to_vec(), Place::Memory(Box::new(new)));
                self.revision = revision;
            }
            Operation::RequestDeleteRange(delete) => {
                let gone: Vec<_> = self.range(&delete.key, &delete.range_end).map(|(key, _)| key.clone()).collect();
                for key in gone {
                    self.live.remove(&key);
                    self.revision = revision;
                }
            }
            Operation::RequestRange(_) | Operation::RequestTxn(_) => {}
        }
        Ok(())
    }

    fn range(&self, start: &[u8], end: &[u8]) -> impl Iterator<Item = (&Vec<u8>, &Place)> {
        let end = match end {
            [] => Bound::Included(start),
            [0] => Bound::Unbounded,
            end => Bound::Excluded(end.max(start)),
        };
        self.live.range::<[u8], _>((Bound::Included(start), end))
    }

    fn fetch(&self, place: &Place) -> io::Result<KeyValue> {
        match place {
            Place::Memory(key) => Ok(KeyValue::clone(key)),
            Place::File(at, length) => {
                let mut change = vec![0; *length];
                self.file.read_exact_at(&mut change, *at)?;
                KeyValue::decode(&change[..]).map_err(io::Error::other)
            }
        }
    }
}

fn holds(compare: &Compare, key: &KeyValue) -> bool {
    let (number, value) = match &compare.target_union {
        Some(TargetUnion::Value(value)) => (0, &value[..]),
        Some(TargetUnion::Version(it) | TargetUnion::CreateRevision(it) | TargetUnion::ModRevision(it)) => {
            (*it, &[][..])
        }
        Some(TargetUnion::Lease(it)) => (*it, &[][..]),
        None => (0, &[][..]),
    };
    let order = match compare.target() {
        CompareTarget::Version => key.version.cmp(&number),
        CompareTarget::Create => key.create_revision.cmp(&number),
        CompareTarget::Mod => key.mod_revision.cmp(&number),
        CompareTarget::Lease => key.lease.cmp(&number),
        CompareTarget::Value => key.value[..].cmp(value),
    };
    match compare.result() {
        CompareResult::Equal => order.is_eq(),
        CompareResult::Greater => order.is_gt(),
        CompareResult::Less => order.is_lt(),
        CompareResult::NotEqual => order.is_ne(),
    }
}
