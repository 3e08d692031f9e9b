//! Which servers are alive, where there can be several.
//!
//! Each ready server renews a Lease, and deletes it before a clean stop. Any server deletes one that it
//! has not seen change for a while. So "live" is simply "has a Lease": all servers agree on it, and no
//! server's clock is compared with another's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{Items, View, describe};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

const LABEL: &str = "coracle.io/server";
const ADDRESS: &str = "coracle.io/address";
const RENEWAL: Duration = Duration::from_secs(4);
const EXPIRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
struct Seen {
    name: String,
    version: String,
    address: Option<SocketAddr>,
}

pub(super) fn start(
    supervisor: &Supervisor,
    client: Client,
    server: String,
    address: SocketAddr,
) -> watch::Receiver<BTreeSet<SocketAddr>> {
    let api: Api<Lease> = Api::namespaced(client.clone(), "kube-system");
    let view = View::start(supervisor, api.clone(), watcher::Config::default().labels(LABEL), slim);
    // A node's name can be as long as an object's, so it cannot take a prefix.
    let name = format!("coracle-server-{}", &coracle_pki::sha256_hex(server.as_bytes())[..16]);
    let (live, seen) = watch::channel(BTreeSet::new());
    let board = supervisor.board().clone();
    supervisor.service(Tier::Client, |stop| async move {
        let renew = async {
            loop {
                match timeout(RENEWAL, renew(&api, &name, &server, address))
                    .await
                    .unwrap_or(Err("no answer".to_owned()))
                {
                    Ok(()) => board.clear(LABEL),
                    Err(cause) => board.warn(
                        LABEL,
                        format!("cannot renew this server's lease, so it will leave the API's endpoints: {cause}"),
                    ),
                }
                tokio::time::sleep(RENEWAL).await;
            }
        };
        stop.run_until_cancelled(async { tokio::join!(renew, follow(&api, view, &live)) }).await;
        let mut others = live.borrow().clone();
        others.remove(&address);
        let withdraw = async {
            let _ = api.delete(&name, &DeleteParams::default()).await;
            super::publish::write(&client, &others).await
        };
        let _ = timeout(Duration::from_secs(3), withdraw).await;
    });
    seen
}

async fn renew(api: &Api<Lease>, name: &str, server: &str, address: SocketAddr) -> Result<(), String> {
    let now = MicroTime(k8s_openapi::jiff::Timestamp::now());
    let lease = crate::object(json!({
        "metadata": {"name": name, "labels": {LABEL: "true"}, "annotations": {ADDRESS: address}},
        "spec": {"holderIdentity": server, "leaseDurationSeconds": EXPIRY.as_secs(), "renewTime": now},
    }))?;
    coracle_watch::apply(api, &lease).await.map(drop).map_err(describe)
}

async fn follow(api: &Api<Lease>, mut view: View<Seen>, live: &watch::Sender<BTreeSet<SocketAddr>>) {
    let mut ages = Ages::default();
    loop {
        // Our own renewals wake this often enough, and only while the API works.
        let leases = view.current(Items::clone).await;
        let addresses: BTreeSet<SocketAddr> = leases.values().filter_map(|lease| lease.address).collect();
        live.send_if_modified(|live| std::mem::replace(live, addresses.clone()) != addresses);
        for lease in ages.expired(&leases, Instant::now()) {
            let preconditions = Some(Preconditions { resource_version: Some(lease.version), uid: None });
            // Another server may be first, or the owner back; the view will tell.
            let _ =
                timeout(RENEWAL, api.delete(&lease.name, &DeleteParams { preconditions, ..Default::default() })).await;
        }
        view.changed().await;
    }
}

fn slim(lease: Lease) -> Seen {
    Seen {
        name: lease.name_any(),
        version: lease.resource_version().unwrap_or_default(),
        address: lease.annotations().get(ADDRESS).and_then(|address| address.parse().ok()),
    }
}

/// When each Lease was last seen to change.
#[derive(Default)]
struct Ages(BTreeMap<String, (String, Instant)>);

impl Ages {
    fn expired(&mut self, leases: &Items<Seen>, now: Instant) -> Vec<Seen> {
        let since = |lease: &Seen| {
            self.0.get(&lease.name).filter(|(version, _)| *version == lease.version).map_or(now, |seen| seen.1)
        };
        let expired = leases.values().filter(|lease| now - since(lease) >= EXPIRY).cloned().collect();
        self.0 = leases.values().map(|lease| (lease.name.clone(), (lease.version.clone(), since(lease)))).collect();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_expires_only_when_it_stops_changing() {
        let leases = |renewed: u64| -> Items<Seen> {
            let seen = |name: &str, version: u64| {
                (name.into(), Seen { name: name.into(), version: version.to_string(), address: None })
            };
            [seen("dead", 1), seen("live", renewed)].into()
        };
        let (mut ages, start) = (Ages::default(), Instant::now());
        let mut expired = |second| ages.expired(&leases(second), start + Duration::from_secs(second));
        assert_eq!(expired(0), []);
        assert_eq!(expired(14), []);
        assert_eq!(expired(16), [leases(0)["dead"].clone()]);
    }
}
