//! The host's own resolvers, from its `resolv.conf`.

use std::ffi::CString;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_supervise::{Board, Supervisor, Tier};
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::feed::Upstreams;

const TOPIC: &str = "dns upstreams";
const HOST_FILE: &str = "/etc/resolv.conf";
const PORT: u16 = 53;
const PUBLIC: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(8, 8, 8, 8)), IpAddr::V6(Ipv6Addr::new(0x2001, 0x4860, 0x4860, 0, 0, 0, 0, 0x8888))];
const MOST_SERVERS: usize = 15;
const LARGEST_FILE: u64 = 64 << 10;
const LONGEST_LINK_CHAIN: usize = 8;
/// A file that is being rewritten is empty or absent for a moment.
const REWRITING: Duration = Duration::from_secs(2);
const SETTLE: Duration = Duration::from_millis(50);
/// Only when the host has no inotify instance left.
const POLL: Duration = Duration::from_secs(5);

pub fn follow(supervisor: &Supervisor, given: Option<PathBuf>, own: Vec<IpAddr>) -> watch::Receiver<Upstreams> {
    let path = given.map_or(HOST_FILE.into(), |given| std::path::absolute(&given).unwrap_or(given));
    let board = supervisor.board().clone();
    let mut events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 1024])).ok();
    events.iter().for_each(|events| watch_file(events, &path));
    let (sender, receiver) = watch::channel(announce(&board, &path, read(&path), &own));
    supervisor.background(Tier::Client, async move {
        loop {
            match &mut events {
                Some(events) => {
                    events.next().await;
                    sleep(SETTLE).await;
                    while let Some(Some(Ok(_))) = events.next().now_or_never() {}
                    watch_file(events, &path);
                }
                None => sleep(POLL).await,
            }
            let mut servers = read(&path);
            if servers.is_empty() {
                sleep(REWRITING).await;
                servers = read(&path);
            }
            let now = announce(&board, &path, servers, &own);
            sender.send_if_modified(|before| std::mem::replace(before, now) != *before);
        }
    });
    receiver
}

/// Watches the file itself, which may be mounted from elsewhere, and the place of each link that leads to it.
fn watch_file(events: &EventStream<Vec<u8>>, path: &Path) {
    let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO | WatchMask::CREATE | WatchMask::DELETE;
    let mut watches = events.watches();
    let _ = watches.add(path, mask);
    let chain = std::iter::successors(Some(path.to_owned()), |link| Some(link.parent()?.join(link.read_link().ok()?)));
    for link in chain.take(LONGEST_LINK_CHAIN) {
        // A resolver that starts later than we do has yet to make its directory.
        let _ = link.ancestors().skip(1).find(|directory| watches.add(directory, mask).is_ok());
    }
}

fn read(path: &Path) -> Vec<SocketAddr> {
    let mut bytes = Vec::new();
    let outcome = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
    if let Some(error) = outcome.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
        tracing::warn!("Cannot read {}: {error}", path.display());
    }
    name_servers(&String::from_utf8_lossy(&bytes))
}

fn announce(board: &Board, path: &Path, servers: Vec<SocketAddr>, own: &[IpAddr]) -> Upstreams {
    let (upstreams, warning) = choose(path, servers, own);
    warning.map_or_else(|| board.clear(TOPIC), |warning| board.warn(TOPIC, warning));
    upstreams
}

pub fn name_servers(text: &str) -> Vec<SocketAddr> {
    let mut servers = Vec::new();
    for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']) {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        if let (Some("nameserver"), Some(server)) = (words.next(), words.next().and_then(address))
            && !servers.contains(&server)
            && servers.len() < MOST_SERVERS
        {
            servers.push(server);
        }
    }
    servers
}

fn address(word: &str) -> Option<SocketAddr> {
    let Some((address, link)) = word.split_once('%') else {
        return Some(SocketAddr::new(word.parse::<IpAddr>().ok()?.to_canonical(), PORT));
    };
    let name = CString::new(link).ok()?;
    // SAFETY: the name ends in a zero and outlives the call.
    let index = link.parse().unwrap_or_else(|_| unsafe { libc::if_nametoindex(name.as_ptr()) });
    Some(SocketAddrV6::new(address.parse().ok()?, PORT, 0, index).into())
}

/// The resolvers that the file names and cluster DNS would ask, and the warning if it names `own` addresses too.
pub fn host_resolvers(given: Option<&Path>, own: &[IpAddr]) -> (Vec<SocketAddr>, Option<String>) {
    let path = given.unwrap_or(Path::new(HOST_FILE));
    match choose(path, read(path), own) {
        (Upstreams { public: true, .. }, _) => (Vec::new(), None),
        (Upstreams { addresses, .. }, warning) => (addresses, warning),
    }
}

/// Whom to ask, and what to warn of.
pub fn choose(path: &Path, servers: Vec<SocketAddr>, own: &[IpAddr]) -> (Upstreams, Option<String>) {
    let path = path.display();
    if servers.is_empty() {
        let warning = format!(
            "{path} names no resolver, so cluster DNS forwards to {}; add one, or name another file with --resolv-conf",
            PUBLIC[0]
        );
        return (
            Upstreams { addresses: PUBLIC.map(|ip| SocketAddr::new(ip, PORT)).into(), public: true },
            Some(warning),
        );
    }
    let (looping, addresses): (Vec<_>, Vec<_>) = servers.into_iter().partition(|server| own.contains(&server.ip()));
    let warning = looping.first().map(|server| {
        let outcome =
            if addresses.is_empty() { "no name outside the cluster resolves" } else { "it uses only the others" };
        format!(
            "{path} names the cluster's own DNS, {}, and forwarding there would be a loop, so {outcome}; \
             name a file with the real resolvers with --resolv-conf",
            server.ip()
        )
    });
    (Upstreams { addresses, public: false }, warning)
}
