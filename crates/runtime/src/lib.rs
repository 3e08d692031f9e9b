//! What runs a node's pods: containerd, its images and the kubelet.
//!
//! In order: start [`Containerd::prepare`]'s process, await [`containerd_ready`], [`Images::import_pause`]
//! and [`Images::sync`], start [`Kubelet::prepare`]'s process, and leave [`Images::follow`] running.
//! On a runtime of the user's own, a [`Cri`], only the kubelet is started.

mod cgroups;
mod containerd;
mod error;
mod external;
mod files;
#[doc(hidden)]
pub mod fuzz;
mod images;
mod kubelet;
mod mounts;
mod resolver;
mod selinux;
mod stopping;
#[cfg(test)]
mod testing;
mod workloads;

pub use containerd::{Containerd, Plan, containerd_ready, end_sandbox};
pub use error::Error;
pub use external::{Cri, Description, Docker, PodNetwork, follow_unheeded, settle_runtime};
pub use images::{BadArchive, Images};
pub use kubelet::{Kubelet, KubeletListeners, PreparedKubelet};
pub use mounts::{mount_points, unbind_kubelet_root, unless_stuck};
pub use stopping::stop_pods;
pub use workloads::{kill_workloads, terminate_workloads};

/// These paths are k3s's, because charts mount them by name.
pub const CONTAINERD_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
pub const KUBELET_ROOT: &str = "/var/lib/kubelet";
const CONTAINERD_STATE: &str = "/run/k3s/containerd";
const RUN_DIR: &str = "/run/k3s";

/// The containerd namespace that holds Kubernetes's images and containers.
pub const CONTAINERD_NAMESPACE: &str = "k8s.io";
/// Where containerd serves exec, attach and port-forward, on 127.0.0.1.
pub const STREAM_PORT: u16 = 10010;

/// Where a runtime finds the CNI configuration, and the plugins. A user's own CNI has the standard directories.
fn cni_dirs(layout: &coracle_config::Layout, own_cni: bool) -> Result<(String, String), Error> {
    Ok(match own_cni {
        true => ("/etc/cni/net.d".to_owned(), "/opt/cni/bin".to_owned()),
        false => (files::path_text(layout.agent_etc_cni())?, files::path_text(layout.cni_bin())?),
    })
}
