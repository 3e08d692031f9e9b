//! Who could be serving Secrets, and which of them lack the present keys.
//!
//! A silent server may only be cut off, and come back writing with the keys that it had. So it is waited for
//! until it reports, its Node is deleted, or someone says that it is off.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// What a server says of itself, in the datastore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Report {
    pub(crate) version: u32,
    pub(crate) host: String,
    /// The hash of the configuration that its kube-apiserver is known to have.
    pub(crate) loaded: Option<String>,
    pub(crate) has_node: bool,
    /// Written by `excuse`. The server takes it back before it starts a kube-apiserver.
    pub(crate) excused: bool,
    pub(crate) obstacle: Option<String>,
}

/// A server of an earlier build makes no report, so every other trace of one counts too.
#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) reports: BTreeMap<String, Report>,
    /// Those that hold a server's Lease.
    pub(crate) live: BTreeSet<String>,
    /// Nodes with the control plane's label.
    pub(crate) nodes: BTreeSet<String>,
    /// Host names in kube-apiserver's own Leases, which outlast it by an hour.
    pub(crate) hosts: BTreeSet<String>,
    /// Those that have reported a Node which is gone.
    pub(crate) deleted: BTreeSet<String>,
}

impl Roster {
    pub(crate) fn names(&self) -> BTreeSet<&String> {
        let unclaimed = self.hosts.iter().filter(|host| self.reports.values().all(|report| report.host != **host));
        self.reports.keys().chain(&self.live).chain(&self.nodes).chain(unclaimed).collect()
    }

    /// Why, by name.
    pub(crate) fn lagging(&self, hash: &str) -> BTreeMap<String, String> {
        self.names().into_iter().filter_map(|name| Some((name.clone(), self.lag(name, hash)?))).collect()
    }

    fn lag(&self, name: &str, hash: &str) -> Option<String> {
        let report = self.reports.get(name);
        if report.is_some_and(|report| report.loaded.as_deref() == Some(hash)) {
            return None;
        }
        if !self.live.contains(name) {
            let is_off = report.is_some_and(|report| report.excused) || self.deleted.contains(name);
            let advice = format!("start it, or if it is switched off run `coracle secrets-encrypt excuse {name}`");
            return (!is_off).then(|| format!("it is starting, off or cut off; {advice}"));
        }
        Some(match report.filter(|report| !report.excused) {
            None => "it has not reported; if it runs an earlier release, upgrade it".into(),
            Some(Report { obstacle: Some(obstacle), .. }) => obstacle.clone(),
            Some(_) => "its kube-apiserver has yet to load the keys, which it looks for once a minute".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_trace_of_a_server_that_has_not_reported_holds_the_others_back() {
        let report: Report = serde_json::from_str(include_str!("../fixtures/report-v1.json")).unwrap();
        let set = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        let mut roster = Roster {
            reports: [("one".to_owned(), report)].into(),
            live: set(&["one", "earlier"]),
            nodes: set(&["one", "off"]),
            hosts: set(&["box-1", "agentless"]),
            deleted: set(&[]),
        };
        assert!(roster.lagging("ab12").keys().eq(["agentless", "earlier", "off"]));
        for name in ["agentless", "earlier", "off"] {
            roster.reports.insert(name.into(), Report { excused: true, ..Report::default() });
        }
        assert!(roster.lagging("cd34").keys().eq(["earlier", "one"]), "an excuse is void while the server lives");
        (roster.deleted, roster.live) = (set(&["one"]), set(&[]));
        assert!(roster.lagging("cd34").is_empty());
    }
}
