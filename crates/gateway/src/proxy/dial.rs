//! Opens TLS connections to one upstream.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub type Stream = TokioIo<TlsStream<TcpStream>>;

pub struct Dialer {
    pub address: SocketAddr,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Dialer {
    pub fn new(address: SocketAddr, tls: &ClientConfig) -> Self {
        let offering = |protocol: &[u8]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = vec![protocol.to_vec()];
            TlsConnector::from(Arc::new(tls))
        };
        Self { address, http1: offering(b"http/1.1"), http2: offering(b"h2") }
    }

    pub async fn http1(&self) -> io::Result<Stream> {
        self.connect(&self.http1).await
    }

    pub async fn http2(&self) -> io::Result<Stream> {
        self.connect(&self.http2).await
    }

    async fn connect(&self, tls: &TlsConnector) -> io::Result<Stream> {
        let tcp = TcpStream::connect(self.address).await?;
        tune(&tcp)?;
        Ok(TokioIo::new(tls.connect(self.address.ip().into(), tcp).await?))
    }
}

/// Small writes leave at once, and a peer that has vanished is noticed within a minute of silence.
pub fn tune(tcp: &TcpStream) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
    SockRef::from(tcp).set_tcp_keepalive(&probes)
}
