//! Gives the machine back to k3s, with what has changed since.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_components::Minor;
use coracle_config::{DatastoreEndpoint, HostFacts, Layout, Problems, Program, Resolved, Role, ServerSettings};
use coracle_host::fs;
use coracle_install::Node;
use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::server::{Ca, Files};

use crate::datastore::{self, Kind};
use crate::files::Transfer;
use crate::kine::Standing;
use crate::record::{self, Record, Stage};
use crate::{Listing, Say, Site, machine, packaged, plan, settings, tree};

const DROP_IN: &str = "zz-coracle.yaml";
const LEFT_IN_ETCD: &str = "An external etcd keeps Coracle's own objects, and k3s's DNS and metrics do not work until \
                            you remove them; see \"Going back\" in docs/migrating.md.";

pub struct Undo {
    pub listing: Listing,
    pub problems: Problems,
    pub layout: Layout,
    record: Record,
    resolved: Resolved,
    server: Option<ServerSettings>,
}

impl Undo {
    /// Changes nothing. With `overwrite`, Coracle's objects replace what k3s has written since the migration.
    pub async fn plan(overwrite: bool, facts: &HostFacts) -> Result<Self> {
        let record = Record::read()?.context("this machine was not migrated from k3s, so there is nothing to undo")?;
        let (k3s, layout) = (Layout::new(&record.from)?, Layout::new(&record.to)?);
        let resolved = settings::current(record.role())?;
        let server = (record.role() == Role::Server).then(|| ServerSettings::best_effort(&resolved, facts).0);
        let title = format!("Back to k3s, from {} to {}", record.to.display(), record.from.display());
        let listing = Listing { title, ..Listing::default() };
        let mut undo = Self { listing, problems: Problems::new(), layout, record, resolved, server };
        if let Some(sign) = machine::running_k3s(&k3s, undo.record.service.as_ref()) {
            undo.problems.push(format!("{sign}; stop k3s first"));
        }
        if matches!(undo.record.stage, Stage::Copied | Stage::Done) {
            undo.check(&k3s, overwrite).await?;
            let objects = "objects, keys, tokens, manifests and files served at /static, as they are now";
            undo.listing.carried.extend(undo.server.as_ref().map(|_| objects.to_owned()));
            undo.listing.carried.push("the node's certificates, static pods and local volumes".into());
            undo.listing.left.push("running containers: they are stopped, and start again".into());
            undo.listing.left.push("settings, images and snapshots from after the migration".into());
            if let Some(settings) = &undo.server {
                undo.listing.left.push("revocations: k3s accepts a revoked certificate again".into());
                let is_external = matches!(settings.datastore.endpoint, DatastoreEndpoint::Etcd(_));
                undo.listing.notes.extend(is_external.then(|| LEFT_IN_ETCD.to_owned()));
            }
        }
        Ok(undo)
    }

    async fn check(&mut self, k3s: &Layout, overwrite: bool) -> Result<()> {
        let (from, to) = (k3s.root().display(), self.layout.root().display());
        let keep_theirs = format!("to start k3s on its data as it is, stop Coracle and delete {}", record::FILE);
        let (theirs, dir) = match self.record.role() {
            Role::Server => (k3s.server_cred(), self.layout.server()),
            Role::Agent => (k3s.agent(), self.layout.agent()),
        };
        ensure!(theirs.exists(), "k3s's data in {from} is gone, so there is no way back");
        let ran = coracle_components::Record::read(&dir)?;
        let mut minor = ran.with_context(|| format!("Coracle's data in {to} is gone; {keep_theirs}"))?.kubernetes;
        self.resolved.problems().iter().for_each(|problem| self.problems.push(problem));
        if let Some((kind, settings)) = self.record.datastore.as_ref().zip(self.server.as_ref()) {
            ensure!(settings.layout == self.layout, "the settings no longer name {to} as data-dir; put that back");
            ensure!(
                kind.became(settings),
                "the cluster has moved to another kind of datastore since; move it back first"
            );
            if *kind == Kind::ManagedEtcd
                && let Err(error) = crate::etcd::check_back(&self.layout).await
            {
                self.problems.push(format_args!("{error:#}"));
            }
            if let Some(mut kine) = kind.open(settings).await? {
                let standing = kine.standing().await?;
                let has_run = match kind {
                    Kind::Shared => standing == Standing::Diverged,
                    _ => Some(kine.survey().await?.revision) != self.record.revision,
                };
                if has_run && !overwrite {
                    self.problems.push(format!(
                        "k3s has run since the migration, and its changes would be lost; add --overwrite to lose them, \
                         or {keep_theirs}"
                    ));
                }
                if standing != Standing::NotMoved {
                    // Another server may have been upgraded.
                    let cluster = datastore::snapshot(settings, tempfile::tempdir()?.path()).await?.1;
                    minor = minor.max(cluster.unwrap_or(minor));
                }
            }
        }
        raised(self.record.kubernetes, minor).into_iter().for_each(|problem| self.problems.push(problem));
        Ok(())
    }

