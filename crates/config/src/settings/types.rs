//! Finished settings, grouped by who uses them. Paths are absolute and defaults are filled in.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::value::choices;
use crate::{
    DatastoreEndpoint, DnsName, ExtraArgs, Label, Layout, NodeName, PortRange, Ranges, San, Secret, ServerUrl, Taint,
};

pub const KUBELET_PORT: u16 = 10250;
pub const CONTROLLER_MANAGER_PORT: u16 = 10257;
pub const SCHEDULER_PORT: u16 = 10259;
pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const ETCD_METRICS_PORT: u16 = 2381;
pub const ETCD_HTTP_PORT: u16 = 2382;

/// What the defaults need to know about the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFacts {
    pub hostname: String,
    /// The machine has an IPv6 address to use and no IPv4 one.
    pub ipv6_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerSettings {
    pub layout: Layout,
    pub logging: Logging,
    pub components: Components,
    pub join: Join,
    pub node: Node,
    pub runtime: Runtime,
    pub listen: Listen,
    pub network: ClusterNetwork,
    pub control_plane: ControlPlane,
    pub datastore: Datastore,
    pub snapshots: super::Snapshots,
    pub kubeconfig: KubeconfigOutput,
    pub disabled: Disabled,
    /// `--default-local-storage-path`, if it is given.
    pub local_storage_path: Option<PathBuf>,
    pub ingress_allow_external_name: bool,
    pub system_default_registry: Option<String>,
    /// `--agent-token`, or the text of its file; trimmed.
    pub agent_token: Option<Secret>,
    pub certificate_lifetime: Duration,
    pub hub: Option<HubMembership>,
    pub rootless: Option<super::Rootless>,
}

/// The hub that this cluster is a tunnelled member of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubMembership {
    pub servers: Vec<String>,
    pub token: Secret,
}

impl ServerSettings {
    /// Where this server's own processes reach its supervisor routes.
    pub fn local_supervisor(&self) -> SocketAddr {
        let bound = self.listen.bind_address.filter(|address| !address.is_unspecified());
        SocketAddr::new(bound.unwrap_or(self.network.loopback()), self.listen.supervisor_port)
    }

    /// Whether the cluster's data is in an etcd that its servers run, though perhaps not this one.
    pub fn uses_managed_etcd(&self) -> bool {
        let asked = self.datastore.cluster_init || !self.join.servers.is_empty();
        asked && matches!(self.datastore.endpoint, DatastoreEndpoint::Sqlite(_))
    }

    pub fn runs_etcd(&self) -> bool {
        self.uses_managed_etcd() && !self.disabled.etcd
    }

