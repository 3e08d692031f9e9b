//! Keeps k3s and Coracle from running at once, and from tripping over what the other has left.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use coracle_components::Minor;
use coracle_config::Layout;
use coracle_host::fs;
use coracle_host::lock::Lock;
use coracle_host::process::Running;
use coracle_install::{Node, SHUTDOWN_GRACE, has_systemd, systemctl};
use coracle_runtime::CONTAINERD_SOCKET;

use crate::record;
use crate::source::Service;

pub fn take_turn() -> Result<Lock> {
    Lock::acquire(Path::new("/run/coracle-migrate.lock"))?.context("another `coracle migrate` is at work; wait for it")
}

/// In words, a sign that k3s runs.
pub fn running_k3s(k3s: &Layout, service: Option<&Service>) -> Option<String> {
    // Nodes in containers and sandboxes are visible from here, but have a /run of their own.
    let identity = |path: &str| std::fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let is_here = |process: &Running| identity(&format!("/proc/{}/root/run", process.pid)) == identity("/run");
    let is_k3s = |process: &Running| ["k3s-server", "k3s-agent"].contains(&process.name().as_str());
    if let Some(process) = Running::all().into_iter().filter(is_k3s).find(is_here) {
        return Some(format!("k3s runs, as process {}", process.pid));
    }
    if let Some(Service::Systemd(unit)) = service.filter(|_| has_systemd())
        && let Ok(state) = systemctl(&["show", "--property=ActiveState", "--value", unit])
        && !matches!(state.trim(), "inactive" | "failed")
    {
        return Some(format!("{unit} is {}", state.trim()));
    }
    answers(&k3s.store_socket())
}

pub fn running_containerd() -> Option<String> {
    answers(Path::new(CONTAINERD_SOCKET))
}

/// Whether Docker runs containers of pods. They outlive k3s, and only Docker can stop them.
pub fn docker_runs_pods() -> bool {
    let mut list = Command::new("docker");
    list.args(["ps", "--quiet", "--filter", "label=io.kubernetes.pod.uid"]).stdin(Stdio::null());
    list.output().is_ok_and(|output| output.status.success() && !output.stdout.trim_ascii().is_empty())
}

fn answers(socket: &Path) -> Option<String> {
    coracle_host::socket::connect(socket).is_ok().then(|| format!("{} answers", socket.display()))
}

pub fn version_of(program: &Path) -> Option<Minor> {
    let output = Command::new(program).arg("--version").stdin(Stdio::null()).output().ok()?;
    String::from_utf8_lossy(&output.stdout).strip_prefix("k3s version ")?.split_whitespace().next()?.parse().ok()
}

/// Leaves the machine as a reboot would.
pub async fn end_pods(node: &Node) -> Result<()> {
    node.stop_with_pods(SHUTDOWN_GRACE).await?;
    // One release of containerd need not understand the bundles of another.
    let Some(state) = Path::new(CONTAINERD_SOCKET).parent().and_then(|dir| dir.canonicalize().ok()) else {
        return Ok(());
    };
    let is_busy = coracle_runtime::mount_points()?.iter().any(|point| point.starts_with(&state));
    ensure!(!is_busy, "something is still mounted in {}; unmount it, and run this again", state.display());
    Ok(crate::tree::remove(&state)?)
}

impl Service {
    fn guard(&self) -> PathBuf {
        format!("/etc/systemd/system/{}.d/zz-coracle.conf", self.name()).into()
    }

    fn runlevel_link(&self) -> PathBuf {
        Path::new("/etc/runlevels/default").join(self.name())
    }

    pub fn is_enabled(&self) -> bool {
        match self {
            Self::Systemd(unit) => {
                has_systemd() && systemctl(&["is-enabled", unit]).is_ok_and(|it| it.trim() == "enabled")
            }
            Self::OpenRc(_) => self.runlevel_link().is_symlink(),
        }
    }

    pub fn disable(&self) -> Result<()> {
        let Self::Systemd(unit) = self else { return Ok(fs::remove(&self.runlevel_link())?) };
        let text = format!(
            "# Coracle has taken over. `coracle migrate --undo` goes back.\n[Unit]\nAssertPathExists=!{}\n",
            record::FILE
        );
        fs::write_if_changed(&self.guard(), text, 0o644)?;
        if has_systemd() {
            systemctl(&["disable", unit])?;
            systemctl(&["daemon-reload"])?;
        }
        Ok(())
    }

    pub fn restore(&self, was_enabled: bool) -> Result<()> {
        match self {
            Self::OpenRc(name) if was_enabled => {
                fs::replace_symlink(&Path::new("/etc/init.d").join(name), &self.runlevel_link())?;
            }
            Self::OpenRc(_) => {}
            Self::Systemd(unit) => {
                fs::remove(&self.guard())?;
                fs::remove_unfinished(&self.guard())?;
                // It stays if it has other drop-ins.
                let _ = self.guard().parent().map(std::fs::remove_dir);
                if has_systemd() {
                    systemctl(&["daemon-reload"])?;
                    was_enabled.then(|| systemctl(&["enable", unit])).transpose()?;
                }
            }
        }
        Ok(())
    }

    pub fn command(&self, verb: &str) -> String {
        match self {
            Self::Systemd(unit) => format!("systemctl {verb} {unit}"),
            Self::OpenRc(name) => format!("rc-service {name} {verb}"),
        }
    }
}
