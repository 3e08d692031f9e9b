//! What checks tell as they go, and the report that is made of it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Finding, Id, Level, State};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unchecked {
    pub check: String,
    pub why: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    Subject {
        role: String,
        state: State,
        data_dir: PathBuf,
    },
    Began(String),
    Found(Finding),
    Skipped(Unchecked),
    Ended(String),
    /// For the archive, with its secrets already taken out.
    File {
        name: String,
        text: String,
    },
    /// The work as a whole could not be done.
    Failed(String),
    Done,
}

#[derive(Clone)]
pub struct Sink(Arc<dyn Fn(Event) + Send + Sync>);

impl Sink {
    pub fn new(take: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Arc::new(take))
    }

    pub fn send(&self, event: Event) {
        (self.0)(event);
    }
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: &'static str,
    pub role: Option<String>,
    pub state: State,
    pub data_dir: Option<PathBuf>,
    /// Problems first.
    pub findings: Vec<Finding>,
    /// The checks that ran in full.
    pub checked: BTreeSet<String>,
    pub unchecked: Vec<Unchecked>,
}

impl Report {
    /// `events` are all that came within `limit`.
    pub fn of(events: &[Event], limit: Duration) -> Self {
        let mut report = Self { version: env!("CARGO_PKG_VERSION"), ..Self::default() };
        let mut open = BTreeSet::new();
        for event in events {
            match event {
                Event::Subject { role, state, data_dir } => {
                    (report.role, report.state, report.data_dir) = (Some(role.clone()), *state, Some(data_dir.clone()));
                }
                Event::Began(check) => drop(open.insert(check.as_str())),
                Event::Found(finding) => report.findings.push(finding.clone()),
                Event::Skipped(unchecked) => report.unchecked.push(unchecked.clone()),
                Event::Ended(check) => {
                    open.remove(check.as_str());
                    report.checked.insert(check.clone());
                }
                Event::File { .. } | Event::Failed(_) | Event::Done => {}
            }
        }
        if report.role.is_none() {
            open.insert("reading the settings and the data directory");
        }
        if !open.is_empty() {
            let open = Vec::from_iter(open).join(", ");
            report.findings.push(Id::CheckUnfinished.problem(
                format!("these did not end within {} s: {open}", limit.as_secs()),
                "look for a dead mount or disk with `dmesg`, and for overload with `uptime`; or raise --timeout",
            ));
        }
        report.findings.sort();
        report.findings.dedup();
        report.unchecked.sort();
        report.unchecked.dedup();
        report.checked.retain(|check| report.unchecked.iter().all(|unchecked| unchecked.check != *check));
        report
    }

    pub fn problems(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.level == Level::Problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_never_ends_is_a_problem_and_keeps_what_it_had_found() {
        let events = [
            Event::Subject { role: "agent".into(), state: State::Stopped, data_dir: "/data".into() },
            Event::Began("disk".into()),
            Event::Began("dns".into()),
            Event::Found(Id::DiskFull.warning("little room", "make more")),
            Event::Ended("dns".into()),
        ];
        let report = Report::of(&events, Duration::from_secs(3));
        let ids: Vec<_> = report.findings.iter().map(|finding| finding.id).collect();
        assert_eq!(ids, [Id::CheckUnfinished, Id::DiskFull]);
        assert_eq!(report.findings[0].evidence, "these did not end within 3 s: disk");
        assert_eq!(Vec::from_iter(report.checked), ["dns"]);
    }

    #[test]
    fn silence_is_never_health() {
        assert_eq!(Report::of(&[], Duration::from_secs(1)).problems().count(), 1);
    }
}
