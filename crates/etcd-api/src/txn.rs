//! Conditional writes, in the shapes that Kubernetes uses, since the endpoint may be kine.

use crate::request_op::Request;
use crate::{Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest, compare};

impl TxnRequest {
    /// Succeeds only if the key last changed at `revision`; 0 means that it must not exist.
    pub fn put_if_unchanged(key: &[u8], revision: i64, value: Vec<u8>) -> Self {
        let put = PutRequest { key: key.to_vec().into(), value: value.into(), ..Default::default() };
        Self::if_unchanged(key, revision, Request::RequestPut(put))
    }

    pub fn delete_if_unchanged(key: &[u8], revision: i64) -> Self {
        let delete = DeleteRangeRequest { key: key.to_vec().into(), ..Default::default() };
        Self::if_unchanged(key, revision, Request::RequestDeleteRange(delete))
    }

    fn if_unchanged(key: &[u8], revision: i64, change: Request) -> Self {
        let read = Request::RequestRange(RangeRequest { key: key.to_vec().into(), ..Default::default() });
        Self {
            compare: vec![Compare {
                key: key.to_vec().into(),
                target: compare::CompareTarget::Mod.into(),
                target_union: Some(compare::TargetUnion::ModRevision(revision)),
                ..Default::default()
            }],
            success: vec![RequestOp { request: Some(change) }],
            failure: (revision != 0).then_some(RequestOp { request: Some(read) }).into_iter().collect(),
        }
    }
}
