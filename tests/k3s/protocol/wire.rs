//! HTTP over TLS, one request to a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub const RETRY: Duration = Duration::from_millis(200);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub fn request(method: Method, path: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Request<Full<Bytes>> {
    let start = Request::builder().method(method).uri(path).header("host", "localhost");
    headers
        .iter()
        .fold(start, |so_far, (name, value)| so_far.header(*name, *value))
        .body(Full::new(body.into()))
        .unwrap()
}

pub async fn secure<S: Stream>(stream: S, config: ClientConfig, name: &str) -> TlsStream<S> {
    let connecting = TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into().unwrap(), stream);
    connecting.await.unwrap_or_else(|error| panic!("TLS with {name}: {error}"))
}

pub async fn connect(address: SocketAddr, config: ClientConfig) -> TlsStream<TcpStream> {
    secure(TcpStream::connect(address).await.unwrap(), config, &address.ip().to_string()).await
}

pub async fn send(stream: impl Stream, request: Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await
}

pub async fn call(address: SocketAddr, config: ClientConfig, request: Request<Full<Bytes>>) -> (StatusCode, Bytes) {
    let reply = send(connect(address, config).await, request).await.unwrap();
    (reply.status(), reply.into_body().collect().await.unwrap().to_bytes())
}
