//! The command lines of the three programs, from settings alone.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use coracle_config::{Args, CONTROLLER_MANAGER_PORT, EgressMode, Packaged, SCHEDULER_PORT, ServerSettings};
use coracle_host::memory::Memory;
use coracle_host::proxy;
use coracle_pki::server::{Ca, Files, Leaf};
use coracle_supervise::{Process, Tier};

use crate::Datastore;

/// In `server/`, which is kube-apiserver's working directory: a relative path fits a socket address
/// however long the data directory's is.
pub const EGRESS_SOCKET: &str = "egress.sock";

/// Left to itself, Go also accepts CBC with SHA-1.
const CIPHER_SUITES: &str = "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,\
                             TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,\
                             TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305";

/// Final arguments: ours, with the user's laid over them.
#[derive(Clone, Debug)]
pub struct Plan {
    pub apiserver: Args,
    pub controller_manager: Args,
    pub scheduler: Args,
    settings: ServerSettings,
}

impl Plan {
    pub fn new(settings: &ServerSettings, datastore: &Datastore, advertise: IpAddr) -> Self {
        let files = Files::new(&settings.layout.server());
        let extra = &settings.control_plane;
        let elect = datastore.is_shared();
        Self {
            apiserver: apiserver(settings, &files, datastore, advertise),
            controller_manager: extra.controller_manager_args.merge(controller_manager(settings, &files, elect)),
            scheduler: extra.scheduler_args.merge(scheduler(settings, &files, elect)),
            settings: settings.clone(),
        }
    }

    /// Where a program with these arguments listens, if it does.
    pub fn listener(args: &Args) -> Option<SocketAddr> {
        let port = args.get("secure-port")?.parse().ok().filter(|port| *port != 0)?;
        Some(SocketAddr::new(args.get("bind-address")?.parse().ok()?, port))
    }

    /// Where to dial kube-apiserver itself.
    pub fn apiserver_address(&self) -> SocketAddr {
        let mut address = Self::listener(&self.apiserver).unwrap_or(self.settings.listen.apiserver);
        if address.ip().is_unspecified() {
            address.set_ip(self.settings.network.loopback());
        }
        address
    }

    /// The file that kube-apiserver's arguments name, with its content.
    pub fn egress_configuration(&self) -> Option<(PathBuf, String)> {
        let text = format!(
            "\
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
- name: cluster
  connection:
    proxyProtocol: HTTPConnect
    transport:
      uds:
        udsName: {EGRESS_SOCKET}
"
        );
        egress_file(&self.settings).map(|path| (path, text))
    }

    pub fn apiserver_process(&self, program: &Path) -> Process {
        let mut args = self.apiserver.clone();
        // Once Secrets may have been encrypted, a start without the keys would hide them, flag or no flag.
        let keys = Files::new(&self.settings.layout.server()).encryption_config();
        if keys.exists() && args.get("encryption-provider-config").is_none() {
            args.set("encryption-provider-config", keys.display())
                .set("encryption-provider-config-automatic-reload", true);
        }
        self.process("kube-apiserver", program, &args).tier(Tier::Api)
    }

    pub fn controller_manager_process(&self, program: &Path) -> Process {
        self.process("kube-controller-manager", program, &self.controller_manager)
    }

    pub fn scheduler_process(&self, program: &Path) -> Process {
        self.process("kube-scheduler", program, &self.scheduler)
    }

    fn process(&self, name: &str, program: &Path, args: &Args) -> Process {
        let direct = proxy::bypass(self.settings.network.domain.as_str(), proxy::EVERY_ADDRESS);
        let process = Process::new(name, program).args(args.to_command_line()).dir(self.settings.layout.server());
        process.envs(direct).envs(Memory::detect().go_variables())
    }
}

fn egress_file(settings: &ServerSettings) -> Option<PathBuf> {
    // Also without tunnels, this is the way to the metrics API that needs no service proxy.
    let wanted = settings.network.egress_mode != EgressMode::Disabled
        || !settings.disabled.packaged.contains(&Packaged::MetricsServer);
    wanted.then(|| settings.layout.server_etc().join("egress-selector-config.yaml"))
}

fn common(settings: &ServerSettings, files: &Files, address: SocketAddr, serving: Leaf) -> Args {
    let (mut args, serving) = (Args::new(), files.leaf(serving));
    args.set("bind-address", address.ip())
        .set("secure-port", address.port())
        .set("tls-cert-file", serving.certificate.display())
        .set("tls-private-key-file", serving.key.display())
        .set("tls-cipher-suites", CIPHER_SUITES)
        .set("profiling", false);
    if settings.logging.verbosity > 0 {
        args.set("v", settings.logging.verbosity);
    }
    if let Some(vmodule) = &settings.logging.vmodule {
        args.set("vmodule", vmodule);
    }
    args
}

