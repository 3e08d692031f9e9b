//! Installs the service, or brings it up to date.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{self, SHA256};
use coracle_config::{Layout, Resolved};
use coracle_host::fs;

use crate::record::{self, Record};
use crate::settings::{Request, Settings, drop_in_of};
use crate::systemd::{self, State, systemctl};
use crate::{program, units};

/// The node writes these; it reads every other file that a setting names.
const OUTPUTS: [&str; 3] = ["config", "log", "write-kubeconfig"];

#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// At the next boot. A service that runs is left as it is.
    Later,
    Now,
    AndWait(Duration),
}

pub struct Installation {
    record: Record,
    before: Option<Record>,
    settings: Settings,
    units: [(&'static str, String); 2],
}

impl Installation {
    /// Writes nothing. The caller goes on to check [`Self::settings`] as the role would.
    pub fn plan(request: &Request) -> Result<Self> {
        let role = request.role;
        ensure!(coracle_host::users::is_root(), "only root can install a service; use sudo");
        ensure!(
            systemd::is_running(),
            "this machine does not run systemd; have its init system run `coracle {role}`, and signal only that \
             process to stop it"
        );
        if let Some(name) = [units::SERVICE, units::PODS].into_iter().find(|name| units::is_ours(name) == Some(false)) {
            bail!(
                "{}/{name} is masked, or was written by someone else; give its flags to this command, and remove it",
                units::DIR
            );
        }
        let before = Record::read()?;
        if let Some(before) = before.as_ref().filter(|before| before.role != role.as_str()) {
            bail!(
                "this machine is installed as {0}; run `coracle install {0}`, or `coracle uninstall` first",
                before.role
            );
        }
        let variables = fs::read_optional(Path::new(units::VARIABLES))?.unwrap_or_default();
        let config = before.as_ref().map_or(Path::new(coracle_config::Program::Coracle.config_file()), |it| &it.config);
        let settings = Settings::merge(request, config, &String::from_utf8_lossy(&variables))?;

        let data_dir = settings.resolved.get("data-dir").and_then(|setting| setting.exposed_texts().pop());
        let layout = Layout::new(data_dir.context("--data-dir is blank")?)?;
        if let Some(before) = before.as_ref().filter(|before| before.data_dir.join("run/lock").exists()) {
            ensure!(
                layout.run().exists(),
                "the node's data is in {}, and it would start afresh in {}; run `coracle killall` and move the data first",
                before.data_dir.display(),
                layout.root().display()
            );
        }
        let record = Record {
            version: record::VERSION,
            role: role.as_str().into(),
            program: program::place_for(&std::env::current_exe()?),
            config: settings.config.clone(),
            data_dir: layout.root().into(),
            started_with: before.as_ref().map(|before| before.started_with.clone()).unwrap_or_default(),
        };
        for path in [Path::new(record::FILE), &Path::new(units::DIR).join(units::SERVICE), &drop_in_of(&record.config)]
        {
            fs::check_writable(path)?;
        }
        Ok(Self { units: units::render(&record)?, record, before, settings })
    }

    /// As the service will find them.
    pub fn settings(&self) -> &Resolved {
        &self.settings.resolved
    }

    /// Restarts the service only if something has changed since this last started it. `say` gets a line for each step.
    pub fn apply(mut self, start: Start, say: &mut dyn FnMut(&str)) -> Result<()> {
        let turn = record::take_turn()?;
        ensure!(Record::read()? == self.before, "another installation came between; run this again");
        self.write(say)?;
        // Also if no file changed: an earlier run may have been cut short.
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", units::SERVICE])?;
        if let Start::Later = start {
            say("The service starts with these settings at the next boot, or on `systemctl restart coracle`");
            return Ok(());
        }

        let (state, digest) = (State::read()?, self.digest()?);
        let is_current = state.is_up_or_starting() && digest == self.record.started_with;
        if is_current {
            say("Nothing has changed, so the service is left running");
        } else {
            say(if state.is_up_or_starting() { "Restarting the service; pods go on" } else { "Starting the service" });
            systemctl(&["restart", "--no-block", units::SERVICE])?;
            self.record.started_with = digest;
            self.record.write()?;
        }
        drop(turn);
        match start {
            Start::AndWait(limit) => systemd::await_ready((!is_current).then(|| state.run()), limit, say),
            _ => Ok(()),
        }
    }

    fn write(&self, say: &mut dyn FnMut(&str)) -> Result<()> {
        let is_packages = self.record.program != Path::new(program::PLACE);
        if !is_packages && program::copy_to_place()? {
            say(&format!("Wrote {}", program::PLACE));
        }
        let mut write = |path: PathBuf, text: &str, mode| -> Result<()> {
            if text.is_empty() {
                fs::remove(&path)?;
            } else if fs::write_if_changed(&path, text, mode)? {
                say(&format!("Wrote {}", path.display()));
            }
            Ok(())
        };
        write(drop_in_of(&self.record.config), &self.settings.drop_in, 0o600)?;
        write(units::VARIABLES.into(), &self.settings.variables, 0o600)?;
        self.record.write()?;
        for (name, text) in &self.units {
            write(Path::new(units::DIR).join(name), text, 0o644)?;
        }
        let Some(before) = &self.before else { return Ok(()) };
        let real = |config: &Path| drop_in_of(config).canonicalize().ok();
        if real(&before.config) != real(&self.record.config) {
            fs::remove(&drop_in_of(&before.config))?;
        }
        if is_packages && before.program == Path::new(program::PLACE) {
            // It would come before the package's on the PATH.
            fs::remove(&before.program)?;
        }
        Ok(())
    }

    fn digest(&self) -> Result<String> {
        let mut digest = digest::Context::new(&SHA256);
        let mut add = |part: &[u8]| [&part.len().to_le_bytes()[..], part].into_iter().for_each(|it| digest.update(it));
        add(program::stamp(&self.record.program)?.as_bytes());
        add(self.settings.variables.as_bytes());
        self.units.iter().for_each(|(_, text)| add(text.as_bytes()));
        for setting in self.settings().settings() {
            add(setting.name().as_bytes());
            for value in setting.exposed_texts() {
                add(value.as_bytes());
                if setting.is_path() && !OUTPUTS.contains(&setting.name()) && Path::new(&value).is_file() {
                    add(coracle_config::read_text(Path::new(&value)).unwrap_or_default().as_bytes());
                }
            }
        }
        Ok(hex::encode(digest.finish()))
    }
}
