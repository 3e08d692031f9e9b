//! One attempt to make the cluster agree with one file.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use coracle_addon::Part;
use coracle_supervise::Backoff;
use futures::StreamExt;
use tokio::time::Instant;

use crate::addon::{self, Addon, CRD_PATIENCE};
use crate::api::{Api, Discovery, Refusal, Resource};
use crate::ledger::{Inventory, Place};
use crate::metrics::Metrics;
use crate::object::{Object, is_dns_name};
use crate::parse::{Fault, Manifest, parse};
use crate::tree::{Entry, Treatment, addon_name, has_extension};
use crate::{Settings, file, plan};

const OBJECTS_AT_ONCE: usize = 8;

pub(crate) struct Shared {
    pub settings: Arc<Settings>,
    pub server: String,
    pub part: Part,
    pub api: Api,
    pub metrics: Metrics,
}

/// What earlier passes over the same content have done.
#[derive(Default)]
pub(crate) struct Progress {
    pub addon_uid: String,
    checksum: String,
    /// By their places in the file. A retry leaves these alone.
    done: BTreeSet<usize>,
    applied: Inventory,
    is_applied: bool,
    is_pruned: bool,
}

/// Why a pass did not get to its end. Reasons are k3s's where it has one.
pub(crate) enum Stop {
    /// Only a change to the file can help.
    Bad(&'static str, String),
    Retry(&'static str, String),
    /// A program has it open for writing.
    Unfinished,
    /// There is something to prune, once the file has been quiet for long enough.
    TooFresh,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Retry("ApplyManifestFailed", refusal.message)
    }
}

pub(crate) struct Pass {
    pub shared: Arc<Shared>,
    /// Below the directory.
    pub path: PathBuf,
    pub entry: Entry,
    pub is_quiet: bool,
    pub progress: Progress,
    /// Whether objects were applied, for which other files may be waiting.
    pub has_applied: bool,
    /// The files to which objects have moved.
    pub heirs: BTreeSet<PathBuf>,
}

pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| "reading it crashed; please report this".to_owned().into())
}

impl Pass {
    pub(crate) fn place(&self) -> Place {
        Place { server: self.shared.server.clone(), file: self.path.to_string_lossy().into_owned() }
    }

    pub(crate) fn source(&self) -> String {
        self.shared.settings.directory.join(&self.path).to_string_lossy().into_owned()
    }

    pub(crate) fn event(&self, reason: &'static str, message: String) {
        tracing::info!("{message}");
        let subject = addon::subject(addon_name(&self.path), self.progress.addon_uid.clone());
        self.shared.part.event(subject, reason, message);
    }

    pub(crate) async fn run(&mut self) -> Result<(), Stop> {
        let (name, shared) = (addon_name(&self.path), self.shared.clone());
        shared.part.granted().await;
        match (self.entry.treatment, is_dns_name(&name)) {
            (Treatment::Apply, true) => {}
            (Treatment::Remove, true) => return self.remove(&name).await,
            (Treatment::Apply, false) => {
                let rule = "up to its first dot the name may have only lower-case letters, digits and '-'; rename it";
                return Err(Stop::Bad("ReadManifestFailed", rule.to_owned()));
            }
            _ => return Ok(()),
        }
        let content = self.read().await;
        let mut addon = Addon::ensure(&shared.api, &name, &self.source()).await?;
        self.progress.addon_uid.clone_from(&addon.uid);
        let (checksum, manifest) = content?;
        let place = self.place();
        if manifest.is_blank() {
            if addon.state.ledger.applied(&place).objects.is_empty() {
                return Ok(());
            }
            let fix = "to delete them, write a List with `items: []`";
            return Err(Stop::Bad("EmptyManifest", format!("it is empty, so its earlier objects are kept; {fix}")));
        }
        if self.progress.checksum != checksum {
            self.progress =
                Progress { addon_uid: addon.uid.clone(), checksum: checksum.clone(), ..Progress::default() };
        } else if self.progress.is_pruned {
            return Ok(());
        }

        let inherited = self.inherit(&addon).await?;
        let claim = |state: &mut addon::State| {
            state.ledger.claim(&place, &checksum);
            state.ledger.change(&place, |applied| applied.extend(&inherited));
        };
        addon.update(&shared.api, &claim).await?;
        if let Some(server) = addon.state.ledger.overruled_by(&place, &checksum) {
            // Another copy may have undone any of it.
            self.progress = Progress { addon_uid: addon.uid.clone(), ..Progress::default() };
            let message = format!("the copy on {server} is newer and in force; make this one the same, or remove it");
            return Err(Stop::Retry("ManifestDiffers", message));
        }
        if !self.progress.is_applied {
            self.apply(&mut addon, &manifest.objects).await?;
        }
        self.prune(&mut addon, &manifest.objects, self.progress.applied.clone()).await?;
        self.progress.is_pruned = true;
        Ok(())
    }

