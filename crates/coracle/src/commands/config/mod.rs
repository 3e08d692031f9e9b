//! `coracle config show`: the effective settings and where each came from.

mod registries;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Subcommand, ValueEnum};
use coracle_config::{AgentFlags, Resolved, ServerFlags, Setting, Value};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Print each flag's value and its source; starts nothing
    #[command(subcommand)]
    Show(Subject),
}

#[derive(Subcommand)]
enum Subject {
    /// The settings that `coracle server` would run with
    // Here -o is the output format.
    #[command(mut_arg("write-kubeconfig", |arg| arg.short(None)))]
    Server(Show<ServerFlags>),
    /// The settings that `coracle agent` would run with
    Agent(Show<AgentFlags>),
    /// Where images are pulled from: each registry's endpoints in order, rewrites, TLS and credentials
    Registries(registries::Args),
}

#[derive(clap::Args)]
struct Show<Flags: clap::Args> {
    /// How to print
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// Print tokens and passwords instead of hiding them
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Action::Show(subject) = args.action;
    let (resolved, format, show_secrets) = match subject {
        Subject::Server(show) => (show.flags.resolve(), show.output, show.show_secrets),
        Subject::Registries(args) => return registries::run(args),
        Subject::Agent(show) => (show.flags.resolve(), show.output, show.show_secrets),
    };
    for warning in resolved.warnings() {
        eprintln!("warning: {warning}");
    }
    resolved.problems().clone().into_result(())?;

    let value_of = if show_secrets { Setting::exposed_value } else { Setting::value };
    let report = match format {
        Format::Text => as_text(&resolved, value_of),
        Format::Json => as_json(&resolved, value_of),
    };
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn as_json(resolved: &Resolved, value_of: fn(&Setting) -> Value) -> String {
    let entry = |setting: &Setting| {
        let value = match value_of(setting) {
            Value::Switch(on) => json!(on),
            Value::Text(text) => json!(text),
            Value::List(items) => json!(items),
        };
        (setting.name().to_owned(), json!({ "value": value, "source": setting.source() }))
    };
    format!("{:#}\n", serde_json::Value::Object(resolved.settings().iter().map(entry).collect()))
}

/// What the user set comes first, since that is what they look for. A list takes a line for each value.
fn as_text(resolved: &Resolved, value_of: fn(&Setting) -> Value) -> String {
    const WIDEST_ALIGNED_VALUE: usize = 48;
    let (set, defaults): (Vec<_>, Vec<_>) = resolved.settings().iter().partition(|setting| setting.is_set());
    let mut rows = vec![("FLAG", "VALUE".to_owned(), "SOURCE".to_owned())];
    for setting in set.into_iter().chain(defaults) {
        let values = match value_of(setting) {
            Value::Switch(on) => vec![on.to_string()],
            Value::Text(text) => vec![text],
            Value::List(items) => items,
        };
        let mut values =
            values.into_iter().map(|text| if text.contains(char::is_control) { format!("{text:?}") } else { text });
        rows.push((setting.name(), values.next().unwrap_or_default(), setting.source()));
        rows.extend(values.map(|value| ("", value, String::new())));
    }
    let names = rows.iter().map(|(name, ..)| name.len()).max().unwrap_or(0);
    let values = rows.iter().map(|(_, value, _)| value.len()).max().unwrap_or(0).min(WIDEST_ALIGNED_VALUE);
    let line = |(name, value, source)| format!("{name:names$}  {value:values$}  {source}").trim_end().to_owned() + "\n";
    rows.into_iter().map(line).collect()
}
