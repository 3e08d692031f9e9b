//! A server that says who it is and whom it saw, and its client.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::Net;

/// Below node ports and the kernel's own range.
const UDP_PORTS: Range<u16> = 11000..30000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Answer {
    pub name: String,
    /// The caller's address as the server saw it.
    pub source: IpAddr,
}

/// Serves until it is dropped.
pub struct Echo(Vec<(OwnedFd, JoinHandle<()>)>);

/// One TCP connection or UDP flow, on which the question can be repeated.
pub struct Conversation(BufReader<Socket>);

impl Net {
    /// TCP and UDP, on every address of both families. A UDP answer leaves from the address that routing picks.
    #[must_use]
    pub fn echo(&self, name: &str, port: u16) -> Echo {
        self.echo_at(name, (Ipv6Addr::UNSPECIFIED, port).into())
    }

    #[must_use]
    pub fn echo_at(&self, name: &str, address: SocketAddr) -> Echo {
        let (tcp, udp) = self.enter(|| (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap()));
        let (tcp_copy, udp_copy) = (tcp.try_clone().unwrap().into(), udp.try_clone().unwrap().into());
        let (tcp_name, udp_name) = (name.to_owned(), name.to_owned());
        let streams = thread::spawn(move || {
            while let Ok((stream, caller)) = tcp.accept() {
                let answer = answer(&tcp_name, caller);
                thread::spawn(move || {
                    BufReader::new(&stream)
                        .lines()
                        .try_for_each(|line| line.and((&stream).write_all(answer.as_bytes())))
                });
            }
        });
        let datagrams = thread::spawn(move || {
            // A socket that was shut down reads as empty, with no address.
            while let Ok((1.., caller)) = SockRef::from(&udp).recv_from(&mut [std::mem::MaybeUninit::uninit(); 16]) {
                let caller = caller.as_socket().unwrap();
                let _ = udp.send_to(answer(&udp_name, caller).as_bytes(), caller);
            }
        });
        Echo(vec![(tcp_copy, streams), (udp_copy, datagrams)])
    }

    /// One question on a new connection or flow.
    pub fn ask(&self, transport: Transport, address: SocketAddr, timeout: Duration) -> io::Result<Answer> {
        self.call(transport, None, address, timeout)?.ask()
    }

    pub fn call(
        &self,
        transport: Transport,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Conversation> {
        let kind = if transport == Transport::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = self.enter(|| Socket::new(Domain::for_address(to), kind, None))?;
        let any = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        match from {
            Some(from) if from.port() != 0 || transport == Transport::Tcp => socket.bind(&from.into())?,
            None if transport == Transport::Tcp => {}
            _ => bind_next_port(&socket, from.map_or(any, |from| from.ip()))?,
        }
        socket.connect_timeout(&to.into(), timeout)?;
        socket.set_read_timeout(Some(timeout))?;
        Ok(Conversation(BufReader::new(socket)))
    }
}

/// The kernel would choose at random, and a datagram from a port used lately follows that port's old flow.
fn bind_next_port(socket: &Socket, address: IpAddr) -> io::Result<()> {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    for _ in UDP_PORTS {
        let port = UDP_PORTS.start + (TAKEN.fetch_add(1, Ordering::Relaxed) % UDP_PORTS.len()) as u16;
        match socket.bind(&SocketAddr::new(address, port).into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

impl Conversation {
    pub fn ask(&mut self) -> io::Result<Answer> {
        self.0.get_mut().write_all(b"?\n")?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let (name, source) = line.trim_end().rsplit_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(Answer { name: name.to_owned(), source: source.parse().unwrap_or(Ipv4Addr::UNSPECIFIED.into()) })
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        for (socket, thread) in self.0.drain(..) {
            let _ = SockRef::from(&socket).shutdown(Shutdown::Both);
            let _ = thread.join();
        }
    }
}

fn answer(name: &str, caller: SocketAddr) -> String {
    format!("{name} {}\n", caller.ip().to_canonical())
}
