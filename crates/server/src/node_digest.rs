//! The route at which agents learn of the other nodes.

use std::convert::Infallible;
use std::time::Duration;

use coracle_gateway::{Body, Caller, Routes, body, status};
use coracle_watch::{NODE_DIGEST_PATH, Node, View, node_digest};
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt};
use http::{Method, Request, Response, StatusCode, request};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const READER: &str = "system:kube-proxy";
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// As with a watch, the caller must then show again who it is.
const LONGEST_ANSWER: Duration = Duration::from_secs(3600);

pub(crate) struct NodeDigest {
    pub(crate) nodes: View<Node>,
    pub(crate) api_ready: watch::Receiver<bool>,
}

impl Routes for NodeDigest {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path() == NODE_DIGEST_PATH && head.method == Method::GET
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let identity = request.extensions().get::<Caller>().and_then(|caller| caller.identity.as_deref());
        match identity.map(|identity| identity.user == READER) {
            Some(true) => self.answer().boxed(),
            Some(false) => {
                ready(status(StatusCode::FORBIDDEN, &format!("this route takes the certificate of {READER}"))).boxed()
            }
            None => ready(status(StatusCode::UNAUTHORIZED, "Unauthorized")).boxed(),
        }
    }
}

impl NodeDigest {
    async fn answer(&self) -> Response<Body> {
        // Until then this server may know less than the agent has from another.
        let mut api_ready = self.api_ready.clone();
        if !timeout(LONGEST_HOLD, api_ready.wait_for(|ready| *ready)).await.is_ok_and(|ready| ready.is_ok()) {
            return status(StatusCode::SERVICE_UNAVAILABLE, "kube-apiserver is not ready");
        }
        let lines = node_digest(&self.nodes).take_until(sleep(LONGEST_ANSWER));
        Response::new(body::boxed(StreamBody::new(lines.map(|line| Ok::<_, Infallible>(Frame::data(line))))))
    }
}
