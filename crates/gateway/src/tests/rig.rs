//! A gateway on loopback, a stand-in for kube-apiserver behind it, and callers.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, request};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;

use super::forge::{self, Draft, Issued};
use crate::{Body, Caller, Config, Credentials, Gateway, Limits, Pem, Policy, Routes, body, tls};

/// The stand-in's limit for one connection.
pub const UPSTREAM_STREAMS: u32 = 20;

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("timed out")
}

/// The extension that names 127.0.0.1.
pub fn loopback() -> Vec<u8> {
    forge::extension(17, &forge::der(0x30, &forge::der(0x87, &[127, 0, 0, 1])))
}

pub struct Pki {
    pub server_ca: Issued,
    pub serving: Issued,
    pub client_ca: Issued,
    pub proxy_ca: Issued,
    pub proxy: Issued,
}

impl Pki {
    pub fn new() -> Self {
        let [server_ca, client_ca, proxy_ca] = ["server", "client", "proxy"].map(|name| Draft::ca(name).self_signed());
        let serving = Draft::user("server", &["api"]).only(&[loopback()]).signed_by(&server_ca);
        let proxy = Draft::user(crate::FRONT_PROXY_NAME, &[]).signed_by(&proxy_ca);
        Self { server_ca, serving, client_ca, proxy_ca, proxy }
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        Arc::new(self.with_serving_pair(&self.serving.pem(), &self.serving.key.serialize_pem()).unwrap())
    }

    pub fn with_serving_pair(&self, chain: &str, key: &str) -> Result<Credentials, crate::CredentialsError> {
        Credentials::from_pem(Pem {
            serving_chain: chain.as_bytes(),
            serving_key: key.as_bytes(),
            client_cas: self.client_ca.pem().as_bytes(),
            front_proxy_chain: self.proxy.pem().as_bytes(),
            front_proxy_key: self.proxy.key.serialize_pem().as_bytes(),
            upstream_roots: self.server_ca.pem().as_bytes(),
        })
    }
}

pub struct Rig {
    pub pki: Pki,
    pub address: SocketAddr,
    pub credentials: watch::Sender<Arc<Credentials>>,
    pub ready: watch::Sender<bool>,
    pub revoked: watch::Sender<Arc<coracle_pki::revocation::Revocations>>,
    pub shutdown: CancellationToken,
    pub serving: JoinHandle<()>,
}

impl Rig {
    pub async fn start() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut Config)) -> Self {
        let pki = Pki::new();
        let upstream = stand_in(&pki).await;
        Self::before(pki, upstream, adjust).await
    }

    pub async fn before(pki: Pki, upstream: SocketAddr, adjust: impl FnOnce(&mut Config)) -> Self {
        let (credentials, ready) = (watch::Sender::new(pki.credentials()), watch::Sender::new(true));
        let long = Duration::from_secs(600);
        let mut config = Config {
            policy: Policy::default(),
            credentials: credentials.subscribe(),
            upstream: Some(upstream),
            ready: ready.subscribe(),
            limits: Limits {
                handshake_timeout: long,
                header_timeout: long,
                body_timeout: long,
                hold_time: long,
                ..Limits::default()
            },
        };
        adjust(&mut config);
        let (listener, address) = listen().await;
        let shutdown = CancellationToken::new();
        let stop = shutdown.clone();
        let aggregated = crate::Aggregated {
            host: "aggregated.test",
            certificate: Arc::new(SingleCertAndKey::from(pki.credentials().front_proxy.clone())),
            proxy_cas: vec![pki.proxy_ca.chain[0].clone().into()],
            proxy_name: crate::FRONT_PROXY_NAME.into(),
            routes: Arc::new(NamedUser),
        };
        let revoked = watch::Sender::default();
        let gateway = Gateway::with_revocations(config, Some(aggregated), Some(revoked.subscribe()));
        let serving = tokio::spawn(async move { gateway.serve(listener, vec![Arc::new(Local)], stop).await });
        Self { pki, address, credentials, ready, revoked, shutdown, serving }
    }

    pub fn user(&self, name: &str, groups: &[&str]) -> Issued {
        Draft::user(name, groups).signed_by(&self.pki.client_ca)
    }

    pub async fn handshake(
        &self,
        who: Option<&Issued>,
        alpn: &str,
        version: &'static rustls::SupportedProtocolVersion,
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let builder = rustls::ClientConfig::builder_with_provider(tls::PROVIDER.clone())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(self.pki.credentials().upstream_roots.clone());
        let mut config = match who {
            None => builder.with_no_client_auth(),
            Some(who) => {
                let key = PrivateKeyDer::Pkcs8(who.key.serialize_der().into());
                let key = tls::PROVIDER.key_provider.load_private_key(key).unwrap();
                let pair = CertifiedKey::new(who.chain.iter().map(|der| der.clone().into()).collect(), key);
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)))
            }
        };
        config.alpn_protocols = vec![alpn.into()];
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect(self.address.ip().into(), tcp).await
    }

    pub async fn raw(&self, who: Option<&Issued>, alpn: &str) -> TlsStream<TcpStream> {
        self.handshake(who, alpn, &rustls::version::TLS13).await.unwrap()
    }

    pub async fn http2(&self, who: Option<&Issued>) -> Client {
        Client::http2(self.raw(who, "h2").await).await
    }

    pub async fn http1(&self, who: Option<&Issued>) -> Client {
        let (sender, connection) = http1::handshake(TokioIo::new(self.raw(who, "http/1.1").await)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        Client::Http1(sender)
    }
}