    async fn read(&self) -> Result<(String, Manifest), Stop> {
        let (path, stamp) = (self.shared.settings.directory.join(&self.path), self.entry.stamp);
        let read = move || {
            let content = file::read(&path, stamp).map_err(|error| match error.kind() {
                ErrorKind::FileTooLarge => Stop::Bad("ReadManifestFailed", format!("{error}; split it")),
                _ => Stop::Retry("ReadManifestFailed", format!("cannot read it: {error}")),
            })?;
            if !content.is_finished {
                return Err(Stop::Unfinished);
            }
            let bad = |Fault { line, message }| Stop::Bad("ParseManifestFailed", format!("line {line}: {message}"));
            let manifest = parse(&content.bytes, has_extension(&path, "json")).map_err(bad)?;
            Ok((hex::encode(digest(&SHA256, &content.bytes)), manifest))
        };
        blocking(read).await?
    }

    /// What k3s applied from this file.
    async fn inherit(&self, addon: &Addon) -> Result<Inventory, Refusal> {
        let mut inherited = Inventory::default();
        if addon.state.ledger.is_empty() && addon.state.source.ends_with(&format!("/manifests/{}", self.place().file)) {
            for live in Discovery::new(&self.shared.api).labelled(&addon.name, addon.kinds.clone()).await? {
                inherited.add(&live.address.kind, live.address.mark());
            }
        }
        Ok(inherited)
    }

    /// An object that fails holds up no other.
    async fn apply(&mut self, addon: &mut Addon, objects: &[Object]) -> Result<(), Stop> {
        let shared = self.shared.clone();
        let (mut discovery, mut failures) = (Discovery::new(&shared.api), Vec::new());
        for step in plan::steps(objects) {
            let (mut requests, deadline) = (Vec::new(), Instant::now() + CRD_PATIENCE);
            for index in step {
                if self.progress.done.contains(&index) {
                    continue;
                }
                let object = &objects[index];
                let defines = |other: &usize| objects[*other].defines.as_ref();
                let is_coming = self.has_applied
                    && self.progress.done.iter().filter_map(defines).any(|(group, kind)| object.kind.is(group, kind));
                match locate(&mut discovery, object, is_coming.then_some(deadline)).await {
                    Ok(resource) => {
                        let address = object.address(resource.is_namespaced);
                        // Before the request, which may take effect and yet seem to fail.
                        self.progress.applied.add(&address.kind, address.mark());
                        requests.push(send(&shared.api, index, object, resource.path(&address), &addon.name));
                    }
                    Err(message) => failures.push((index, message)),
                }
            }
            let mut answers = futures::stream::iter(requests).buffer_unordered(OBJECTS_AT_ONCE);
            while let Some((index, answer)) = answers.next().await {
                match answer {
                    Ok(()) => {
                        self.progress.done.insert(index);
                        self.has_applied = true;
                        shared.metrics.applied.inc();
                    }
                    Err(message) => failures.push((index, message)),
                }
            }
        }

        let (place, source, progress) = (self.place(), self.source(), &self.progress);
        let is_news = addon.state.checksum != progress.checksum;
        let record = |state: &mut addon::State| {
            state.ledger.change(&place, |applied| applied.extend(&progress.applied));
            if failures.is_empty() && state.ledger.overruled_by(&place, &progress.checksum).is_none() {
                (state.source, state.checksum) = (source.clone(), progress.checksum.clone());
            }
        };
        addon.update(&shared.api, &record).await?;
        // The first in the order of need is the likely cause of the rest.
        if let Some((index, message)) = failures.iter().min_by_key(|(at, _)| (plan::rank(&objects[*at].kind), *at)) {
            let Object { line, kind, name, .. } = &objects[*index];
            let others = if failures.len() > 1 { format!(" and {} more", failures.len() - 1) } else { String::new() };
            let message = format!("line {line}: {} {name}{others}: {message}", kind.name);
            return Err(Stop::Retry("ApplyManifestFailed", message));
        }
        self.progress.is_applied = true;
        if is_news {
            self.event("AppliedManifest", format!("Applied {source} on {}", shared.server));
        }
        Ok(())
    }
}

/// Waits until `deadline` for a kind whose CRD was just applied.
async fn locate(discovery: &mut Discovery<'_>, object: &Object, deadline: Option<Instant>) -> Result<Resource, String> {
    let mut backoff = Backoff::LOCAL;
    loop {
        match discovery.find(&object.kind).await.map_err(|refusal| refusal.message)? {
            Some(resource) => return Ok(resource),
            None if deadline.is_some_and(|deadline| Instant::now() < deadline) => backoff.sleep().await,
            None => {
                let version = object.kind.api_version();
                return Err(format!("the API has no such kind in {version}; check both, or install its CRD"));
            }
        }
        discovery.forget(&object.kind);
    }
}

async fn send(api: &Api, index: usize, object: &Object, path: String, addon: &str) -> (usize, Result<(), String>) {
    let answer = match object.patch(addon) {
        Ok(patch) => api.apply(&path, patch).await.map(drop),
        Err(error) => Err(error.to_string().into()),
    };
    let is_secret = object.kind.name.contains("Secret");
    (index, answer.map_err(|refusal| refusal.explained(is_secret)))
}
