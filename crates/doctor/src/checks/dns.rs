//! The resolvers that cluster DNS forwards to. One that hands queries back is found by the running DNS itself.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use crate::examine::{Case, Notes};
use crate::{Id, Level, Scope};

const TRIES: u32 = 3;
const PATIENCE: Duration = Duration::from_millis(1500);

pub(super) fn check(case: &Case, notes: &Notes) {
    if !case.subject.runs_pods() {
        return;
    }
    if case.config.is_none() {
        notes.skipped(super::NOT_JOINED);
    }
    let own = case.config.as_ref().map(|config| config.dns_addresses()).unwrap_or_default();
    let (resolvers, looping) = coracle_dns::host_resolvers(case.subject.node().resolv_conf.as_deref(), &own);
    let level = if resolvers.is_empty() { Level::Problem } else { Level::Warning };
    notes.all(looping.map(|warning| Id::DnsLoop.quoting(level, &warning, "")));
    if case.options.scope == Scope::Host {
        return;
    }
    std::thread::scope(|scope| {
        for resolver in resolvers {
            // A machine with no way out has no resolver, and pods learn that at once.
            scope.spawn(move || {
                if ask(resolver).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                    notes.found(Id::DnsSilent.warning(
                        format!(
                            "the resolver {} answered none of {TRIES} queries, so pods' look-ups wait for it",
                            resolver.ip()
                        ),
                        "see that it runs, is not firewalled and does not forward in a circle; or name another with \
                         --resolv-conf",
                    ));
                }
            });
        }
    });
}

/// Any answer will do. The name is new each time, so that no cache hides a loop behind the resolver.
fn ask(resolver: SocketAddr) -> io::Result<()> {
    let any = if resolver.is_ipv4() { IpAddr::from([0_u8; 4]) } else { IpAddr::from([0_u8; 16]) };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(resolver)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut query = coracle_pki::random_bytes::<2>().to_vec();
    // Recursion wanted, one question.
    query.extend([1, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    for label in [&coracle_pki::random_hex::<8>(), "loop-check", ""] {
        query.push(label.len() as u8);
        query.extend(label.as_bytes());
    }
    // An address, on the Internet.
    query.extend([0, 1, 0, 1]);
    let exchange = || socket.send(&query).and_then(|_| socket.recv(&mut [0; 512])).map(drop);
    (1..TRIES).fold(exchange(), |outcome, _| outcome.or_else(|_| exchange()))
}
