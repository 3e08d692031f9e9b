//! Passes requests to one upstream and streams the answers back. Knows nothing of Kubernetes or of identity.

mod brief;
pub mod dial;
mod gather;
pub mod hop;
mod pool;
mod replay;
mod sever;
mod spares;
mod splice;
mod tcp;

use std::error::Error as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::header::{CONNECTION, HOST};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, request};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use rustls::ClientConfig;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::body::{self, Body, BoxError};
pub use dial::{Dial, Io};
use pool::{Lane, Pool};
pub use replay::Replay;
pub(crate) use sever::Severable;
pub use tcp::TcpDial;

pub const PING_INTERVAL: Duration = Duration::from_secs(30);
pub const PING_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// After this many tries on shared connections a request gets one of its own, which no other can spoil.
const SHARED_TRIES: usize = 2;
/// How many such requests may await their answer at once.
const LAST_TRIES_AT_ONCE: usize = 64;
const CUT: &str = "the connection to it was given up";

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
#[derive(Clone)]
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

#[derive(Clone, Debug)]
pub struct Options {
    /// What HTTP/2 requests name as theirs.
    pub scheme: Scheme,
    /// Sent in place of the caller's host name.
    pub authority: Option<Authority>,
    /// Whether HTTP/2 pings watch over a connection. One inside a tunnel needs none: the tunnel has its own.
    pub pings: bool,
    /// A connection that carries nothing is closed within this time. Otherwise that is left to an HTTP/2 upstream.
    pub idle: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self { scheme: Scheme::HTTPS, authority: None, pings: true, idle: None }
    }
}

/// Every connection that one of these opens has the same TLS identity. Requests must come without hop-by-hop headers.
pub struct Upstream {
    dialer: Arc<dyn Dial>,
    options: Options,
    /// The host name of a request that has none.
    name: String,
    pool: ArcSwap<Pool>,
    closed: CancellationToken,
    last_tries: Semaphore,
}

impl Upstream {
    /// Over TLS, to a server that proves its address.
    pub fn new(address: SocketAddr, tls: &ClientConfig) -> Self {
        let dialer = TcpDial::new([address]).with_tls(tls, address.ip().into());
        Self { name: address.to_string(), ..Self::with(Arc::new(dialer), Options::default()) }
    }

    pub fn with(dialer: Arc<dyn Dial>, options: Options) -> Self {
        let closed = CancellationToken::new();
        let pool = ArcSwap::from_pointee(Pool::new(closed.child_token()));
        let last_tries = Semaphore::new(LAST_TRIES_AT_ONCE);
        Self { dialer, options, name: "localhost".to_owned(), pool, closed, last_tries }
    }

    /// Fails every request, stream and upgrade that is under way. Later requests connect anew.
    pub fn interrupt(&self) {
        self.pool.swap(Arc::new(Pool::new(self.closed.child_token()))).cut.cancel();
    }

    /// Like [`Self::interrupt`], and later requests fail too.
    pub fn close(&self) {
        self.closed.cancel();
        self.interrupt();
    }

    /// Switches protocols if `head.extensions` holds an [`Upgrade`], and otherwise sends.
    pub async fn forward(&self, mut head: request::Parts, body: Body) -> Result<Response<Body>, Failure> {
        match head.extensions.remove() {
            Some(upgrade) => Box::pin(self.upgrade(head, body, upgrade, self.closed.clone())).await,
            None => self.send(head, body).await,
        }
    }

    pub async fn send(&self, head: request::Parts, body: Body) -> Result<Response<Body>, Failure> {
        let (pool, replay) = (self.pool.load_full(), Replay::new(body));
        let rewind = || replay.rewind().ok_or_else(|| Failure::NotDelivered("it asked for the request again".into()));
        for _ in 0..SHARED_TRIES {
            let error = match connecting(pool.lane(&*self.dialer, &self.options)).await? {
                Lane::Shared(slot) => {
                    let request = self.request(&head, Version::HTTP_2, rewind()?)?;
                    match slot.sender().send_request(request).await {
                        Ok(response) => return Ok(answer(response, slot)),
                        Err(error) => {
                            if may_repeat(&head.method, &error) {
                                slot.retire_connection();
                            }
                            error
                        }
                    }
                }
                Lane::Whole(mut sender) => {
                    let request = self.request(&head, Version::HTTP_11, rewind()?)?;
                    match sender.send_request(request).await {
                        Ok(response) => {
                            pool.spares.keep(sender, self.options.idle);
                            return unswitched(response, ());
                        }
                        Err(error) => error,
                    }
                }
            };
            if pool.cut.is_cancelled() || !may_repeat(&head.method, &error) {
                return Err(no_answer(&pool, error));
            }
        }
        let _turn = connecting(async { Ok(self.last_tries.acquire().await?) }).await?;
        let mut request = self.request(&head, Version::HTTP_11, rewind()?)?;
        // To keep a connection, Go's server reads the body before it sends even a 401. Slow ones would hold every turn.
        request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        unswitched(Box::pin(self.send_alone(&pool, request)).await?, ())
    }

