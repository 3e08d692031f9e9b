//! Tells containerd a mirror's own name for a repository, by a redirect from a port on loopback.
//!
//! No image and no credential passes through here. It speaks TLS because containerd, given a plain URL together with
//! TLS settings, would also let the mirror fall back to plain HTTP.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_host::fs;
use http::header::LOCATION;
use http::{HeaderValue, Response, StatusCode, Uri};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::rewrite::{Rewrite, rewritten};

/// Any other does as well; a steady one keeps the files unchanged.
const USUAL_PORT: u16 = 10011;
const MOST_CONNECTIONS: usize = 256;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const LARGEST_REQUEST: usize = 16 << 10;

pub struct Redirector {
    listener: std::net::TcpListener,
    address: SocketAddr,
    certificate: PathBuf,
    tls: Arc<ServerConfig>,
    mirrors: Mirrors,
}

/// A request's first segment is a place in this list.
#[derive(Default)]
pub(crate) struct Mirrors(pub Vec<(String, Vec<Rewrite>)>);

impl Redirector {
    pub(crate) fn bind(etc: &Path) -> io::Result<Self> {
        let bind = |port: u16| std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = bind(USUAL_PORT).or_else(|_| bind(0))?;
        listener.set_nonblocking(true)?;
        let certificate = etc.join("rewrite.pem");
        let tls = match fs::read_optional(&certificate)?.and_then(|pem| serving(&pem).ok()) {
            Some(tls) => tls,
            None => {
                // No CA, and valid whatever the clock says.
                let new = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).map_err(io::Error::other)?;
                let pem = new.cert.pem() + &new.signing_key.serialize_pem();
                fs::write_atomic(&certificate, &pem, 0o600)?;
                serving(pem.as_bytes())?
            }
        };
        Ok(Self { address: listener.local_addr()?, listener, certificate, tls, mirrors: Mirrors::default() })
    }

    /// The URL that stands for this mirror.
    pub(crate) fn add(&mut self, mirror: &str, rewrites: &[Rewrite]) -> String {
        self.mirrors.0.push((mirror.to_owned(), rewrites.to_vec()));
        format!("https://{}/{}", self.address, self.mirrors.0.len() - 1)
    }

    pub(crate) fn certificate(&self) -> &Path {
        &self.certificate
    }

    pub async fn serve(self) -> io::Result<Infallible> {
        let (listener, tls) = (TcpListener::from_std(self.listener)?, TlsAcceptor::from(self.tls));
        let (mirrors, room) = (Arc::new(self.mirrors), Arc::new(Semaphore::new(MOST_CONNECTIONS)));
        loop {
            let place = Arc::clone(&room).acquire_owned().await.map_err(io::Error::other)?;
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let answer = answer(stream, tls.clone(), Arc::clone(&mirrors));
            tokio::spawn(async move {
                let _ = tokio::time::timeout(LONGEST_CONNECTION, answer).await;
                drop(place);
            });
        }
    }
}

fn serving(pem: &[u8]) -> io::Result<Arc<ServerConfig>> {
    let certificate = CertificateDer::from_pem_slice(pem).map_err(io::Error::other)?;
    let key = PrivateKeyDer::from_pem_slice(pem).map_err(io::Error::other)?;
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?.with_no_client_auth();
    builder.with_single_cert(vec![certificate], key).map(Arc::new).map_err(io::Error::other)
}

async fn answer(stream: TcpStream, tls: TlsAcceptor, mirrors: Arc<Mirrors>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = TokioIo::new(tls.accept(stream).await.ok()?);
    let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
        let (location, mut response) = (mirrors.location(request.uri()), Response::new(String::new()));
        *response.status_mut() =
            if location.is_some() { StatusCode::TEMPORARY_REDIRECT } else { StatusCode::NOT_FOUND };
        response.headers_mut().extend(location.map(|location| (LOCATION, location)));
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).max_buf_size(LARGEST_REQUEST).serve_connection(stream, service).await.ok()
}

impl Mirrors {
    pub(crate) fn location(&self, asked: &Uri) -> Option<HeaderValue> {
        let (place, path) = asked.path().strip_prefix('/')?.split_once('/')?;
        let (mirror, rules) = self.0.get(place.parse::<usize>().ok()?)?;
        let query = asked.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!("{mirror}/{}{query}", rewritten(rules, path)?).parse().ok()
    }
}
