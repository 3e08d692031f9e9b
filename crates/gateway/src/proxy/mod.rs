//! Passes requests to one upstream and streams the answers back. Knows nothing of Kubernetes or of identity.

pub mod dial;
pub mod hop;
mod pool;
mod replay;
mod splice;

use std::error::Error as _;
use std::net::SocketAddr;
use std::time::Duration;

use http::header::HOST;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, request};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use rustls::ClientConfig;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::body::{self, Body, BoxError};
use dial::Dialer;
use pool::Pool;
use replay::Replay;

pub const PING_INTERVAL: Duration = Duration::from_secs(30);
pub const PING_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// After this many tries on shared connections a request gets one of its own, which no other can spoil.
const SHARED_TRIES: usize = 2;
/// How many such requests may await their answer at once.
const LAST_TRIES_AT_ONCE: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The upstream did not act on the request.
    #[error("{0}")]
    NotDelivered(BoxError),
    /// It may have.
    #[error("{0}")]
    NoAnswer(BoxError),
}

/// A caller's wish to switch protocols.
pub struct Upgrade {
    protocol: HeaderValue,
    caller: OnUpgrade,
}

impl Upgrade {
    /// Call this before the hop-by-hop headers are removed.
    pub fn take(head: &mut request::Parts) -> Option<Self> {
        Some(Self { protocol: hop::upgrade(&head.headers)?, caller: head.extensions.remove()? })
    }
}

/// Every connection that one of these opens has the same TLS identity. Requests must come without hop-by-hop headers.
pub struct Upstream {
    dialer: Dialer,
    pool: Pool,
    last_tries: Semaphore,
}

impl Upstream {
    pub fn new(address: SocketAddr, tls: &ClientConfig) -> Self {
        Self {
            dialer: Dialer::new(address, tls),
            pool: Pool::default(),
            last_tries: Semaphore::new(LAST_TRIES_AT_ONCE),
        }
    }

    pub async fn send(&self, head: request::Parts, body: Incoming) -> Result<Response<Body>, Failure> {
        let replay = Replay::new(body);
        let rewind = || replay.rewind().ok_or_else(|| Failure::NotDelivered("it asked for the request again".into()));
        for _ in 0..SHARED_TRIES {
            let slot = connecting(self.pool.slot(&self.dialer)).await?;
            let request = self.request(&head, Version::HTTP_2, rewind()?)?;
            match slot.sender().send_request(request).await {
                Ok(response) => return Ok(answer(response, slot)),
                Err(error) if may_repeat(&head.method, &error) => slot.retire_connection(),
                Err(error) => return Err(Failure::NoAnswer(error.into())),
            }
        }
        let _turn = connecting(async { Ok(self.last_tries.acquire().await?) }).await?;
        let response = Box::pin(self.send_alone(self.request(&head, Version::HTTP_11, rewind()?)?)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(Failure::NoAnswer("it switched protocols unasked".into()));
        }
        Ok(answer(response, ()))
    }

    /// If the upstream agrees, bytes flow both ways until either side closes or `stop` is cancelled.
    pub async fn upgrade(
        &self,
        head: request::Parts,
        body: Incoming,
        upgrade: Upgrade,
        stop: CancellationToken,
    ) -> Result<Response<Body>, Failure> {
        let mut request = self.request(&head, Version::HTTP_11, body::boxed(body))?;
        hop::set_upgrade(request.headers_mut(), upgrade.protocol);
        let mut response = self.send_alone(request).await?;
        // After a refusal the upstream still speaks HTTP, and would take the caller's bytes for our requests.
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer(response, ()));
        }
        let protocol = hop::upgrade(response.headers()).ok_or(Failure::NoAnswer("it named no protocol".into()))?;
        tokio::spawn(stop.run_until_cancelled_owned(splice::splice(upgrade.caller, hyper::upgrade::on(&mut response))));
        let mut response = answer(response, ());
        hop::set_upgrade(response.headers_mut(), protocol);
        Ok(response)
    }

    /// Over an HTTP/1.1 connection that is used for nothing else.
    async fn send_alone(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let handshake = async { Ok(hyper::client::conn::http1::handshake(self.dialer.http1().await?).await?) };
        let (mut sender, connection) = connecting(handshake).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(|error| Failure::NoAnswer(error.into()))
    }

    fn request(&self, head: &request::Parts, version: Version, body: Body) -> Result<Request<Body>, Failure> {
        self.try_request(head, version, body).map_err(|error| Failure::NotDelivered(error.into()))
    }

    /// Keeps the caller's host name, path and query as they are.
    fn try_request(&self, head: &request::Parts, version: Version, body: Body) -> http::Result<Request<Body>> {
        let mut headers = head.headers.clone();
        let host = headers.remove(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let authority = match head.uri.authority().cloned().or(host) {
            Some(authority) if !authority.as_str().contains('@') => authority,
            _ => self.dialer.address.to_string().parse()?,
        };
        let path = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = if version == Version::HTTP_2 {
            Uri::builder().scheme(Scheme::HTTPS).authority(authority).path_and_query(path).build()?
        } else {
            headers.insert(HOST, HeaderValue::from_str(authority.as_str())?);
            Uri::from(path)
        };
        let mut request = Request::builder().method(&head.method).uri(uri).version(version).body(body)?;
        *request.headers_mut() = headers;
        Ok(request)
    }
}

async fn connecting<T>(attempt: impl Future<Output = Result<T, BoxError>>) -> Result<T, Failure> {
    let outcome = tokio::time::timeout(CONNECT_TIMEOUT, attempt).await;
    outcome.unwrap_or_else(|_| Err("connecting timed out".into())).map_err(Failure::NotDelivered)
}

fn answer(response: Response<Incoming>, guard: impl Send + Unpin + 'static) -> Response<Body> {
    let (mut head, body) = response.into_parts();
    hop::remove(&mut head.headers);
    head.version = Version::default();
    Response::from_parts(head, body::holding(body, guard))
}

/// HTTP/2 promises that a refused stream, or one past the last that a GOAWAY names, was not processed.
/// A request that only reads may be repeated also when its connection broke.
fn may_repeat(method: &Method, error: &hyper::Error) -> bool {
    let causes = || std::iter::successors(error.source(), |&cause| cause.source());
    let refused = |error: &h2::Error| {
        error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    };
    error.is_canceled()
        || causes().filter_map(|cause| cause.downcast_ref()).any(refused)
        || (method.is_safe() && causes().any(|cause| cause.is::<std::io::Error>()))
}
