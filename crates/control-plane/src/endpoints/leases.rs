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

use super::{Advertised, SharedSettings};

pub(super) const LABEL: &str = "coracle.io/server";
const ADDRESS: &str = "coracle.io/address";
const SETTINGS: &str = "coracle.io/shared-settings";
const RENEWAL: Duration = Duration::from_secs(3);
pub(super) const EXPIRY: Duration = Duration::from_secs(15);
/// While the API is away nobody can renew, so a longer gap between two looks counts only as this much.
const LONGEST_GAP: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq)]
struct Seen {
    name: String,
    version: String,
    address: Option<SocketAddr>,
}

pub(super) fn api(client: &Client) -> Api<Lease> {
    Api::namespaced(client.clone(), "kube-system")
}

/// A node's name can be as long as an object's, so it cannot take a prefix.
pub(super) fn name(own: &Advertised) -> String {
    let digest = coracle_pki::sha256_hex(format!("{} {}", own.server_name, own.address).as_bytes());
    format!("coracle-server-{}", &digest[..16])
}

pub(super) fn settings(lease: &Lease) -> SharedSettings {
    lease.annotations().get(SETTINGS).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

pub(super) fn start(
    supervisor: &Supervisor,
    client: Client,
    own: Advertised,
    settings: SharedSettings,
) -> watch::Receiver<BTreeSet<SocketAddr>> {
    let api = api(&client);
    let view = View::start(supervisor, api.clone(), watcher::Config::default().labels(LABEL), slim);
    let (live, seen) = watch::channel(BTreeSet::new());
    let board = supervisor.board().clone();
    supervisor.service(Tier::Client, |stop| async move {
        let renew = async {
            let mut renewed = Instant::now();
            loop {
                let next = Instant::now() + RENEWAL;
                match timeout(RENEWAL * 2, renew(&api, &own, &settings)).await.unwrap_or(Err("no answer".to_owned())) {
                    Ok(()) => {
                        renewed = Instant::now();
                        board.clear(LABEL);
                    }
                    Err(cause) if renewed.elapsed() > EXPIRY => board.warn(
                        LABEL,
                        format!("cannot renew this server's lease, so it leaves the API's endpoints: {cause}"),
                    ),
                    Err(_) => {}
                }
                tokio::time::sleep_until(next).await;
            }
        };
        stop.run_until_cancelled(async { tokio::join!(renew, follow(&api, view, &live)) }).await;
        let mut others = live.borrow().clone();
        others.remove(&own.address);
        let withdraw = async {
            let _ = api.delete(&name(&own), &DeleteParams::default()).await;
            super::publish::write(&client, &others).await
        };
        let _ = timeout(Duration::from_secs(3), withdraw).await;
    });
    seen
}

pub(super) async fn renew(api: &Api<Lease>, own: &Advertised, settings: &SharedSettings) -> Result<(), String> {
    let now = MicroTime(k8s_openapi::jiff::Timestamp::now());
    let annotations = json!({ADDRESS: own.address, SETTINGS: json!(settings).to_string()});
    let lease = crate::object(json!({
        "metadata": {"name": name(own), "labels": {LABEL: "true"}, "annotations": annotations},
        "spec": {"holderIdentity": own.server_name, "leaseDurationSeconds": EXPIRY.as_secs(), "renewTime": now},
    }))?;
    coracle_watch::apply(api, &lease).await.map(drop).map_err(describe)
}

/// Another server may be first, or the owner back; the next look will tell.
pub(super) async fn delete_unless_renewed(api: &Api<Lease>, name: &str, version: Option<String>) {
    let preconditions = Some(Preconditions { resource_version: version, uid: None });
    let _ = timeout(RENEWAL, api.delete(name, &DeleteParams { preconditions, ..Default::default() })).await;
}

async fn follow(api: &Api<Lease>, mut view: View<Seen>, live: &watch::Sender<BTreeSet<SocketAddr>>) {
    let mut ages = Ages::default();
    loop {
        // Our own renewals wake this often enough, and only while the API works.
        let leases = view.current(Items::clone).await;
        let addresses: BTreeSet<SocketAddr> = leases.values().filter_map(|lease| lease.address).collect();
        live.send_if_modified(|live| std::mem::replace(live, addresses.clone()) != addresses);
        for lease in ages.expired(&leases, Instant::now()) {
            delete_unless_renewed(api, &lease.name, Some(lease.version)).await;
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

/// For how long each Lease has been seen unchanged.
#[derive(Default)]
struct Ages {
    last_look: Option<Instant>,
    leases: BTreeMap<String, (String, Duration)>,
}

impl Ages {
    fn expired(&mut self, leases: &Items<Seen>, now: Instant) -> Vec<Seen> {
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| LONGEST_GAP.min(now - last));
        let age = |lease: &Seen| {
            let unchanged = self.leases.get(&lease.name).filter(|(version, _)| *version == lease.version);
            unchanged.map_or(Duration::ZERO, |(_, age)| *age + gap)
        };
        let expired = leases.values().filter(|lease| age(lease) >= EXPIRY).cloned().collect();
        self.leases = leases.values().map(|lease| (lease.name.clone(), (lease.version.clone(), age(lease)))).collect();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first of these looks, in seconds, at which a Lease that never changes has expired.
    fn expiry(looks: &[u64]) -> Option<u64> {
        let seen = |name: &str, version: u64| {
            (name.into(), Seen { name: name.into(), version: version.to_string(), address: None })
        };
        let (mut ages, start) = (Ages::default(), Instant::now());
        looks.iter().copied().find(|&second| {
            let expired =
                ages.expired(&[seen("dead", 0), seen("live", second)].into(), start + Duration::from_secs(second));
            assert!(expired.iter().all(|lease| lease.name == "dead"));
            !expired.is_empty()
        })
    }

    #[test]
    fn a_lease_expires_only_when_it_stops_changing() {
        assert_eq!(expiry(&[0, 3, 6, 9, 12, 14, 16, 18]), Some(16));
    }

    #[test]
    fn an_outage_of_the_api_expires_nobody() {
        assert_eq!(expiry(&[0, 3, 600, 603]), None);
    }
}
