//! Where the cluster's data is: for kube-apiserver's arguments, and for our own few reads and writes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::Args;
use coracle_pki::{Certificate, Pair};
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub enum Datastore {
    /// Our own store, at a socket in kube-apiserver's working directory.
    Embedded { socket: PathBuf },
    /// `http(s)://HOST:PORT` of each member. Without a CA the system's are trusted.
    Etcd { members: Vec<String>, ca: Option<PathBuf>, identity: Option<Pair> },
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Datastore {
    /// Whether other servers can exist.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Etcd { .. })
    }

    pub(crate) fn add_arguments(&self, args: &mut Args) {
        match self {
            Self::Embedded { socket } => {
                args.set("etcd-servers", format!("unix://{}", socket.file_name().unwrap_or_default().display()));
            }
            Self::Etcd { members, ca, identity } => {
                args.set("etcd-servers", members.join(","));
                if let Some(ca) = ca {
                    args.set("etcd-cafile", ca.display());
                }
                if let Some(identity) = identity {
                    args.set("etcd-certfile", identity.certificate.display())
                        .set("etcd-keyfile", identity.key.display());
                }
            }
        }
    }

    /// Connects at the first request, to the first member that answers, and again after a failure.
    pub(crate) fn channel(&self) -> Channel {
        let datastore = self.clone();
        let connector = tower::service_fn(move |_: Uri| {
            let datastore = datastore.clone();
            async move { datastore.connect().await.map(TokioIo::new) }
        });
        Endpoint::from_static("http://datastore").timeout(REQUEST_TIMEOUT).connect_with_connector_lazy(connector)
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Embedded { socket } => {
                let stream = coracle_host::socket::connect(socket)?;
                stream.set_nonblocking(true)?;
                Ok(Box::new(UnixStream::from_std(stream)?))
            }
            Self::Etcd { members, ca, identity } => {
                let mut failures = Vec::new();
                for member in members {
                    match tokio::time::timeout(CONNECT_TIMEOUT, connect_member(member, ca, identity)).await {
                        Ok(Ok(stream)) => return Ok(stream),
                        Ok(Err(error)) => failures.push(format!("{member}: {error}")),
                        Err(_) => failures.push(format!("{member}: no answer")),
                    }
                }
                Err(io::Error::other(failures.join("; ")))
            }
        }
    }
}

async fn connect_member(member: &str, ca: &Option<PathBuf>, identity: &Option<Pair>) -> io::Result<Box<dyn Stream>> {
    let uri: Uri = member.parse().map_err(io::Error::other)?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let tcp = TcpStream::connect((host.as_str(), uri.port_u16().unwrap_or(2379))).await?;
    tcp.set_nodelay(true)?;
    if uri.scheme_str() != Some("https") {
        return Ok(Box::new(tcp));
    }
    let roots = ca.as_deref().map_or_else(|| Ok(system_roots()), coracle_host::fs::read)?;
    let mut tls = coracle_pki::tls::client(&roots, identity.clone()).map_err(io::Error::other)?;
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let name = ServerName::try_from(host).map_err(io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, tcp).await?))
}

fn system_roots() -> Vec<u8> {
    let roots =
        rustls_native_certs::load_native_certs().certs.into_iter().filter_map(|der| Certificate::from_der(der).ok());
    roots.flat_map(|root| root.pem().into_bytes()).collect()
}
