//! The answer to `GET /v1-k3s/encrypt/status`, and its text.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::keys::Key;
use crate::plan::{State, Step};

/// k3s's fields, and three of ours.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub stage: String,
    pub activekey: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable: Option<bool>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hashmatch: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub hasherror: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inactivekeys: Vec<String>,
    /// The steps still to take.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<String>,
    /// What holds up the first of them.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub waiting: String,
    /// The servers that lack the present keys, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lagging: BTreeMap<String, String>,
}

pub(crate) fn describe(step: Step) -> String {
    match step {
        Step::Begin(cipher) | Step::Add(cipher) => format!("add a new {} key", cipher.name()),
        Step::Promote => "write with the new key".into(),
        Step::Enable => "write encrypted".into(),
        Step::Disable => "write in plain text".into(),
        Step::Rewrite => "rewrite all Secrets".into(),
        Step::Retire => "rewrite all Secrets and drop the old keys".into(),
    }
}

pub(crate) fn describe_lag(lagging: &BTreeMap<String, String>) -> String {
    lagging.iter().map(|(name, why)| format!("{name} ({why})")).collect::<Vec<_>>().join(", ")
}

impl Status {
    /// `waiting` is what this server last found to hold up the next step, once no server lags.
    pub(crate) fn new(state: &State, lagging: BTreeMap<String, String>, waiting: String) -> Self {
        let steps: Vec<String> = state.plan.todo.iter().copied().map(describe).collect();
        let Some(keys) = &state.keys else { return Self { steps, ..Self::default() } };
        let names = lagging.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        Self {
            stage: state.stage().to_owned(),
            activekey: keys.writer().map(Key::title).unwrap_or_default(),
            enable: Some(keys.enabled),
            hashmatch: lagging.is_empty(),
            hasherror: if lagging.is_empty() { String::new() } else { format!("hash does not match on {names}") },
            inactivekeys: keys.all.iter().skip(keys.enabled.into()).map(Key::title).collect(),
            waiting: match (steps.is_empty(), lagging.is_empty()) {
                (true, _) => String::new(),
                (false, true) => waiting,
                (false, false) => format!("{names} to load the keys"),
            },
            steps,
            lagging,
        }
    }

    /// Lines on what is under way; none if nothing is.
    pub fn progress(&self) -> String {
        let steps = (!self.steps.is_empty()).then(|| format!("Still To Do: {}\n", self.steps.join("; ")));
        let waiting = (!self.waiting.is_empty()).then(|| format!("Waiting For: {}\n", self.waiting));
        let lagging = self.lagging.iter().map(|(name, why)| format!("Lagging: {name}: {why}\n"));
        steps.into_iter().chain(waiting).chain(lagging).collect()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(enabled) = self.enable else {
            return write!(out, "Encryption Status: Disabled, no configuration file found\n{}", self.progress());
        };
        writeln!(out, "Encryption Status: {}", if enabled { "Enabled" } else { "Disabled" })?;
        writeln!(out, "Current Rotation Stage: {}", self.stage)?;
        let hashes = if self.hashmatch { "All hashes match" } else { self.hasherror.as_str() };
        writeln!(out, "Server Encryption Hashes: {hashes}\n{}", self.progress())?;
        let active = Some((" *", &self.activekey)).filter(|(_, title)| !title.is_empty());
        let keys = active.into_iter().chain(self.inactivekeys.iter().map(|title| ("", title)));
        let mut rows = vec![("Active", ("Key Type", "Name")), ("------", ("--------", "----"))];
        rows.extend(keys.map(|(mark, title)| (mark, title.split_once(' ').unwrap_or(("AES-CBC", title)))));
        let width = rows.iter().map(|(_, (kind, _))| kind.len()).max().unwrap_or_default();
        rows.iter().try_for_each(|(mark, (kind, name))| writeln!(out, "{mark:6}  {kind:width$}  {name}"))
    }
}