fn apiserver(settings: &ServerSettings, files: &Files, datastore: &Datastore, advertise: IpAddr) -> Args {
    let network = &settings.network;
    let public = SocketAddr::new(advertise, settings.listen.advertise_port);
    let issuer = format!("https://kubernetes.default.svc.{}", network.domain);
    let (kubelet, front_proxy) = (files.leaf(Leaf::ApiServerClient), files.leaf(Leaf::AuthProxy));
    let ca = |ca: Ca| files.authority(ca).certificate;
    let mut args = common(settings, files, settings.listen.apiserver, Leaf::ApiServerServing);
    args.set("advertise-address", advertise)
        // These three keep the loopback port out of what the cluster tells its clients.
        .set("endpoint-reconciler-type", "none")
        .set("external-hostname", public)
        .set("service-account-jwks-uri", format!("https://{public}/openid/v1/jwks"))
        .set("allow-privileged", true)
        .set("anonymous-auth", false)
        .set("authorization-mode", "Node,RBAC")
        .set("enable-admission-plugins", "NodeRestriction")
        .set("enable-bootstrap-token-auth", true)
        .set("cert-dir", files.tls().join("temporary-certs").display())
        .set("client-ca-file", ca(Ca::Client).display())
        .set("kubelet-certificate-authority", ca(Ca::Server).display())
        .set("kubelet-client-certificate", kubelet.certificate.display())
        .set("kubelet-client-key", kubelet.key.display())
        .set("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname")
        .set("proxy-client-cert-file", front_proxy.certificate.display())
        .set("proxy-client-key-file", front_proxy.key.display())
        .set("requestheader-client-ca-file", ca(Ca::RequestHeader).display())
        .set("requestheader-allowed-names", "system:auth-proxy")
        .set("requestheader-username-headers", "X-Remote-User")
        .set("requestheader-group-headers", "X-Remote-Group")
        .set("requestheader-uid-headers", "X-Remote-Uid")
        .set("requestheader-extra-headers-prefix", "X-Remote-Extra-")
        .set("api-audiences", format!("{issuer},k3s"))
        .set("service-account-issuer", issuer)
        .set("service-account-key-file", files.service_keys().display())
        .set("service-account-signing-key-file", files.current_service_key().display())
        .set("service-cluster-ip-range", &network.services)
        .set("service-node-port-range", network.node_ports)
        // Without these a stop waits a minute for watches to end.
        .set("shutdown-send-retry-after", true)
        .set("shutdown-watch-termination-grace-period", "2s");
    datastore.add_arguments(&mut args);
    if let Some(file) = egress_file(settings) {
        args.set("egress-selector-config-file", file.display());
    }
    if network.egress_mode != EgressMode::Disabled {
        args.set("enable-aggregator-routing", true);
    }
    let extra = &settings.control_plane.apiserver_args;
    let users = extra.merge(Args::new());
    // kube-apiserver refuses a setting that is given both as a flag and in a file.
    if users.get("authorization-config").is_some() {
        args.remove("authorization-mode");
    }
    if users.get("authentication-config").is_some_and(|file| sets_anonymous(&settings.layout.server().join(file))) {
        args.remove("anonymous-auth");
    }
    extra.merge(args)
}

fn sets_anonymous(authentication_config: &Path) -> bool {
    let text = std::fs::read_to_string(authentication_config).unwrap_or_default();
    text.lines().any(|line| line.starts_with("anonymous:") || line.contains("\"anonymous\":"))
}

/// What the controller manager and the scheduler share.
fn delegating(settings: &ServerSettings, files: &Files, port: u16, serving: Leaf, client: Leaf, elect: bool) -> Args {
    let mut args = common(settings, files, SocketAddr::new(settings.network.loopback(), port), serving);
    for flag in ["kubeconfig", "authorization-kubeconfig"] {
        args.set(flag, files.kubeconfig(client).display());
    }
    // The program's first request uses this. The gateway holds it until the API is ready, so both can load at once.
    args.set("authentication-kubeconfig", files.gateway_kubeconfig(client).display());
    // With its default of 20 requests a second the controller manager spends 5 s of its start waiting
    // for itself. kube-apiserver's own priority and fairness still protects it.
    args.set("leader-elect", elect).set("kube-api-qps", 500).set("kube-api-burst", 1000);
    args
}

fn controller_manager(settings: &ServerSettings, files: &Files, elect: bool) -> Args {
    let (serving, client) = (Leaf::ControllerServing, Leaf::ControllerClient);
    let mut args = delegating(settings, files, CONTROLLER_MANAGER_PORT, serving, client, elect);
    args.set("allocate-node-cidrs", true)
        .set("cluster-cidr", &settings.network.pods)
        .set("service-cluster-ip-range", &settings.network.services)
        .set("use-service-account-credentials", true)
        .set("root-ca-file", files.authority(Ca::Server).certificate.display())
        .set("service-account-private-key-file", files.current_service_key().display())
        // The default is under /usr, which is read-only on many edge systems.
        .set("flex-volume-plugin-dir", settings.layout.server().join("volumeplugins").display())
        .set("controllers", "*,tokencleaner,bootstrapsigner");
    let signers = [
        ("kube-apiserver-client", Ca::Client),
        ("kubelet-client", Ca::Client),
        ("kubelet-serving", Ca::Server),
        ("legacy-unknown", Ca::Server),
    ];
    for (name, ca) in signers {
        let signer = files.signer(ca);
        args.set(&format!("cluster-signing-{name}-cert-file"), signer.certificate.display());
        args.set(&format!("cluster-signing-{name}-key-file"), signer.key.display());
    }
    if !settings.disabled.cloud_controller {
        args.set("controllers", "*,tokencleaner,bootstrapsigner,-service,-route,-cloud-node-lifecycle");
        args.set("configure-cloud-routes", false);
    }
    args
}

fn scheduler(settings: &ServerSettings, files: &Files, elect: bool) -> Args {
    delegating(settings, files, SCHEDULER_PORT, Leaf::SchedulerServing, Leaf::SchedulerClient, elect)
}