pub enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    pub async fn http2(tls: TlsStream<TcpStream>) -> Self {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(64 << 10).initial_connection_window_size(1 << 30);
        builder.max_header_list_size(1 << 20);
        let (sender, connection) = builder.handshake(TokioIo::new(tls)).await.unwrap();
        tokio::spawn(connection);
        Self::Http2(sender)
    }

    pub async fn send(&mut self, head: request::Builder, body: Body) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => {
                soon(sender.ready()).await?;
                soon(sender.send_request(head.header("host", "api.test").body(body).unwrap())).await
            }
            Self::Http2(sender) => {
                let uri = format!("https://api.test{}", head.uri_ref().unwrap());
                soon(sender.send_request(head.uri(uri).body(body).unwrap())).await
            }
        }
    }

    pub async fn get(&mut self, path: &str, headers: &[(&str, &str)]) -> Response<Incoming> {
        let head = headers.iter().fold(Request::get(path), |head, (name, value)| head.header(*name, *value));
        self.send(head, body::empty()).await.unwrap()
    }

    /// The request as the stand-in saw it.
    pub async fn seen(&mut self, headers: &[(&str, &str)]) -> Value {
        let response = self.get("/", headers).await;
        assert_eq!(response.status(), 200);
        json_of(response).await
    }
}

pub async fn json_of(response: Response<Incoming>) -> Value {
    serde_json::from_slice(&soon(response.into_body().collect()).await.unwrap().to_bytes()).unwrap()
}

pub async fn next_chunk(response: &mut Response<Incoming>) -> Bytes {
    soon(response.frame()).await.unwrap().unwrap().into_data().unwrap()
}

/// A body that sends what it is fed, and ends when the sender is dropped.
pub fn fed() -> (futures::channel::mpsc::UnboundedSender<&'static str>, Body) {
    use futures::StreamExt;
    let (sender, chunks) = futures::channel::mpsc::unbounded::<&'static str>();
    (sender, body::boxed(StreamBody::new(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk.into()))))))
}

pub async fn assert_closes(mut stream: impl AsyncRead + Unpin) {
    // With or without an error, the read ends.
    let _ = soon(stream.read_to_end(&mut Vec::new())).await;
}

