//! etcd's users and roles, which the store does not have.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::NamedService;

#[derive(Clone)]
pub(super) struct NoAuth;

impl NamedService for NoAuth {
    const NAME: &str = "etcdserverpb.Auth";
}

impl Service<http::Request<Body>> for NoAuth {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let status = if request.uri().path().ends_with("/Authenticate") {
            // On these words of etcd's, a client that has a password goes on without it.
            Status::failed_precondition("etcdserver: authentication is not enabled")
        } else {
            Status::unimplemented(
                "this datastore has no users or roles; admit clients by certificate, with \
                 `coracle store serve --trusted-ca-file`",
            )
        };
        ready(Ok(status.into_http()))
    }
}
