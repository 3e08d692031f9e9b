//! Chooses the one server that runs a part's controller, by the Lease `kube-system/coracle-NAME`.
//!
//! No clocks are compared. A holder stops before anybody who has watched its Lease stand still may take it.

use std::time::Duration;

use coracle_supervise::Tier;
use coracle_watch::View;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use kube::runtime::watcher;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::Cluster;

const EXPIRY: Duration = Duration::from_secs(15);
const GIVE_UP: Duration = Duration::from_secs(11);
const RENEWAL: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
struct Seen {
    /// `None` if there is no Lease.
    version: Option<String>,
    holder: Option<String>,
}

struct Candidate {
    api: Api<Lease>,
    lease: String,
    own: String,
    leads: watch::Sender<bool>,
    /// Of the Lease as this server last wrote it.
    written: Option<String>,
}

/// Whether this server leads.
pub(crate) fn stand(cluster: &Cluster, part: &str) -> watch::Receiver<bool> {
    let (leads, seen) = watch::channel(!cluster.is_shared);
    let (cluster, lease) = (cluster.clone(), format!("coracle-{part}"));
    cluster.supervisor.clone().service(Tier::Client, |stop| async move {
        if !cluster.is_shared {
            return stop.cancelled().await;
        }
        let api = Api::namespaced(cluster.admin.clone(), "kube-system");
        let only = watcher::Config::default().fields(&format!("metadata.name={lease}"));
        let view = View::start(&cluster.supervisor, api.clone(), only, slim);
        let mut candidate = Candidate { api, lease, own: cluster.server, leads, written: None };
        stop.run_until_cancelled(candidate.run(view)).await;
        if candidate.leads.send_replace(false) {
            let _ = timeout(RETRY, candidate.write(candidate.written.clone(), None)).await;
        }
    });
    seen
}

fn slim(lease: Lease) -> Seen {
    let holder = lease.spec.and_then(|spec| spec.holder_identity).filter(|holder| !holder.is_empty());
    Seen { version: lease.metadata.resource_version, holder }
}

impl Candidate {
    async fn run(&mut self, mut view: View<Seen>) {
        let mut is_taken = false;
        loop {
            let seen = view.current(|leases| leases.values().next().cloned().unwrap_or_default()).await;
            // Deleting a Lease does not stop its holder.
            is_taken = seen.holder.as_ref().map_or(is_taken && seen.version.is_none(), |holder| *holder != self.own);
            if is_taken && timeout(EXPIRY, view.changed()).await.is_ok() {
                continue;
            }
            let began = Instant::now();
            if let Ok(Ok(version)) = timeout(RENEWAL, self.write(seen.version, Some(&self.own))).await {
                self.written = version;
                self.leads.send_replace(true);
                self.hold(began).await;
                self.leads.send_replace(false);
            }
            sleep(RETRY).await;
        }
    }

    /// Returns when the Lease may soon be another's.
    async fn hold(&mut self, mut renewed: Instant) {
        let mut next = renewed + RENEWAL;
        loop {
            sleep_until(next.min(renewed + GIVE_UP)).await;
            let began = Instant::now();
            match timeout_at(renewed + GIVE_UP, self.write(self.written.clone(), Some(&self.own))).await {
                Ok(Ok(version)) => (self.written, renewed, next) = (version, began, began + RENEWAL),
                Ok(Err(error)) if coracle_watch::has_code(&error, 409) => return,
                Ok(Err(_)) if began < renewed + GIVE_UP => next = began + RETRY,
                _ => return,
            }
        }
    }

    /// Succeeds only if the Lease is still at `version`.
    async fn write(&self, version: Option<String>, holder: Option<&str>) -> kube::Result<Option<String>> {
        let exists = version.is_some();
        let lease = Lease {
            metadata: ObjectMeta { name: Some(self.lease.clone()), resource_version: version, ..Default::default() },
            spec: Some(LeaseSpec {
                holder_identity: holder.map(str::to_owned),
                lease_duration_seconds: Some(EXPIRY.as_secs() as i32),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..Default::default()
            }),
        };
        let options = PostParams::default();
        let written = if exists {
            self.api.replace(&self.lease, &options, &lease).await
        } else {
            self.api.create(&options, &lease).await
        };
        Ok(written?.metadata.resource_version)
    }
}
