//! `coracle kubectl` and `coracle ctr`: the upstream clients, pointed at this machine's cluster.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use coracle_components::Program;
use coracle_config::Layout;
use coracle_runtime::{CONTAINERD_NAMESPACE, CONTAINERD_SOCKET};

use crate::node::{self, locate};
use crate::progress::FetchBars;

/// Only for the help text: `main` hands the arguments over before clap can take a `--` out of them.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

pub fn kubectl() -> Result<ExitCode> {
    let layout = locate::DataDir::default().layout()?;
    let mut command = Command::new(find(Program::Kubectl, &layout)?);
    let is_flag = |arg: &OsString| arg.to_str().is_some_and(|arg| arg.split('=').next() == Some("--kubeconfig"));
    let chosen =
        std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty()) || arguments().any(|arg| is_flag(&arg));
    if !chosen {
        let running = node::status::ask(&layout).ok().and_then(|status| status.kubeconfig);
        let path = running.unwrap_or_else(|| coracle_config::Program::current().kubeconfig().into());
        match std::fs::File::open(&path) {
            Ok(_) => _ = command.env("KUBECONFIG", path),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => bail!(
                "this user may not read {}; use sudo, or start the server with --write-kubeconfig-group GROUP --write-kubeconfig-mode 640",
                path.display()
            ),
            Err(_) if !has_own_default() => eprintln!(
                "warning: {} does not exist; run `coracle server` on this machine, or set KUBECONFIG",
                path.display()
            ),
            Err(_) => {}
        }
    }
    hand_over(command)
}

pub fn ctr() -> Result<ExitCode> {
    let mut command = Command::new(find(Program::Ctr, &locate::DataDir::default().layout()?)?);
    for (name, value) in [("CONTAINERD_ADDRESS", CONTAINERD_SOCKET), ("CONTAINERD_NAMESPACE", CONTAINERD_NAMESPACE)] {
        command.env(name, std::env::var_os(name).unwrap_or_else(|| value.into()));
    }
    hand_over(command)
}

fn has_own_default() -> bool {
    std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(2)
}

fn hand_over(mut command: Command) -> Result<ExitCode> {
    let failure = command.args(arguments()).exec();
    Err(failure).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// The copy that the node uses, else one found or fetched as a node would.
fn find(program: Program, layout: &Layout) -> Result<PathBuf> {
    let used = locate::programs(layout).join("bin").join(program.name());
    if used.exists() {
        return Ok(used);
    }
    let request = node::components_request(&locate::ambient_settings()?.components, layout, vec![program]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(coracle_components::resolve(&request, &FetchBars::new()))?.path(program))
}
