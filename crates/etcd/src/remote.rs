//! etcd for a server that runs none: a balancer where its own member would listen.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use coracle_balancer::{Balancer, Probe, Servers};
use coracle_config::ETCD_CLIENT_PORT;
use coracle_pki::server::Files;
use coracle_supervise::{Supervisor, Tier};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Home;
use crate::arguments::{access, local_access};
use crate::cluster::Cluster;
use crate::member::POLL;

/// Starts from `introduced`, or else the remembered voters, and then follows the member list.
pub fn start_balancer(
    home: Home,
    files: &Files,
    loopback: IpAddr,
    introduced: Vec<String>,
    supervisor: &Supervisor,
) -> io::Result<()> {
    start_balancer_via(Vec::new(), home, files, loopback, introduced, supervisor)
}

/// As [`start_balancer`]. `fallback`, each as `HOST:PORT`, is tried while no voter answers, as after all have moved.
pub fn start_balancer_via(
    fallback: Vec<String>,
    home: Home,
    files: &Files,
    loopback: IpAddr,
    introduced: Vec<String>,
    supervisor: &Supervisor,
) -> io::Result<()> {
    let address = SocketAddr::new(loopback, ETCD_CLIENT_PORT);
    let listener = coracle_host::ports::listen(address)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
    let voters = if introduced.is_empty() { home.known().others } else { introduced };
    let (listed, servers) = watch::channel(Servers { fallback, ..as_servers(&voters) });
    let probe = HasLeader { files: files.clone(), kept: Mutex::default() };
    Balancer::start(supervisor, "etcd balancer", listener, servers, Arc::new(probe));
    let cluster = Cluster::at(&local_access(files, loopback));
    supervisor.background(Tier::Storage, async move {
        loop {
            if let Ok(roll) = cluster.roll().await {
                let (known, servers) = (roll.known_to(0), as_servers(&roll.known_to(0).others));
                listed.send_if_modified(|listed| std::mem::replace(listed, servers.clone()) != servers);
                if let Err(error) = home.remember(known) {
                    tracing::debug!("{error}");
                }
            }
            tokio::time::sleep(POLL).await;
        }
    });
    Ok(())
}

fn as_servers(urls: &[String]) -> Servers {
    let preferred = urls.iter().filter_map(|url| url.strip_prefix("https://")).map(str::to_owned).collect();
    Servers { preferred, fallback: Vec::new() }
}

/// A member that is cut off from the others still takes connections, and can serve nothing.
struct HasLeader {
    files: Files,
    /// The connections that passed their last check.
    kept: Mutex<BTreeMap<String, Cluster>>,
}

impl Probe for HasLeader {
    fn check(&self, server: &str) -> BoxFuture<'_, Result<(), String>> {
        let server = server.to_owned();
        Box::pin(async move {
            let kept = self.kept.lock().remove(&server);
            let member = kept.unwrap_or_else(|| Cluster::at(&access(&self.files, vec![format!("https://{server}")])));
            if member.status().await?.leader == 0 {
                return Err("it has no leader".to_owned());
            }
            self.kept.lock().insert(server, member);
            Ok(())
        })
    }
}