    /// The settings with which this server joins itself; `None` with `--disable-agent`.
    pub fn local_agent(&self, token: Secret) -> Option<AgentSettings> {
        (!self.disabled.agent).then(|| AgentSettings {
            layout: self.layout.clone(),
            logging: self.logging.clone(),
            components: self.components.clone(),
            join: Join { servers: vec![self.local_supervisor().into()], token: Some(token), ..self.join.clone() },
            node: self.node.clone(),
            runtime: self.runtime.clone(),
            rootless: self.rootless.clone(),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentSettings {
    pub layout: Layout,
    pub logging: Logging,
    pub components: Components,
    pub join: Join,
    pub node: Node,
    pub runtime: Runtime,
    /// Only for a server's own node.
    pub rootless: Option<super::Rootless>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub debug: bool,
    /// `-v`, for the Kubernetes programs.
    pub verbosity: u32,
    /// `--vmodule`, for the Kubernetes programs.
    pub vmodule: Option<String>,
    /// `--log`: write here instead of standard error.
    pub file: Option<PathBuf>,
    pub also_to_stderr: bool,
}

choices! {
    #[derive(Default)]
    pub enum ComponentsSource {
        #[default]
        Auto = "auto",
        Releases = "releases",
        Packages = "packages",
    }
}

/// Where the upstream programs come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Components {
    pub dir: Option<PathBuf>,
    pub source: ComponentsSource,
    /// The N of `--kubernetes-version 1.N`.
    pub kubernetes_minor: Option<u16>,
    /// Our copies of helper programs come before the host's on the children's `PATH`.
    pub prefer_bundled_bin: bool,
}

/// How to reach and enter a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Join {
    /// `--server`, in order and without repeats. Empty on a first server.
    pub servers: Vec<ServerUrl>,
    /// `--token`, or the text of its file; trimmed and not parsed.
    pub token: Option<Secret>,
    pub server_ca_file: Option<PathBuf>,
    pub lb_server_port: u16,
    pub disable_apiserver_lb: bool,
    /// For a first join. `None` means never.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// `--node-name` or the host name, without the suffix that `with_node_id` asks for.
    pub name: NodeName,
    pub with_node_id: bool,
    /// Each key once.
    pub labels: Vec<Label>,
    /// Each key and effect once.
    pub taints: Vec<Taint>,
    /// At most one of each family. Empty means: ask the host.
    pub ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub internal_dns: Vec<DnsName>,
    pub external_dns: Vec<DnsName>,
    /// `--bind-address`, for the kubelet. `None` means every address.
    pub bind_address: Option<IpAddr>,
    pub resolv_conf: Option<PathBuf>,
    pub protect_kernel_defaults: bool,
    pub kubelet_args: ExtraArgs,
    pub service_proxy: ServiceProxy,
    pub kube_proxy_args: ExtraArgs,
    pub flannel_iface: Option<String>,
    pub flannel_conf: Option<PathBuf>,
    pub flannel_cni_conf: Option<PathBuf>,
}

choices! {
    #[derive(Default)]
    pub enum ServiceProxy {
        #[default]
        BuiltIn = "built-in",
        KubeProxy = "kube-proxy",
    }
}

choices! {
    #[derive(Default)]
    pub enum Snapshotter {
        #[default]
        Overlayfs = "overlayfs",
        Native = "native",
        FuseOverlayfs = "fuse-overlayfs",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runtime {
    /// The socket of the user's own CRI runtime. `None` means the managed containerd.
    pub endpoint: Option<PathBuf>,
    /// Docker's socket. `endpoint` is then that of the cri-dockerd that the node runs.
    pub docker: Option<PathBuf>,
    /// `None` means the runtime's socket.
    pub image_endpoint: Option<PathBuf>,
    pub default_runtime: Option<String>,
    pub selinux: bool,
    /// `None` when the user did not choose: overlayfs, where the file system allows it.
    pub snapshotter: Option<Snapshotter>,
    /// `None` means the built-in image.
    pub pause_image: Option<String>,
    pub nonroot_devices: bool,
    /// `None` when the default file does not exist.
    pub private_registry: Option<PathBuf>,
    pub disable_default_registry_endpoint: bool,
    /// Imported images also get their name at each of these.
    pub extra_registries: Vec<String>,
    /// Present when both the directory and the file exist.
    pub image_credential_provider: Option<ImageCredentialProvider>,
}

impl Runtime {
    /// Follows the servers' `--system-default-registry`. The built-in pause image is never pulled, so it keeps its name.
    pub fn use_default_registry(&mut self, registry: &str) {
        if registry.is_empty() {
            return;
        }
        if !self.extra_registries.iter().any(|known| known == registry) {
            self.extra_registries.push(registry.to_owned());
        }
        if let Some(image) = self.pause_image.as_mut().filter(|image| !image.starts_with(&format!("{registry}/"))) {
            *image = format!("{registry}/{image}");
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageCredentialProvider {
    pub bin_dir: PathBuf,
    pub config: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    /// `None` means every address, of both families.
    pub bind_address: Option<IpAddr>,
    pub https_port: u16,
    /// Equal to `https_port` unless the supervisor's routes were moved.
    pub supervisor_port: u16,
    /// Where kube-apiserver itself listens: loopback and `https_port + 1` unless moved.
    pub apiserver: SocketAddr,
    /// `--advertise-address`, else an external, else a node address that was given. `None` means: ask the host.
    pub advertise_address: Option<IpAddr>,
    pub advertise_port: u16,
    pub tls_sans: Vec<San>,
    /// `/metrics` on the supervisor's port includes ours.
    pub supervisor_metrics: bool,
}

choices! {
    #[derive(Default)]
    pub enum FlannelBackend {
        None = "none",
        #[default]
        Vxlan = "vxlan",
        HostGw = "host-gw",
        WireguardNative = "wireguard-native",
    }
}

choices! {
    #[derive(Default)]
    pub enum EgressMode {
        Disabled = "disabled",
        #[default]
        Agent = "agent",
        Pod = "pod",
        Cluster = "cluster",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterNetwork {
    pub pods: Ranges,
    pub services: Ranges,
    /// Inside the Service ranges.
    pub dns: Vec<IpAddr>,
    pub domain: DnsName,
    pub node_ports: PortRange,
    pub flannel_backend: FlannelBackend,
    pub flannel_ipv6_masq: bool,
    pub flannel_external_ip: bool,
    pub egress_mode: EgressMode,
}

impl ClusterNetwork {
    /// `::1` when the Service ranges are IPv6 only.
    pub fn loopback(&self) -> IpAddr {
        if self.services.has_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
    }

    /// The first address of each Service range; that of the primary one is the `kubernetes` Service's.
    pub fn api_service_addresses(&self) -> Vec<IpAddr> {
        self.services.nth_addresses(1)
    }
}

choices! {
    #[derive(Default)]
    pub enum EncryptionProvider {
        #[default]
        Aescbc = "aescbc",
        Secretbox = "secretbox",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ControlPlane {
    pub apiserver_args: ExtraArgs,
    pub controller_manager_args: ExtraArgs,
    pub scheduler_args: ExtraArgs,
    pub cloud_controller: CloudController,
    /// `Some` with `--secrets-encryption`.
    pub secrets_encryption: Option<EncryptionProvider>,
}

/// From `--kube-cloud-controller-manager-arg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CloudController {
    pub leader_elect: bool,
    pub verbosity: u32,
}

impl Default for CloudController {
    fn default() -> Self {
        Self { leader_elect: true, verbosity: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datastore {
    /// SQLite at [`Layout::state_db`] unless `--datastore-endpoint` is set.
    pub endpoint: DatastoreEndpoint,
    pub ca_file: Option<PathBuf>,
    /// Set together with `key_file`, or not at all.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub cluster_init: bool,
    pub cluster_reset: bool,
    /// A path, a snapshot's name, or `s3://BUCKET/KEY`.
    pub restore_path: Option<String>,
    pub etcd_args: ExtraArgs,
    pub etcd_expose_metrics: bool,
}

/// Where the admin kubeconfig goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeconfigOutput {
    pub path: PathBuf,
    /// The default path, when `path` is another: leave a link there.
    pub link: Option<PathBuf>,
    pub mode: u32,
    /// A group's name or number.
    pub group: Option<String>,
    /// Of the cluster, the user and the context.
    pub name: String,
}

choices! {
    /// What `--disable` can name.
    pub enum Packaged {
        Coredns = "coredns",
        Servicelb = "servicelb",
        Traefik = "traefik",
        LocalStorage = "local-storage",
        MetricsServer = "metrics-server",
        Ccm = "ccm",
        Rolebindings = "rolebindings",
        Runtimes = "runtimes",
        Hub = "hub",
    }
}

/// The parts that were turned off.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disabled {
    pub agent: bool,
    pub apiserver: bool,
    pub controller_manager: bool,
    pub scheduler: bool,
    pub etcd: bool,
    pub cloud_controller: bool,
    pub kube_proxy: bool,
    pub network_policy: bool,
    pub helm_controller: bool,
    pub packaged: BTreeSet<Packaged>,
    /// The names of `--disable` that are no built-in part's: files and directories in `server/manifests`.
    pub manifests: BTreeSet<String>,
}

impl Disabled {
    pub fn has_cloud_controller(&self) -> bool {
        !self.cloud_controller && !self.packaged.contains(&Packaged::Ccm)
    }
}
