//! `coracle migrate`: takes this machine over from k3s, or gives it back.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_components::Minor;
use coracle_config::{AgentSettings, Layout, Problems, Resolved, Role, ServerSettings};
use coracle_install::Start;
use coracle_migrate::{Plan, Request, Source, Undo};

use super::install::say;
use super::killall;
use crate::node::{self, Host};

const PATIENCE: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
pub struct Args {
    /// List what carries over and what does not, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go back to k3s, with the changes made since
    #[arg(long, conflicts_with_all = ["unit", "to", "k3s_version", "without", "no_start", "k3s"])]
    undo: bool,
    /// With --undo: lose what k3s has written, if it has run since the migration
    #[arg(long, requires = "undo")]
    overwrite: bool,
    /// k3s's service, if it has several or another name
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
    /// Coracle's data directory [default: /var/lib/coracle]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// The Kubernetes that k3s last ran, such as 1.34, where that cannot be found out
    #[arg(long, value_name = "MINOR")]
    k3s_version: Option<Minor>,
    /// Leave out this flag of k3s [repeatable]
    #[arg(long, value_name = "FLAG")]
    without: Vec<String>,
    /// Install the service, but do not start it
    #[arg(long)]
    no_start: bool,
    /// k3s's command line, from `server` or `agent` on, in place of its service's
    #[arg(last = true, value_name = "K3S")]
    k3s: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(coracle_host::users::is_root(), "only root can migrate; use sudo");
    let _turn = (!args.dry_run).then(coracle_migrate::take_turn).transpose()?;
    let is_copied = !args.undo && coracle_migrate::is_copied()?;
    if args.undo {
        undo(&args)?;
    } else if !is_copied {
        let source = Source::find(args.unit.as_deref(), &args.k3s)?;
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path = std::env::join_paths(std::env::split_paths(&path).chain([source.tools()]))?;
        // SAFETY: the first other thread is the runtime's, which starts below.
        unsafe { std::env::set_var("PATH", path) };
        migrate(&source, &args)?;
    }
    if args.dry_run {
        say(if is_copied { "This machine is already migrated." } else { "Nothing was changed." });
    } else if !args.undo {
        coracle_migrate::finish(if args.no_start { Start::Later } else { Start::AndWait(PATIENCE) }, &mut say)?;
    }
    Ok(ExitCode::SUCCESS)
}

#[tokio::main]
async fn migrate(source: &Source, args: &Args) -> Result<()> {
    let request = Request { to: args.to.clone(), k3s_version: args.k3s_version, without: args.without.clone() };
    let host = Host::read().await?;
    let mut plan = Plan::make(source, &request, &host.facts).await?;
    check(&plan.resolved, source.layout(), &host, &mut plan.problems);
    say(&plan.listing.to_string());
    if args.dry_run {
        return Ok(plan.problems.into_result(())?);
    }
    let node = killall::node(plan.layout()?);
    plan.apply(&node, &mut say).await
}

#[tokio::main]
async fn undo(args: &Args) -> Result<()> {
    let undo = Undo::plan(args.overwrite, &Host::read().await?.facts).await?;
    say(&undo.listing.to_string());
    if args.dry_run {
        return Ok(undo.problems.into_result(())?);
    }
    let node = killall::node(undo.layout.clone());
    undo.apply(&node, &mut say).await
}

/// What would keep the node from starting afterwards.
fn check(resolved: &Resolved, k3s: &Layout, host: &Host, problems: &mut Problems) {
    // A k3s that runs has every port, which would bury the one line that matters.
    let checks_ports = problems.is_empty();
    let (found, layout, bind, ports) = match resolved.role() {
        Role::Server => {
            let (settings, mut found) = ServerSettings::best_effort(resolved, &host.facts);
            super::server::check(&settings, &host.topology, &mut found);
            if !settings.disabled.agent {
                coracle_agent::check_containerd(k3s, &settings.runtime, &mut found);
            }
            (found, settings.layout.clone(), settings.listen.bind_address, settings.ports())
        }
        Role::Agent => {
            let (settings, mut found) = AgentSettings::best_effort(resolved, &host.facts);
            coracle_agent::check_agent(&settings, &mut found);
            coracle_agent::check_containerd(k3s, &settings.runtime, &mut found);
            (found, settings.layout.clone(), settings.node.bind_address, settings.ports())
        }
    };
    found.iter().for_each(|problem| problems.push(problem));
    if checks_ports {
        node::check_ports(&layout, None, bind, &ports, problems);
    }
}
