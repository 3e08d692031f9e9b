//! Where things live in the data directory. The layout is k3s's, plus `logs`, `run`, `components` and `rootless`.

use std::io;
use std::path::{Path, PathBuf};

/// An absolute data directory. Methods only name paths; none touches the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) root: PathBuf,
}

macro_rules! paths {
    ($($name:ident => $path:literal,)*) => {
        $(
            #[doc = concat!("`", $path, "`")]
            pub fn $name(&self) -> PathBuf {
                self.root.join($path)
            }
        )*
    };
}

impl Layout {
    /// A relative `data_dir` is taken from the current directory. Links are not resolved.
    pub fn new(data_dir: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self { root: std::path::absolute(data_dir)?.components().collect() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    paths! {
        server => "server",
        server_tls => "server/tls",
        server_cred => "server/cred",
        server_etc => "server/etc",
        server_db => "server/db",
        server_static => "server/static",
        server_manifests => "server/manifests",
        server_token => "server/token",
        server_node_token => "server/node-token",
        server_agent_token => "server/agent-token",
        state_db => "server/db/state.db",
        etcd_data => "server/db/etcd",
        store_socket => "server/kine.sock",
        agent => "agent",
        agent_images => "agent/images",
        agent_pod_manifests => "agent/pod-manifests",
        agent_containerd => "agent/containerd",
        agent_etc => "agent/etc",
        agent_etc_containerd => "agent/etc/containerd",
        agent_etc_cni => "agent/etc/cni/net.d",
        agent_etc_flannel => "agent/etc/flannel",
        agent_volumes => "agent/volumes.json",
        storage => "storage",
        cni_bin => "data/cni",
        logs => "logs",
        run => "run",
        components => "components",
        rootless => "rootless",
    }
}

/// Which name the program was called by. It decides the default paths and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Program {
    #[default]
    Coracle,
    K3s,
}

impl Program {
    pub fn from_argv0(argv0: impl AsRef<Path>) -> Self {
        if argv0.as_ref().file_name().is_some_and(|name| name == "k3s") { Self::K3s } else { Self::Coracle }
    }

    /// The name that this process was started under.
    pub fn current() -> Self {
        std::env::args_os().next().map(Self::from_argv0).unwrap_or_default()
    }

    pub const fn data_dir(self) -> &'static str {
        self.pick("/var/lib/coracle", "/var/lib/rancher/k3s")
    }

    pub const fn config_file(self) -> &'static str {
        self.pick("/etc/coracle/config.yaml", "/etc/rancher/k3s/config.yaml")
    }

    pub const fn kubeconfig(self) -> &'static str {
        self.pick("/etc/coracle/kubeconfig.yaml", "/etc/rancher/k3s/k3s.yaml")
    }

    pub const fn registries_file(self) -> &'static str {
        self.pick("/etc/coracle/registries.yaml", "/etc/rancher/k3s/registries.yaml")
    }

    const fn pick(self, ours: &'static str, k3s: &'static str) -> &'static str {
        match self {
            Self::Coracle => ours,
            Self::K3s => k3s,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_directory_becomes_absolute_and_tidy() {
        assert_eq!(Layout::new("/srv/my data//").unwrap().server_tls().as_os_str(), "/srv/my data/server/tls");
        assert_eq!(Layout::new("./data").unwrap().root(), std::env::current_dir().unwrap().join("data"));
    }

    #[test]
    fn only_a_link_named_k3s_gets_its_paths() {
        assert_eq!(Program::from_argv0("/usr/local/bin/k3s"), Program::K3s);
        assert_eq!(Program::from_argv0("/opt/k3s/coracle"), Program::Coracle);
    }
}
