//! `coracle kubectl`, `crictl` and `ctr`: the upstream clients, pointed at this machine's cluster.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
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

pub fn kubectl(arguments: &[OsString]) -> Result<ExitCode> {
    let layout = locate::DataDir::default().layout()?;
    let mut command = Command::new(find(Program::Kubectl, &layout)?);
    let is_flag = |arg: &OsString| arg.to_str().is_some_and(|arg| arg.split('=').next() == Some("--kubeconfig"));
    let chosen = std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty()) || arguments.iter().any(is_flag);
    if !chosen {
        let running = node::status::ask(&layout).ok().and_then(|status| status.kubeconfig);
        let path = running.unwrap_or_else(usual_kubeconfig);
        match std::fs::File::open(&path) {
            Ok(_) => _ = command.env("KUBECONFIG", path),
            // Someone who types `kubectl` and has a configuration of their own means that.
            Err(_) if is_called_kubectl() && has_own_default() => {}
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
    hand_over(command, arguments)
}

pub fn crictl(arguments: &[OsString]) -> Result<ExitCode> {
    beside_containerd(arguments, run_crictl)
}

pub fn ctr(arguments: &[OsString]) -> Result<ExitCode> {
    beside_containerd(arguments, run_ctr)
}

fn beside_containerd(arguments: &[OsString], run: fn(&Layout, &[OsString]) -> Result<ExitCode>) -> Result<ExitCode> {
    let layout = locate::DataDir::default().layout()?;
    // SAFETY: these commands have started no thread yet.
    unsafe { node::rootless::beside_node(&layout, || run(&layout, arguments)) }
}

fn run_crictl(layout: &Layout, arguments: &[OsString]) -> Result<ExitCode> {
    // Not a link to Coracle or to k3s.
    let is_real = |file: &PathBuf| file.canonicalize().is_ok_and(|real| real.is_file() && real.ends_with("crictl"));
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&search_path).filter(|dir| dir.is_absolute());
    let hosts = dirs.map(|dir| dir.join("crictl")).find(is_real);
    let mut command = Command::new(hosts.map_or_else(|| find(Program::Crictl, layout), Ok)?);
    let config = coracle_agent::crictl_config(layout);
    if std::env::var_os("CRI_CONFIG_FILE").is_none() {
        if config.exists() {
            command.env("CRI_CONFIG_FILE", config);
        } else if std::env::var_os("CONTAINER_RUNTIME_ENDPOINT").is_none() {
            command.env("CONTAINER_RUNTIME_ENDPOINT", format!("unix://{CONTAINERD_SOCKET}"));
        }
    }
    hand_over(command, arguments)
}

fn run_ctr(layout: &Layout, arguments: &[OsString]) -> Result<ExitCode> {
    let mut command = Command::new(find(Program::Ctr, layout)?);
    for (name, value) in [("CONTAINERD_ADDRESS", CONTAINERD_SOCKET), ("CONTAINERD_NAMESPACE", CONTAINERD_NAMESPACE)] {
        command.env(name, std::env::var_os(name).unwrap_or_else(|| value.into()));
    }
    hand_over(command, arguments)
}

fn has_own_default() -> bool {
    std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

fn is_called_kubectl() -> bool {
    std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("kubectl"))
}

/// The server may go by either name, and only root can ask it.
fn usual_kubeconfig() -> PathBuf {
    use coracle_config::Program::{self, Coracle, K3s};
    if let Some(own) = locate::in_home("write-kubeconfig").filter(|path| locate::has_rootless_server() && path.exists())
    {
        return own;
    }
    let places = [Program::current(), Coracle, K3s].map(|name| Path::new(name.kubeconfig()));
    places.into_iter().find(|path| path.is_symlink() || path.exists()).unwrap_or(places[0]).to_owned()
}

fn hand_over(mut command: Command, arguments: &[OsString]) -> Result<ExitCode> {
    let real = |path: &Path| path.canonicalize().ok();
    if real(Path::new(command.get_program())).is_some_and(|it| Some(it) == real(Path::new("/proc/self/exe"))) {
        bail!("{} is a link to Coracle; put the real program there", command.get_program().display());
    }
    let failure = command.args(arguments).exec();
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
