//! Holds a starting server's shared settings against those in the other servers' Leases.
//!
//! Only a Lease that is seen to be renewed counts. One left by a stopped server is waited out, so a
//! cluster can change a setting by stopping all its servers first.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_supervise::{Backoff, Supervisor};
use coracle_watch::describe;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::Instant;

use super::{Advertised, leases};

const PACE: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(1));

/// Values by the flag that sets them.
pub type SharedSettings = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
#[error(
    "this server's settings differ from those of {other}: {}. Give all servers the same; to change one, stop them all first",
    differences.join("; ")
)]
pub struct Disagreement {
    pub other: String,
    pub differences: Vec<String>,
}

pub struct Agreement<'a> {
    pub settings: &'a SharedSettings,
    /// One line for each difference between ours and another's.
    pub differences: fn(&SharedSettings, &SharedSettings) -> Vec<String>,
    /// `None` on a server without an API, which has no Lease.
    pub own: Option<&'a Advertised>,
}

impl Agreement<'_> {
    /// Afterwards this server has its Lease, and no other Lease disagrees with it.
    pub async fn reach(&self, supervisor: &Supervisor, client: &Client) -> Result<(), Disagreement> {
        let (api, wait) = (leases::api(client), supervisor.board().wait("the other servers' settings"));
        let (mut first_seen, mut pace) = (BTreeMap::new(), PACE);
        loop {
            match self.claim(&api).await {
                Ok(dissent) if dissent.is_empty() => return Ok(()),
                Ok(dissent) => {
                    for (lease, disagreement) in dissent {
                        let now = (lease.resource_version(), Instant::now());
                        let (version, since) = first_seen.entry(lease.uid()).or_insert(now);
                        if *version != lease.resource_version() {
                            return Err(disagreement);
                        }
                        wait.because(format!("{} had other ones, and may have stopped", disagreement.other));
                        if since.elapsed() > leases::EXPIRY {
                            leases::delete_unless_renewed(&api, &lease.name_any(), version.clone()).await;
                        }
                    }
                }
                Err(cause) => _ = wait.because(cause),
            }
            pace.sleep().await;
        }
    }

    /// Of two servers that start at once, at least one sees the other's Lease after writing its own, and steps back.
    async fn claim(&self, api: &Api<Lease>) -> Result<Vec<(Lease, Disagreement)>, String> {
        let dissent = self.dissent(api).await?;
        let Some(own) = self.own.filter(|_| dissent.is_empty()) else { return Ok(dissent) };
        leases::renew(api, own, self.settings).await?;
        let dissent = self.dissent(api).await?;
        if !dissent.is_empty() {
            leases::delete_unless_renewed(api, &leases::name(own), None).await;
        }
        Ok(dissent)
    }

    async fn dissent(&self, api: &Api<Lease>) -> Result<Vec<(Lease, Disagreement)>, String> {
        let all = api.list(&ListParams::default().labels(leases::LABEL)).await.map_err(describe)?;
        let others = all.into_iter().filter(|lease| lease.metadata.name != self.own.map(leases::name));
        let judge = |lease: Lease| {
            let differences = (self.differences)(self.settings, &leases::settings(&lease));
            let other = lease.spec.as_ref()?.holder_identity.clone()?;
            (!differences.is_empty()).then_some((lease, Disagreement { other, differences }))
        };
        Ok(others.filter_map(judge).collect())
    }
}
