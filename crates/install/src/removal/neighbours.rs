//! Finds another Kubernetes on this machine. It shares the kubelet's directory, links and rules with ours.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use coracle_host::process::Running;
use coracle_supervise::Leftovers;

use crate::stopping::{Node, runs_containerd};

/// A link to the data directory of the node that started last, since the machine did.
pub const LAST_STARTED: &str = "/run/coracle/data-dir";
const RANCHERS: [&str; 2] = ["/var/lib/rancher/k3s", "/var/lib/rancher/rke2"];
const INSTALLED: [&str; 5] = [
    "/var/lib/rancher/k3s/agent",
    "/var/lib/rancher/rke2/agent",
    "/var/lib/k0s",
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/kubernetes/kubelet.conf",
];

/// In words, one that runs, or whose pods do.
pub fn running(node: &Node, data_dir: &Path) -> Result<Option<String>> {
    let (children, supervisor) = (Leftovers::find(&node.records), coracle_host::lock::holder(&node.lock)?);
    let is_ours =
        |it: &Running| children.contains(*it) || [supervisor, Some(std::process::id())].contains(&Some(it.pid));
    let (ours, others): (Vec<_>, Vec<_>) = Running::all().into_iter().partition(is_ours);
    let is_node = |process: &Running| {
        let program = fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
        let is_ranchers = RANCHERS.iter().any(|dir| program.starts_with(dir)) && !program.starts_with(data_dir);
        is_ranchers || ["kubelet", "k3s-server", "k3s-agent", "rke2"].contains(&process.name().as_str())
    };
    // Nodes in containers and sandboxes are visible from here, but have a /run of their own.
    let identity = |path: &str| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let is_here = |process: &Running| identity(&format!("/proc/{}/root/run", process.pid)) == identity("/run");
    if let Some(process) = others.into_iter().filter(is_node).find(is_here) {
        return Ok(Some(format!("{} (process {})", process.name(), process.pid)));
    }
    if supervisor.is_none() && runs_containerd() && !ours.iter().any(|process| process.name() == "containerd") {
        return Ok(Some(format!("the containerd at {}", coracle_runtime::CONTAINERD_SOCKET)));
    }
    let last = fs::canonicalize(LAST_STARTED).ok().filter(|last| last != data_dir && last.join("run/lock").exists());
    Ok(last.map(|dir| format!("the Coracle in {}", dir.display())))
}

/// In words, one that may start again.
pub fn installed(data_dir: &Path) -> Option<String> {
    let is_others = |path: &&str| Path::new(path).canonicalize().is_ok_and(|real| !real.starts_with(data_dir));
    let is_real = |path: &&str| !Path::new(path).parent().is_some_and(coracle_network::chart_paths::is_stand_in);
    INSTALLED.into_iter().filter(is_real).find(is_others).map(|path| format!("the Kubernetes that has {path}"))
}