    /// `node` is that of [`Self::layout`].
    pub async fn apply(mut self, node: &Node, say: Say<'_>) -> Result<()> {
        self.problems.clone().into_result(())?;
        let k3s = Layout::new(&self.record.from)?;
        if self.record.stage == Stage::Copying {
            self.withdraw_from_database(&k3s).await?;
        } else if self.record.stage != Stage::GivenBack {
            self.record.reach(Stage::GivingBack)?;
            record::mark(&self.layout)?;
            say("Stopping Coracle and its pods");
            machine::end_pods(node).await?;
            coracle_install::withdraw_service()?;
            self.give_back(&k3s, say).await?;
        }
        self.record.reach(Stage::GivenBack)?;

        say("Setting Coracle's data aside");
        let aside = self.set_aside()?;
        if let Some(service) = &self.record.service {
            service.restore(self.record.was_enabled)?;
        }
        fs::remove(&record::marker(&self.layout))?;
        fs::remove(Path::new(record::FILE))?;
        let how = self.record.service.as_ref().map(|it| format!(" with `{}`", it.command("start"))).unwrap_or_default();
        say(&format!("Undone. Start k3s{how}. Once it runs, {} can be deleted.", aside.display()));
        Ok(())
    }

    /// Tables that an interrupted migration has left in a shared database would keep a later one from starting.
    async fn withdraw_from_database(&self, k3s: &Layout) -> Result<()> {
        let Some(settings) = self.server.as_ref().filter(|it| Kind::Shared.became(it)) else { return Ok(()) };
        let Some(mut kine) = Kind::Shared.open(settings).await? else { return Ok(()) };
        if kine.standing().await? == Standing::Moved {
            Kind::Shared.give_back(&Site { k3s, settings }).await?;
        }
        Ok(())
    }

    async fn give_back(&self, k3s: &Layout, say: Say<'_>) -> Result<()> {
        if let Some((kind, settings)) = self.record.datastore.as_ref().zip(self.server.as_ref()) {
            say("Writing the datastore back");
            let site = Site { k3s, settings };
            packaged::give_back(&site)?;
            kind.give_back(&site).await?.iter().for_each(|line| say(line));
            let (ours, theirs) = (Files::new(&self.layout.server()), Files::new(&k3s.server()));
            let authority = |files: &Files| fs::read_optional(&files.authority(Ca::Server).certificate);
            if authority(&ours)? != authority(&theirs)? {
                // k3s then makes its serving certificate again, and not only the others.
                fs::write_atomic(&theirs.tls().join("dynamic-cert-regenerate"), "", 0o600)?;
            }
            Bootstrap::read(&ours)?.write(&theirs)?;
        }
        say("Copying files back");
        coracle_network::chart_paths::give_back(k3s)?;
        let (is_server, left_behind) = (self.server.is_some(), &self.record.left_behind[..]);
        Transfer { from: &self.layout, to: k3s, is_server, left_behind }.carry_back(&self.record.manifests)?;
        self.amend_settings(k3s, say)?;
        Ok(tree::sync(k3s.root())?)
    }

    /// k3s would not start with a token that has been rotated, nor read Secrets that have been encrypted.
    fn amend_settings(&self, k3s: &Layout, say: Say<'_>) -> Result<()> {
        let path = PathBuf::from(format!("{}.d/{DROP_IN}", self.record.k3s_config.display()));
        let before = String::from_utf8(fs::read_optional(&path)?.unwrap_or_default())?;
        let mut lines = Vec::new();
        let now = plan::token_of(&self.layout, &self.resolved);
        if let Some(token) = now.filter(|now| self.record.token.as_ref().is_some_and(|old| *old != plan::digest(now))) {
            let file = if self.server.is_some() { k3s.server_token() } else { k3s.agent().join("token") };
            fs::write_if_changed(&file, token, 0o600)?;
            // A file, since that also wins over --token on the command line.
            lines.push(format!("token-file: {}\n", coracle_config::quote(&file.to_string_lossy())));
        }
        if !self.record.encrypts && Files::new(&self.layout.server()).encryption_config().exists() {
            lines.push("secrets-encryption: true\n".to_owned());
        }
        lines.retain(|line| !before.contains(line));
        if !lines.is_empty() {
            fs::write_atomic(&path, before + &lines.concat(), 0o600)?;
            say(&format!("Wrote {}, since the token or the encryption has changed", path.display()));
        }
        Ok(())
    }

    /// Nothing is deleted. Each undoing gets a directory of its own.
    fn set_aside(&self) -> Result<PathBuf> {
        let mut places = (1..).map(|number| self.layout.root().join(format!("undone-{number}")));
        let aside = places.find(|dir| !dir.exists()).context("no name is left")?;
        fs::create_private_dir(&aside)?;
        // People delete what is set aside, and `--to` may have had a `data` of theirs.
        let current = coracle_network::chart_paths::has_our_current(self.layout.root()).then_some("data/current");
        let names = ["server", "agent", "data/cni"].into_iter().chain(current);
        for name in names.filter(|name| self.layout.root().join(name).exists()) {
            let (dir, place) = (self.layout.root().join(name), aside.join(name.replace('/', "-")));
            std::fs::rename(&dir, place).map_err(|error| fs::context("move", &dir, error))?;
        }
        let _ = std::fs::remove_dir(self.layout.root().join("data")); // It stays if it holds more.
        let config = Program::Coracle.config_file();
        fs::remove_unfinished(Path::new(config))?;
        for (path, name) in [(config.to_owned(), "config.yaml"), (format!("{config}.d"), "config.yaml.d")] {
            tree::copy(Path::new(&path), &aside.join(name), &|_| tree::How::Copy)?;
            tree::remove(Path::new(&path))?;
        }
        Ok(aside)
    }
}

fn raised(k3s: Minor, now: Minor) -> Option<String> {
    (now > k3s).then(|| {
        format!(
            "Coracle has upgraded this node or its cluster to Kubernetes {now}, and k3s has {k3s}, which may not read \
             what that wrote; first go back to {k3s}, on a server by restoring the snapshot from before the upgrade"
        )
    })
}