pub async fn assert_echoes(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    stream.write_all(b"hello").await.unwrap();
    stream.flush().await.unwrap();
    let mut echo = [0; 5];
    soon(stream.read_exact(&mut echo)).await.unwrap();
    assert_eq!(&echo, b"hello");
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub fn acceptor(pki: &Pki) -> TlsAcceptor {
    Arc::new(tls::server(&Policy::default(), &pki.credentials(), None)).into()
}

async fn stand_in(pki: &Pki) -> SocketAddr {
    let (listener, address) = listen().await;
    let acceptor = acceptor(pki);
    tokio::spawn(async move {
        for number in 0.. {
            let tcp = listener.accept().await.unwrap().0;
            tcp.set_nodelay(true).unwrap();
            // The gateway stops dialling for a caller whom it evicts.
            if let Ok(tls) = acceptor.accept(tcp).await {
                tokio::spawn(serve_stand_in(tls, number));
            }
        }
    });
    address
}

pub async fn serve_stand_in(tls: tokio_rustls::server::TlsStream<TcpStream>, number: usize) {
    let certificate = tls.get_ref().1.peer_certificates().map(|chain| hex::encode(&chain[0]));
    let service = service_fn(move |request| {
        let link = json!({"number": number, "certificate": certificate});
        async move { Ok::<_, Infallible>(respond(request, link).await) }
    });
    let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(UPSTREAM_STREAMS);
    let _ = builder.serve_connection_with_upgrades(TokioIo::new(tls), service).await;
}

async fn respond(request: Request<Incoming>, link: Value) -> Response<Body> {
    match request.uri().path() {
        "/echo" => Response::new(body::boxed(request.into_body())),
        "/upgrade" => switch_to_echo(request),
        "/denied" => {
            // As Go's server does, to keep the connection.
            let closes = request.headers().get("connection").is_some_and(|value| value == "close");
            if request.version() == http::Version::HTTP_11 && !closes {
                let _ = request.into_body().collect().await;
            }
            crate::status(StatusCode::UNAUTHORIZED, "no")
        }
        "/api/warnings" => {
            let head = (0..500).fold(Response::builder(), |head, number| head.header("warning", number));
            head.body(body::empty()).unwrap()
        }
        "/endless" => {
            let chunk = Bytes::from(vec![0; 16 << 10]);
            let chunks = futures::stream::repeat_with(move || Ok::<_, Infallible>(Frame::data(chunk.clone())));
            Response::new(body::boxed(StreamBody::new(chunks)))
        }
        _ => {
            let (head, content) = request.into_parts();
            let mut headers = std::collections::BTreeMap::<_, Vec<_>>::new();
            for (name, value) in &head.headers {
                headers.entry(name.as_str()).or_default().push(String::from_utf8_lossy(value.as_bytes()));
            }
            let content = content.collect().await.map(|content| content.to_bytes()).unwrap_or_default();
            let seen = json!({
                "link": link,
                "target": head.uri.path_and_query().unwrap().as_str(),
                "host": head.uri.host(),
                "headers": headers,
                "body": String::from_utf8_lossy(&content),
            });
            Response::new(body::full(seen.to_string()))
        }
    }
}

fn switch_to_echo(mut request: Request<Incoming>) -> Response<Body> {
    let mut response = Response::builder().status(101).header("connection", "Upgrade");
    for name in ["upgrade", "x-remote-user"] {
        if let Some(value) = request.headers().get(name) {
            response = response.header(name, value);
        }
    }
    let upgraded = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await.unwrap()));
        let _ = tokio::io::copy(&mut from, &mut to).await;
        let _ = to.shutdown().await;
    });
    response.body(body::empty()).unwrap()
}

struct NamedUser;

impl Routes for NamedUser {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path() == "/aggregated"
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let seen = json!({"named": request.headers()["x-remote-user"].to_str().unwrap()});
        Box::pin(async move { Response::new(body::full(seen.to_string())) })
    }
}

struct Local;

impl Routes for Local {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path().starts_with("/local")
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        Box::pin(async move {
            if request.uri().path() == "/local/upgrade" {
                return switch_to_echo(request);
            }
            if request.uri().path() == "/local/read" {
                let _ = request.into_body().collect().await;
                return Response::new(body::empty());
            }
            let caller = request.extensions().get::<Caller>().unwrap();
            let seen = json!({
                "address": caller.address.ip(),
                "identity": caller.identity.as_ref().map(|identity| json!([identity.user, identity.groups])),
                "headers": request.headers().keys().map(|name| name.as_str()).collect::<Vec<_>>(),
            });
            Response::new(body::full(seen.to_string()))
        })
    }
}
