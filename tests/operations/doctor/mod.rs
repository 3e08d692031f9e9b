//! `coracle doctor` and `check-config`. Each fault is really caused, on a host of a sandbox.

mod archive;
mod cluster;
mod host;
mod node;

use serde_json::Value;

use crate::harness::{Host, PATIENCE, eventually, fake_clock};

struct Verdict {
    report: Value,
    status: usize,
}

/// `command` is a line of shell that prints a report as JSON.
#[track_caller]
fn ask(host: &Host, command: &str) -> Verdict {
    let output = host.sh(&format!("status=0; {command} || status=$?; echo $status"));
    let (json, status) = output.trim_end().rsplit_once('\n').unwrap_or_else(|| panic!("{command} printed {output}"));
    Verdict { report: serde_json::from_str(json).unwrap(), status: status.parse().unwrap() }
}

const DOCTOR: &str = "coracle doctor -o json";

/// The same, on a machine whose clock is off by `offset`.
fn doctor_at(host: &Host, offset: &str) -> String {
    host.write("/run/doctor-clock", offset);
    format!("env {} {DOCTOR}", fake_clock("/run/doctor-clock").join(" ").replace("--env=", ""))
}

impl Verdict {
    fn findings(&self) -> &[Value] {
        self.report["findings"].as_array().unwrap()
    }

    fn ids(&self) -> Vec<&str> {
        self.findings().iter().map(|finding| finding["id"].as_str().unwrap()).collect()
    }

    /// Each of `wanted` is an id, and words of its level, evidence or fix.
    fn has(&self, wanted: &[(&str, &[&str])]) -> Result<(), String> {
        for (id, words) in wanted {
            let fits = |finding: &Value| {
                let all = ["level", "evidence", "fix"].map(|part| finding[part].as_str().unwrap());
                finding["id"] == *id && !all.contains(&"") && words.iter().all(|word| all.join(" ").contains(word))
            };
            if !self.findings().iter().any(fits) {
                return Err(format!("no {id} with {words:?} in {:#}", self.report));
            }
        }
        let has_problem = self.findings().iter().any(|finding| finding["level"] == "problem");
        assert_eq!(has_problem, self.status != 0, "{:#}", self.report);
        Ok(())
    }

    #[track_caller]
    fn assert(&self, wanted: &[(&str, &[&str])]) {
        self.has(wanted).unwrap_or_else(|complaint| panic!("{complaint}"));
    }
}

#[track_caller]
fn await_findings(host: &Host, command: &str, wanted: &[(&str, &[&str])]) -> Verdict {
    eventually("the findings", PATIENCE, || {
        let verdict = ask(host, command);
        verdict.has(wanted).map(|()| verdict)
    })
}

/// Nothing is found, and nothing was left unchecked.
#[track_caller]
fn await_health(host: &Host) {
    eventually("a clean report", PATIENCE, || {
        let Verdict { report, status } = ask(host, DOCTOR);
        let is_clean = ["findings", "unchecked"].iter().all(|list| report[list].as_array().unwrap().is_empty());
        if is_clean && status == 0 { Ok(()) } else { Err(format!("{}: {report:#}", host.name())) }
    });
}

/// Runs a script when it is dropped, so that a failed test too leaves no fault behind.
struct Undo<'a>(&'a Host<'a>, String);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        let outcome = self.0.try_sh(&self.1);
        assert!(outcome.is_ok() || std::thread::panicking(), "{outcome:?}");
    }
}

#[track_caller]
fn cause<'a>(host: &'a Host<'a>, fault: &str, undo: &str) -> Undo<'a> {
    let undo = Undo(host, undo.to_owned());
    host.sh(fault);
    undo
}

/// `rules` go into a base chain on `hook`.
#[track_caller]
fn firewall<'a>(host: &'a Host<'a>, hook: &str, rules: &str) -> Undo<'a> {
    let table = format!("table inet doctor_{hook}");
    let script =
        format!("nft -f - <<E\n{table} {{\nchain {hook} {{\ntype filter hook {hook} priority 0; {rules}\n}}\n}}\nE");
    cause(host, &script, &format!("nft delete {table}"))
}
