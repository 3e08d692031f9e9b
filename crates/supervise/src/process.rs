//! What to run, as plain data.

use std::ffi::OsString;
use std::path::PathBuf;

/// When a process is stopped: clients first, so that nothing loses its server while it shuts down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    #[default]
    Client,
    Api,
    Storage,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// Shown in `status`, and the name of the log file.
    pub name: String,
    pub program: PathBuf,
    pub args: Vec<String>,
    /// Added to the supervisor's environment, from which Coracle's own settings are removed.
    pub env: Vec<(String, OsString)>,
    pub dir: Option<PathBuf>,
    /// In place of `NAME.log` in the supervisor's log directory.
    pub log: Option<PathBuf>,
    pub tier: Tier,
}

impl Process {
    pub fn new(name: impl Into<String>, program: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            program: program.into(),
            args: Vec::new(),
            env: Vec::new(),
            dir: None,
            log: None,
            tier: Tier::default(),
        }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: impl Into<String>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn envs(mut self, variables: impl IntoIterator<Item = (String, OsString)>) -> Self {
        self.env.extend(variables);
        self
    }

    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { dir: Some(dir.into()), ..self }
    }

    pub fn log(self, log: impl Into<PathBuf>) -> Self {
        Self { log: Some(log.into()), ..self }
    }

    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }
}
