//! Connections to endpoints.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use coracle_gateway::proxy::{Dial, Io, dial};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::Version;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::tls;
use crate::limits;
use crate::table::Protocol;

/// Where one large cloud has its metadata service for IPv6, outside the link-local range.
const METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
/// Requests that queued behind a connection which timed out share its fate.
const SHARED_FATE: Duration = Duration::from_millis(100);

/// Whether the address leads to the node's own private services or to its cloud's, and never to a pod.
pub fn is_forbidden_target(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            v4.is_loopback() || v4.is_link_local() || v4.octets()[0] == 0 || v4.is_multicast() || v4.is_broadcast()
        }
        // `to_ipv4` holds for all of ::/96, and so for :: and ::1.
        IpAddr::V6(v6) => v6.to_ipv4().is_some() || v6.is_unicast_link_local() || v6.is_multicast() || v6 == METADATA,
    }
}

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let tcp = timeout(limits::CONNECT, TcpStream::connect(address)).await??;
    dial::tune(&tcp)?;
    Ok(tcp)
}

pub struct Dialer {
    address: SocketAddr,
    protocol: Protocol,
    name: ServerName<'static>,
    timed_out: Mutex<Option<Instant>>,
}

impl Dialer {
    pub fn new(address: SocketAddr, protocol: Protocol, host: Option<&str>) -> Self {
        let name = host.and_then(|host| host.to_owned().try_into().ok()).unwrap_or(address.ip().into());
        Self { address, protocol, name, timed_out: Mutex::new(None) }
    }

    async fn open(&self, wanted: Version) -> io::Result<(Box<dyn Io>, Version)> {
        if self.timed_out.lock().is_some_and(|moment| moment.elapsed() < SHARED_FATE) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let tcp = connect(self.address).await.inspect_err(|error| {
            *self.timed_out.lock() = (error.kind() == io::ErrorKind::TimedOut).then(Instant::now);
        })?;
        if self.protocol != Protocol::Https {
            watch(&tcp, wanted)?;
            return Ok((Box::new(tcp), wanted));
        }
        let tls = tls::connector(wanted == Version::HTTP_2).connect(self.name.clone(), tcp).await?;
        let (tcp, session) = tls.get_ref();
        let spoken = if session.alpn_protocol() == Some(b"h2") { Version::HTTP_2 } else { Version::HTTP_11 };
        watch(tcp, spoken)?;
        Ok((Box::new(tls), spoken))
    }
}

impl Dial for Dialer {
    fn dial(&self, wanted: Version) -> BoxFuture<'_, io::Result<(Box<dyn Io>, Version)>> {
        self.open(wanted).boxed()
    }
}

/// Over HTTP/1.1 this would also cut off an endpoint that is merely slow to read an upload.
fn watch(tcp: &TcpStream, spoken: Version) -> io::Result<()> {
    if spoken == Version::HTTP_2 {
        rustix::net::sockopt::set_tcp_user_timeout(tcp, limits::VANISHED.as_millis() as u32)?;
    }
    Ok(())
}
