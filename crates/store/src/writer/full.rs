//! On a full disk, the writes that lead out of it must not fail with the others of their group.

use std::time::Duration;

use coracle_etcd_api::request_op::Request;

use super::{Reply, Write, WriterThread, Written};
use crate::backend::COMPACTION_KEY;
use crate::error::Error;

/// A disk that has just had room for one write may have none for the next.
const STAYS_APART: Duration = Duration::from_secs(600);

fn adds_data(request: &Request) -> bool {
    match request {
        Request::RequestPut(put) => put.key != COMPACTION_KEY,
        Request::RequestTxn(txn) => {
            txn.success.iter().chain(&txn.failure).filter_map(|op| op.request.as_ref()).any(adds_data)
        }
        Request::RequestRange(_) | Request::RequestDeleteRange(_) => false,
    }
}

impl WriterThread {
    /// As `write_group`.
    pub(super) fn write_all(&mut self, writes: Vec<(Write, Option<Reply<Written>>)>) -> Option<Result<(), Error>> {
        if self.was_full.is_none_or(|at| at.elapsed() > STAYS_APART) {
            return self.write_group(writes);
        }
        let (adding, freeing) = writes.into_iter().partition(|(write, _)| match write {
            Write::Kv(request) => adds_data(request),
            Write::Grant { .. } | Write::Renew { .. } => true,
            Write::Revoke { .. } | Write::Compact { .. } => false,
        });
        let looked = self.write_group(freeing);
        self.write_group(adding).or(looked)
    }
}
