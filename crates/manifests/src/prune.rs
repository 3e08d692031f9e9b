//! Deletes the objects that were taken out of a file, and those of a disabled file.

use std::path::Path;

use crate::addon::{Addon, State};
use crate::api::{Discovery, JSON, text};
use crate::controller::QUIET;
use crate::ledger::Inventory;
use crate::object::{Kind, Object};
use crate::parse::{decode, parse};
use crate::pass::{Pass, Stop, blocking};
use crate::plan::{Fate, Holds, Live, Pruning};
use crate::tree::{self, Entry, Treatment, Tree};
use crate::{Settings, file};

const REASON: &str = "PruneManifestFailed";

fn kinds(inventory: &Inventory) -> Vec<Kind> {
    inventory.kinds.iter().filter_map(|kind| Kind::parse(kind)).collect()
}

impl Pass {
    /// `present` is the inventory of `wanted`, all of which are applied.
    pub(crate) async fn prune(&mut self, addon: &mut Addon, wanted: &[Object], present: Inventory) -> Result<(), Stop> {
        let (place, shared) = (self.place(), self.shared.clone());
        let mut earlier = addon.state.ledger.applied(&place);
        earlier.objects.retain(|mark| !present.objects.contains(mark));
        if !earlier.objects.is_empty() {
            if !self.is_quiet {
                return Err(Stop::TooFresh);
            }
            let mut discovery = Discovery::new(&shared.api);
            let mut gone = discovery.labelled(&addon.name, kinds(&earlier)).await?;
            gone.retain(|live| earlier.objects.contains(&live.address.mark()));
            self.delete(&mut discovery, gone, wanted).await?;
        }
        let settle = |state: &mut State| state.ledger.change(&place, |applied| applied.clone_from(&present));
        Ok(addon.update(&shared.api, &settle).await?)
    }

    /// For `--disable`. The file stays.
    pub(crate) async fn remove(&mut self, name: &str) -> Result<(), Stop> {
        let (place, shared) = (self.place(), self.shared.clone());
        let Some(mut addon) = Addon::find(&shared.api, name).await? else { return Ok(()) };
        self.progress.addon_uid.clone_from(&addon.uid);
        let settings = shared.settings.clone();
        let has_one_here = blocking(move || look(&settings)).await?.namesakes(&self.path).next().is_some();
        let has_namesake = has_one_here || addon.state.ledger.has_namesake(&place);

        let mut discovery = Discovery::new(&shared.api);
        let mut all = discovery.labelled(name, addon.kinds.clone()).await?;
        if has_namesake {
            let own = addon.state.ledger.applied(&place).objects;
            all.retain(|live| own.contains(&live.address.mark()));
        }
        self.delete(&mut discovery, all, &[]).await?;
        if has_namesake {
            addon.update(&shared.api, &|state| state.ledger.forget(&place)).await?;
            // If all of them are disabled, the last takes the Addon with it.
            if has_one_here || !addon.state.ledger.is_empty() {
                return Ok(());
            }
        }
        addon.delete(&shared.api).await?;
        self.event("DeletingManifest", format!("Deleted the objects of {}, which --disable names", self.source()));
        Ok(())
    }

    async fn delete(
        &mut self,
        discovery: &mut Discovery<'_>,
        mut gone: Vec<Live>,
        wanted: &[Object],
    ) -> Result<(), Stop> {
        let shared = self.shared.clone();
        for crd in &mut gone {
            if crd.address.kind.is_crd() {
                let spec = &shared.api.get(&discovery.path(&crd.address).await?, JSON).await?["spec"];
                crd.defines = Some((text(&spec["group"]), text(&spec["names"]["kind"])));
            }
        }
        let pruning = Pruning::new(gone, wanted);
        if pruning.is_empty() {
            return Ok(());
        }
        let (settings, path, entry) = (shared.settings.clone(), self.path.clone(), self.entry);
        let fates = blocking(move || decide(&settings, &path, entry, pruning)).await?;
        let (mut obstacle, mut heirs) = (None, Vec::new());
        for (Live { address, uid, version, .. }, fate) in fates.map_err(|cause| Stop::Retry(REASON, cause.into()))? {
            let cause = match fate {
                Fate::Delete => match shared.api.delete(&discovery.path(&address).await?, &uid, &version).await {
                    Ok(()) => {
                        shared.metrics.pruned.inc();
                        self.event("PrunedObject", format!("Deleted {address}, which came from {}", self.source()));
                        continue;
                    }
                    Err(refusal) if address.kind.name.contains("Secret") => refusal.without_values(),
                    Err(refusal) => refusal.message,
                },
                Fate::Release => continue,
                Fate::HandOver(heir) => {
                    heirs.push(heir);
                    continue;
                }
                Fate::Unsure(other) => format!("it may have moved to {}; mend or finish that file", other.display()),
                Fate::Needed(other) => {
                    format!("{other} would go with it; put it back in a file, or delete it yourself")
                }
            };
            obstacle.get_or_insert(format!("{address} is not deleted: {cause}"));
        }
        if let Some(message) = obstacle {
            return Err(Stop::Retry(REASON, message));
        }
        // Only now, or each retry here would have them applied again.
        self.heirs.extend(heirs);
        Ok(())
    }
}

fn look(settings: &Settings) -> Tree {
    tree::scan(&settings.directory, &settings.disabled, &mut |_, _| {})
}

/// Goes by the directory as it is this moment, not by what has been applied so far.
pub(crate) fn decide(
    settings: &Settings,
    own: &Path,
    entry: Entry,
    mut pruning: Pruning,
) -> Result<Vec<(Live, Fate)>, &'static str> {
    let tree = look(settings);
    for (path, other) in tree.files.iter().filter(|(path, other)| *path != own && other.treatment != Treatment::Remove)
    {
        let holds = match file::read(&settings.directory.join(path), other.stamp) {
            Ok(content) if !content.is_finished && other.stamp.is_within(QUIET) => Holds::Anything,
            Ok(content) => match parse(&content.bytes, false) {
                Ok(manifest) if content.is_finished => Holds::Objects(manifest.objects),
                _ => Holds::Text(decode(&content.bytes).0),
            },
            // It is never applied, so it must not hold up the others for good.
            Err(error) if error.kind() == std::io::ErrorKind::FileTooLarge => continue,
            Err(_) => Holds::Anything,
        };
        pruning.consider(path.clone(), &holds);
    }
    let is_finished = || file::read(&settings.directory.join(own), entry.stamp).is_ok_and(|own| own.is_finished);
    if tree.files.get(own) != Some(&entry) || (entry.treatment == Treatment::Apply && !is_finished()) {
        return Err("it is being written; nothing is deleted until that has ended");
    }
    Ok(pruning.finish())
}
