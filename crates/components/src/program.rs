//! The upstream programs, and the sets of them that each role needs.

use std::{
    fmt,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Program {
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
    Kubectl,
    Containerd,
    ContainerdShim,
    Ctr,
    Runc,
    /// The CNI plugins. Its path is their directory.
    Cni,
    Nft,
    Etcd,
    Etcdctl,
    Helm,
    /// In none of the sets: no node needs it, and no package holds it.
    Crictl,
}

use Program::*;

const CNI_PLUGINS: &[&str] = &["bandwidth", "bridge", "host-local", "loopback", "portmap"];

#[rustfmt::skip]
impl Program {
    /// A server that runs no pods.
    pub const CONTROL_PLANE: &[Self] = &[KubeApiserver, KubeControllerManager, KubeScheduler];
    /// A machine that runs pods.
    pub const NODE: &[Self] = &[Kubelet, KubeProxy, Containerd, ContainerdShim, Ctr, Runc, Cni, Nft];
    /// A server with its own node, and kubectl: everything but etcd and helm.
    pub const SERVER: &[Self] = &[
        KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy, Kubectl,
        Containerd, ContainerdShim, Ctr, Runc, Cni, Nft,
    ];
    pub const ETCD: &[Self] = &[Etcd, Etcdctl];
    pub const ALL: &[Self] = &[
        KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy, Kubectl,
        Containerd, ContainerdShim, Ctr, Runc, Cni, Nft, Etcd, Etcdctl, Helm,
    ];
}

impl Program {
    pub const fn name(self) -> &'static str {
        match self {
            KubeApiserver => "kube-apiserver",
            KubeControllerManager => "kube-controller-manager",
            KubeScheduler => "kube-scheduler",
            Kubelet => "kubelet",
            KubeProxy => "kube-proxy",
            Kubectl => "kubectl",
            Containerd => "containerd",
            ContainerdShim => "containerd-shim-runc-v2",
            Ctr => "ctr",
            Runc => "runc",
            Cni => "cni-plugins",
            Nft => "nft",
            Etcd => "etcd",
            Etcdctl => "etcdctl",
            Helm => "helm",
            Crictl => "crictl",
        }
    }

    /// Whether there is one for each [`Minor`](crate::Minor).
    pub const fn is_kubernetes(self) -> bool {
        matches!(self, KubeApiserver | KubeControllerManager | KubeScheduler | Kubelet | KubeProxy | Kubectl)
    }

    /// The names of the executables that make up the program.
    pub(crate) fn files(self) -> Vec<&'static str> {
        match self {
            Cni => CNI_PLUGINS.to_vec(),
            other => vec![other.name()],
        }
    }

    /// The program's path, given the directory that holds its files.
    pub(crate) fn path_in(self, dir: &Path) -> PathBuf {
        match self {
            Cni => dir.to_owned(),
            other => dir.join(other.name()),
        }
    }

    /// Arguments that make the program print its version and exit.
    pub(crate) fn version_args(self) -> &'static [&'static str] {
        match self {
            Kubectl => &["version", "--client"],
            Etcdctl | Helm => &["version"],
            ContainerdShim => &["-v"],
            Cni => &[],
            _ => &["--version"],
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

pub(crate) fn names(programs: &[Program]) -> String {
    let names: Vec<_> = programs.iter().map(|program| program.name()).collect();
    names.join(", ")
}
