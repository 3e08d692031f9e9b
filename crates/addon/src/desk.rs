//! The supervisor's route at which a node gets its work: `/v1-coracle/node/PART`.
//!
//! The kubelet's certificate says which node asks, and nothing else does. A GET that names the tag of the work it has
//! is held until that changes. A POST reports back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coracle_gateway::{Body, Caller, Routes, body, status};
use coracle_watch::{Node, View};
use futures::future::BoxFuture;
use http::header::{ETAG, IF_NONE_MATCH};
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::NODE_ROUTES;

pub(crate) const LONGEST_HOLD: Duration = Duration::from_secs(120);
const REPORT_BYTES: usize = 1 << 20;
const REPORT_TIME: Duration = Duration::from_secs(30);

/// A node's work as JSON. Cheap to clone, so work that is the same for all is made once.
#[derive(Clone, PartialEq, Eq)]
pub struct Work {
    json: Bytes,
    tag: String,
}

impl Work {
    /// The same work must give the same text on every server.
    pub fn new(work: &impl Serialize) -> Self {
        let json = serde_json::to_vec(work).unwrap_or_default();
        Self { tag: format!("\"{}\"", coracle_pki::sha256_hex(&json)), json: json.into() }
    }

    /// Stands for a part that is turned off.
    fn none() -> Self {
        Self::new(&())
    }
}

/// Runs on every server, since a node may ask any.
pub trait Desk: Send + Sync + 'static {
    /// `None` until the desk knows the cluster. Called for each waiting node at every change.
    fn work(&self, node: &str) -> Option<Work>;
    fn changes(&self) -> watch::Receiver<()>;
    /// The node's word, which counts for that node alone. After an error it says it again.
    fn report<'a>(&'a self, _node: &'a str, _report: Bytes) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async { Err("this part takes no reports".to_owned()) })
    }
}

pub struct NodeRoutes {
    desks: BTreeMap<&'static str, Arc<dyn Desk>>,
    nodes: View<Node>,
}

type Refusal = (StatusCode, String);

impl NodeRoutes {
    /// A part that has no desk here is turned off.
    pub fn new(nodes: View<Node>, desks: impl IntoIterator<Item = (&'static str, Arc<dyn Desk>)>) -> Self {
        Self { desks: desks.into_iter().collect(), nodes }
    }

    async fn answer(&self, head: request::Parts, content: Incoming) -> Result<Response<Body>, Refusal> {
        let node = caller(&head).ok_or((StatusCode::FORBIDDEN, "this route takes a kubelet's certificate".into()))?;
        let deadline = Instant::now() + LONGEST_HOLD;
        // A new node asks before its kubelet has registered it. A deleted one's certificate gets nothing.
        let registered = async { self.nodes.clone().wait_for(|nodes| nodes.get(node).map(drop)).await };
        timeout(REPORT_TIME, registered)
            .await
            .map_err(|_| (StatusCode::CONFLICT, format!("there is no Node {node}")))?;
        let desk = self.desks.get(head.uri.path().strip_prefix(NODE_ROUTES).unwrap_or_default());
        match (&head.method, desk) {
            (&Method::GET, _) => {
                let known = head.headers.get(IF_NONE_MATCH).map_or(&b""[..], HeaderValue::as_bytes);
                let work = timeout_at(deadline, news(desk, node, known)).await.ok();
                Ok(deliver(work.filter(|_| self.nodes.read(|nodes| nodes.contains_key(node)) == Some(true))))
            }
            (&Method::POST, Some(desk)) => {
                let report = match timeout(REPORT_TIME, Limited::new(content, REPORT_BYTES).collect()).await {
                    Ok(Ok(report)) => report.to_bytes(),
                    _ => return Err((StatusCode::BAD_REQUEST, "a report has at most 1 MiB, and 30 s".into())),
                };
                desk.report(node, report).await.map_err(|cause| (StatusCode::UNPROCESSABLE_ENTITY, cause))?;
                Ok(Response::new(body::empty()))
            }
            (&Method::POST, None) => Err((StatusCode::NOT_FOUND, "this part is turned off".into())),
            _ => Err((StatusCode::METHOD_NOT_ALLOWED, "this route takes GET and POST".into())),
        }
    }
}

fn caller(head: &request::Parts) -> Option<&str> {
    head.extensions.get::<Caller>()?.identity.as_deref()?.node()
}

async fn news(desk: Option<&Arc<dyn Desk>>, node: &str, known: &[u8]) -> Work {
    let mut changes = desk.map_or_else(|| watch::channel(()).1, |desk| desk.changes());
    loop {
        changes.mark_unchanged();
        let work = desk.map_or_else(|| Some(Work::none()), |desk| desk.work(node));
        if let Some(work) = work.filter(|work| work.tag.as_bytes() != known) {
            return work;
        }
        if changes.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

fn deliver(work: Option<Work>) -> Response<Body> {
    let mut response = Response::new(body::empty());
    match work.and_then(|work| Some((HeaderValue::try_from(work.tag).ok()?, work.json))) {
        Some((tag, json)) => {
            response.headers_mut().insert(ETAG, tag);
            *response.body_mut() = body::full(json);
        }
        None => *response.status_mut() = StatusCode::NOT_MODIFIED,
    }
    response
}

impl Routes for NodeRoutes {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path().starts_with(NODE_ROUTES)
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let (head, content) = request.into_parts();
        Box::pin(async { self.answer(head, content).await.unwrap_or_else(|(code, message)| status(code, &message)) })
    }
}
