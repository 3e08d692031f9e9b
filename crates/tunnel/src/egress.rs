//! The socket through which kube-apiserver reaches kubelets, pods and Services, by HTTP CONNECT.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixListener};
use tokio_util::sync::CancellationToken;

use crate::splice::splice;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub trait Dial: Send + Sync + 'static {
    /// `host` is a name or an address without brackets. An error's text reaches the user.
    fn dial<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;
}

/// Dials from this machine.
pub struct Direct;

impl Dial for Direct {
    fn dial<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }
}

#[derive(Clone)]
pub struct Egress {
    dialer: Arc<dyn Dial>,
    open: Arc<Mutex<CancellationToken>>,
}

impl Egress {
    pub fn new(dialer: Arc<dyn Dial>) -> Self {
        Self { dialer, open: Arc::default() }
    }

    /// Ends every open connection, which makes kube-apiserver dial again with its current certificate.
    pub fn close_connections(&self) {
        std::mem::take(&mut *self.open.lock()).cancel();
    }

    pub async fn serve(self, listener: UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Descriptors have run out; some will come free.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let egress = self.clone();
            let service = hyper::service::service_fn(move |request| egress.clone().connect(request));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades(),
            );
        }
    }

    async fn connect(self, request: Request<Incoming>) -> Result<Response<Empty<Bytes>>, Infallible> {
        // The Host header always says 127.0.0.1; only the request line has the target.
        let (&Method::CONNECT, Some(host), Some(port)) =
            (request.method(), request.uri().host(), request.uri().port_u16())
        else {
            return Ok(refusal(StatusCode::BAD_REQUEST, "only CONNECT HOST:PORT is served"));
        };
        let dialled = tokio::time::timeout(DIAL_TIMEOUT, self.dialer.dial(host.trim_matches(['[', ']']), port)).await;
        let far = match dialled.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(far) => far,
            Err(error) => return Ok(refusal(StatusCode::BAD_GATEWAY, &error.to_string())),
        };
        let open = self.open.lock().clone();
        tokio::spawn(open.run_until_cancelled_owned(async move {
            if let Ok(near) = hyper::upgrade::on(request).await {
                splice(TokioIo::new(near), far).await;
            }
        }));
        Ok(Response::new(Empty::new()))
    }
}

/// kube-apiserver shows the status line and nothing else, so the cause goes there.
fn refusal(status: StatusCode, cause: &str) -> Response<Empty<Bytes>> {
    let mut response = Response::new(Empty::new());
    *response.status_mut() = status;
    if let Ok(phrase) = ReasonPhrase::try_from(cause.replace(char::is_control, " ")) {
        response.extensions_mut().insert(phrase);
    }
    response
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
    use tokio::net::{TcpListener, UnixStream};

    use super::*;

    #[tokio::test]
    async fn bytes_pass_until_connections_are_closed_and_a_refusal_says_why() {
        let dir = tempfile::tempdir().unwrap();
        let (socket, egress) = (dir.path().join("egress"), Egress::new(Arc::new(Direct)));
        tokio::spawn(egress.clone().serve(UnixListener::bind(&socket).unwrap()));
        let target = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let request = format!("CONNECT {} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", target.local_addr().unwrap());
        let connect = async || {
            let (mut stream, mut head) = (BufReader::new(UnixStream::connect(&socket).await.unwrap()), String::new());
            stream.write_all(request.as_bytes()).await.unwrap();
            while !head.ends_with("\r\n\r\n") {
                assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
            }
            (stream, head)
        };

        let (mut near, head) = connect().await;
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        let (mut far, _) = target.accept().await.unwrap();
        near.write_u8(7).await.unwrap();
        assert_eq!(far.read_u8().await.unwrap(), 7);
        egress.close_connections();
        assert!(near.read_u8().await.is_err());

        drop(target);
        assert!(connect().await.1.starts_with("HTTP/1.1 502 Connection refused"));
    }
}
