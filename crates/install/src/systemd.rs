//! Talks to systemd through its own commands.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coracle_supervise::Report;

use crate::units::SERVICE;

const POLL: Duration = Duration::from_millis(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn systemctl(arguments: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(arguments).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn is_shutting_down() -> bool {
    // Its exit code is the same for every state but one.
    let state = Command::new("systemctl").arg("is-system-running").output();
    state.is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}

/// The process of the installed service, while it runs.
pub fn service_pid() -> Option<u32> {
    State::read().ok()?.get("MainPID").parse().ok().filter(|&pid| pid != 0)
}

#[derive(Debug)]
pub struct State(BTreeMap<String, String>);

#[derive(Debug, PartialEq, Eq)]
enum Progress<'a> {
    Ready,
    Failed,
    Starting(&'a str),
}

impl State {
    pub fn read() -> Result<Self> {
        let wanted = "--property=ActiveState,SubState,StatusText,InvocationID,MainPID,Job";
        Ok(Self::parse(&systemctl(&["show", wanted, SERVICE])?))
    }

    fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(|line| line.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect())
    }

    fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// Differs from one start of the service to the next.
    pub fn run(&self) -> &str {
        self.get("InvocationID")
    }

    pub fn is_up_or_starting(&self) -> bool {
        matches!(self.get("SubState"), "running" | "start")
    }

    /// `replaced` is the run that a restart was to end, whose state is of no interest.
    fn progress(&self, replaced: Option<&str>) -> Progress<'_> {
        let (is_new, has_job) = (replaced != Some(self.run()), !matches!(self.get("Job"), "" | "0"));
        let status = self.get("StatusText");
        match (self.get("ActiveState"), self.get("SubState")) {
            ("active", _) if is_new => Progress::Ready,
            (_, "auto-restart") if is_new => Progress::Failed,
            ("failed" | "inactive", _) if !has_job => Progress::Failed,
            (_, "start") if is_new && status.starts_with(Report::FAILING) => Progress::Failed,
            (_, "start") if is_new && status.starts_with("Waiting") => Progress::Starting(status),
            _ => Progress::Starting(""),
        }
    }
}

pub fn await_ready(replaced: Option<&str>, limit: Duration, say: &mut dyn FnMut(&str)) -> Result<()> {
    let (began, mut said) = (Instant::now(), String::new());
    loop {
        let asked = Instant::now();
        let state = State::read()?;
        // On a slow machine the asking would otherwise take a good part of the processor from the start.
        let pause = POLL.max(asked.elapsed() * 10).min(LONGEST_PAUSE);
        match state.progress(replaced) {
            Progress::Ready => return Ok(()),
            Progress::Failed => bail!(
                "the service did not start:\n{}\nMend that and run this again. Until then systemd goes on trying; \
                 `journalctl -u coracle` has the whole log",
                cause(&state, began.elapsed())
            ),
            Progress::Starting(status) if !status.is_empty() && status != said => {
                say(status);
                status.clone_into(&mut said);
            }
            Progress::Starting(_) => {}
        }
        ensure!(
            began.elapsed() < limit,
            "the node is not ready after {} s, and goes on trying; `coracle status` shows how it is. {said}",
            limit.as_secs()
        );
        std::thread::sleep(pause);
    }
}

fn cause(state: &State, since: Duration) -> String {
    let status = state.get("StatusText");
    if status.starts_with(Report::FAILING) {
        return format!("  {status}");
    }
    // The last words may still be on their way to the journal.
    let _ = Command::new("journalctl").arg("--sync").output();
    let since = format!("--since=-{}s", since.as_secs() + 2);
    let log = Command::new("journalctl").args(["--unit", SERVICE, "--output=cat", "--lines=20", &since]).output();
    let log = log.map(|log| String::from_utf8_lossy(&log.stdout).into_owned()).unwrap_or_default();
    log.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_new_run_counts() {
        let cases = [
            ("active running old 7 Running", Progress::Starting("")),
            ("activating auto-restart old 7 ", Progress::Starting("")),
            ("inactive dead old 7 ", Progress::Starting("")),
            ("inactive dead old  ", Progress::Failed),
            ("activating start new 7 Waiting for a server", Progress::Starting("Waiting for a server")),
            ("activating start new 7 Failing: kubelet exited", Progress::Failed),
            ("activating auto-restart new  ", Progress::Failed),
            ("active running new  Running", Progress::Ready),
        ];
        for (words, wanted) in cases {
            let names = ["ActiveState", "SubState", "InvocationID", "Job", "StatusText"];
            let text: Vec<_> = names.iter().zip(words.splitn(5, ' ')).map(|(a, b)| format!("{a}={b}")).collect();
            assert_eq!(State::parse(&text.join("\n")).progress(Some("old")), wanted, "{words}");
        }
    }
}
