//! The checks that a start makes, as findings.

use coracle_host::machine::{Machine, Problem};
use coracle_host::ports;
use coracle_host::process::Running;

use crate::examine::{Case, Notes};
use crate::{Id, Level, State};

pub(super) fn cgroups(case: &Case, notes: &Notes) {
    if !case.subject.runs_pods() {
        return;
    }
    for problem in Machine::detect().problems() {
        let id = match problem {
            Problem::MissingCapability(_) if !case.is_root => continue,
            Problem::MissingCapability(_) => Id::Capability,
            Problem::NoMemoryCgroup => Id::MemoryCgroup,
            Problem::NoCgroups | Problem::MissingController(_) => Id::Cgroup,
        };
        notes.found(id.quoting(Level::Problem, &problem.to_string(), ""));
    }
}

pub(super) fn settings(case: &Case, notes: &Notes) {
    const FIX: &str = "correct that setting; `coracle config show` says where it comes from";
    let subject = &case.subject;
    let mut refusals: Vec<_> = subject.resolved.problems().iter().map(str::to_owned).collect();
    if !subject.knows_flags {
        let role = subject.resolved.role();
        notes.skipped(format!(
            "the node's flags are not known, so defaults stand in; give them, as in `coracle doctor {role} FLAGS`"
        ));
    } else if case.is_root {
        refusals.extend(subject.mistakes.iter().cloned().chain((subject.start_up.refusals)(subject)));
    } else {
        refusals.extend(subject.mistakes.iter().cloned());
    }
    if !case.is_root {
        notes.needs_root();
        refusals.retain(|refusal| !refusal.contains("Permission denied"));
    }
    // These have findings of their own.
    let mut elsewhere: Vec<_> = Machine::detect().problems().iter().map(ToString::to_string).collect();
    if let Some(network) = subject.server().map(|server| &server.network) {
        let addresses = subject.addresses(network.services.all());
        elsewhere.extend(addresses.into_iter().filter_map(|address| network.node_address_problem(address)));
    }
    refusals.retain(|refusal| !elsewhere.contains(refusal));
    notes.all(refusals.iter().map(|refusal| Id::Settings.quoting(Level::Problem, refusal, FIX)));
    notes.all(subject.resolved.warnings().iter().map(|warning| Id::Settings.quoting(Level::Warning, warning, FIX)));
}

pub(super) fn ports(case: &Case, notes: &Notes) {
    const FIX: &str = "stop that, or move one of the two";
    let subject = &case.subject;
    // Whoever holds them may be the node itself.
    if subject.state == State::Unknown || !case.is_root && subject.state != State::New {
        return notes.needs_root();
    }
    if case.is_running() && subject.pid.is_none() {
        return notes.skipped("the node runs in another container; run this there");
    }
    let taken = (subject.start_up.taken_ports)(subject);
    notes.all(taken.iter().map(|taken| Id::PortTaken.quoting(Level::Problem, taken, FIX)));

    let mut holders = Vec::new();
    for (device, port) in case.overlay_devices() {
        if subject.topology.links.iter().all(|link| link.name != device) && is_udp_bound(port) {
            holders.push(("UDP", port, "the overlay", ports::udp_holder(port)));
        }
    }
    if subject.runs_pods() && case.config.as_ref().is_some_and(|config| config.has_built_in_dns()) {
        let port = coracle_watch::DNS_PORT;
        let found = [("UDP", ports::udp_holder(port)), ("TCP", ports::holder(port))];
        let held = found.into_iter().filter(|(_, holder)| holder.is_some());
        holders.extend(held.map(|(protocol, holder)| (protocol, port, "cluster DNS", holder)));
    }
    for (protocol, port, purpose, holder) in holders {
        let by = match holder {
            Some(holder) if Some(holder.pid) == subject.pid || is_packet_server(holder) => continue,
            Some(holder) => format!("{} (process {})", holder.name(), holder.pid),
            None => "another program, or a tunnel device that `ip -d link` shows".to_owned(),
        };
        notes.found(Id::PortTaken.problem(format!("{protocol} port {port}, for {purpose}, is in use by {by}"), FIX));
    }
}

fn is_udp_bound(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    ["/proc/net/udp", "/proc/net/udp6"].iter().filter_map(|table| std::fs::read_to_string(table).ok()).any(|table| {
        let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.any(|row| matches!(row[..], [_, local, _, "07", ..] if local.ends_with(&suffix)))
    })
}

fn is_packet_server(process: Running) -> bool {
    let words = std::fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
    words.split(|&byte| byte == 0).nth(1) == Some(&b"packet-server"[..])
}
