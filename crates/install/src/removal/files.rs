//! Decides which files are ours. A data directory may be one that holds other things too, so this goes by name.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use coracle_config::{Layout, Program};
use coracle_network::chart_paths;

use super::Kept;
use super::tree::Root;

/// The names of logs, up to `.log`.
const LOGS: [&str; 11] = [
    "dns",
    "etcd",
    "etcd-reset",
    "ingress",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubelet",
    "wireguard",
    "wireguard-v6",
];
const IN_RUN: [&str; 6] = ["children", "packet", "policy.sock", "programs", "restart.sock", "status.sock"];
/// Each is ours only if it holds one of the others, which are therefore deleted last.
const MARKED: [(&str, &[&str]); 4] = [
    ("server", &["cred", "tls", "kine.sock"]),
    ("agent", &["containerd", "client-ca.crt", "membership.json"]),
    ("components", &["amd64", "arm64"]),
    ("bundled", &["amd64", "arm64"]),
];
/// They say where snapshots and volumes are, which a removal that follows an interrupted one must still know.
const GUIDES: [&str; 2] = ["snapshot-settings.json", "volumes.json"];
/// Where people put files of their own.
const PEOPLES: [&str; 4] = ["server/manifests", "server/static", "agent/pod-manifests", "agent/images"];
const IN_KUBELETS: [&str; 8] =
    ["checkpoints", "device-plugins", "image_manager", "pki", "plugins", "plugins_registry", "pod-resources", "pods"];
const SHIMS: &str = "containerd/io.containerd.runtime.v2.task/k8s.io";

/// What goes and what stays.
#[derive(Default)]
pub struct Files {
    /// In the order of their removal.
    pub doomed: Vec<(Root, PathBuf)>,
    /// These stay even inside what is doomed.
    pub spared: BTreeSet<PathBuf>,
    /// These go afterwards if they are empty, in this order.
    pub pruned: Vec<PathBuf>,
    pub kept: Vec<Kept>,
}

impl Files {
    pub fn keep(&mut self, path: impl Into<PathBuf>, why: impl Into<String>) {
        let path = path.into();
        if self.spared.insert(path.clone()) {
            self.kept.push(Kept { path, why: why.into() });
        }
    }

    /// One that cannot be read is kept.
    pub fn open(&mut self, dir: impl AsRef<Path>) -> Option<Root> {
        Root::open(dir.as_ref()).inspect_err(|error| self.keep(dir.as_ref(), error.to_string())).ok()?
    }

    pub fn doom(&mut self, root: &Root, dir: &str, wanted: impl Fn(&str) -> bool) -> io::Result<()> {
        self.doomed.extend(root.list(dir, wanted)?.into_iter().map(|path| (root.clone(), path)));
        self.pruned.push(root.path.join(dir).components().collect());
        Ok(())
    }

    pub fn doom_in(&mut self, dir: &str, wanted: impl Fn(&str) -> bool) -> io::Result<()> {
        let Some(root) = self.open(dir) else { return Ok(()) };
        self.doomed.extend(root.list("", wanted)?.into_iter().map(|path| (root.clone(), path)));
        // By this name, so that the target of a link stays.
        self.pruned.push(dir.into());
        Ok(())
    }

    /// Keeps what is in `dir` and has not been dealt with.
    pub fn keep_rest(&mut self, root: &Root, dir: &str, why: &str) -> io::Result<()> {
        for path in root.list(dir, |name| name != "lost+found")? {
            let mut known = self.doomed.iter().map(|(_, doomed)| doomed).chain(&self.spared).chain(&self.pruned);
            if !known.any(|known| known.starts_with(&path)) {
                self.keep(path, why);
            }
        }
        Ok(())
    }

