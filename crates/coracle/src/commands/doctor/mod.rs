//! `coracle doctor` and `coracle check-config`: what is wrong, and the fix.

mod subject;

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_config::{AgentFlags, Problems, Resolved, ServerFlags};
use coracle_doctor::{Event, Finding, Id, Level, Options, Report, Scope, State};

use crate::node::locate::DataDir;

const HOST_LIMIT: Duration = Duration::from_secs(30);
const LONGEST_LIMIT: Duration = Duration::from_secs(3600);
const ARCHIVE_LIMIT: Duration = Duration::from_secs(10);
/// Shells give higher statuses a meaning.
const HIGHEST_STATUS: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if it finds a problem, and with 0 if it finds only warnings or nothing.")]
pub struct Args {
    /// Also write a support archive (.tar.gz) with no secrets in it
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = "Exits with the number of problems, as k3s's does.")]
pub struct CheckConfigArgs {
    /// A kernel's configuration, to check in place of the running one's
    #[arg(value_name = "KERNEL_CONFIG", env = "CONFIG")]
    kernel_config: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    data_dir: DataDir,
    /// How to print
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Report after this long, whatever still hangs
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = limit)]
    timeout: Duration,
    #[command(subcommand)]
    role: Option<As>,
}

#[derive(clap::Subcommand)]
enum As {
    /// Check for `coracle server` with these flags, in place of the node's own
    Server(ServerFlags),
    /// Check for `coracle agent` with these flags, in place of the node's own
    Agent(AgentFlags),
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

fn limit(text: &str) -> Result<Duration, &'static str> {
    let limit = humantime::parse_duration(text).ok();
    limit.filter(|limit| (Duration::from_secs(1)..=LONGEST_LIMIT).contains(limit)).ok_or("give 1s to 1h, as in 45s")
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.common.role.is_some() {
        return diagnose(args);
    }
    let layout = args.common.data_dir.layout()?;
    // SAFETY: this command has started no thread.
    unsafe { crate::node::rootless::beside_node(&layout, || diagnose(args)) }
}

