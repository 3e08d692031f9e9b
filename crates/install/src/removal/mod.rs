//! Takes Coracle off a machine.
//!
//! Each step can be done twice, and what shows that something is ours goes after that thing. So a removal that was
//! cut short is finished by the next.

mod cgroups;
mod files;
pub(crate) mod neighbours;
mod tree;
mod valuables;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_config::{Program, Resolved, Role};
use coracle_host::fs;

use self::files::Files;
use self::tree::{Root, prune};
use self::valuables::Valuables;
use crate::record::{self, Record};
use crate::settings::{self, drop_in_of};
use crate::stopping::Node;
use crate::systemd::{self, systemctl};
use crate::{SETTINGS_DIR, links, program, units};

const IDENTITY: &str = "/etc/rancher/node";
const PROTOCOLS: &str = "/etc/protocols";

/// What is deleted only on request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    pub volumes: bool,
    pub snapshots: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kept {
    pub path: PathBuf,
    pub why: String,
}

pub struct Removal {
    node: Node,
    extras: Extras,
    data: Option<Root>,
    /// The pods, links, rules and cgroups on this machine are this node's.
    owns_pods: bool,
    owns_kubelets_files: bool,
    owns_units: bool,
    files: Files,
    token_place: Option<PathBuf>,
    /// The service's own files, which go last.
    installed: Vec<PathBuf>,
}

impl Removal {
    /// Changes nothing.
    pub fn plan(node: Node, extras: Extras) -> Result<Self> {
        ensure!(coracle_host::users::is_root(), "only root can uninstall; use sudo");
        let data = Root::open(node.layout.root())?;
        let dir = data.as_ref().map_or(node.layout.root(), |data| &data.path).to_owned();
        let record = Record::read()?;
        // The service of another data directory is not this node's.
        let is_this = |record: &Record| record.data_dir.canonicalize().map_or(true, |real| real == dir);
        let is_served = record.as_ref().is_none_or(is_this);
        let config = record.as_ref().map_or(Path::new(Program::Coracle.config_file()), |record| &record.config);
        let settings = settings::load(Role::Server, config)?;

        let has_run = data.is_some() && node.lock.exists();
        let has_run_pods = has_run && node.layout.agent_etc().exists();
        let running = neighbours::running(&node, &dir)?;
        let neighbour = running.clone().or_else(|| neighbours::installed(&dir));
        let mut removal = Self {
            owns_pods: has_run_pods && running.is_none() && Path::new(neighbours::LAST_STARTED).is_symlink(),
            owns_kubelets_files: has_run_pods && neighbour.is_none(),
            owns_units: is_served,
            node,
            extras,
            data,
            files: Files::default(),
            token_place: None,
            installed: Vec::new(),
        };
        if let Some(neighbour) = neighbour.filter(|_| has_run_pods) {
            let with = if running.is_some() { ", as are the pods, links and rules" } else { "" };
            removal.files.keep(coracle_runtime::KUBELET_ROOT, format!("shared with {neighbour}{with}"));
        }
        removal.add_nodes_files(&settings, has_run, running.is_some() || !is_served)?;
        if is_served {
            removal.add_services_files(record.as_ref(), config, &settings)?;
        }
        Ok(removal)
    }

    fn add_nodes_files(&mut self, settings: &Resolved, has_run: bool, has_neighbour: bool) -> Result<()> {
        let files = &mut self.files;
        if self.owns_pods {
            files.add_runtime_state()?;
        }
        if self.owns_kubelets_files {
            files.add_kubelets()?;
        }
        files.add_chart_paths(&self.node.layout);
        let Some(data) = &self.data else { return Ok(()) };
        if !has_run && data.path.join("agent/etc").exists() {
            files.keep(&data.path, "no Coracle has run here");
            return Ok(());
        }
        // An earlier removal may have left these, so they count even where no node is left.
        let valuables = Valuables { data, settings, has_neighbour };
        let has_volumes = valuables.add_volumes(files, self.extras.volumes)?;
        let has_snapshots = valuables.add_snapshots(files, self.extras.snapshots)?;
        self.token_place = valuables.add_tokens(files, has_snapshots, has_run)?;
        if self.owns_kubelets_files && (has_volumes || has_snapshots) {
            files.keep(IDENTITY, "the node's name and password, by which its cluster knows it");
        } else if self.owns_kubelets_files {
            files.doom_in(IDENTITY, |name| ["password", "id"].contains(&name))?;
            files.pruned.push("/etc/rancher".into());
        }
        if has_run {
            files.add_data_dir(data)?;
        }
        for dir in ["", "data", "logs", "run"] {
            files.keep_rest(data, dir, "not Coracle's")?;
        }
        files.pruned.push(self.node.layout.root().into());
        Ok(())
    }

