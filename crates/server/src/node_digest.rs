//! The route at which agents learn of the other nodes.

use std::convert::Infallible;
use std::time::Duration;

use coracle_gateway::{Body, Caller, Routes, body, status};
use coracle_watch::{NODE_DIGEST_PATH, Node, View, node_digest};
use futures::StreamExt;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode, request};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};

const READER: &str = "system:kube-proxy";
/// As with a watch, the caller must then show again who it is.
const LONGEST_ANSWER: Duration = Duration::from_secs(3600);

pub(crate) struct NodeDigest(pub(crate) View<Node>);

impl Routes for NodeDigest {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path() == NODE_DIGEST_PATH && head.method == Method::GET
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let identity = request.extensions().get::<Caller>().and_then(|caller| caller.identity.as_deref());
        let response = match identity {
            Some(identity) if identity.user == READER => {
                let lines = node_digest(&self.0).take_until(tokio::time::sleep(LONGEST_ANSWER));
                Response::new(body::boxed(StreamBody::new(lines.map(|line| Ok::<_, Infallible>(Frame::data(line))))))
            }
            Some(_) => status(StatusCode::FORBIDDEN, &format!("this route takes the certificate of {READER}")),
            None => status(StatusCode::UNAUTHORIZED, "Unauthorized"),
        };
        Box::pin(std::future::ready(response))
    }
}