    pub fn add_data_dir(&mut self, data: &Root) -> io::Result<()> {
        for dir in PEOPLES {
            for path in data.list(dir, |name| !name.starts_with("coracle-bundle-"))? {
                self.keep(path, "put there by you");
            }
        }
        for (dir, marks) in MARKED {
            if self.spared.contains(&data.path.join(dir)) {
                continue;
            }
            if !data.list(dir, |name| marks.contains(&name))?.is_empty() {
                self.doom(data, dir, |name| !marks.contains(&name) && !GUIDES.contains(&name))?;
                self.doom(data, dir, |name| marks.contains(&name))?;
                self.doom(data, dir, |name| GUIDES.contains(&name))?;
            } else if data.list(dir, |_| true)?.is_empty() {
                self.pruned.push(data.path.join(dir));
            }
        }
        let has_current = chart_paths::has_our_current(&data.path);
        self.doom(data, "data", |name| name == "cni" || (name == "current" && has_current))?;
        self.doom(data, "logs", |name| name.split_once(".log").is_some_and(|(stem, _)| LOGS.contains(&stem)))?;
        self.doom(data, "run", |name| IN_RUN.contains(&name))?;
        // It shows that the directory is a node's, also to a removal that follows an interrupted one.
        self.doom(data, "run", |name| name == "lock")
    }

    /// The links at k3s's paths, and the directories that were made for them.
    pub fn add_chart_paths(&mut self, layout: &Layout) {
        let k3s = Path::new(Program::K3s.data_dir());
        let links = chart_paths::links(layout, k3s);
        for link in &links {
            let (Some(dir), Some(name)) = (link.parent(), link.file_name()) else { continue };
            if let Some(root) = self.open(dir) {
                self.doomed.push((root.clone(), root.path.join(name)));
            }
        }
        let dirs = links.iter().flat_map(|link| link.ancestors().skip(1));
        let made: BTreeSet<_> = dirs.filter(|dir| k3s.parent().is_some_and(|top| dir.starts_with(top))).collect();
        self.pruned.extend(made.into_iter().rev().map(Path::to_owned));
    }

    /// What lasts until the machine stops.
    pub fn add_runtime_state(&mut self) -> io::Result<()> {
        if let Some(run) = self.open("/run/k3s") {
            // Every containerd on the machine keeps these in /run/containerd.
            let containers = run.list(SHIMS, |_| true)?;
            let address = |dir: &PathBuf| std::fs::read_to_string(dir.join("address")).ok();
            let sockets: Vec<_> = containers.iter().filter_map(address).collect();
            self.doom_in("/run/containerd/s", |name| sockets.iter().any(|it| it.ends_with(&format!("/{name}"))))?;
            self.doom_in("/run/containerd/runc/k8s.io", |name| containers.iter().any(|it| it.ends_with(name)))?;
            self.pruned.extend(["/run/containerd/runc", "/run/containerd"].map(Into::into));
        }
        self.doom_in("/run/k3s", |name| name == "containerd" || name == "cri-dockerd")
    }

    /// What every Kubernetes keeps in the same places.
    pub fn add_kubelets(&mut self) -> io::Result<()> {
        let is_state = |name: &str| name.ends_with("_state") || name.ends_with("_checkpoint");
        self.doom_in(coracle_runtime::KUBELET_ROOT, |name| IN_KUBELETS.contains(&name) || is_state(name))?;
        if let Some(root) = self.open(coracle_runtime::KUBELET_ROOT) {
            self.pruned.insert(0, root.path.join("volumeplugins"));
            self.keep_rest(&root, "", "not the kubelet's")?;
        }
        self.doom_in("/var/log/containers", |name| name.ends_with(".log"))?;
        self.doom_in("/var/log/pods", |_| true)?;
        self.doom_in("/var/lib/cni/networks", |name| name == "cbr0")?;
        self.doom_in("/var/lib/cni/results", |name| name.starts_with("cbr0-") || name.starts_with("cni-loopback-"))?;
        self.pruned.push("/var/lib/cni".into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_data_directory_loses_only_what_is_ours() {
        let dir = tempfile::tempdir().unwrap();
        let data = Root::open(dir.path()).unwrap().unwrap();
        let ours =
            ["agent/containerd/a", "agent/images/coracle-bundle-1.tar", "data/cni/b", "logs/dns.log.1", "run/lock"];
        let theirs =
            ["agent/images/mine.tar", "components/button.js", "data/d", "logs/app.log", "run/e", "server/main.go"];
        for file in ours.iter().chain(&theirs) {
            coracle_host::fs::write_atomic(&data.path.join(file), "", 0o600).unwrap();
        }
        let mut files = Files::default();
        files.add_data_dir(&data).unwrap();
        files.doomed.iter().for_each(|(root, path)| root.remove(path, &files.spared).unwrap());
        let left: Vec<_> = ours.into_iter().chain(theirs).filter(|file| data.path.join(file).exists()).collect();
        assert_eq!(left, theirs);
    }
}
