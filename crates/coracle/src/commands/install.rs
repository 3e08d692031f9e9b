//! `coracle install`: makes this machine a node, as a systemd service.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use coracle_config::{AgentFlags, Problems, Resolved, Role, ServerFlags};
use coracle_install::{Installation, Request, Start};

#[derive(clap::Args)]
#[command(after_help = "Flags are kept from one run to the next; a blank one, as in --node-name=\"\", is taken back.")]
pub struct Args {
    #[command(subcommand)]
    role: As,
}

#[derive(clap::Subcommand)]
enum As {
    /// Install `coracle server`, with these flags
    Server(Options<ServerFlags>),
    /// Install `coracle agent`, with these flags
    Agent(Options<AgentFlags>),
    /// Link k3s, kubectl, crictl and ctr to Coracle in /usr/local/bin, but for those that are on the PATH already
    Links,
}

#[derive(clap::Args)]
struct Options<Flags: clap::Args> {
    /// Leave the start, or the restart, to the next boot
    #[arg(long, conflicts_with = "wait")]
    no_start: bool,
    /// How long to wait for the node to be ready; 0 does not wait
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = super::killall::duration)]
    wait: Duration,
    /// Install although `coracle check-config` finds this problem [repeatable]
    #[arg(long, value_name = "ID", hide_possible_values = true, value_parser = super::doctor::finding_ids())]
    despite: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (role, matches, no_start, wait, despite) = match &args.role {
        As::Server(it) => (Role::Server, it.flags.matches(), it.no_start, it.wait, &it.despite),
        As::Agent(it) => (Role::Agent, it.flags.matches(), it.no_start, it.wait, &it.despite),
        As::Links => return coracle_install::make_links(&mut say).map(|()| ExitCode::SUCCESS),
    };
    let start = match (no_start, wait) {
        (true, _) => Start::Later,
        (false, Duration::ZERO) => Start::Now,
        (false, limit) => Start::AndWait(limit),
    };
    let installation = Installation::plan(&Request::from_command_line(role, matches))?;
    anyhow::ensure!(
        !installation.settings().is_rootless(),
        "`coracle install` makes a service of root's; run `coracle server --rootless` from a user unit with Delegate=yes"
    );
    check(installation.settings())?;
    super::doctor::check_host(installation.settings(), despite)?;
    installation.apply(start, &mut say)?;
    if let Start::AndWait(_) = start {
        let next = if role == Role::Server { "coracle kubectl get nodes" } else { "coracle status" };
        say(&format!("The {role} is ready. Next: sudo {next}"));
        say("For the commands k3s, kubectl, crictl and ctr: sudo coracle install links");
    }
    Ok(ExitCode::SUCCESS)
}

/// A terminal that has gone is no reason to stop half way.
pub(super) fn say(line: &str) {
    let _ = super::print(format!("{line}\n"));
}

/// The role's own checks, but that the service itself may be using the data directory.
#[tokio::main(flavor = "current_thread")]
async fn check(resolved: &Resolved) -> Result<()> {
    let outcome = match resolved.role() {
        Role::Server => super::server::checked_settings(resolved).await.map(drop),
        Role::Agent => super::agent::checked_settings(resolved).await.map(drop),
    };
    let Err(error) = outcome else { return Ok(()) };
    let service = coracle_install::service_pid().map(crate::node::another_coracle);
    let mut problems = Problems::new();
    for problem in error.downcast::<Problems>()?.iter() {
        if !service.as_ref().is_some_and(|service| problem.starts_with(service)) {
            problems.push(problem);
        }
    }
    Ok(problems.into_result(())?)
}
