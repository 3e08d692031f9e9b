//! Reads kubelets.
//!
//! A kubelet must prove its node's name, since a node chooses its own addresses. It is shown a client certificate, so
//! it learns nothing that it could use itself.

pub(crate) mod exposition;
mod summary;

use std::net::SocketAddr;
use std::sync::Arc;

use coracle_pki::Subject;
use coracle_pki::server::{Ca, Issuer};
use coracle_tunnel::Dial;
use coracle_watch::describe_chain;
use futures::future::BoxFuture;
use http::Request;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use crate::READER;
use crate::certificate::Minted;
use crate::figures::{Rates, Samples, Series};

/// 110 pods come to about a tenth of this.
const LARGEST_ANSWER: usize = 4 << 20;

pub(crate) trait Connect: Send + Sync {
    fn connect<'a>(&'a self, node: &'a str, address: SocketAddr) -> BoxFuture<'a, Result<Kubelet, String>>;
}

pub(crate) struct Kubelets {
    dialer: Arc<dyn Dial>,
    tls: TlsConnector,
}

impl Kubelets {
    pub(crate) fn new(issuer: &Arc<Issuer>, dialer: Arc<dyn Dial>) -> Result<Self, coracle_pki::Error> {
        let mut tls = coracle_pki::tls::client(issuer.authority(Ca::Server).bundle(), None)?;
        tls.client_auth_cert_resolver = Minted::new(issuer.clone(), Ca::Client, Subject::client(READER, None));
        Ok(Self { dialer, tls: Arc::new(tls).into() })
    }
}

impl Connect for Kubelets {
    fn connect<'a>(&'a self, node: &'a str, address: SocketAddr) -> BoxFuture<'a, Result<Kubelet, String>> {
        Box::pin(async move {
            let name = ServerName::try_from(node.to_owned()).or(Err("no certificate can hold its name"))?;
            let stream = self.dialer.dial(&address.ip().to_string(), address.port()).await.map_err(cause)?;
            Kubelet::over(Box::new(self.tls.connect(name, stream).await.map_err(cause)?)).await
        })
    }
}

/// One connection, which ends when this is dropped.
pub(crate) struct Kubelet {
    requests: SendRequest<Empty<Bytes>>,
    driver: tokio::task::JoinHandle<hyper::Result<()>>,
}

impl Kubelet {
    pub(crate) async fn over(stream: Box<dyn coracle_tunnel::Stream>) -> Result<Self, String> {
        let (requests, connection) = handshake(TokioIo::new(stream)).await.map_err(cause)?;
        Ok(Self { requests, driver: tokio::spawn(connection) })
    }

    pub(crate) async fn samples(&mut self) -> Result<Samples, String> {
        exposition::parse(&self.get("/metrics/resource").await?, jiff::Timestamp::now().as_millisecond())
    }

    /// `wanted` is in order.
    pub(crate) async fn rates(&mut self, wanted: &[Series]) -> Result<Rates, String> {
        summary::parse(&self.get("/stats/summary?only_cpu_and_memory=true").await?, wanted)
    }

    async fn get(&mut self, path: &str) -> Result<String, String> {
        let request = Request::get(path).header("host", "kubelet").body(Empty::new()).map_err(cause)?;
        self.requests.ready().await.map_err(cause)?;
        let response = self.requests.send_request(request).await.map_err(cause)?;
        if !response.status().is_success() {
            return Err(format!("it answers {}", response.status()));
        }
        let body =
            Limited::new(response.into_body(), LARGEST_ANSWER).collect().await.map_err(|error| match error
                .is::<LengthLimitError>(
            ) {
                true => format!("its answer is larger than {} MiB", LARGEST_ANSWER >> 20),
                false => describe_chain(&*error),
            })?;
        String::from_utf8(body.to_bytes().into()).or(Err("its answer is not text".to_owned()))
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

fn cause(error: impl std::error::Error + 'static) -> String {
    describe_chain(&error)
}
