//! Which Kubernetes minor this server runs, and what has to happen before that changes.
//!
//! The datastore has the last word, since a restore takes it back. The data directory's record only tells which
//! programs to find before the datastore can be asked.

mod ledger;
mod objects;
mod progress;

use std::io;

use anyhow::{Context, Result};
use coracle_backup::{Directory, Label};
use coracle_components::skew::{self, Refusal, Supported, Survey};
use coracle_components::{Choice, Minor, Offer, Record};
use coracle_config::{Layout, ServerSettings};
use coracle_control_plane::{Datastore, Plan};
use coracle_etcd::Home;
use coracle_join::Peer;
use coracle_supervise::{Backoff, Supervisor};
pub(crate) use ledger::Ledger;
use ledger::{Cluster, WayBack};
pub(crate) use objects::Objects;
pub(crate) use progress::show;

use crate::ranges;

/// Writes down that the cluster in this data directory was last on `minor`, for data that Coracle did not write.
/// The first start then treats it as any cluster on that minor.
pub fn record_minor(layout: &Layout, minor: Minor) -> io::Result<()> {
    Record::noted(minor).write(&layout.server())
}

/// What the server of this data directory last ran, if that is recorded.
pub fn recorded_minor(layout: &Layout) -> io::Result<Option<Minor>> {
    Ok(Record::read(&layout.server())?.map(|record| record.kubernetes))
}

/// The minor that this release would run on data that was last on `on`, given this `--kubernetes-version`.
pub fn acceptable_minor(on: Minor, asked: Option<Minor>) -> Result<Minor, Refusal> {
    Supported::THIS_RELEASE.take_over(on, asked)
}

/// The cluster's minor, if this key of a snapshot is the one that tells.
pub fn minor_in(key: &coracle_etcd_api::KeyValue) -> Option<Minor> {
    (key.key == ledger::KEY).then(|| Some(Cluster::parse(&key.value).ok()?.kubernetes)).flatten()
}

/// Of a Node, as the datastore holds it.
pub fn kubelet_minor(value: &[u8]) -> Option<Minor> {
    objects::node(value)?.kubelet
}

/// After a restore the minor and the address ranges are the snapshot's.
pub(crate) fn restored(layout: &Layout, minor: Option<Minor>) -> io::Result<()> {
    match minor {
        Some(minor) => record_minor(layout, minor)?,
        None => coracle_host::fs::remove(&Record::path(&layout.server()))?,
    }
    coracle_host::fs::remove(&ranges::file(layout))
}

fn asked(settings: &ServerSettings) -> Option<Minor> {
    settings.components.kubernetes_minor.map(Minor)
}

/// Whether this start may change the minor.
pub(crate) fn is_asked_to_move(settings: &ServerSettings) -> bool {
    asked(settings).is_some_and(|asked| recorded_minor(&settings.layout).ok().flatten() != Some(asked))
}

/// The minor whose programs to find. Changes nothing.
pub async fn choose(settings: &ServerSettings, offer: &Offer, supervisor: &Supervisor) -> Result<Choice> {
    let (asked, supported, own) = (asked(settings), offer.supported(), recorded_minor(&settings.layout)?);
    asked.map(|minor| supported.check(minor, asked)).transpose()?;
    let before = own.or_else(|| settings.layout.server_token().exists().then(|| offer.unrecorded()));
    let minor = match ask_peer(settings, supervisor).await? {
        Some(survey) => skew::for_server(asked, own, &survey)?,
        None => asked.or(before).unwrap_or_else(|| offer.newest()),
    };
    Ok(Choice { minor: supported.check(minor, asked)?, before })
}

/// A server that is new to managed etcd can read the datastore only once it has a vote, which is too late to refuse it.
async fn ask_peer(settings: &ServerSettings, supervisor: &Supervisor) -> Result<Option<Survey>> {
    let (home, servers) = (Home::new(&settings.layout), &settings.join.servers);
    let is_in = home.is_member() || (settings.disabled.etcd && home.knows_others());
    if is_in || servers.is_empty() || !settings.uses_managed_etcd() {
        return Ok(None);
    }
    let (token, mut pace) = (crate::etcd::token(settings)?, Backoff::REMOTE);
    loop {
        let peer = Peer::find(servers, &token, supervisor).await?;
        let wait = supervisor.board().wait("the cluster's versions");
        match peer.versions().await {
            Ok(survey) => return Ok(survey),
            Err(error) => _ = wait.because(error.to_string()),
        }
        pace.sleep().await;
    }
}

/// A server between the opening of its datastore and the start of kube-apiserver.
pub(crate) struct Gate<'a> {
    pub(crate) settings: &'a ServerSettings,
    pub(crate) name: &'a str,
    /// Of the programs that were found.
    pub(crate) minor: Minor,
    pub(crate) supervisor: &'a Supervisor,
}