    fn add_services_files(&mut self, record: Option<&Record>, config: &Path, settings: &Resolved) -> Result<()> {
        let mut ours = vec![Program::Coracle.kubeconfig().into(), drop_in_of(config), units::VARIABLES.into()];
        for name in [units::SERVICE, units::PODS] {
            match units::is_ours(name) {
                Some(true) => ours.push(Path::new(units::DIR).join(name)),
                Some(false) => self.files.keep(Path::new(units::DIR).join(name), "a unit of yours; disable it"),
                None => {}
            }
        }
        if std::fs::read(PROTOCOLS).is_ok_and(|text| text.starts_with(b"# Written by Coracle")) {
            ours.push(PROTOCOLS.into());
        }
        ours.extend(links::present()?);
        match record.map(|record| &record.program) {
            Some(file) if file == Path::new(program::PLACE) => ours.extend([program::STAGED.into(), file.clone()]),
            Some(file) => self.files.keep(file, "a package's file; remove the package"),
            None => {}
        }
        ours.push(record::FILE.into());
        ours.retain(|path| path.symlink_metadata().is_ok());

        let drop_ins = drop_in_of(config).parent().unwrap_or(config).to_owned();
        let mut theirs = vec![config.to_owned(), Path::new(units::DIR).join(format!("{}.d", units::SERVICE))];
        for dir in [Path::new(SETTINGS_DIR), &drop_ins] {
            theirs.extend(self.files.open(dir).map(|root| root.list("", |_| true)).transpose()?.unwrap_or_default());
        }
        theirs.retain(|path| path.exists() && *path != drop_ins && !ours.contains(path));
        for path in theirs {
            let why = match path.ends_with("migration.json") {
                true => "it bars k3s's service. To go back to k3s, run `coracle migrate --undo` and do not uninstall",
                false => "your settings",
            };
            self.files.keep(path, why);
        }
        for setting in ["write-kubeconfig", "log"].iter().filter_map(|name| settings.get(name)) {
            if let Some(path) =
                setting.exposed_texts().pop().map(PathBuf::from).filter(|it| it.exists() && !ours.contains(it))
            {
                self.files.keep(path, format!("where --{} pointed", setting.name()));
            }
        }
        self.files.pruned.extend([drop_ins, SETTINGS_DIR.into()]);
        self.installed = ours;
        Ok(())
    }

    /// Whether it ends the pods on this machine, and removes their mounts, links, rules and cgroups.
    pub fn ends_pods(&self) -> bool {
        self.owns_pods
    }

    /// Files and directories, each with all that is in it and is not kept.
    pub fn doomed(&self) -> impl Iterator<Item = &Path> {
        let doomed = self.files.doomed.iter().map(|(_, path)| path).filter(|path| !self.files.spared.contains(*path));
        doomed.chain(&self.installed).map(PathBuf::as_path)
    }

    pub fn kept(&self) -> &[Kept] {
        &self.files.kept
    }

    /// Each pod gets its grace period, but no more than `grace`. Returns what is kept.
    pub async fn apply(mut self, grace: Duration, say: &mut dyn FnMut(&str)) -> Result<Vec<Kept>> {
        let _turn = record::take_turn()?;
        let has_unit = |name: &&str| self.owns_units && systemd::is_running() && units::is_ours(name) == Some(true);
        let units: Vec<_> = [units::SERVICE, units::PODS].into_iter().filter(has_unit).collect();
        if units.contains(&units::SERVICE) {
            // First, or a reboot would start the node on half of its data.
            systemctl(&["disable", units::SERVICE])?;
        }
        say(if self.owns_pods { "Stopping Coracle and its pods" } else { "Stopping Coracle" });
        let asked = self.node.stop(if self.owns_pods { grace } else { Duration::ZERO }).await?;
        for unit in &units {
            // Also ends a wait for the next try.
            systemctl(&["stop", unit])?;
            let _ = systemctl(&["reset-failed", unit]); // Refused for one that systemd has already forgotten.
        }
        if self.owns_pods {
            self.node.end_pods(if asked { Duration::ZERO } else { grace }).await?;
            cgroups::remove()?;
            coracle_runtime::unbind_kubelet_root()?;
        } else {
            coracle_packet::end_all(&self.node.records)?;
        }

        say("Removing files");
        // The node has written more of them while it stopped.
        self = Self::plan(self.node.clone(), self.extras)?;
        self.remove_files()?;
        if !units.is_empty() {
            systemctl(&["daemon-reload"])?;
        }
        fs::remove(Path::new(record::LOCK))?;
        self.files.kept.sort();
        self.files.kept.dedup_by(|a, b| a.path == b.path);
        Ok(self.files.kept)
    }

    fn remove_files(&mut self) -> Result<()> {
        if let (Some(data), Some(place)) = (&self.data, &self.token_place) {
            valuables::save_token(&data.path, place)?;
        }
        let mut mounts = self.data.as_ref().map(Root::mounts_inside).transpose()?.unwrap_or_default();
        for (root, path) in &self.files.doomed {
            root.remove(path, &self.files.spared)?;
            mounts.extend(root.mounts_inside()?.into_iter().filter(|point| point.starts_with(path)));
        }
        mounts.into_iter().for_each(|point| self.files.keep(point, "a mount, with all that is in it"));
        self.files.pruned.iter().for_each(prune);
        let last = Path::new(neighbours::LAST_STARTED);
        if !last.join("run/lock").exists() {
            fs::remove(last)?;
            last.parent().into_iter().for_each(prune);
        }
        self.installed.iter().try_for_each(|path| fs::remove(path))?;
        self.files.pruned.iter().for_each(prune);
        Ok(())
    }
}
