//! What to do about a release, given helm's own records of it.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use crate::api::Api;
use crate::jail::Job;
use crate::spec::{Policy, Wanted};
use crate::values::Values;

/// On each revision, so that helm's record itself says which inputs it was made from.
const DIGEST: &str = "coracle.io/digest";

#[derive(Clone, Debug, Default)]
pub(crate) struct Revision {
    pub number: u64,
    /// The name of its Secret.
    pub record: String,
    status: String,
    digest: String,
    age: Duration,
}

/// Oldest first.
pub(crate) async fn history(api: &Api, namespace: &str, release: &str) -> Result<Vec<Revision>, String> {
    if release.len() > 53 {
        return Ok(Vec::new());
    }
    let path = format!("/api/v1/namespaces/{namespace}/secrets?labelSelector=owner%3Dhelm,name%3D{release}");
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let revision = |metadata: &Value| {
        let made = text(&metadata["creationTimestamp"]).parse().unwrap_or(Timestamp::UNIX_EPOCH);
        Revision {
            number: text(&metadata["labels"]["version"]).parse().unwrap_or_default(),
            record: text(&metadata["name"]),
            status: text(&metadata["labels"]["status"]),
            digest: text(&metadata["labels"][DIGEST]),
            age: Timestamp::now().duration_since(made).try_into().unwrap_or_default(),
        }
    };
    let mut history: Vec<Revision> = api.list(&path).await?.iter().map(revision).collect();
    history.sort_by_key(|revision| revision.number);
    Ok(history)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Install,
    Upgrade,
    /// Uninstall, then install.
    Reinstall,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Plan {
    Done,
    /// Somebody else's helm may be at work.
    Busy,
    Aborted,
    /// `forget` is the record of a revision that was interrupted. While it is pending, helm does nothing more.
    Run {
        forget: Option<String>,
        action: Action,
    },
}

/// `was_ours` says that our own last run never came to its end.
pub(crate) fn plan(history: &[Revision], digest: &str, wanted: &Wanted, was_ours: bool) -> Plan {
    let run = |action| Plan::Run { forget: None, action };
    let Some((last, earlier)) = history.split_last() else { return run(Action::Install) };
    let has_failed = |revision: &Revision| revision.status == "failed" && revision.digest == digest;
    // A helm that is told to stop, as at a shutdown, records a failure that says nothing about the chart.
    let is_open = last.status.starts_with("pending") || (was_ours && has_failed(last));
    match last.status.as_str() {
        "deployed" if last.digest == digest => Plan::Done,
        "uninstalled" => run(Action::Install),
        "uninstalling" => run(Action::Reinstall),
        _ if is_open && !was_ours && last.age < wanted.timeout => Plan::Busy,
        _ if is_open => {
            let is_first = earlier.last().is_none_or(|before| before.status == "uninstalled");
            let action = if is_first { Action::Install } else { Action::Upgrade };
            Plan::Run { forget: Some(last.record.clone()), action }
        }
        _ if has_failed(last) => match wanted.policy() {
            Policy::Abort => Plan::Aborted,
            // What k3s's helm deployed is not given up because ours cannot upgrade it.
            _ if earlier.iter().any(|before| before.status == "deployed" && before.digest.is_empty()) => {
                run(Action::Upgrade)
            }
            // One failure may be the cluster's and not the chart's, so a release that has worked gets a second try.
            Policy::Reinstall if earlier.last().is_none_or(has_failed) => run(Action::Reinstall),
            Policy::Reinstall | Policy::Retry => run(Action::Upgrade),
        },
        _ => run(Action::Upgrade),
    }
}

/// helm's time-out is for each wait, and there are hooks before and after.
fn job(timeout: Duration) -> Job {
    Job { limit: timeout * 2 + Duration::from_secs(300), ..Job::default() }
}

fn command(verb: &str, namespace: &str, timeout: Duration) -> Vec<String> {
    vec![verb.to_owned(), format!("--namespace={namespace}"), format!("--timeout={}s", timeout.as_secs())]
}

pub(crate) fn deploy(wanted: &Wanted, values: &Values, archive: Vec<u8>, is_upgrade: bool) -> Job {
    let (chart, config) = (&wanted.chart, &wanted.config);
    let mut job = job(wanted.timeout);
    let mut step = command(if is_upgrade { "upgrade" } else { "install" }, &wanted.namespace, wanted.timeout);
    // By default as helm 3 did it, where a field that somebody else has changed does not fail an upgrade.
    let server_side = match config.server_side.as_deref().or(chart.server_side.as_deref()) {
        Some("auto") if is_upgrade => "auto",
        Some("auto" | "true") => "true",
        _ => "false",
    };
    let forces = config.force_conflicts.or(chart.force_conflicts) == Some(true) && server_side != "false";
    let switches = [
        ("--hide-notes", true),
        // Otherwise helm keeps the old values when there are no new ones.
        ("--reset-values", is_upgrade),
        ("--replace", !is_upgrade),
        ("--create-namespace", !is_upgrade && chart.create_namespace),
        ("--take-ownership", chart.take_ownership),
        ("--force-conflicts", forces),
    ];
    step.extend(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(switch, _)| switch.to_owned()));
    step.extend([format!("--server-side={server_side}"), format!("--labels={DIGEST}={}", values.digest)]);
    step.extend(values.arguments(&mut job));
    step.extend(["--".to_owned(), wanted.release.clone(), job.add("chart.tgz", archive)]);
    job.steps.push(step);
    job
}

