//! `coracle killall`: stops the node and its pods. Data stays.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use coracle_config::Layout;
use coracle_install::Node;

use crate::node::locate::{self, DataDir};

const LONGEST: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    data_dir: DataDir,
    /// The most that a pod gets of its grace period; with 0 it is killed at once
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration)]
    grace_period: Duration,
    /// Act only if systemd is shutting the machine down, and then give pods up to 5 minutes
    #[arg(long, conflicts_with = "grace_period")]
    if_shutting_down: bool,
}

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let duration = coracle_config::parse_duration(text).map_err(|error| error.to_string())?;
    if duration > LONGEST { Err("that is over the limit of 24h".into()) } else { Ok(duration) }
}

pub(super) fn node(layout: Layout) -> Node {
    Node { lock: locate::lock(&layout), records: locate::records(&layout), programs: locate::programs(&layout), layout }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> Result<ExitCode> {
    let unit = "`systemctl --user stop UNIT`, or Ctrl-C";
    ensure!(!locate::has_rootless_server(), "a rootless server's pods end with it; stop it with {unit}");
    ensure!(coracle_host::users::is_root(), "only root can stop pods; use sudo");
    if args.if_shutting_down && !coracle_install::is_shutting_down() {
        return Ok(ExitCode::SUCCESS);
    }
    let node = node(args.data_dir.layout()?);
    node.stop_with_pods(if args.if_shutting_down { coracle_install::SHUTDOWN_GRACE } else { args.grace_period })
        .await?;
    let dir = node.layout.root().display();
    super::print(format!("Coracle and its pods are stopped. The data in {dir} is kept.\n"))?;
    Ok(ExitCode::SUCCESS)
}
