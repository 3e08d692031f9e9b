//! What the running node says of itself.

use coracle_host::process::Running;
use coracle_supervise::{ChildReport, ChildState, Report, WaitReport};

use crate::examine::{Case, Notes};
use crate::{Finding, Id, Level, State};

/// A start that takes longer is stuck.
const LONG_WAIT_SECONDS: u64 = 60;
/// A child that has died this often, and is this young, is only between two deaths.
const MANY_RESTARTS: u32 = 3;
const YOUNG_SECONDS: u64 = 10;
const TICKS_PER_SECOND: u64 = 100;

pub(super) fn check(case: &Case, notes: &Notes) {
    let (role, data_dir) = (case.subject.resolved.role(), case.subject.layout().root().display());
    match case.subject.state {
        State::New => return notes.skipped("Coracle has not run here yet"),
        State::Unknown => return notes.needs_root(),
        State::Stopped => {
            return notes.found(Id::NodeStopped.problem(
                format!("no Coracle is running with the data directory {data_dir}"),
                format!("mend the other findings, then start its service, or `coracle {role}`"),
            ));
        }
        State::Running if !case.is_root => return notes.needs_root(),
        State::Running => {}
    }
    let status = case.status().clone();
    let report = match status
        .and_then(|status| serde_json::from_value::<Report>(status).map_err(|error| error.to_string()))
    {
        Ok(report) => report,
        Err(cause) => {
            let process = case.subject.pid.map(|pid| format!(" as process {pid}")).unwrap_or_default();
            return notes.found(Id::NodeHung.problem(
                format!("Coracle runs{process} and gives no status: {cause}"),
                "look for overload with `uptime` and for a stalled disk; if there is neither, restart it, which stops no pod",
            ));
        }
    };
    notes.all(report.processes.iter().filter_map(failing));
    notes.all(report.waiting.iter().map(waiting));
    notes.all(report.warnings.iter().filter_map(|warning| warned(warning)));
}

fn failing(child: &ChildReport) -> Option<Finding> {
    let is_young = || child.pid.and_then(age_in_seconds).is_none_or(|age| age < YOUNG_SECONDS);
    let is_failing = child.state == ChildState::Restarting || child.restarts >= MANY_RESTARTS && is_young();
    let ChildReport { name, restarts, log, .. } = child;
    is_failing.then(|| {
        let exit = child.last_exit.as_deref().unwrap_or("ended");
        Id::ChildFailing.problem(
            format!("{name} does not stay up, after {restarts} restarts; it last {exit}"),
            format!(
                "correct what it complains of, often an argument given to it; all of its output is in {}",
                log.display()
            ),
        )
    })
}

fn age_in_seconds(pid: u32) -> Option<u64> {
    let uptime = std::fs::read_to_string("/proc/uptime").ok()?;
    let uptime: u64 = uptime.split('.').next()?.parse().ok()?;
    Some(uptime.saturating_sub(Running::find(pid)?.started() / TICKS_PER_SECOND))
}

fn waiting(wait: &WaitReport) -> Finding {
    Id::NodeWaiting.at(
        if wait.seconds < LONG_WAIT_SECONDS { Level::Warning } else { Level::Problem },
        format!("the node has waited {} s for {wait}", wait.seconds),
        "mend the other findings; the node goes on by itself once that is there",
    )
}

fn warned(warning: &str) -> Option<Finding> {
    // The checks of the firewall and the resolvers say these, from a fresher look.
    if warning.starts_with("a firewall in ") || warning.contains("forwarding there would be a loop") {
        return None;
    }
    Some(if warning.starts_with("no tunnel to ") {
        Id::TunnelMissing.problem(warning, "see that the server runs, and that its port is open to this node")
    } else if warning.contains("back in a loop") {
        Id::DnsLoop.quoting(Level::Problem, warning, "")
    } else {
        Id::NodeWarning.quoting(Level::Warning, warning, "mend what it names; the warning then goes by itself")
    })
}
