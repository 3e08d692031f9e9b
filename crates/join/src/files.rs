//! What a joined node keeps in `agent/`.

use std::net::IpAddr;
use std::path::PathBuf;

use coracle_config::Layout;
use coracle_pki::server::Ca;
use coracle_pki::{Pair, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeLeaf {
    KubeletServing,
    KubeletClient,
    KubeProxy,
    Controller,
}

impl NodeLeaf {
    pub const ALL: [Self; 4] = [Self::KubeletServing, Self::KubeletClient, Self::KubeProxy, Self::Controller];

    /// Names both the files and, with `.crt`, the route.
    pub fn stem(self) -> &'static str {
        match self {
            Self::KubeletServing => "serving-kubelet",
            Self::KubeletClient => "client-kubelet",
            Self::KubeProxy => "client-kube-proxy",
            Self::Controller => "client-k3s-controller",
        }
    }

    /// It speaks for one node, and so takes that node's password.
    pub(crate) fn is_personal(self) -> bool {
        matches!(self, Self::KubeletServing | Self::KubeletClient)
    }

    pub(crate) fn issuer(self) -> Ca {
        if self == Self::KubeletServing { Ca::Server } else { Ca::Client }
    }

    pub(crate) fn subject(self, node: &str, addresses: &[IpAddr]) -> Subject {
        match self {
            Self::KubeletServing => Subject::kubelet_server(node, addresses),
            Self::KubeletClient => Subject::kubelet_client(node),
            Self::KubeProxy => Subject::client("system:kube-proxy", None),
            Self::Controller => Subject::client("system:k3s-controller", None),
        }
    }
}

#[derive(Clone, Debug)]
pub struct NodeFiles {
    dir: PathBuf,
}

impl NodeFiles {
    pub fn new(layout: &Layout) -> Self {
        Self { dir: layout.agent() }
    }

    pub fn server_ca(&self) -> PathBuf {
        self.dir.join("server-ca.crt")
    }

    pub fn client_ca(&self) -> PathBuf {
        self.dir.join("client-ca.crt")
    }

    /// What the cluster last said of itself, for a start while no server answers.
    pub(crate) fn membership(&self) -> PathBuf {
        self.dir.join("membership.json")
    }

    /// The hash of a token that led to the present CAs through a rotation.
    pub(crate) fn former_hash(&self) -> PathBuf {
        self.dir.join("former-ca-hash")
    }

    pub fn remembered_servers(&self) -> PathBuf {
        self.dir.join("k3s-agent-load-balancer.json")
    }

    pub fn leaf(&self, leaf: NodeLeaf) -> Pair {
        Pair::new(&self.dir, leaf.stem())
    }

    /// Both of the kubelet's leaves name the kubelet's.
    pub fn kubeconfig(&self, leaf: NodeLeaf) -> PathBuf {
        self.dir.join(match leaf {
            NodeLeaf::KubeletServing | NodeLeaf::KubeletClient => "kubelet.kubeconfig",
            NodeLeaf::KubeProxy => "kubeproxy.kubeconfig",
            NodeLeaf::Controller => "k3scontroller.kubeconfig",
        })
    }
}
