//! Reaching an etcd cluster, for Coracle's own few requests.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_pki::{Certificate, Pair};
use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use crate::watch_client::WatchClient;
use crate::{WatchCreateRequest, WatchRequest, watch_request};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// etcd hangs up on a client that pings more often than every 5 s.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// A member that is cut off from its peers keeps a watch open and silent, so none is trusted for longer.
const LONGEST_WATCH: Duration = Duration::from_secs(60);

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Debug)]
pub struct Access {
    /// `http(s)://HOST:PORT` of each member.
    pub members: Vec<String>,
    /// Without one the system's are trusted.
    pub ca: Option<PathBuf>,
    pub identity: Option<Pair>,
}

impl Access {
    /// Connects at the first request, to the member that answers first, and again after a failure.
    pub fn channel(&self) -> Channel {
        let access = self.clone();
        lazy_channel(move || {
            let access = access.clone();
            async move { access.connect().await }
        })
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        let mut attempts = FuturesUnordered::new();
        for member in &self.members {
            attempts.push(async move { (member, timeout(CONNECT_TIMEOUT, self.connect_member(member)).await) });
        }
        let mut failures = Vec::new();
        while let Some((member, outcome)) = attempts.next().await {
            match outcome {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => failures.push(format!("{member}: {error}")),
                Err(_) => failures.push(format!("{member}: no answer")),
            }
        }
        failures.sort();
        Err(io::Error::other(failures.join("; ")))
    }

    async fn connect_member(&self, member: &str) -> io::Result<Box<dyn Stream>> {
        let uri: Uri = member.parse().map_err(io::Error::other)?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let tcp = TcpStream::connect((host.as_str(), uri.port_u16().unwrap_or(2379))).await?;
        tcp.set_nodelay(true)?;
        if uri.scheme_str() != Some("https") {
            return Ok(Box::new(tcp));
        }
        let roots = self.ca.as_deref().map_or_else(|| Ok(system_roots()), coracle_host::fs::read)?;
        let mut tls = coracle_pki::tls::client(&roots, self.identity.clone()).map_err(io::Error::other)?;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        Ok(Box::new(tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, tcp).await?))
    }
}

/// For a datastore behind a unix socket.
pub fn socket_channel(socket: PathBuf) -> Channel {
    lazy_channel(move || {
        let connect = || -> io::Result<Box<dyn Stream>> {
            let stream = coracle_host::socket::connect(&socket)?;
            stream.set_nonblocking(true)?;
            Ok(Box::new(UnixStream::from_std(stream)?))
        };
        std::future::ready(connect())
    })
}

fn lazy_channel<Connecting>(connect: impl Fn() -> Connecting + Send + 'static) -> Channel
where
    Connecting: Future<Output = io::Result<Box<dyn Stream>>> + Send + 'static,
{
    let connector = tower::service_fn(move |_: Uri| {
        let connecting = connect();
        async move { connecting.await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://datastore")
        .timeout(REQUEST_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_with_connector_lazy(connector)
}

fn system_roots() -> Vec<u8> {
    let roots =
        rustls_native_certs::load_native_certs().certs.into_iter().filter_map(|der| Certificate::from_der(der).ok());
    roots.flat_map(|root| root.pem().into_bytes()).collect()
}

/// Returns when the keys may have changed since `revision`, so that the caller reads them again.
pub async fn changed(channel: Channel, key: &str, range_end: &str, revision: i64) {
    let create = WatchCreateRequest {
        key: key.to_owned().into(),
        range_end: range_end.to_owned().into(),
        start_revision: revision + 1,
        ..Default::default()
    };
    let request = WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(create)) };
    let first_event = async {
        // Requests that never ended would keep the watch open at both ends after its replies were dropped.
        let (_wanted, unwanted) = futures::channel::oneshot::channel::<()>();
        let requests = stream::iter([request]).chain(stream::pending()).take_until(unwanted);
        let mut replies = WatchClient::new(channel).watch(requests).await.ok()?.into_inner();
        loop {
            if !replies.message().await.ok()?.filter(|reply| !reply.canceled)?.events.is_empty() {
                return Some(());
            }
        }
    };
    if timeout(LONGEST_WATCH, first_event).await == Ok(None) {
        // Reads may work where watches do not, and the caller must not spin.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The datastore's own words, or the cause at the bottom of a failed connection.
pub fn describe(status: tonic::Status) -> String {
    let causes = std::iter::successors(status.source(), |&error| error.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}
