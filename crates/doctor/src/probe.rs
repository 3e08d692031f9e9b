//! Packets sent to see whether they arrive.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

/// The kernel sends its third attempt after 3 s.
pub(crate) const CONNECT: Duration = Duration::from_secs(4);
/// Passes any path, in either family.
const SMALL: u16 = 84;
const ECHO_HEADER: usize = 8;
const RESEND: Duration = Duration::from_millis(300);
const FIRST_ROUND: Duration = Duration::from_secs(3);
const LATER_ROUND: Duration = Duration::from_secs(1);
const SIZES_PER_ROUND: u16 = 24;

/// An error says in words what came in place of a connection.
pub(crate) async fn connect(host: &str, port: u16) -> Result<(), String> {
    match tokio::time::timeout(CONNECT, tokio::net::TcpStream::connect((host, port))).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            Err("it refuses connections, so nothing listens there or a firewall rejects them".to_owned())
        }
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no answer in {} s, so a firewall drops the packets or it is off", CONNECT.as_secs())),
    }
}

/// A refusal is an answer too.
pub(crate) fn answers_tcp(address: SocketAddr) -> bool {
    TcpStream::connect_timeout(&address, CONNECT).err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Sends ICMP echo requests that no router may fragment. Sizes are those of whole IP packets.
pub(crate) struct Pinger {
    socket: Socket,
    is_ipv6: bool,
    id: [u8; 2],
}

impl Pinger {
    pub(crate) fn to(peer: IpAddr) -> io::Result<Self> {
        // PROBE also disregards what the kernel has learnt of the path.
        let (domain, protocol, level, option, value) = match peer {
            IpAddr::V4(_) => {
                (Domain::IPV4, Protocol::ICMPV4, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)
            }
            IpAddr::V6(_) => {
                (Domain::IPV6, Protocol::ICMPV6, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)
            }
        };
        let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
        let length = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the pointer and the length are those of `value`, which outlives the call.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), length) } != 0 {
            return Err(io::Error::last_os_error());
        }
        socket.connect(&SocketAddr::new(peer, 0).into())?;
        socket.set_read_timeout(Some(RESEND / 3))?;
        socket.set_write_timeout(Some(RESEND))?;
        Ok(Self { socket, is_ipv6: peer.is_ipv6(), id: coracle_pki::random_bytes() })
    }

    pub(crate) fn answers(&self) -> bool {
        self.largest_answered(&[SMALL], FIRST_ROUND).is_some()
    }

    /// The largest size up to `wanted` that is answered. `None` if even a small one is not.
    pub(crate) fn widest(&self, wanted: u16) -> Option<u16> {
        let passes = self.largest_answered(&[SMALL, wanted], FIRST_ROUND)?;
        Some(narrow_down(passes, wanted, |sizes| self.largest_answered(sizes, LATER_ROUND)))
    }

    /// `sizes` ascend.
    fn largest_answered(&self, sizes: &[u16], patience: Duration) -> Option<u16> {
        let (began, mut largest, mut sent) = (Instant::now(), None, None::<Instant>);
        let mut buffer = vec![0; usize::from(u16::MAX)];
        while largest != sizes.last().copied() {
            if sent.is_none_or(|sent| sent.elapsed() >= RESEND) && began.elapsed() < patience {
                // Largest first, since a limit on the rate of pings must not look like one on their size.
                for &size in sizes.iter().rev().take_while(|&&size| Some(size) > largest) {
                    let _ = self.socket.send(&self.request(size));
                }
                sent = Some(Instant::now());
            }
            match (&self.socket).read(&mut buffer) {
                Ok(length) => largest = largest.max(self.reply(&buffer[..length]).filter(|size| sizes.contains(size))),
                // What came while this thread was kept waiting still counts.
                Err(_) if began.elapsed() >= patience => break,
                Err(_) => {}
            }
            if began.elapsed() >= patience * 2 {
                break;
            }
        }
        largest
    }

    /// Its sequence number is its size.
    fn request(&self, size: u16) -> Vec<u8> {
        let (kind, ip_header) = if self.is_ipv6 { (128, 40) } else { (8, 20) };
        let mut packet = vec![0; usize::from(size).saturating_sub(ip_header).max(ECHO_HEADER)];
        packet[0] = kind;
        packet[4..6].copy_from_slice(&self.id);
        packet[6..8].copy_from_slice(&size.to_be_bytes());
        // The rest is zero, and adds nothing. For IPv6 the kernel puts its own sum there.
        let sum = (u32::from(kind) << 8) + u32::from(u16::from_be_bytes(self.id)) + u32::from(size);
        let sum = (sum & 0xffff) + (sum >> 16);
        packet[2..4].copy_from_slice(&(!(((sum & 0xffff) + (sum >> 16)) as u16)).to_be_bytes());
        packet
    }

    fn reply(&self, packet: &[u8]) -> Option<u16> {
        let (kind, start) = if self.is_ipv6 { (129, 0) } else { (0, usize::from(packet.first()? & 0xf) * 4) };
        let header = packet.get(start..start + ECHO_HEADER)?;
        (header[0] == kind && header[4..6] == self.id).then(|| u16::from_be_bytes([header[6], header[7]]))
    }
}

/// The largest size from `passes` to `most` that `ask` says is answered. Each round tries the largest again.
fn narrow_down(mut passes: u16, mut most: u16, ask: impl Fn(&[u16]) -> Option<u16>) -> u16 {
    while passes < most {
        let step = (most - passes).div_ceil(SIZES_PER_ROUND);
        let sizes: Vec<u16> = (passes..most).step_by(step.into()).skip(1).chain([most]).collect();
        passes = ask(&sizes).unwrap_or(passes);
        most = sizes.into_iter().find(|&size| size > passes).map_or(passes, |lost| lost - 1);
    }
    passes
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn every_width_is_found_exactly_in_three_rounds() {
        for (width, wanted) in (SMALL..=9000).step_by(7).map(|width| (width, 9000)).chain([(1499, 1500), (1500, 1500)])
        {
            let rounds = Cell::new(0);
            let ask = |sizes: &[u16]| {
                rounds.set(rounds.get() + 1);
                sizes.iter().copied().filter(|&size| size <= width).max()
            };
            assert_eq!(narrow_down(SMALL, wanted, ask), width);
            assert!(rounds.get() <= 3, "{width}");
        }
    }
}
