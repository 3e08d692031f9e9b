//! Carries out a plan. Until the copy is whole no node starts on it, so an interrupted one is simply made again.

use std::path::Path;

use anyhow::{Result, bail};
use coracle_config::{Layout, Program};
use coracle_host::fs;
use coracle_install::{Installation, Node, Request, Start, has_systemd};

use crate::files::Transfer;
use crate::plan::{Plan, contents_of};
use crate::record::{self, Record, Stage};
use crate::{Say, Site, machine, packaged, tree};

impl Plan {
    pub fn layout(&self) -> Result<Layout> {
        Ok(Layout::new(&self.record.to)?)
    }

    /// `node` is that of [`Self::layout`]. [`finish`] comes next.
    pub async fn apply(self, node: &Node, say: Say<'_>) -> Result<()> {
        let Self { problems, mut record, settings_file, server, ends_pods, .. } = self;
        problems.into_result(())?;
        let (k3s, ours) = (Layout::new(&record.from)?, &node.layout);
        record::mark(ours)?;
        record.reach(Stage::Copying)?;
        say("Writing the settings");
        fs::write_atomic(Path::new(Program::Coracle.config_file()), settings_file, 0o600)?;
        if let Some(service) = &record.service {
            say(&format!("Disabling {}", service.name()));
            service.disable()?;
        }
        if ends_pods {
            say("Stopping the pods that k3s has left");
            machine::end_pods(node).await?;
        }

        say("Copying files");
        contents_of(ours).iter().try_for_each(|path| tree::remove(path))?;
        let dirs = [Some(ours.agent()), server.as_ref().map(|_| ours.server())];
        dirs.iter().flatten().try_for_each(|dir| fs::create_private_dir(dir))?;
        Transfer { from: &k3s, to: ours, is_server: server.is_some(), left_behind: &record.left_behind }.carry()?;
        if let Some((kind, settings)) = record.datastore.as_ref().zip(server.as_ref()) {
            say("Moving the datastore");
            let site = Site { k3s: &k3s, settings };
            record.revision = kind.carry(&site).await?;
            packaged::carry(&site)?;
        }
        for dir in dirs.iter().flatten() {
            fs::create_private_dir(dir)?;
            coracle_components::Record::noted(record.kubernetes).write(dir)?;
        }
        say("Writing it all to disk");
        tree::sync(ours.root())?;
        record.reach(Stage::Copied)
    }
}

/// Whether only [`finish`] is left to do, if that.
pub fn is_copied() -> Result<bool> {
    match Record::read()?.map(|record| record.stage) {
        None | Some(Stage::Copying) => Ok(false),
        Some(Stage::Copied | Stage::Done) => Ok(true),
        Some(Stage::GivingBack | Stage::GivenBack) => {
            bail!("the way back to k3s is unfinished; run `coracle migrate --undo` again")
        }
    }
}

/// Lets the node start, and installs its service where there is systemd.
pub fn finish(start: Start, say: Say<'_>) -> Result<()> {
    let Some(mut record) = Record::read()? else { return Ok(()) };
    if record.stage == Stage::Done {
        say(&format!("This machine is already migrated, to {}. Nothing was changed.", record.to.display()));
        return Ok(());
    }
    let role = record.role();
    coracle_network::chart_paths::borrow(&Layout::new(&record.to)?, &Layout::new(&record.from)?)?;
    fs::remove(&record::marker(&Layout::new(&record.to)?))?;
    if !has_systemd() {
        record.reach(Stage::Done)?;
        let names: Vec<_> = record.variables.keys().map(String::as_str).collect();
        let with = if names.is_empty() { String::new() } else { format!(", with {} set as for k3s", names.join(", ")) };
        say(&format!(
            "Migrated. This machine does not run systemd, so have its init system run `coracle {role}`{with}, \
             and no longer k3s."
        ));
        return Ok(());
    }
    let request = Request { role, flags: Default::default(), variables: record.variables.clone() };
    Installation::plan(&request)?.apply(start, say)?;
    record.reach(Stage::Done)?;
    say("Migrated. `coracle status` shows how the node is, and `coracle migrate --undo` goes back.");
    Ok(())
}
