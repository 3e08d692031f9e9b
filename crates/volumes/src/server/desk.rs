//! Hands each node its jobs, and takes its word for them. It runs on every server.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use coracle_addon::{Desk, Work};
use coracle_supervise::Tier;
use coracle_watch::{Items, describe};
use futures::future::BoxFuture;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;
use tokio::sync::watch;

use super::config::{self, Config, blame};
use super::objects::{Claim, ClaimRef, FAILURE, Kind, MADE_FOR, Object, Volume, volume_of};
use super::write::{Write, get, is_outdated};
use super::{Settings, Shared};
use crate::job::{Job, Jobs, Progress, Report, Step};

const FAILURE_BYTES: usize = 500;
/// Kubernetes's own controllers write to a volume at the same moments.
const TRIES: u32 = 4;
const NOT_YOURS: &str = "this node has no such job";

/// Of the nodes that have any.
type WorkByNode = BTreeMap<String, Work>;

pub struct VolumeDesk {
    /// `None` until the cluster is known.
    known: watch::Receiver<Option<(Shared, WorkByNode)>>,
    changes: watch::Receiver<()>,
    no_work: Work,
    made: Counter,
    removed: Counter,
}

impl VolumeDesk {
    pub fn start(part: &coracle_addon::Part, shared: impl Future<Output = Shared> + Send + 'static) -> Arc<Self> {
        let ((publish, known), (ring, changes)) = (watch::channel(None), watch::channel(()));
        let (made, removed, open) = (Counter::default(), Counter::default(), Gauge::<i64>::default());
        let mut metrics = part.supervisor.metrics().lock();
        metrics.register("volumes_made", "Local volumes that nodes confirmed to this server", made.clone());
        metrics.register("volumes_removed", "Local volumes that nodes reported as removed", removed.clone());
        metrics.register("volumes_waiting", "Local volumes that wait for their node", open.clone());
        part.supervisor.background(Tier::Client, async move {
            let mut shared = shared.await;
            loop {
                let config = shared.configs.current(|configs| shared.settings.config(configs)).await;
                let jobs = shared.volumes.current(|volumes| jobs_by_node(volumes, &config, &shared.settings)).await;
                open.set(jobs.values().map(|jobs| jobs.jobs.len() as i64).sum());
                let work: WorkByNode = jobs.into_iter().map(|(node, jobs)| (node, Work::new(&jobs))).collect();
                if publish.borrow().as_ref().is_none_or(|(_, before)| *before != work) {
                    publish.send_replace(Some((shared.clone(), work)));
                    ring.send_replace(());
                }
                tokio::select! {
                    () = shared.configs.changed() => {}
                    () = shared.volumes.changed() => {}
                }
            }
        });
        Arc::new(Self { known, changes, no_work: Work::new(&Jobs::default()), made, removed })
    }

    /// The outer error is the API's, and the inner one is for the node.
    async fn take(&self, shared: &Shared, node: &str, report: &Report) -> kube::Result<Result<(), String>> {
        let (client, job) = (&shared.part.client, &report.job);
        let volume = get(client, &Kind::Volume.path(None, &job.volume)).await?.map(Volume::of);
        let Some(volume) = volume.filter(|volume| has_job(volume, node, job)) else { return Ok(Err(NOT_YOURS.into())) };
        let claim_path = Kind::Claim.path(Some(&volume.claim.namespace), &volume.claim.name);
        match (&report.progress, job.step) {
            (Progress::Failed(cause), _) => note_failure(client, &volume, cause).await?,
            (Progress::Ready, Step::Make | Step::Discard) => {}
            (Progress::Ready, Step::Remove) => {
                let ranchers = Kind::ConfigMap.path(Some(config::RANCHERS_NAMESPACE), config::NAME);
                if !volume.is_ours && get(client, &ranchers).await?.is_some() {
                    return Ok(Err(NOT_YOURS.into()));
                }
                let config = get(client, &Kind::ConfigMap.path(Some(config::NAMESPACE), config::NAME)).await?;
                let (config, claim) = (config.map(Config::of).unwrap_or_default(), get(client, &claim_path).await?);
                let objection = shared.volumes.read(|all| objection(&volume, claim.as_ref(), all, &config));
                if let Some(cause) = objection.flatten() {
                    note_failure(client, &volume, &cause).await?;
                    return Ok(Err("the volume is kept for now".into()));
                }
                // From here on no claim can get the volume, whatever is left in it.
                if !volume.is_terminating {
                    Write::delete(&volume.meta).send(client).await?;
                }
            }
            (Progress::Done, Step::Make) => {
                let claim = get(client, &claim_path).await?.and_then(Claim::waiting);
                if !claim.is_some_and(|claim| claim.meta.uid == volume.claim.uid && claim.node == volume.node) {
                    return Ok(Err("the claim no longer waits for it".into()));
                }
                hand_over(&volume).send(client).await?;
                let message = format!("Made volume {} at {} on node {node}", job.volume, job.path.display());
                shared.part.event(volume.claim.subject(), "ProvisioningSucceeded", message);
                self.made.inc();
            }
            (Progress::Done, _) if !volume.is_terminating => return Ok(Err("this job was never begun".into())),
            (Progress::Done, step) => {
                Write::let_go(&volume).send(client).await?;
                self.removed.inc_by(u64::from(step == Step::Remove));
            }
        }
        Ok(Ok(()))
    }
}