fn diagnose(Args { archive, common }: Args) -> Result<ExitCode> {
    let options =
        Options { scope: Scope::Everything, limit: common.timeout, archive: archive.is_some(), kernel_config: None };
    let (report, events) = common.examine(options)?;
    common.print(&report, "")?;
    if let Some(path) = archive {
        write_archive(&path, &coracle_doctor::pack(&report, &events)?)?;
        eprintln!("Wrote {}. It names this cluster's machines, addresses and pods.", path.display());
    }
    Ok(if report.problems().next().is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn check_config(CheckConfigArgs { kernel_config, common }: CheckConfigArgs) -> Result<ExitCode> {
    let kernel_config = kernel_config.map(std::path::absolute).transpose()?;
    let (report, _) =
        common.examine(Options { scope: Scope::Host, limit: common.timeout, archive: false, kernel_config })?;
    let problems = report.problems().count();
    common.print(
        &report,
        &if problems == 0 { "STATUS: pass\n".into() } else { format!("STATUS: {problems} (fail)\n") },
    )?;
    Ok(ExitCode::from(u8::try_from(problems).unwrap_or(u8::MAX).min(HIGHEST_STATUS)))
}

/// For `install`. Prints warnings, and refuses for each problem whose id is not in `despite`.
pub(super) fn check_host(resolved: &Resolved, despite: &[String]) -> Result<()> {
    let report = coracle_doctor::check_host(subject::with_settings(resolved.clone())?, HOST_LIMIT);
    let mut problems = Problems::new();
    // The role's own checks have spoken of the settings.
    for Finding { level, id, evidence, fix } in report.findings.iter().filter(|finding| finding.id != Id::Settings) {
        let id = id.as_str();
        if *level == Level::Warning || despite.iter().any(|allowed| allowed == id) {
            eprintln!("warning: {evidence}; {fix}");
        } else {
            problems.push(format!("{evidence} (to install all the same, add --despite {id}); {fix}"));
        }
    }
    Ok(problems.into_result(())?)
}

pub(super) fn finding_ids() -> clap::builder::PossibleValuesParser {
    clap::builder::PossibleValuesParser::new(Id::ALL.iter().map(|id| id.as_str()))
}

impl Common {
    fn examine(&self, options: Options) -> Result<(Report, Vec<Event>)> {
        ensure!(self.role.is_none() || !self.data_dir.is_given(), "put --data-dir after `server` or `agent`");
        let events = in_second_process(self.timeout, |sink| {
            let subject = match &self.role {
                Some(As::Server(flags)) => subject::with_settings(flags.resolve()),
                Some(As::Agent(flags)) => subject::with_settings(flags.resolve()),
                None => subject::of_this_machine(&self.data_dir),
            };
            subject.map(|subject| coracle_doctor::examine(subject, options, sink))
        })?;
        Ok((Report::of(&events, self.timeout), events))
    }

    fn print(&self, report: &Report, last_line: &str) -> Result<()> {
        Ok(super::print(match self.output {
            Format::Text => render(report) + last_line,
            Format::Json => serde_json::to_string_pretty(report)? + "\n",
        })?)
    }
}

fn in_second_process(limit: Duration, work: impl FnOnce(&coracle_doctor::Sink) -> Result<()>) -> Result<Vec<Event>> {
    let work = |sink: &coracle_doctor::Sink| {
        if let Err(error) = work(sink) {
            sink.send(Event::Failed(format!("{error:#}")));
        }
    };
    // SAFETY: these commands start no thread in this process.
    let events = unsafe { coracle_doctor::isolated(limit, work) }.context("cannot start a process for the checks")?;
    match events.iter().find(|event| matches!(event, Event::Failed(_))) {
        Some(Event::Failed(cause)) => bail!("{cause}"),
        _ => Ok(events),
    }
}

/// Never over a file that is there, nor through a link: others may be able to read those.
fn write_archive(path: &Path, bytes: &[u8]) -> Result<()> {
    let failed = || format!("cannot write {}; name a new file on a disk that works", path.display());
    let events = in_second_process(ARCHIVE_LIMIT, |_| {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).with_context(failed)?;
        file.write_all(bytes).inspect_err(|_| drop(std::fs::remove_file(path))).with_context(failed)
    })?;
    ensure!(matches!(events.last(), Some(Event::Done)), failed());
    Ok(())
}

fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    if let Some(role) = &report.role {
        let node = match report.state {
            State::New => format!("this machine, for a new {role}"),
            State::Stopped => format!("this stopped {role}"),
            State::Running => format!("this running {role}"),
            State::Unknown => "this machine".to_owned(),
        };
        let checked: Vec<_> = report.checked.iter().map(String::as_str).collect();
        lines.push(format!("Checked {node}: {}.\n", checked.join(", ")));
    }
    for Finding { level, id, evidence, fix } in &report.findings {
        let level = if *level == Level::Problem { "PROBLEM" } else { "WARNING" };
        let indent = |text: &str| text.replace('\n', "\n  ");
        lines.push(format!("{level} {}: {}\n  Fix: {}\n", id.as_str(), indent(evidence), indent(fix)));
    }
    if !report.unchecked.is_empty() {
        let rows = report.unchecked.iter().map(|unchecked| format!("  {}: {}\n", unchecked.check, unchecked.why));
        lines.push(format!("Not checked, or only in part:\n{}", rows.collect::<String>()));
    }
    let count = |number: usize, what: &str| match number {
        0 => format!("no {what}s"),
        1 => format!("1 {what}"),
        _ => format!("{number} {what}s"),
    };
    let problems = report.problems().count();
    lines.push(format!(
        "Found {} and {}.\n",
        count(problems, "problem"),
        count(report.findings.len() - problems, "warning")
    ));
    lines.join("\n")
}