    /// If the upstream agrees, bytes flow both ways until either side closes or `stop` is cancelled.
    pub async fn upgrade(
        &self,
        head: request::Parts,
        body: Body,
        upgrade: Upgrade,
        stop: CancellationToken,
    ) -> Result<Response<Body>, Failure> {
        let pool = self.pool.load_full();
        let mut request = self.request(&head, Version::HTTP_11, body)?;
        hop::set_upgrade(request.headers_mut(), upgrade.protocol);
        let mut response = self.send_alone(&pool, request).await?;
        // After a refusal the upstream still speaks HTTP, and would take the caller's bytes for our requests.
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer(response, ()));
        }
        let protocol = hop::upgrade(response.headers()).ok_or(Failure::NoAnswer("it named no protocol".into()))?;
        let splice = splice::splice(upgrade.caller, hyper::upgrade::on(&mut response));
        tokio::spawn(stop.run_until_cancelled_owned(pool.cut.clone().run_until_cancelled_owned(splice)));
        let mut response = answer(response, ());
        hop::set_upgrade(response.headers_mut(), protocol);
        Ok(response)
    }

    /// Over an HTTP/1.1 connection that is used for nothing else.
    async fn send_alone(&self, pool: &Pool, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let mut sender = connecting(pool.fresh(&*self.dialer)).await?;
        sender.send_request(request).await.map_err(|error| no_answer(pool, error))
    }

    fn request(&self, head: &request::Parts, version: Version, body: Body) -> Result<Request<Body>, Failure> {
        self.try_request(head, version, body).map_err(|error| Failure::NotDelivered(error.into()))
    }

    /// Keeps the caller's path and query as they are.
    fn try_request(&self, head: &request::Parts, version: Version, body: Body) -> http::Result<Request<Body>> {
        let mut headers = head.headers.clone();
        let host = headers.remove(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let authority = match self.options.authority.as_ref().or(head.uri.authority()).cloned().or(host) {
            Some(authority) if !authority.as_str().contains('@') => authority,
            _ => self.name.parse()?,
        };
        let path = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = if version == Version::HTTP_2 {
            Uri::builder().scheme(self.options.scheme.clone()).authority(authority).path_and_query(path).build()?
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

fn no_answer(pool: &Pool, error: hyper::Error) -> Failure {
    Failure::NoAnswer(if pool.cut.is_cancelled() { CUT.into() } else { error.into() })
}

fn unswitched(response: Response<Incoming>, guard: impl Send + Unpin + 'static) -> Result<Response<Body>, Failure> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Err(Failure::NoAnswer("it switched protocols unasked".into()));
    }
    Ok(answer(response, guard))
}

fn answer(response: Response<Incoming>, guard: impl Send + Unpin + 'static) -> Response<Body> {
    let (mut head, body) = response.into_parts();
    hop::remove(&mut head.headers);
    head.version = Version::default();
    Response::from_parts(head, body::holding(gather::Gathered::new(body), guard))
}

/// HTTP/2 promises that a refused stream, or one past the last that a GOAWAY names, was not processed.
/// A request that only reads may be repeated also when its connection broke.
fn may_repeat(method: &Method, error: &hyper::Error) -> bool {
    let causes = || std::iter::successors(error.source(), |&cause| cause.source());
    let refused = |error: &h2::Error| {
        error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    };
    let broke = || error.is_incomplete_message() || causes().any(|cause| cause.is::<std::io::Error>());
    error.is_canceled()
        || causes().filter_map(|cause| cause.downcast_ref()).any(refused)
        || (method.is_safe() && broke())
}
