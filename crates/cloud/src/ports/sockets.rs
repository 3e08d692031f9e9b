//! The ports at which the host can be called. They are read, since a trial bind could get in a starting daemon's way.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;

use coracle_watch::Protocol;

use crate::report::Port;

const TABLES: [(Protocol, &str); 5] = [
    (Protocol::Tcp, "tcp"),
    (Protocol::Tcp, "tcp6"),
    (Protocol::Udp, "udp"),
    (Protocol::Udp, "udp6"),
    (Protocol::Sctp, "sctp/eps"),
];
const LISTENING: &str = "0A";
const UNCONNECTED: &str = "07";

/// A socket on loopback does not count: the proxy leaves that alone.
pub fn bound_among(ports: &BTreeSet<Port>) -> io::Result<BTreeSet<Port>> {
    let mut bound = BTreeSet::new();
    for (protocol, name) in TABLES.into_iter().filter(|(protocol, _)| ports.iter().any(|port| port.0 == *protocol)) {
        let table = match File::open(format!("/proc/thread-self/net/{name}")) {
            // The kernel has no IPv6, or no SCTP.
            Err(error) if error.kind() == io::ErrorKind::NotFound && name != protocol.lower_case() => continue,
            table => table?,
        };
        // The kernel makes the lines as they are read, so a small buffer spares it the connections.
        for line in BufReader::with_capacity(256, table).lines().skip(1) {
            let line = line?;
            let fields: Vec<&str> = line.split_whitespace().collect();
            let number = match (protocol, &fields[..]) {
                (Protocol::Tcp, [_, local, _, LISTENING, ..]) | (Protocol::Udp, [_, local, _, UNCONNECTED, ..]) => {
                    local_address(local).filter(|(address, _)| !address.is_loopback()).map(|(_, number)| number)
                }
                // Listeners come first.
                (Protocol::Tcp, _) => break,
                (Protocol::Sctp, [_, _, _, _, _, number, ..]) => number.parse().ok(),
                _ => None,
            };
            bound.extend(number.map(|number| Port(protocol, number)).filter(|port| ports.contains(port)));
        }
    }
    Ok(bound)
}

/// The address is in words of 32 bits, each in the machine's order.
fn local_address(field: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = field.split_once(':')?;
    let word = |index: usize| Some(u32::from_str_radix(words.get(index * 8..index * 8 + 8)?, 16).ok()?.to_ne_bytes());
    let address = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened()).ok()?),
    };
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

pub fn holder(port: Port) -> String {
    let process = match port.0 {
        Protocol::Tcp => coracle_host::ports::holder(port.1),
        Protocol::Udp => coracle_host::ports::udp_holder(port.1),
        Protocol::Sctp => None,
    };
    process.map_or("a socket of the host".to_owned(), |process| format!("the process {}", process.name()))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use coracle_netlab::Net;

    use super::*;

    #[test]
    fn sockets_that_others_can_call_are_found_and_those_on_loopback_are_not() {
        Net::new().join();
        let addresses = ["0.0.0.0:1", "[::]:2", "127.0.0.53:3", "[::1]:4", "[::ffff:127.0.0.1]:5"];
        let _tcp = addresses.map(|address| TcpListener::bind(address).unwrap());
        let _udp = addresses.map(|address| UdpSocket::bind(address).unwrap());
        let caller = TcpStream::connect("127.0.0.1:1").unwrap();
        let both = |number| [Port(Protocol::Tcp, number), Port(Protocol::Udp, number)];
        let asked = (1..=6).chain([caller.local_addr().unwrap().port()]).flat_map(both);
        let bound = bound_among(&asked.chain([Port(Protocol::Sctp, 1)]).collect()).unwrap();
        assert_eq!(bound, (1..=2).flat_map(both).collect());
        assert!(holder(Port(Protocol::Udp, 2)).starts_with("the process coracle_cloud"));
    }
}
