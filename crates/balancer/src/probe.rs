//! Ways to ask a server whether it is well.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

/// A connection to a server that is no longer probed is closed after this long.
const LONGEST_IDLE: Duration = Duration::from_secs(15);
const LARGEST_ANSWER: usize = 1024 * 1024;

type Failure = Box<dyn Error + Send + Sync>;

pub trait Probe: Send + Sync + 'static {
    /// Needs no time limit: the balancer drops a check that takes too long.
    fn check(&self, server: &str) -> BoxFuture<'_, Result<(), String>>;
}

/// A server is healthy if it accepts a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpProbe;

impl Probe for TcpProbe {
    fn check(&self, server: &str) -> BoxFuture<'_, Result<(), String>> {
        let server = server.to_owned();
        Box::pin(async move { TcpStream::connect(server).await.map(drop).map_err(|error| error.to_string()) })
    }
}

/// A server is healthy if it answers a GET with 2xx, 401 or 403: a client's expired certificate is not
/// the server's fault. The connection is kept between checks, and never goes through a proxy.
pub struct HttpsProbe {
    tls: TlsConnector,
    server_name: Option<ServerName<'static>>,
    path: String,
    kept: Mutex<HashMap<String, Connection>>,
}

struct Connection {
    sender: http1::SendRequest<Empty<Bytes>>,
    used: Instant,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl HttpsProbe {
    /// Certificates are checked for `server_name`, or with `None` for each server's own host.
    pub fn new(mut tls: ClientConfig, server_name: impl Into<Option<ServerName<'static>>>, path: &str) -> Self {
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        Self {
            tls: Arc::new(tls).into(),
            server_name: server_name.into(),
            path: path.to_owned(),
            kept: Mutex::default(),
        }
    }

    async fn status(&self, server: &str) -> Result<StatusCode, Failure> {
        let kept = {
            let mut kept = self.kept.lock();
            kept.retain(|_, connection| connection.used.elapsed() < LONGEST_IDLE);
            kept.remove(server)
        };
        // A healthy server may have closed the kept connection.
        if let Some(connection) = kept
            && let Ok(status) = self.get(server, connection).await
        {
            return Ok(status);
        }
        self.get(server, self.connect(server).await?).await
    }

    async fn connect(&self, server: &str) -> Result<Connection, Failure> {
        let host = server.rsplit_once(':').map_or(server, |(host, _)| host).trim_matches(['[', ']']);
        let name = self.server_name.clone().map_or_else(|| ServerName::try_from(host.to_owned()), Ok)?;
        let stream = TcpStream::connect(server).await?;
        stream.set_nodelay(true)?;
        let (sender, driver) = http1::handshake(TokioIo::new(self.tls.connect(name, stream).await?)).await?;
        Ok(Connection { sender, used: Instant::now(), _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    async fn get(&self, server: &str, mut connection: Connection) -> Result<StatusCode, Failure> {
        let request = Request::get(&self.path).header(header::HOST, server).body(Empty::new())?;
        connection.sender.ready().await?;
        let (head, body) = connection.sender.send_request(request).await?.into_parts();
        Limited::new(body, LARGEST_ANSWER).collect().await?;
        connection.used = Instant::now();
        self.kept.lock().insert(server.to_owned(), connection);
        Ok(head.status)
    }
}

impl Probe for HttpsProbe {
    fn check(&self, server: &str) -> BoxFuture<'_, Result<(), String>> {
        let server = server.to_owned();
        Box::pin(async move {
            match self.status(&server).await {
                Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Ok(()),
                Ok(status) if status.is_success() => Ok(()),
                Ok(status) => Err(format!("{} answers {status}", self.path)),
                Err(error) => {
                    Err(error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")))
                }
            }
        })
    }
}
