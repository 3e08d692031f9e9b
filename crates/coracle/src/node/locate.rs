//! How the other commands find the node on this machine.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_config::{AgentSettings, Env, Home, HostFacts, Layout, Program, Resolved, Role};

/// A link to the data directory of the node that started last, so that a `--data-dir` need not be repeated.
const LAST_STARTED: &str = "/run/coracle/data-dir";

pub fn lock(layout: &Layout) -> PathBuf {
    layout.run().join("lock")
}

pub fn records(layout: &Layout) -> PathBuf {
    layout.run().join("children")
}

pub fn status_socket(layout: &Layout) -> PathBuf {
    layout.run().join("status.sock")
}

/// Links to the programs that the node runs.
pub fn programs(layout: &Layout) -> PathBuf {
    layout.run().join("programs")
}

pub(super) fn announce(layout: &Layout) {
    if let Err(error) = coracle_host::fs::replace_symlink(layout.root(), Path::new(LAST_STARTED)) {
        tracing::debug!("{error}");
    }
}

#[derive(clap::Args, Default)]
pub struct DataDir {
    /// The node's data directory [default: that of the running node]
    #[arg(long, short, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl DataDir {
    pub fn is_given(&self) -> bool {
        self.data_dir.is_some()
    }

    /// The flag, else the variable or settings file, else the node that started last, else the default.
    pub fn layout(&self) -> Result<Layout> {
        let resolved = ambient()?;
        let configured = resolved.get("data-dir").is_some_and(|setting| setting.is_set());
        // Only root's word counts on where root's programs are.
        let trusted = Path::new(LAST_STARTED).symlink_metadata().is_ok_and(|link| link.uid() == 0);
        let running = match has_rootless_server() {
            true => std::fs::read_link(coracle_rootless::announcement()).ok(),
            false => std::fs::read_link(LAST_STARTED).ok().filter(|_| trusted),
        };
        let running = running.filter(|_| !configured);
        match self.data_dir.clone().or(running) {
            Some(dir) => Ok(Layout::new(dir)?),
            None => Ok(ambient_settings()?.layout),
        }
    }
}

/// The settings that the environment and the settings file give, mistakes and all: a broken file must not
/// keep anyone from looking at a running node.
pub fn ambient_settings() -> Result<AgentSettings> {
    Ok(AgentSettings::best_effort(&ambient()?, &HostFacts { hostname: coracle_host::hostname(), ipv6_only: false }).0)
}

/// A flag's default for this user's rootless server.
pub fn in_home(flag: &str) -> Option<PathBuf> {
    Home::of(&Env::current())?.default_of(flag, Program::current()).map(PathBuf::from)
}

/// Whether this is an ordinary user who runs one, or has run one in the usual place or by the usual settings file.
pub fn has_rootless_server() -> bool {
    let data = in_home("data-dir").and_then(|dir| Layout::new(dir).ok()).map(|layout| layout.rootless());
    let signs = [Some(coracle_rootless::announcement()), data, in_home("config")];
    !coracle_host::users::is_root() && signs.into_iter().flatten().any(|path| path.exists())
}

fn ambient() -> Result<Resolved> {
    let words = ["agent"].into_iter().chain(has_rootless_server().then_some("--rootless"));
    let matches = coracle_config::command(Role::Agent).try_get_matches_from(words)?;
    Ok(Resolved::load(Role::Agent, &matches, &Env::current(), Program::current()))
}
