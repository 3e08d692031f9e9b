//! Leads etcd's calls for members' old addresses to their new ones, as its HTTPS proxy.
//!
//! TLS stays between the members. Each that has moved shows a certificate which also has its old address, so that
//! etcd accepts it, and a name made from that address, so that it is not taken for whoever has the address now.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_balancer::{HttpsProbe, Probe};
use coracle_config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use coracle_host::fs;
use coracle_pki::server::{Ca, Files, Leaf};
use coracle_pki::{Authority, Chain, Lifetime, Subject, Usage, clock};
use coracle_supervise::{Process, Supervisor, Tier};
use futures::future::{join_all, select_ok};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{ANSWER, PACE};
use crate::Config;

/// etcd holds fewer than ten to each member.
const MOST_CONNECTIONS: usize = 256;
const LONGEST_HEAD: usize = 1024;
const SETUP: Duration = Duration::from_secs(5);

/// By the old `HOST:PORT` of each other member, where it is now; `None` until it is found.
type Ways = BTreeMap<String, (IpAddr, Option<IpAddr>)>;

pub(super) struct Detour {
    files: Files,
    own: IpAddr,
    proxy: SocketAddr,
    certificate: PathBuf,
    ways: Mutex<Ways>,
}

fn former_name(address: IpAddr) -> String {
    format!("was-{}-here.invalid", address.to_string().replace(['.', ':'], "-"))
}

impl Detour {
    pub(super) fn open(
        config: &Config,
        former: &[IpAddr],
        others: Vec<IpAddr>,
        supervisor: &Supervisor,
    ) -> io::Result<Arc<Self>> {
        let listener = TcpListener::from_std(coracle_host::ports::listen(SocketAddr::new(config.loopback, 0))?)?;
        let way = |old: IpAddr| (SocketAddr::new(old, ETCD_PEER_PORT).to_string(), (old, None));
        let detour = Arc::new(Self {
            files: config.files.clone(),
            own: config.address,
            proxy: listener.local_addr()?,
            certificate: config.home.data.with_file_name("etcd-moving.crt"),
            ways: Mutex::new(others.into_iter().map(way).collect()),
        });
        let certificate = detour.certify(former).map_err(io::Error::other)?;
        fs::remove(&detour.certificate)?;
        fs::write_atomic(&detour.certificate, certificate, 0o600)?;
        supervisor.background(Tier::Storage, Arc::clone(&detour).serve(listener));
        Ok(detour)
    }

    fn certify(&self, former: &[IpAddr]) -> Result<String, coracle_pki::Error> {
        let usual = Chain::load(&self.files.leaf(Leaf::EtcdPeer).certificate)?.first().clone();
        let names = former.iter().flat_map(|address| [address.to_string(), former_name(*address)]).chain(usual.names);
        let subject = Subject { usage: Usage::Both, ..Subject::server(usual.common_name, names) };
        Authority::load(&self.files.authority(Ca::EtcdPeer))?.sign(
            &subject,
            &usual.key,
            Lifetime::DEFAULT,
            clock::now(),
        )
    }

    pub(super) fn lead(&self, process: Process) -> Process {
        let own = SocketAddr::new(self.own, ETCD_CLIENT_PORT).to_string();
        process
            .args([format!("--peer-cert-file={}", self.certificate.display())])
            .env("HTTPS_PROXY", format!("http://{}", self.proxy))
            .env("NO_PROXY", own)
    }

    /// From now on each URL leads where it says, and etcd, which reads its certificate at each handshake, shows the usual one.
    pub(super) fn close(&self) -> io::Result<()> {
        self.ways.lock().clear();
        fs::replace_symlink(&self.files.leaf(Leaf::EtcdPeer).certificate, &self.certificate)
    }

    /// Looks for each other member at all of `places`.
    pub(super) async fn survey(&self, places: &[IpAddr]) {
        let ways = self.ways.lock().clone();
        let searches = ways.into_iter().map(|(target, (old, last))| async move {
            let moved = self.find(former_name(old), places).await;
            let found = match moved.or(last) {
                None if old != self.own => self.find(old.to_string(), &[old]).await,
                found => found,
            };
            if let Some(new) = found.filter(|new| Some(*new) != last && *new != old) {
                tracing::info!("The etcd member that was at {old} is now at {new}");
            }
            self.ways.lock().entry(target).and_modify(|way| way.1 = found);
        });
        join_all(searches).await;
    }

