//! The `coracle` binary: parse the command line, call a role or a tool, print for people.

mod cold_code;
mod commands;
mod invocation;
mod logging;
mod node;
mod progress;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_libc;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::invocation::Invocation;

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
    /// Make this machine a node, as a systemd service; or upgrade it
    Install(commands::install::Args),
    /// Remove Coracle from this machine; volumes and snapshots stay
    Uninstall(commands::uninstall::Args),
    /// Take this machine over from k3s, or give it back
    Migrate(commands::migrate::Args),
    /// Show what runs and what it waits for
    Status(commands::status::Args),
    /// Find what is wrong with this node, and say how to mend it
    Doctor(commands::doctor::Args),
    /// Check that this machine can run a node
    CheckConfig(commands::doctor::CheckConfigArgs),
    /// Run kubectl on this machine's cluster
    Kubectl(commands::clients::Args),
    /// Run crictl on this machine's container runtime
    Crictl(commands::clients::Args),
    /// Run ctr on this machine's containerd
    Ctr(commands::clients::Args),
    /// Manage the tokens that machines join with
    Token(commands::token::Args),
    /// Check, rotate and revoke certificates
    Certificate(commands::certificate::Args),
    /// Back up the datastore, and restore it
    Snapshot(commands::snapshot::Args),
    /// Save, list and delete snapshots as in k3s, also on another server
    EtcdSnapshot(commands::snapshot::k3s::Args),
    /// Encrypt Secrets in the datastore, and replace the key
    SecretsEncrypt(commands::secrets_encrypt::Args),
    /// Reach many clusters behind this one's address
    Hub(commands::hub::Args),
    /// Show the effective settings and where each came from
    Config(commands::config::Args),
    /// Stop Coracle and every pod on this machine; data stays
    Killall(commands::killall::Args),
    /// Write one file that holds Coracle, the upstream programs and images
    Bundle(commands::bundle::Args),
    /// Make throwaway clusters on this machine
    Sandbox(commands::sandbox::Args),
    /// Run the datastore alone
    Store(commands::store::Args),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Write a manual page for every command into a directory
    #[command(hide = true)]
    ManPages { dir: std::path::PathBuf },
}

fn version() -> String {
    let programs =
        coracle_components::pinned_versions().into_iter().map(|(name, version)| format!("\n{name} {version}"));
    env!("CARGO_PKG_VERSION").to_owned() + &programs.collect::<String>()
}

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_libc::load_no_modules();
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
    let Invocation { words, variables, wants_k3s_version } = Invocation::of(std::env::args_os());
    if wants_k3s_version {
        commands::print(invocation::k3s_version())?;
        return Ok(ExitCode::SUCCESS);
    }
    for (name, value) in variables {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var(name, value) };
    }
    let rest = words.get(1..).unwrap_or_default();
    let command = match words.first().and_then(|word| word.to_str()) {
        Some("kubectl") => return commands::clients::kubectl(rest),
        Some("crictl") => return commands::clients::crictl(rest),
        Some("ctr") => return commands::clients::ctr(rest),
        Some("packet-server") => return commands::packet_server::run(),
        _ => Cli::parse_from(std::env::args_os().take(1).chain(words.iter().cloned())).command,
    };
    match command {
        Command::Server(flags) => commands::server::run(flags),
        Command::Agent(flags) => commands::agent::run(flags),
        Command::Install(args) => commands::install::run(args),
        Command::Uninstall(args) => commands::uninstall::run(args),
        Command::Migrate(args) => commands::migrate::run(args),
        Command::Status(args) => commands::status::run(args),
        Command::Doctor(args) => commands::doctor::run(args),
        Command::CheckConfig(args) => commands::doctor::check_config(args),
        Command::Kubectl(_) => commands::clients::kubectl(rest),
        Command::Crictl(_) => commands::clients::crictl(rest),
        Command::Ctr(_) => commands::clients::ctr(rest),
        Command::Token(args) => commands::token::run(args),
        Command::Certificate(args) => commands::certificate::run(args),
        Command::Snapshot(args) => commands::snapshot::run(args),
        Command::EtcdSnapshot(args) => commands::snapshot::k3s::run(args),
        Command::SecretsEncrypt(args) => commands::secrets_encrypt::run(args),
        Command::Hub(args) => commands::hub::run(args),
        Command::Config(args) => commands::config::run(args),
        Command::Killall(args) => commands::killall::run(args),
        Command::Bundle(args) => commands::bundle::run(args),
        Command::ManPages { dir } => commands::man_pages::run(Cli::command(), &dir),
        Command::Sandbox(args) => commands::sandbox::run(args),
        Command::Store(args) => commands::store::run(args),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            let name =
                if coracle_config::Program::current() == coracle_config::Program::K3s { "k3s" } else { "coracle" };
            clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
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
