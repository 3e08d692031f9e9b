//! The endpoints of the `kubernetes` Service.
//!
//! kube-apiserver would publish its loopback port there, so its reconciler is off and this does the job.

mod agreement;
mod leases;
mod publish;

use std::collections::BTreeSet;
use std::net::SocketAddr;

pub use agreement::{Agreement, Disagreement, SharedSettings};
use coracle_supervise::Supervisor;
use kube::Client;
use tokio::sync::watch;

#[derive(Clone)]
pub struct Advertised {
    pub server_name: String,
    pub address: SocketAddr,
}

/// Starts the work. `published` gets the addresses that are in the endpoints, once they are written.
/// With `shared` settings other servers can exist, so each announces itself by a Lease.
pub fn keep_endpoints(
    supervisor: &Supervisor,
    client: Client,
    own: Advertised,
    shared: Option<SharedSettings>,
    published: watch::Sender<BTreeSet<SocketAddr>>,
) {
    let live = match shared {
        Some(settings) => leases::start(supervisor, client.clone(), own, settings),
        None => watch::channel(BTreeSet::from([own.address])).1,
    };
    publish::start(supervisor, client, live, published);
}