impl Gate<'_> {
    /// Refuses a minor or address ranges that would do harm, and takes the snapshot that a change calls for.
    /// Returns the cluster's minor too.
    ///
    /// Starts the process over if the cluster is on another minor than the programs, and none was asked for.
    pub(crate) async fn pass(&self, datastore: &Datastore, plan: &Plan) -> Result<(Ledger, Minor)> {
        let Self { settings, name, minor, supervisor } = *self;
        let (ledger, dir) = (Ledger::new(datastore, plan), settings.layout.server());
        let own = Record::read(&dir)?;
        let has_run = own.as_ref().is_some_and(|own| own.coracle.is_some());
        let mut way_back = None;
        let newest = loop {
            let (stored, revision) = self.insist(|| ledger.read()).await;
            let stored = stored.map(|json| Cluster::parse(&json)).transpose()?;
            let is_settled = stored.as_ref().is_some_and(|it| it.is_settled(name, minor));
            let objects = if is_settled { Objects::default() } else { self.insist(|| ledger.objects()).await };
            let is_new = stored.is_none() && !objects.exist;
            let mut cluster = stored.clone().unwrap_or_else(|| match &own {
                _ if is_new => Cluster::new(minor, ranges::of(settings)),
                Some(own) if !has_run => Cluster::new(own.kubernetes, Default::default()),
                _ => Cluster::new(objects.unrecorded_minor(), Default::default()),
            });
            ranges::hold_against(settings, &cluster.ranges, &objects, has_run)?;

            let last = own.as_ref().map(|own| own.kubernetes).or_else(|| cluster.servers(&objects).get(name).copied());
            let survey = cluster.survey(&objects, Some(name), datastore.is_shared());
            // The minor that was asked for is not the one of the programs if it could not be had.
            let due =
                skew::for_server(asked(settings).filter(|asked| *asked == minor), last.filter(|_| !is_new), &survey)?;
            if due != minor {
                tracing::info!("This server belongs on Kubernetes {due}, so it starts again with that");
                Record::noted(due).write(&dir)?;
                supervisor.start_over();
                return std::future::pending().await;
            }

            let is_new_release = match own.as_ref().and_then(|own| own.coracle.as_deref()) {
                Some(release) => release != env!("CARGO_PKG_VERSION"),
                None => stored.is_none(),
            };
            // Another server upgraded first, and ours may have been taken after that.
            way_back.take_if(|ours: &mut WayBack| ours.kubernetes < cluster.kubernetes);
            if way_back.is_none() && !is_new && (minor > cluster.kubernetes || is_new_release) {
                way_back = self.save(datastore, cluster.kubernetes).await?;
            }
            cluster.admit(name, minor, way_back.clone());
            if stored.as_ref() == Some(&cluster) || self.insist(|| ledger.write(&cluster, revision)).await {
                // Before the record below, beside which a missing file would mean a move by hand.
                if !has_run && !is_new {
                    ranges::record(settings)?;
                }
                break cluster.kubernetes;
            }
        };
        Record::running(minor).write(&dir)?;
        Ok((ledger, newest))
    }

    /// Under a name of its own, which the schedule does not prune. Only a new minor has to have it.
    async fn save(&self, datastore: &Datastore, from: Minor) -> Result<Option<WayBack>> {
        let (to, release, board) = (self.minor, env!("CARGO_PKG_VERSION"), self.supervisor.board());
        let (name, before) = match to > from {
            true => (format!("before-kubernetes-{to}"), format!("Kubernetes {to}")),
            false => (format!("before-coracle-{release}"), format!("Coracle {release}")),
        };
        let _wait = board.wait(format!("a snapshot from before {before}"));
        let label = Label { name, node: self.name.to_owned(), kubernetes: from.describe() };
        let given = &self.settings.snapshots;
        let directory = Directory::new(&given.dir);
        match coracle_backup::save(&datastore.channel(), &directory, &label, given.compress_harder).await {
            Ok(entry) => {
                tracing::info!("Saved the cluster as it was before {before}: {}", entry.location);
                Ok(Some(WayBack { before, kubernetes: from, node: label.node, location: entry.location }))
            }
            Err(error) if to > from => Err(error).with_context(|| {
                format!(
                    "the cluster stays on Kubernetes {from}, since no snapshot could be taken first; mend that, or \
                     give --kubernetes-version {from}"
                )
            }),
            Err(error) => {
                board.warn("upgrade", format!("no snapshot could be taken before {before} first ran: {error}"));
                Ok(None)
            }
        }
    }

    async fn insist<T, Run: Future<Output = Result<T, String>>>(&self, request: impl FnMut() -> Run) -> T {
        self.supervisor.retry("the datastore", Backoff::REMOTE, request).await
    }
}
