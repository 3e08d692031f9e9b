//! The layout of `server/tls` and `server/cred`.

use std::path::{Path, PathBuf};

use crate::Pair;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ca {
    Server,
    Client,
    RequestHeader,
    EtcdServer,
    EtcdPeer,
}

impl Ca {
    pub const ALL: [Self; 5] = [Self::Server, Self::Client, Self::RequestHeader, Self::EtcdServer, Self::EtcdPeer];

    /// Its file stem, the start of its common name, and its name in bootstrap data.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Server => ["server-ca", "k3s-server", "ServerCA"],
            Self::Client => ["client-ca", "k3s-client", "ClientCA"],
            Self::RequestHeader => ["request-header-ca", "k3s-request-header", "RequestHeaderCA"],
            Self::EtcdServer => ["etcd/server-ca", "etcd-server", "ETCDServerCA"],
            Self::EtcdPeer => ["etcd/peer-ca", "etcd-peer", "ETCDPeerCA"],
        }
    }

    pub fn stem(self) -> &'static str {
        self.names()[0]
    }

    pub(crate) fn prefix(self) -> &'static str {
        self.names()[1]
    }

    pub(crate) fn bootstrap_name(self) -> &'static str {
        self.names()[2]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaf {
    Admin,
    Supervisor,
    ApiServerClient,
    ControllerClient,
    SchedulerClient,
    CloudControllerClient,
    ApiServerServing,
    ControllerServing,
    SchedulerServing,
    Gateway,
    AuthProxy,
    EtcdServer,
    EtcdClient,
    EtcdPeer,
}

impl Leaf {
    pub const ALL: [Self; 14] = [
        Self::Admin,
        Self::Supervisor,
        Self::ApiServerClient,
        Self::ControllerClient,
        Self::SchedulerClient,
        Self::CloudControllerClient,
        Self::ApiServerServing,
        Self::ControllerServing,
        Self::SchedulerServing,
        Self::Gateway,
        Self::AuthProxy,
        Self::EtcdServer,
        Self::EtcdClient,
        Self::EtcdPeer,
    ];

    pub fn stem(self) -> &'static str {
        match self {
            Self::Admin => "client-admin",
            Self::Supervisor => "client-supervisor",
            Self::ApiServerClient => "client-kube-apiserver",
            Self::ControllerClient => "client-controller",
            Self::SchedulerClient => "client-scheduler",
            Self::CloudControllerClient => "client-k3s-cloud-controller",
            Self::ApiServerServing => "serving-kube-apiserver",
            Self::ControllerServing => "kube-controller-manager/kube-controller-manager",
            Self::SchedulerServing => "kube-scheduler/kube-scheduler",
            Self::Gateway => "serving-gateway",
            Self::AuthProxy => "client-auth-proxy",
            Self::EtcdServer => "etcd/server-client",
            Self::EtcdClient => "etcd/client",
            Self::EtcdPeer => "etcd/peer-server-client",
        }
    }

    /// The name of its kubeconfig in `cred/`, if it has one.
    pub fn kubeconfig_name(self) -> Option<&'static str> {
        match self {
            Self::Admin => Some("admin"),
            Self::Supervisor => Some("supervisor"),
            Self::ApiServerClient => Some("api-server"),
            Self::ControllerClient => Some("controller"),
            Self::SchedulerClient => Some("scheduler"),
            Self::CloudControllerClient => Some("cloud-controller"),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Files {
    server: PathBuf,
}

impl Files {
    /// `server_dir` is `server/` in the data directory.
    pub fn new(server_dir: &Path) -> Self {
        Self { server: server_dir.to_owned() }
    }

    pub fn tls(&self) -> PathBuf {
        self.server.join("tls")
    }

    pub fn cred(&self) -> PathBuf {
        self.server.join("cred")
    }

    pub fn authority(&self, ca: Ca) -> Pair {
        Pair::new(&self.tls(), ca.names()[0])
    }

    /// The signing certificate alone, since the controller manager refuses a bundle.
    pub fn signer(&self, ca: Ca) -> Pair {
        Pair { certificate: self.tls().join(format!("{}.nochain.crt", ca.names()[0])), ..self.authority(ca) }
    }

    pub fn leaf(&self, leaf: Leaf) -> Pair {
        Pair::new(&self.tls(), leaf.stem())
    }

    pub fn kubeconfig(&self, leaf: Leaf) -> PathBuf {
        self.cred().join(format!("{}.kubeconfig", leaf.kubeconfig_name().unwrap_or(leaf.stem())))
    }

    /// For the same identity by way of the gateway.
    pub fn gateway_kubeconfig(&self, leaf: Leaf) -> PathBuf {
        self.kubeconfig(leaf).with_extension("gateway.kubeconfig")
    }

    /// Every key that verifies service-account tokens; the first also signs.
    pub fn service_keys(&self) -> PathBuf {
        self.tls().join("service.key")
    }

    pub fn current_service_key(&self) -> PathBuf {
        self.tls().join("service.current.key")
    }

    /// Seals the note of a token rotation, once the key that did so at first has been replaced.
    pub fn note_secret(&self) -> PathBuf {
        self.cred().join("rotation.key")
    }

    /// The hashes that tokens held under earlier server CAs, one a line.
    pub fn former_ca_hashes(&self) -> PathBuf {
        self.cred().join("former-ca-hashes")
    }

    /// This server's copy of the list of revoked certificates. It is not among the files that a restore replaces.
    pub fn revoked(&self) -> PathBuf {
        self.server.join("revoked.json")
    }

    pub fn passwd(&self) -> PathBuf {
        self.cred().join("passwd")
    }

    pub fn ipsec_key(&self) -> PathBuf {
        self.cred().join("ipsec.psk")
    }

    pub fn encryption_config(&self) -> PathBuf {
        self.cred().join("encryption-config.json")
    }

    pub fn encryption_state(&self) -> PathBuf {
        self.cred().join("encryption-state.json")
    }

    pub fn token(&self) -> PathBuf {
        self.server.join("token")
    }

    /// A directory of those that were rotated away, which earlier snapshots need.
    pub fn former_tokens(&self) -> PathBuf {
        self.server.join("former-tokens")
    }

    pub fn node_token(&self) -> PathBuf {
        self.server.join("node-token")
    }

    pub fn agent_token(&self) -> PathBuf {
        self.server.join("agent-token")
    }
}
