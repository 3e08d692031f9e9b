//! A node's end of the route at which it gets its work.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use coracle_supervise::{Backoff, Supervisor, Tier};
use coracle_watch::describe;
use http::header::{ETAG, IF_NONE_MATCH};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::NODE_ROUTES;
use crate::desk::LONGEST_HOLD;

const WORK_BYTES: usize = 64 << 20;
const TRANSFER_TIME: Duration = Duration::from_secs(60);
/// A burst of changes costs one answer.
const PACE: Duration = Duration::from_millis(50);
/// A server that lacks the route cannot say when it has learnt it.
const ASK_AGAIN: Duration = Duration::from_secs(60);

pub enum Assignment<T> {
    /// No server has answered yet. What runs from before should go on.
    Unknown,
    /// The part is turned off, or the servers do not have it.
    Off,
    Work(Arc<T>),
}

impl<T> Clone for Assignment<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Off => Self::Off,
            Self::Work(work) => Self::Work(work.clone()),
        }
    }
}

#[derive(Clone)]
pub struct Link {
    supervisor: Supervisor,
    client: kube::Client,
}

impl Link {
    /// `client` reaches a supervisor's port with the kubelet's certificate.
    pub fn new(supervisor: &Supervisor, client: kube::Client) -> Self {
        Self { supervisor: supervisor.clone(), client }
    }

    /// This node's work, which stays as it was while no server answers.
    pub fn follow<T>(&self, part: &'static str) -> watch::Receiver<Assignment<T>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        let ((assigned, seen), link) = (watch::channel(Assignment::Unknown), self.clone());
        self.supervisor.background(Tier::Client, async move {
            let (board, topic) = (link.supervisor.board(), format!("{part} work"));
            let (mut tag, mut backoff) = (None, Backoff::new(Duration::from_millis(100), Duration::from_secs(2)));
            loop {
                // Whoever waits for the servers already says that they are away.
                let Ok(reply) = link.send(Method::GET, part, tag.clone(), Vec::new()).await else {
                    backoff.sleep().await;
                    continue;
                };
                match reply.status() {
                    StatusCode::OK => {
                        tag = reply.headers().get(ETAG).cloned();
                        match serde_json::from_slice::<Option<T>>(reply.body()) {
                            Ok(work) => {
                                board.clear(&topic);
                                assigned
                                    .send_replace(work.map_or(Assignment::Off, |work| Assignment::Work(work.into())));
                            }
                            // The parser's own words could quote a key.
                            Err(_) => board.warn(
                                &topic,
                                format!("{part}: the servers' work is not understood; upgrade this node"),
                            ),
                        }
                        backoff.reset();
                        sleep(PACE).await;
                    }
                    StatusCode::NOT_MODIFIED => sleep(PACE).await,
                    // kube-apiserver's answers to a path that nobody claimed.
                    StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => {
                        // One older server among newer ones must not stop work that is running.
                        if tag.is_none() {
                            assigned.send_replace(Assignment::Off);
                        }
                        sleep(ASK_AGAIN).await;
                    }
                    _ => backoff.sleep().await,
                }
            }
        });
        seen
    }

    /// One try.
    pub async fn report(&self, part: &str, report: &(impl Serialize + Sync)) -> Result<(), String> {
        let json = serde_json::to_vec(report).map_err(|error| error.to_string())?;
        let reply = self.send(Method::POST, part, None, json).await?;
        if reply.status().is_success() {
            return Ok(());
        }
        let status: serde_json::Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        Err(status["message"].as_str().map_or_else(|| format!("the server answers {}", reply.status()), str::to_owned))
    }

    async fn send(
        &self,
        method: Method,
        part: &str,
        tag: Option<HeaderValue>,
        content: Vec<u8>,
    ) -> Result<Response<Bytes>, String> {
        let request = Request::builder().method(method).uri(format!("{NODE_ROUTES}{part}"));
        let mut request = request.body(Body::from(content)).map_err(|error| error.to_string())?;
        request.headers_mut().extend(tag.map(|tag| (IF_NONE_MATCH, tag)));
        let exchange = async {
            let (head, content) = self.client.send(request).await.map_err(describe)?.into_parts();
            let content = Limited::new(content, WORK_BYTES).collect().await.map_err(|error| error.to_string())?;
            Ok(Response::from_parts(head, content.to_bytes()))
        };
        timeout(LONGEST_HOLD + TRANSFER_TIME, exchange).await.unwrap_or(Err("the server does not answer".into()))
    }
}
