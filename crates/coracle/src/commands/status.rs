//! `coracle status`: what runs, and what it waits for.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use comfy_table::{Table, presets};
use coracle_supervise::ChildState;

use crate::node::locate::DataDir;
use crate::node::status::{self, Status};

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 when the node is ready, and with 1 otherwise.")]
pub struct Args {
    #[command(flatten)]
    data_dir: DataDir,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let status = status::ask(&args.data_dir.layout()?)?;
    super::print(match args.output {
        Format::Text => render(&status),
        Format::Json => serde_json::to_string_pretty(&status)? + "\n",
    })?;
    Ok(if status.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn render(status: &Status) -> String {
    let mut lines = vec![format!(
        "This {} is {}. Coracle {}, Kubernetes {}, up for {}.",
        status.role,
        if status.ready { "ready" } else { "not ready" },
        status.version,
        status.kubernetes_version,
        humantime::format_duration(Duration::from_secs(status.uptime_seconds))
    )];
    lines.extend(status.summaries.iter().map(|(topic, line)| {
        let mut letters = topic.chars();
        format!("{}{}: {line}", letters.next().unwrap_or_default().to_uppercase(), letters.as_str())
    }));
    lines.extend(status.report.waiting.iter().map(|wait| format!("Waiting, since {} s, for {wait}", wait.seconds)));
    lines.extend(status.report.warnings.iter().map(|warning| format!("Warning: {warning}")));
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["PROCESS", "STATE", "PID", "RESTARTS", "LOG"]);
    for process in &status.report.processes {
        let state = match process.state {
            ChildState::Running => "running",
            ChildState::Restarting => "restarting",
            ChildState::Stopped => "stopped",
        };
        let pid = process.pid.map_or("-".to_owned(), |pid| pid.to_string());
        table.add_row([&process.name, state, &pid, &process.restarts.to_string(), &process.log.display().to_string()]);
        lines.extend(process.last_exit.iter().map(|exit| format!("Before its last restart, {} {exit}", process.name)));
    }
    if !status.report.processes.is_empty() {
        lines.extend([String::new(), table.trim_fmt()]);
    }
    lines.join("\n") + "\n"
}
