//! The endpoints of the `kubernetes` Service.
//!
//! kube-apiserver would publish its loopback port there, so its reconciler is off and this does the job.

mod leases;
mod publish;

use std::collections::BTreeSet;
use std::net::SocketAddr;

use coracle_supervise::Supervisor;
use kube::Client;
use tokio::sync::watch;

pub struct Advertised {
    pub server_name: String,
    pub address: SocketAddr,
    /// Other servers can exist, so each announces itself by a Lease.
    pub shared: bool,
}

/// Starts the work, and returns the addresses that are in the endpoints: empty until they are written.
pub fn keep_endpoints(
    supervisor: &Supervisor,
    client: Client,
    own: Advertised,
) -> watch::Receiver<BTreeSet<SocketAddr>> {
    let live = match own.shared {
        true => leases::start(supervisor, client.clone(), own.server_name, own.address),
        false => watch::channel(BTreeSet::from([own.address])).1,
    };
    publish::start(supervisor, client, live)
}
