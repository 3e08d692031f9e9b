//! The checks that etcd makes on a request before it looks at any data.

use std::collections::BTreeSet;

use coracle_etcd_api::range_request::{SortOrder, SortTarget};
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::{DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};

use crate::error::Error;

pub const MAX_WRITE_BYTES: usize = 1536 << 10;
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// etcd holds a write against its limit after wrapping it for raft, which adds about this much.
const ENVELOPE_BYTES: usize = 17;
const MAX_OPERATIONS: usize = 128;

/// Returns whether the request could write.
pub fn request(request: &Request) -> Result<bool, Error> {
    let size = match request {
        Request::RequestRange(range) => prost::Message::encoded_len(range),
        Request::RequestPut(put) => prost::Message::encoded_len(put),
        Request::RequestDeleteRange(delete) => prost::Message::encoded_len(delete),
        Request::RequestTxn(txn) => prost::Message::encoded_len(txn),
    };
    require(size <= MAX_MESSAGE_BYTES, Error::MessageTooLarge { size, limit: MAX_MESSAGE_BYTES })?;
    let writes = operation(request, MAX_OPERATIONS)?;
    let mut limited = writes;
    if let Request::RequestTxn(txn) = request {
        // etcd takes any nested transaction for a write.
        limited |= txn.success.iter().chain(&txn.failure).any(|op| matches!(op.request, Some(Request::RequestTxn(_))));
        footprint(&txn.success)?;
        footprint(&txn.failure)?;
    }
    require(!limited || size + ENVELOPE_BYTES <= MAX_WRITE_BYTES, Error::RequestTooLarge)?;
    Ok(writes)
}

fn require(condition: bool, otherwise: Error) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn operation(request: &Request, allowance: usize) -> Result<bool, Error> {
    match request {
        Request::RequestRange(request) => range(request).map(|()| false),
        Request::RequestPut(request) => put(request).map(|()| true),
        Request::RequestDeleteRange(request) => require(!request.key.is_empty(), Error::EmptyKey).map(|()| true),
        Request::RequestTxn(request) => txn(request, allowance),
    }
}

fn range(request: &RangeRequest) -> Result<(), Error> {
    require(!request.key.is_empty(), Error::EmptyKey)?;
    let known = SortOrder::try_from(request.sort_order).is_ok() && SortTarget::try_from(request.sort_target).is_ok();
    require(known, Error::InvalidSort)
}

fn put(request: &PutRequest) -> Result<(), Error> {
    require(!request.key.is_empty(), Error::EmptyKey)?;
    require(!request.ignore_value || request.value.is_empty(), Error::ValueProvided)?;
    require(!request.ignore_lease || request.lease == 0, Error::LeaseProvided)
}

fn txn(request: &TxnRequest, allowance: usize) -> Result<bool, Error> {
    let widest = request.compare.len().max(request.success.len()).max(request.failure.len());
    let allowance = allowance.checked_sub(widest).ok_or(Error::TooManyOperations)?;
    require(request.compare.iter().all(|compare| !compare.key.is_empty()), Error::EmptyKey)?;
    let mut writes = false;
    for op in request.success.iter().chain(&request.failure) {
        writes |= operation(op.request.as_ref().ok_or(Error::KeyNotFound)?, allowance)?;
    }
    Ok(writes)
}

#[derive(Default)]
struct Footprint<'a> {
    puts: BTreeSet<&'a [u8]>,
    deletes: Vec<&'a DeleteRangeRequest>,
}

impl<'a> Footprint<'a> {
    fn put(&mut self, key: &'a [u8]) -> Result<(), Error> {
        // Like etcd, this does not read a zero byte as "no end".
        let deleted = self.deletes.iter().any(|delete| match &delete.range_end[..] {
            [] => delete.key == key,
            end => &delete.key[..] <= key && key < end,
        });
        require(!deleted && self.puts.insert(key), Error::DuplicateKey)
    }
}

/// Refuses a branch that puts one key twice, or both puts and deletes it.
fn footprint(ops: &[RequestOp]) -> Result<Footprint<'_>, Error> {
    let requests = || ops.iter().filter_map(|op| op.request.as_ref());
    let mut all = Footprint::default();
    for request in requests() {
        if let Request::RequestDeleteRange(delete) = request {
            all.deletes.push(delete);
        }
    }
    for request in requests() {
        if let Request::RequestTxn(txn) = request {
            let (success, failure) = (footprint(&txn.success)?, footprint(&txn.failure)?);
            success.puts.union(&failure.puts).try_for_each(|key| all.put(key))?;
            all.deletes.extend(success.deletes.into_iter().chain(failure.deletes));
        }
    }
    for request in requests() {
        if let Request::RequestPut(put) = request {
            all.put(&put.key)?;
        }
    }
    Ok(all)
}