    /// The place at which a member has `name` in its certificate.
    async fn find(&self, name: String, places: &[IpAddr]) -> Option<IpAddr> {
        let roots = fs::read(&self.files.authority(Ca::EtcdPeer).certificate).ok().filter(|_| !places.is_empty())?;
        let tls = coracle_pki::tls::client(&roots, Some(self.files.leaf(Leaf::EtcdPeer))).ok()?;
        let probe = &HttpsProbe::new(tls, ServerName::try_from(name).ok()?, "/version");
        let check = |place: IpAddr| {
            Box::pin(
                async move { probe.check(&SocketAddr::new(place, ETCD_PEER_PORT).to_string()).await.map(|()| place) },
            )
        };
        let (place, _) = timeout(ANSWER, select_ok(places.iter().copied().map(check))).await.ok()?.ok()?;
        Some(place)
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut relays = JoinSet::new();
        loop {
            let accepted = listener.accept().await;
            while relays.try_join_next().is_some() {}
            match accepted {
                Ok((client, _)) if relays.len() < MOST_CONNECTIONS => _ = relays.spawn(Arc::clone(&self).relay(client)),
                Ok(_) => {}
                Err(_) => tokio::time::sleep(PACE).await,
            }
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut member = timeout(SETUP, self.connect(&mut client)).await??;
        let ((mut from_client, mut to_client), (mut from_member, mut to_member)) = (client.split(), member.split());
        // etcd hangs up on a member that is gone, whose own end would never close.
        tokio::select! {
            sent = tokio::io::copy(&mut from_client, &mut to_member) => sent.map(drop),
            received = tokio::io::copy(&mut from_member, &mut to_client) => received.map(drop),
        }
    }

    async fn connect(&self, client: &mut TcpStream) -> io::Result<TcpStream> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < LONGEST_HEAD {
            head.push(client.read_u8().await?);
        }
        let destination = destination(&String::from_utf8_lossy(&head), &self.ways.lock());
        let member = TcpStream::connect(destination.ok_or(io::ErrorKind::NotFound)?).await?;
        client.set_nodelay(true).and(member.set_nodelay(true))?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        Ok(member)
    }
}

fn destination(head: &str, ways: &Ways) -> Option<String> {
    let (target, _) = head.strip_prefix("CONNECT ")?.split_once(' ')?;
    match ways.get(target) {
        Some((_, found)) => found.map(|new| SocketAddr::new(new, ETCD_PEER_PORT).to_string()),
        None => (target.rsplit_once(':')?.1.parse() == Ok(ETCD_PEER_PORT)).then(|| target.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_url_leads_only_to_a_member_that_was_found_and_no_other_port_is_served() {
        let at = |number: u8| IpAddr::from([192, 0, 2, number]);
        let ways = [("192.0.2.1:2380".into(), (at(1), Some(at(9)))), ("192.0.2.2:2380".into(), (at(2), None))].into();
        let to = |target: &str| destination(&format!("CONNECT {target} HTTP/1.1\r\n\r\n"), &ways);
        assert_eq!(to("192.0.2.1:2380").unwrap(), "192.0.2.9:2380");
        assert_eq!(to("192.0.2.1:02380").unwrap(), "192.0.2.1:02380");
        assert_eq!(
            [to("192.0.2.2:2380"), to("192.0.2.3:22"), to(""), destination("GET / ", &ways)],
            [const { None }; 4]
        );
    }

    #[test]
    fn every_address_makes_a_valid_name() {
        for address in ["192.0.2.1", "2001:db8::", "2001:db8:1111:2222:3333:4444:5555:6666"] {
            assert!(matches!(ServerName::try_from(former_name(address.parse().unwrap())), Ok(ServerName::DnsName(_))));
        }
    }
}