/// What to add to the error of a failed [`deploy`].
pub(crate) fn hint(output: &str, wanted: &Wanted) -> &'static str {
    let is_missing = output.contains(&format!("namespaces \"{}\" not found", wanted.namespace));
    if is_missing && !wanted.chart.create_namespace { "; make the namespace, or set createNamespace: true" } else { "" }
}

pub(crate) fn uninstall(namespace: &str, release: &str, timeout: Duration, with_hooks: bool) -> Job {
    let mut step = command("uninstall", namespace, timeout);
    step.extend((!with_hooks).then(|| "--no-hooks".to_owned()));
    step.extend(["--ignore-not-found", "--", release].map(str::to_owned));
    Job { steps: vec![step], ..job(timeout) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::json;

    use super::Action::*;
    use super::*;
    use crate::spec::tests::{fixed, wanted};

    /// Each revision is `STATUS:DIGEST`, and the wanted digest is `new`.
    fn decide(history: &str, policy: &str, was_ours: bool, age: u64) -> Plan {
        let revision = |text: &str| {
            let (status, digest) = text.split_once(':').unwrap();
            let age = Duration::from_secs(age);
            Revision { record: text.into(), status: status.into(), digest: digest.into(), age, number: 0 }
        };
        let history: Vec<_> = history.split_whitespace().map(revision).collect();
        plan(&history, "new", &wanted(json!({"failurePolicy": policy})), was_ours)
    }

    #[test]
    fn the_failure_policy_acts_only_on_a_failure_of_the_same_inputs() {
        let run = |action| Plan::Run { forget: None, action };
        for (history, policy, expected) in [
            ("", "abort", run(Install)),
            ("deployed:new", "reinstall", Plan::Done),
            ("deployed:old", "reinstall", run(Upgrade)),
            ("uninstalled:new", "abort", run(Install)),
            ("failed:new", "reinstall", run(Reinstall)),
            ("deployed:old failed:new", "reinstall", run(Upgrade)),
            ("deployed:old failed:new failed:new", "reinstall", run(Reinstall)),
            ("deployed:old failed:new failed:new", "retry", run(Upgrade)),
            ("deployed: failed:new failed:new", "reinstall", run(Upgrade)),
            ("deployed:old failed:new", "abort", Plan::Aborted),
            ("deployed:old failed:bad failed:bad", "reinstall", run(Upgrade)),
            ("deployed:old failed:bad", "abort", run(Upgrade)),
        ] {
            assert_eq!(decide(history, policy, false, 0), expected, "{history} {policy}");
        }
    }

    #[test]
    fn a_pending_revision_is_forgotten_unless_it_may_be_somebody_elses() {
        let forget = |record: &str, action| Plan::Run { forget: Some(record.into()), action };
        let upgrading = "deployed:old pending-upgrade:new";
        assert_eq!(decide(upgrading, "abort", true, 0), forget("pending-upgrade:new", Upgrade));
        assert_eq!(decide(upgrading, "abort", false, 0), Plan::Busy);
        assert_eq!(decide(upgrading, "abort", false, 301), forget("pending-upgrade:new", Upgrade));
        assert_eq!(decide("pending-install:new", "abort", true, 0), forget("pending-install:new", Install));
        assert_eq!(decide("deployed:old failed:new", "abort", true, 0), forget("failed:new", Upgrade));
    }

    #[test]
    fn create_namespace_is_suggested_only_where_it_would_help() {
        let (wanted, missing) =
            (wanted(json!({"targetNamespace": "x"})), |name| format!("namespaces {name:?} not found"));
        assert!(hint(&missing("x"), &wanted).contains("createNamespace: true"));
        assert_eq!(hint(&missing("other"), &wanted), "");
    }

    proptest! {
        #![proptest_config(fixed())]

        #[test]
        fn a_release_that_worked_is_uninstalled_only_after_two_failures_in_a_row(
            later in proptest::collection::vec(select(vec!["failed:new", "failed:old", "pending-upgrade:new"]), 0..5),
            was_ours: bool,
        ) {
            let plan = decide(&format!("deployed:old {}", later.join(" ")), "reinstall", was_ours, 999);
            let destroys = matches!(plan, Plan::Run { action: Reinstall, .. });
            prop_assert_eq!(destroys, !was_ours && later.ends_with(&["failed:new", "failed:new"]));
        }
    }
}
