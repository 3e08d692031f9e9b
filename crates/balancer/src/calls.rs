//! How a server that has a new address tells those who have lost it.
//!
//! A call is a datagram that says nothing but where it came from. Anyone can send one, so the listener takes it
//! as a place to look, and believes only the certificate that it finds there.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use coracle_host::net::Topology;
use tokio::net::UdpSocket;

pub const CALL_PORT: u16 = 6443;
const CALL: &[u8] = b"coracle 1: a server is here\n";
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Bounds what a flood of calls makes the listener dial.
const PAUSE: Duration = Duration::from_millis(50);

/// Calls `nodes`, and everyone on the link of `own`, since they may have moved too.
pub async fn call(own: IpAddr, nodes: &[IpAddr]) -> io::Result<()> {
    let socket = UdpSocket::bind((own, 0)).await?;
    socket.set_broadcast(true)?;
    let nodes = nodes.iter().filter(|node| node.is_ipv4() == own.is_ipv4());
    for target in nodes.map(|node| SocketAddr::new(*node, CALL_PORT)).chain(everyone(own, &Topology::read().await?)) {
        // One that has no route must not cost the others their call.
        let _ = socket.send_to(CALL, target).await;
    }
    Ok(())
}

fn everyone(own: IpAddr, topology: &Topology) -> Option<SocketAddr> {
    let link = topology.link_with(own)?;
    if own.is_ipv6() {
        return Some(SocketAddrV6::new(ALL_NODES, CALL_PORT, 0, link.index).into());
    }
    let range = link.addresses.iter().find(|range| range.addr() == own && range.prefix_len() < 31)?;
    Some(SocketAddr::new(range.broadcast(), CALL_PORT))
}

/// Holds the port only for as long as it is kept.
pub struct Calls(UdpSocket);

impl Calls {
    pub async fn listen() -> io::Result<Self> {
        match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, CALL_PORT)).await {
            Ok(both_families) => Ok(Self(both_families)),
            Err(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, CALL_PORT)).await.map(Self),
        }
    }

    /// Where the next call came from.
    pub async fn next(&self) -> IpAddr {
        let mut buffer = [0; CALL.len() + 1];
        loop {
            tokio::time::sleep(PAUSE).await;
            if let Ok((length, from)) = self.0.recv_from(&mut buffer).await
                && buffer[..length] == *CALL
            {
                return from.ip().to_canonical();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use coracle_host::net::Link;

    use super::*;

    #[test]
    fn a_call_to_everyone_stays_on_the_servers_own_link() {
        let addresses = ["192.0.2.7/25", "198.51.100.1/32", "2001:db8::7/64"].map(|range| range.parse().unwrap());
        let link = Link { index: 4, addresses: addresses.into(), ..Link::default() };
        let topology = Topology { links: vec![link], ..Topology::default() };
        let target = |own: &str| everyone(own.parse().unwrap(), &topology).map(|target| target.to_string());
        assert_eq!(target("192.0.2.7").unwrap(), "192.0.2.127:6443");
        assert_eq!(target("2001:db8::7").unwrap(), "[ff02::1%4]:6443");
        assert_eq!([target("198.51.100.1"), target("203.0.113.1")], [None, None]);
    }
}
