//! The server's end: `/cacerts`, `/ping` and `/v1-k3s/*`.

mod auth;
mod certificates;
mod hashing;
mod passwords;
mod servers;
mod taints;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use certificates::Reserved;
use coracle_gateway::{Body, Routes, body, status};
use coracle_pki::Passwd;
use coracle_pki::server::{Ca, Issuer};
use futures::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
pub use passwords::NodePasswords;
pub(crate) use passwords::reserve;
pub use servers::{EtcdMember, ServerSide};
pub use taints::{Registrations, TaintChange};
use tokio::sync::watch;

use crate::{ClusterConfig, NodeLeaf, PREFIX};
use auth::Audience;

const LARGEST_BODY: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct JoinRoutes {
    pub issuer: Arc<Issuer>,
    pub passwd: watch::Receiver<Passwd>,
    pub config: ClusterConfig,
    pub reserved: Reserved,
    pub passwords: Arc<NodePasswords>,
    pub api: kube::Client,
    pub api_ready: watch::Receiver<bool>,
    pub api_servers: watch::Receiver<BTreeSet<SocketAddr>>,
    pub servers: Arc<dyn ServerSide>,
    pub registrations: Registrations,
}

/// A failure, on its way to becoming a `Status`.
#[derive(Debug)]
struct Refusal(StatusCode, String);

impl Refusal {
    fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self(code, message.into())
    }

    fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    fn api_not_ready() -> Self {
        Self::unavailable("this server's Kubernetes API is not ready yet")
    }
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        Self::unavailable(format!("this server cannot use the Kubernetes API: {}", coracle_watch::describe(error)))
    }
}

impl From<coracle_pki::Error> for Refusal {
    fn from(error: coracle_pki::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl Routes for JoinRoutes {
    fn claims(&self, head: &request::Parts) -> bool {
        let path = head.uri.path();
        path.starts_with(PREFIX) || servers::claims(path) || matches!(path, "/cacerts" | "/ping")
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        Box::pin(async { self.route(request).await.unwrap_or_else(|Refusal(code, message)| status(code, &message)) })
    }
}

impl JoinRoutes {
    async fn route(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        // Before any refusal: some clients lose a reply that comes while they are still sending.
        let body = read(body).await?;
        if servers::claims(head.uri.path()) {
            return self.for_servers(&head, body).await;
        }
        let bundle = |ca: Ca| text(self.issuer.authority(ca).bundle().to_vec());
        let Some(name) = head.uri.path().strip_prefix(PREFIX) else {
            only_reads(&head)?;
            return Ok(if head.uri.path() == "/ping" { text("pong") } else { bundle(Ca::Server) });
        };
        self.authorize(&head, Audience::Agents).await?;
        if let Some(leaf) = NodeLeaf::ALL.into_iter().find(|leaf| name.strip_suffix(".crt") == Some(leaf.stem())) {
            return self.certificate(leaf, &head, body).await.map(text);
        }
        if name == "taints" {
            return Ok(json(&self.taints(&head, &body).await?));
        }
        only_reads(&head)?;
        match name {
            "versions" => Ok(json(&self.servers.versions().await.map_err(Refusal::unavailable)?)),
            "config" => Ok(json(&self.config)),
            "client-ca.crt" => Ok(bundle(Ca::Client)),
            "server-ca.crt" => Ok(bundle(Ca::Server)),
            "apiservers" => Ok(json(&*self.api_servers.borrow())),
            "readyz" if *self.api_ready.borrow() => Ok(text("ok")),
            "readyz" => Err(Refusal::api_not_ready()),
            _ => Err(Refusal::new(StatusCode::NOT_FOUND, "this server has no such route")),
        }
    }
}

async fn read(body: impl hyper::body::Body<Error: Into<coracle_gateway::BoxError>>) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, LARGEST_BODY).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        _ => Err(Refusal::bad_request(format!("send the request's body at once, in at most {LARGEST_BODY} bytes"))),
    }
}

fn only_reads(head: &request::Parts) -> Result<(), Refusal> {
    match head.method {
        Method::GET | Method::HEAD => Ok(()),
        _ => Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes GET")),
    }
}

fn text(content: impl Into<Bytes>) -> Response<Body> {
    reply("text/plain", content)
}

fn json(value: &impl serde::Serialize) -> Response<Body> {
    reply("application/json", serde_json::to_vec(value).unwrap_or_default())
}

fn reply(kind: &'static str, content: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(body::full(content));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_or_endless_body_is_refused() {
        for (bytes, pause, within) in
            [(1, Duration::from_secs(3), BODY_TIMEOUT), (1024, Duration::ZERO, Duration::ZERO)]
        {
            let chunks = futures::stream::repeat(Bytes::from(vec![0; bytes])).then(move |chunk| async move {
                tokio::time::sleep(pause).await;
                Ok::<_, std::convert::Infallible>(Frame::data(chunk))
            });
            let began = tokio::time::Instant::now();
            assert_eq!(read(StreamBody::new(chunks)).await.unwrap_err().0, StatusCode::BAD_REQUEST);
            assert_eq!(began.elapsed().as_secs(), within.as_secs());
        }
    }
}