impl Desk for VolumeDesk {
    fn work(&self, node: &str) -> Option<Work> {
        self.known.borrow().as_ref().map(|(_, work)| work.get(node).unwrap_or(&self.no_work).clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone()
    }

    fn report<'a>(&'a self, node: &'a str, report: Bytes) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async move {
            let report: Report = serde_json::from_slice(&report).map_err(|_| "the report is not understood")?;
            let shared = self.known.borrow().as_ref().map(|(shared, _)| shared.clone());
            let shared = shared.ok_or("this server is starting")?;
            // A view that has the job also has every volume from before it, which `objection` relies on.
            let has_it = |all: &Items<Volume>| Some(has_job(all.get(&report.job.volume)?, node, &report.job));
            if shared.volumes.read(has_it).flatten() != Some(true) {
                return Err(NOT_YOURS.into());
            }
            let mut tries = 1;
            loop {
                match self.take(&shared, node, &report).await {
                    Err(error) if is_outdated(&error) && tries < TRIES => tries += 1,
                    outcome => return outcome.map_err(describe)?,
                }
            }
        })
    }
}

pub fn jobs_by_node(volumes: &Items<Volume>, config: &Config, settings: &Settings) -> BTreeMap<String, Jobs> {
    let mut by_node = BTreeMap::<String, Jobs>::new();
    let is_allowed = |(_, job): &(&str, Job)| job.step != Step::Remove || config.bars_removing.is_none();
    let served = volumes.values().filter(|volume| !config.cedes(volume.is_ours));
    for (node, job) in served.filter_map(Volume::job).filter(is_allowed) {
        by_node.entry(node.to_owned()).or_default().jobs.push(job);
    }
    for volume in volumes.values() {
        if let Some((node, path)) = volume.reuse() {
            by_node.entry(node.to_owned()).or_default().reused.insert(path.clone(), volume.claim.uid.clone());
        }
    }
    by_node.iter_mut().for_each(|(node, jobs)| jobs.roots = config.roots(node, &settings.root));
    by_node
}

pub fn has_job(volume: &Volume, node: &str, job: &Job) -> bool {
    volume.job().is_some_and(|(owner, own)| owner == node && own == *job)
}

/// Why a released volume's data must stay. `claim` is the one that now has its claim's name.
pub fn objection(volume: &Volume, claim: Option<&Object>, all: &Items<Volume>, config: &Config) -> Option<String> {
    if let Some(cause) = &config.bars_removing {
        return Some(blame(cause));
    }
    let ClaimRef { namespace, name, uid } = &volume.claim;
    if claim.is_some_and(|claim| claim.metadata.uid.as_ref() == Some(uid) || volume_of(claim) == volume.meta.name) {
        return Some(format!("the claim {namespace}/{name} wants it; delete that, or clear the volume's claimRef"));
    }
    let path = volume.path.as_ref()?;
    let is_elsewhere = |other: &Volume| match (&other.host, &volume.host) {
        (Some(other), Some(own)) => other != own,
        _ => false,
    };
    let is_going = |other: &Volume| other.job().is_some_and(|(_, job)| job.step == Step::Remove);
    let inside = all.values().filter(|other| other.path.as_ref().is_some_and(|other| other.starts_with(path)));
    let mut sharers =
        inside.filter(|other| other.meta.uid != volume.meta.uid && !is_elsewhere(other) && !is_going(other));
    let other = &sharers.next()?.meta.name;
    Some(format!(
        "the volume {other} has data in it; set this one's persistentVolumeReclaimPolicy to Retain and delete it"
    ))
}

pub fn hand_over(volume: &Volume) -> Write {
    let ClaimRef { namespace, name, uid } = &volume.claim;
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": uid});
    let annotations = json!({MADE_FOR: null, FAILURE: null});
    Write::patch(&volume.meta, json!({"metadata": {"annotations": annotations}, "spec": {"claimRef": claim}}))
}

/// On the volume, where the leading server sees it.
async fn note_failure(client: &kube::Client, volume: &Volume, cause: &str) -> kube::Result<()> {
    let cause = cause[..cause.floor_char_boundary(FAILURE_BYTES)].replace(char::is_control, " ");
    if volume.failure.as_ref() == Some(&cause) {
        return Ok(());
    }
    Write::patch(&volume.meta, json!({"metadata": {"annotations": {FAILURE: cause}}})).send(client).await
}
