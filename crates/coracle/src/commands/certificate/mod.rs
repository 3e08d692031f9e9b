//! `coracle certificate`.

mod check;
mod revoke;
mod rotate_ca;
mod server;

use std::process::ExitCode;

use anyhow::Result;
use comfy_table::{Table, presets};
use coracle_server::leaves::{self, Service};

use super::print;
use crate::node::locate::{self, DataDir};
use crate::node::restart::{self, Run};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show when this machine's certificates expire
    Check {
        #[command(flatten)]
        selection: Selection,
        /// How to print them
        #[arg(long, short, value_name = "FORMAT", default_value = "text")]
        output: check::Format,
    },
    /// Give this machine's certificates new keys
    Rotate(Selection),
    /// Replace the cluster's authorities and its service-account key
    RotateCa(rotate_ca::Args),
    /// Have every server refuse a client certificate
    Revoke(revoke::Args),
    /// List the revoked certificates
    Revoked(revoke::List),
}

#[derive(clap::Args)]
struct Selection {
    /// Only these: admin, api-server, controller-manager, scheduler, supervisor, k3s-controller, k3s-server,
    /// cloud-controller, etcd, auth-proxy, kubelet, kube-proxy
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    service: Vec<Service>,
    #[command(flatten)]
    data_dir: DataDir,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Check { selection, output } => {
            return check::run(&leaves::find(&selection.data_dir.layout()?, &selection.service)?, output);
        }
        Action::Rotate(selection) => rotate(&selection)?,
        Action::RotateCa(args) => rotate_ca::run(&args)?,
        Action::Revoke(args) => revoke::run(&args)?,
        Action::Revoked(args) => revoke::list(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn rotate(selection: &Selection) -> Result<()> {
    let layout = selection.data_dir.layout()?;
    let (leaves, run) = (leaves::find(&layout, &selection.service)?, Run::present(&layout));
    let backup = leaves::order_new_keys(&layout, &leaves)?;
    print(format!("The old certificates and keys are kept in {}.\n", backup.display()))?;
    if !restart::ask(&layout) {
        let is_running = coracle_host::lock::holder(&locate::lock(&layout))?.is_some();
        let step = if is_running { "Restart" } else { "Start" };
        return Ok(print(format!("{step} Coracle, and it issues the new ones.\n"))?);
    }
    print("Coracle restarts with new ones; pods go on running.\n")?;
    // Nothing issues the leaves of a node that a server no longer runs.
    let has_node = || crate::node::status::ask(&layout).is_ok_and(|status| runs_a_kubelet(&status));
    let is_done = |pair: &coracle_pki::Pair| {
        !pair.awaits_new_key() || (pair.key.starts_with(layout.agent()) && is_server(&layout) && !has_node())
    };
    run.await_next(&layout, || leaves.iter().all(is_done))?;
    Ok(print("Rotated. The old certificates stay valid; `coracle certificate revoke` ends one that has leaked.\n")?)
}

fn runs_a_kubelet(status: &crate::node::status::Status) -> bool {
    status.report.processes.iter().any(|process| process.name == "kubelet")
}

fn is_server(layout: &coracle_config::Layout) -> bool {
    layout.server_token().exists()
}

/// Names in certificates are anyone's text, and must not steer the terminal.
fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(row.map(|cell| cell.replace(char::is_control, " ")));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt() + "\n"
}
