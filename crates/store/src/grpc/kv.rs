use coracle_etcd_api::kv_server::Kv;
use coracle_etcd_api::request_op::Request::{RequestDeleteRange, RequestPut, RequestRange, RequestTxn};
use coracle_etcd_api::response_op::Response::{ResponseDeleteRange, ResponsePut, ResponseRange, ResponseTxn};
use coracle_etcd_api::*;
use tonic::{Request, Response, Status};

use super::{Answer, Service};
use crate::writer::Write;

/// Runs a request as the operation `$ask`, and unwraps its `$answer` under the store's header.
macro_rules! forward {
    ($service:ident, $request:ident, $ask:ident, $answer:ident) => {{
        let written = $service.store.request($ask($request.into_inner())).await?;
        let Some($answer(mut response)) = written.response else {
            return Err(Status::internal("the answer does not fit the request"));
        };
        response.header = $service.store.header(written.revision);
        Ok(Response::new(response))
    }};
}

#[tonic::async_trait]
impl Kv for Service {
    async fn range(&self, request: Request<RangeRequest>) -> Answer<RangeResponse> {
        forward!(self, request, RequestRange, ResponseRange)
    }

    async fn put(&self, request: Request<PutRequest>) -> Answer<PutResponse> {
        forward!(self, request, RequestPut, ResponsePut)
    }

    async fn delete_range(&self, request: Request<DeleteRangeRequest>) -> Answer<DeleteRangeResponse> {
        forward!(self, request, RequestDeleteRange, ResponseDeleteRange)
    }

    async fn txn(&self, request: Request<TxnRequest>) -> Answer<TxnResponse> {
        forward!(self, request, RequestTxn, ResponseTxn)
    }

    async fn compact(&self, request: Request<CompactionRequest>) -> Answer<CompactionResponse> {
        let CompactionRequest { revision, physical } = request.into_inner();
        let written = self.store.write(Write::Compact { revision }).await?;
        if physical {
            self.store.sweep().await?;
        }
        Ok(Response::new(CompactionResponse { header: self.store.header(written.revision) }))
    }
}
