//! Finds out with real packets what a proxy does.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use coracle_netlab::{Answer, Transport};

use crate::cases::{Case, Way};
use crate::harness::{PATIENCE, eventually};
use crate::topology::{BACKEND_PORT, BACKENDS, HOST, OUTSIDE, POD, Topology, address, gateway};

/// `a` is a backend, and so may be sent to itself.
pub const CLIENTS: [&str; 4] = [POD, HOST, OUTSIDE, "a"];
/// Fewer than a backend's listen queue holds.
const CALLERS: usize = 96;
/// The kernel alone connects or refuses, but a refusal by ICMP counts only at the second SYN, a second later.
const CONNECT_TIME: Duration = Duration::from_millis(2500);
const DATAGRAM_TIME: Duration = Duration::from_millis(300);
/// The chance that a probe ends with a backend unseen.
const RISK: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe {
    pub case: u8,
    pub client: &'static str,
    pub ipv6: bool,
    pub way: Way,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answers(BTreeSet<Answer>),
    /// Always the same answer, which is among these: the answers of the same Service without affinity.
    OneOf(BTreeSet<Answer>),
    Failed(ErrorKind),
}

pub type Observations = BTreeMap<Probe, Outcome>;

pub fn observe(world: &Topology, cases: &[Case]) -> Observations {
    // A client takes a Service's frontends in turn, since with affinity one can move it at another.
    let callers =
        cases.iter().flat_map(|case| case.families.iter().flat_map(move |ipv6| CLIENTS.map(|it| (case, *ipv6, it))));
    let (queue, seen) = (Mutex::new(callers), Mutex::new(Observations::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope.spawn(|| {
                while let Some((case, ipv6, client)) = next() {
                    for (way, to) in case.frontends(ipv6) {
                        let outcome = sample(|| ask(world, client, case.transport, to));
                        seen.lock().unwrap().insert(Probe { case: case.number, client, ipv6, way }, outcome);
                    }
                }
            });
        }
    });
    let mut seen = seen.into_inner().unwrap();
    let is_sticky = |probe: &&Probe| cases.iter().any(|case| case.number == probe.case && case.is_sticky);
    for probe in seen.keys().filter(is_sticky).copied().collect::<Vec<_>>() {
        if let (Outcome::Answers(chosen), Outcome::Answers(all)) =
            (&seen[&probe], &seen[&Probe { case: probe.case - 1, ..probe }])
            && chosen.len() == 1
            && chosen.is_subset(all)
        {
            seen.insert(probe, Outcome::OneOf(all.clone()));
        }
    }
    seen
}

/// Asks until one more backend, if there were one, would almost surely have shown.
fn sample(mut ask: impl FnMut() -> io::Result<Answer>) -> Outcome {
    let mut answers = BTreeSet::new();
    for asked in 1.. {
        match ask() {
            Ok(answer) => answers.insert(answer),
            Err(error) => return Outcome::Failed(error.kind()),
        };
        let known = answers.len() as f64;
        if answers.len() == BACKENDS.len() || (known + 1.0) * (known / (known + 1.0)).powi(asked) < RISK {
            break;
        }
    }
    Outcome::Answers(answers)
}

/// Tells a dropped packet from a slow backend, however loaded the machine.
fn ask(world: &Topology, client: &str, transport: Transport, to: SocketAddr) -> io::Result<Answer> {
    let time = if transport == Transport::Tcp { CONNECT_TIME } else { DATAGRAM_TIME };
    let (mut call, began) = (world.net(client).call(transport, None, to, time)?, Instant::now());
    let mut waited_for_backends = false;
    loop {
        match call.ask() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        if waited_for_backends || began.elapsed() > PATIENCE {
            return Err(ErrorKind::TimedOut.into());
        }
        if transport == Transport::Udp {
            // Each answers in order, so by then it has answered all that came before.
            for backend in BACKENDS {
                let direct =
                    || world.net(HOST).ask(transport, (address(backend, false), BACKEND_PORT).into(), CONNECT_TIME);
                eventually("a backend", PATIENCE, || direct().map_err(|error| error.to_string()));
            }
            waited_for_backends = true;
        }
    }
}

/// Each health-check port's whole reply, but for what HTTP itself adds.
pub fn health_checks(world: &Topology, cases: &[Case]) -> BTreeMap<SocketAddr, (String, BTreeSet<String>, String)> {
    let ports = cases.iter().filter_map(|case| Some((case, case.health_check_port()?)));
    let addresses =
        ports.flat_map(|(case, port)| case.families.iter().map(move |ipv6| (gateway(OUTSIDE, *ipv6), port).into()));
    let fetch = |address: SocketAddr| {
        let connect = || world.net(OUTSIDE).enter(|| TcpStream::connect(address)).map_err(|error| error.to_string());
        let (mut stream, mut reply) = (eventually("a health check", PATIENCE, connect), String::new());
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        let (status, headers) = head.split_once("\r\n").unwrap();
        let headers = headers.lines().filter(|line| !line.starts_with("Date:")).map(str::to_owned).collect();
        (address, (status.to_owned(), headers, body.to_owned()))
    };
    addresses.map(fetch).collect()
}
