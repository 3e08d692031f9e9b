//! `coracle uninstall`: takes Coracle off this machine.

use std::io::{IsTerminal, stdin};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_config::Layout;
use coracle_install::{Extras, Kept, Removal};

use super::install::say;
use crate::node::locate::DataDir;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    data_dir: DataDir,
    /// Say what would be removed and kept, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also delete this node's local volumes
    #[arg(long)]
    delete_volumes: bool,
    /// Also delete this node's snapshots, but for those in S3
    #[arg(long)]
    delete_snapshots: bool,
    /// The most that a pod gets of its grace period
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = super::killall::duration)]
    grace_period: Duration,
    /// Do not ask first, as is done on a terminal
    #[arg(long, short)]
    yes: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> Result<ExitCode> {
    ensure!(coracle_host::users::is_root(), "only root can uninstall; use sudo");
    let layout = match coracle_install::installed_data_dir()?.filter(|_| !args.data_dir.is_given()) {
        Some(dir) => Layout::new(dir)?,
        None => args.data_dir.layout()?,
    };
    let extras = Extras { volumes: args.delete_volumes, snapshots: args.delete_snapshots };
    let removal = Removal::plan(super::killall::node(layout.clone()), extras)?;
    if args.dry_run {
        if removal.ends_pods() {
            say("Would stop Coracle and its pods, and remove their mounts, links, rules and cgroups");
        }
        let (datastore, doomed) = (layout.server_db(), Vec::from_iter(removal.doomed()));
        for path in &doomed {
            let what = if *path == datastore { ": the datastore, but for what is kept below" } else { "" };
            say(&format!("Would remove {}{what}", path.display()));
        }
        if doomed.is_empty() {
            say("Nothing would be removed");
        }
        list("Would keep", removal.kept());
        return Ok(ExitCode::SUCCESS);
    }
    if !args.yes && stdin().is_terminal() {
        list("Will keep", removal.kept());
        let dir = layout.root().display();
        super::print(format!(
            "This ends the node's pods and deletes its data in {dir}, with any datastore. Go on? [y/N]\n"
        ))?;
        let answer = stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    }
    let kept = removal.apply(args.grace_period, &mut say).await.context("not all is removed; run this again")?;
    list("Kept", &kept);
    say("Coracle is uninstalled.");
    Ok(ExitCode::SUCCESS)
}

fn list(verb: &str, kept: &[Kept]) {
    kept.iter().for_each(|Kept { path, why }| say(&format!("{verb} {}: {why}", path.display())));
}
