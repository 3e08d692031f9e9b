//! The `coracle` binary: parse the command line, call a role or a tool, print for people.

mod cold_code;
mod commands;
mod logging;
mod node;
mod progress;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "coracle", version = version(), about = "Kubernetes in one file and one command")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster on this machine
    Server(coracle_config::ServerFlags),
    /// Run a node that joins a cluster
    Agent(coracle_config::AgentFlags),
    /// Show what runs and what it waits for
    Status(commands::status::Args),
    /// Run kubectl on this machine's cluster
    Kubectl(commands::clients::Args),
    /// Run ctr on this machine's containerd
    Ctr(commands::clients::Args),
    /// Manage the tokens that machines join with
    Token(commands::token::Args),
    /// Back up the datastore, and restore it
    Snapshot(commands::snapshot::Args),
    /// Reach many clusters behind this one's address
    Hub(commands::hub::Args),
    /// Show the effective settings and where each came from
    Config(commands::config::Args),
    /// Stop Coracle and every pod on this machine; data stays
    Killall(commands::killall::Args),
    /// Make throwaway clusters on this machine
    Sandbox(commands::sandbox::Args),
    /// Run the datastore alone
    Store(commands::store::Args),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

fn version() -> String {
    let programs =
        coracle_components::pinned_versions().into_iter().map(|(name, version)| format!("\n{name} {version}"));
    env!("CARGO_PKG_VERSION").to_owned() + &programs.collect::<String>()
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(coracle_policy::PLUGIN_NAME)) {
        return coracle_policy::plugin_main();
    }
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    run().unwrap_or_else(|error| {
        eprintln!("error: {}", describe(&error));
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let command = match std::env::args_os().nth(1).as_ref().and_then(|word| word.to_str()) {
        Some("kubectl") => return commands::clients::kubectl(),
        Some("ctr") => return commands::clients::ctr(),
        Some("packet-server") => return commands::packet_server::run(),
        _ => Cli::parse().command,
    };
    match command {
        Command::Server(flags) => commands::server::run(flags),
        Command::Agent(flags) => commands::agent::run(flags),
        Command::Status(args) => commands::status::run(args),
        Command::Kubectl(_) => commands::clients::kubectl(),
        Command::Ctr(_) => commands::clients::ctr(),
        Command::Token(args) => commands::token::run(args),
        Command::Snapshot(args) => commands::snapshot::run(args),
        Command::Hub(args) => commands::hub::run(args),
        Command::Config(args) => commands::config::run(args),
        Command::Killall(args) => commands::killall::run(args),
        Command::Sandbox(args) => commands::sandbox::run(args),
        Command::Store(args) => commands::store::run(args),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "coracle", &mut script);
            commands::print(script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// The error and its causes, leaving out a cause that the text already holds.
fn describe(error: &anyhow::Error) -> String {
    let add = |text: String, cause: String| if text.contains(&cause) { text } else { format!("{text}: {cause}") };
    error.chain().map(ToString::to_string).reduce(add).unwrap_or_default()
}
