//! Every flag, once. One that is not refused here must be read in `settings`.

use super::Availability::{Gone, NotYet};
use super::{Flag, Group, Kind, Role, Variable};
use crate::settings::DNS_ADDRESS_NUMBER;
use crate::{Program, Ranges, Resolved};

const BOTH: &[Role] = &[Role::Server, Role::Agent];
const SERVER: &[Role] = &[Role::Server];

pub(super) static GROUPS: &[Group] = &[
    Group { title: "General", roles: BOTH, flags: GENERAL },
    Group { title: "Node", roles: BOTH, flags: NODE },
    Group { title: "Container runtime", roles: BOTH, flags: RUNTIME },
    Group { title: "Agent", roles: &[Role::Agent], flags: AGENT },
    Group { title: "Listening", roles: SERVER, flags: LISTEN },
    Group { title: "Cluster network", roles: SERVER, flags: NETWORK },
    Group { title: "Cluster", roles: SERVER, flags: CLUSTER },
    Group { title: "Hub", roles: SERVER, flags: HUB },
    Group { title: "Rootless", roles: SERVER, flags: ROOTLESS },
    Group { title: "Parts", roles: SERVER, flags: PARTS },
    Group { title: "Managed etcd and snapshots", roles: SERVER, flags: ETCD },
    Group { title: "Removed from k3s", roles: BOTH, flags: REMOVED },
];

const fn switch(name: &'static str, help: &'static str) -> Flag {
    Flag::new(name, Kind::Switch, "BOOL", help)
}

const fn text(name: &'static str, placeholder: &'static str, help: &'static str) -> Flag {
    Flag::new(name, Kind::Text, placeholder, help)
}

const fn comma_text(name: &'static str, placeholder: &'static str, help: &'static str) -> Flag {
    Flag::new(name, Kind::CommaText, placeholder, help)
}

const fn list(name: &'static str, placeholder: &'static str, help: &'static str) -> Flag {
    Flag::new(name, Kind::List, placeholder, help)
}

const fn comma_list(name: &'static str, placeholder: &'static str, help: &'static str) -> Flag {
    Flag::new(name, Kind::CommaList, placeholder, help)
}

const fn arguments(name: &'static str, help: &'static str) -> Flag {
    list(name, "KEY=VALUE", help)
}

const NO_VPN: &str = "Coracle does not manage a VPN";
const OWN_VPN: &str = "run `tailscale up` yourself and give --flannel-iface tailscale0, or use --flannel-backend \
                       wireguard-native";

const GENERAL: &[Flag] = &[
    text("config", "FILE", "Settings file; FILE.d/*.yaml is read after it")
        .short('c')
        .env("CONFIG_FILE")
        .default_path(Program::config_file),
    switch("debug", "Log in detail").env("DEBUG"),
    text("v", "LEVEL", "Log level of the Kubernetes programs").short('v').default("0"),
    text("vmodule", "PATTERN=LEVEL", "Log levels by source file of the Kubernetes programs, comma-separated"),
    text("log", "FILE", "Log to this file instead of standard error").short('l'),
    switch("alsologtostderr", "With --log, log to standard error too"),
    text("data-dir", "DIR", "Where state is kept").short('d').env("DATA_DIR").default_path(Program::data_dir),
    text("token", "TOKEN", "Secret that lets a machine join the cluster").short('t').env("TOKEN").secret(),
    text("token-file", "FILE", "File that holds the token; wins over --token").env("TOKEN_FILE"),
    comma_text("server", "URL", "Servers to join; the first that answers is used").short('s').env("URL"),
    text("bind-address", "ADDRESS", "Address to listen on").default("0.0.0.0"),
    text("lb-server-port", "PORT", "Loopback port of the client-side balancer").env("LB_SERVER_PORT").default("6444"),
    text(
        "kubernetes-version",
        "MINOR",
        "Kubernetes minor to run, such as 1.34; without it a node keeps the one it has",
    )
    .variable(Variable::Ours("KUBERNETES_VERSION")),
    text("components-dir", "DIR", "Take the upstream programs from this directory")
        .variable(Variable::Ours("COMPONENTS_DIR")),
    text("components-source", "SOURCE", "Where to fetch the upstream programs: auto, releases or packages")
        .variable(Variable::Ours("COMPONENTS_SOURCE"))
        .default("auto"),
    switch("prefer-bundled-bin", "Prefer the bundled helper programs to the host's"),
    switch("rootless", "Run a server as an ordinary user, with its files under that user's home"),
    switch("enable-pprof", "Serve profiles of this process").refused(
        "Coracle is no Go program",
        "profile it with perf, and kube-apiserver with --kube-apiserver-arg profiling=true",
    ),
];

const NODE: &[Flag] = &[
    text("node-name", "NAME", "Name of this node, if not the host name").env("NODE_NAME"),
    switch("with-node-id", "Add a random, lasting suffix to the node's name"),
    list("node-label", "KEY=VALUE", "Label for this node; a change takes effect at a restart"),
    list("node-taint", "KEY=VALUE:EFFECT", "Taint for this node; a change takes effect at a restart"),
    comma_list("node-ip", "ADDRESS", "Addresses of this node, if not those of the default route's interface")
        .short('i'),
    comma_list("node-external-ip", "ADDRESS", "Addresses of this node as seen from outside"),
    comma_list("node-internal-dns", "NAME", "Internal DNS names of this node"),
    comma_list("node-external-dns", "NAME", "External DNS names of this node"),
    text("resolv-conf", "FILE", "Resolver configuration for pods").env("RESOLV_CONF"),
    text("flannel-iface", "INTERFACE", "Interface for traffic between nodes, and the source of the node's address"),
    text("flannel-conf", "FILE", "Overlay configuration that overrides the built-in one"),
    text("flannel-cni-conf", "FILE", "CNI configuration that overrides the built-in one"),
    text("vpn-auth", "SETTINGS", "Credentials of a VPN to join").env("VPN_AUTH").secret().refused(NO_VPN, OWN_VPN),
    text("vpn-auth-file", "FILE", "File that holds --vpn-auth").env("VPN_AUTH_FILE").refused(NO_VPN, OWN_VPN),
    arguments("kubelet-arg", "Argument for the kubelet"),
    text(
        "service-proxy",
        "PROXY",
        "This node's service proxy: built-in, or kube-proxy, which --kube-proxy-arg implies",
    ),
    arguments("kube-proxy-arg", "Argument for kube-proxy, which then runs in place of the built-in proxy"),
    switch("protect-kernel-defaults", "Fail if kernel tunables differ from what the kubelet wants"),
    switch("selinux", "Turn on SELinux in containerd").env("SELINUX"),
];

const RUNTIME: &[Flag] = &[
    switch("docker", "Run containers with Docker, through the cri-dockerd on the PATH"),
    text(
        "container-runtime-endpoint",
        "SOCKET",
        "Use this CRI runtime in place of the managed containerd; with --docker, Docker's socket",
    ),
    text("image-service-endpoint", "SOCKET", "Use this CRI image service"),
    text("default-runtime", "NAME", "containerd's runtime for pods that name no RuntimeClass, if not runc"),
    text("snapshotter", "NAME", "containerd's snapshotter: overlayfs, fuse-overlayfs or native")
        .default("overlayfs")
        .except(&[(
            "stargz",
            NotYet("use overlayfs or native, or run containerd-stargz-grpc and name it in a drop-in"),
        )]),
    text("pause-image", "IMAGE", "Image of each pod's sandbox, if not the built-in one"),
    text("private-registry", "FILE", "Mirrors and credentials of registries").default_path(Program::registries_file),
    switch("disable-default-registry-endpoint", "Never fall back from a mirror to its registry"),
    switch("nonroot-devices", "Give a container's devices to the user that it runs as"),
    list("airgap-extra-registry", "REGISTRY", "Also tag imported images with this registry").hidden(),
    text("image-credential-provider-bin-dir", "DIR", "Directory of the kubelet's credential plugins")
        .default("/var/lib/rancher/credentialprovider/bin"),
    text("image-credential-provider-config", "FILE", "Configuration of the kubelet's credential plugins")
        .default("/var/lib/rancher/credentialprovider/config.yaml"),
];

const AGENT: &[Flag] = &[
    text("server-ca-file", "FILE", "CAs to trust when joining with a bootstrap token"),
    text("join-timeout", "DURATION", "Give up a first join after this long; 0 never does").default("0"),
    switch("disable-apiserver-lb", "Talk to --server directly, with no client-side balancer"),
];

const LISTEN: &[Flag] = &[
    text("https-listen-port", "PORT", "Port of the Kubernetes API").default("6443"),
    text("advertise-address", "ADDRESS", "Address of the API for pods, if not the node's external or own address"),
    text("advertise-port", "PORT", "Port of the API for pods").derived("the listen port", listen_port),
    comma_list("tls-san", "NAME", "Further name or address for the serving certificate"),
    switch("tls-san-security", "Put only configured and known names in the serving certificate")
        .default("true")
        .refused("any caller could then add names to the certificate", "keep it true, and list them with --tls-san"),
    text("supervisor-port", "PORT", "Port of the routes that nodes join by")
        .env("SUPERVISOR_PORT")
        .derived("the listen port", listen_port)
        .hidden(),
    text("apiserver-port", "PORT", "Port of kube-apiserver itself")
        .env("APISERVER_PORT")
        .derived("the listen port + 1", port_after_listen_port)
        .hidden(),
    text("apiserver-bind-address", "ADDRESS", "Address of kube-apiserver itself, if not loopback")
        .env("APISERVER_BIND_ADDRESS")
        .hidden(),
];

const NETWORK: &[Flag] = &[
    comma_list("cluster-cidr", "RANGE", "Addresses for pods")
        .derived("10.42.0.0/16, or fd00:42::/56 on an IPv6 node", |r| by_family(r, "10.42.0.0/16", "fd00:42::/56")),
    comma_list("service-cidr", "RANGE", "Addresses for Services")
        .derived("10.43.0.0/16, or fd00:43::/112 on an IPv6 node", |r| by_family(r, "10.43.0.0/16", "fd00:43::/112")),
    comma_list("cluster-dns", "ADDRESS", "Address of the cluster's DNS Service")
        .derived("address 10 of each Service range", dns_addresses),
    text("cluster-domain", "DOMAIN", "The cluster's DNS domain").default("cluster.local"),
    text("service-node-port-range", "FIRST-LAST", "Ports for NodePort Services").default("30000-32767"),
    text(
        "flannel-backend",
        "BACKEND",
        "Pod network: vxlan, host-gw, wireguard-native, or none to bring your own CNI plugin",
    )
    .default("vxlan")
    .except(&[
        ("wireguard", Gone("its successor is wireguard-native")),
        ("ipsec", Gone("its successor is wireguard-native")),
    ]),
    switch("flannel-ipv6-masq", "Masquerade IPv6 traffic that leaves the pod range"),
    switch("flannel-external-ip", "Send traffic between nodes to their external addresses"),
    text("egress-selector-mode", "MODE", "What kube-apiserver reaches by tunnel: disabled, agent, pod or cluster")
        .default("agent"),
    text("servicelb-namespace", "NAMESPACE", "Namespace of the load balancer's pods")
        .default("kube-system")
        .needless("the load balancer runs no pods, and serves every namespace"),
];

const CLUSTER: &[Flag] = &[
    text("write-kubeconfig", "FILE", "Where to write the admin kubeconfig")
        .short('o')
        .env("KUBECONFIG_OUTPUT")
        .default_path(Program::kubeconfig),
    text("write-kubeconfig-mode", "MODE", "Mode of the admin kubeconfig, in octal")
        .env("KUBECONFIG_MODE")
        .default("0600"),
    text("write-kubeconfig-group", "GROUP", "Group of the admin kubeconfig").env("KUBECONFIG_GROUP"),
    text("write-kubeconfig-name", "NAME", "Name of the cluster, user and context in the admin kubeconfig")
        .env("KUBECONFIG_NAME")
        .default("default"),
    text("agent-token", "TOKEN", "Secret that joins agents but not servers").env("AGENT_TOKEN").secret(),
    text("agent-token-file", "FILE", "File that holds the agent token; wins over --agent-token")
        .env("AGENT_TOKEN_FILE"),
    text(
        "certificate-lifetime",
        "DURATION",
        "How long a leaf certificate lasts, 1m or more (the variable counts days)",
    )
    .variable(Variable::Days("CATTLE_NEW_SIGNED_CERT_EXPIRATION_DAYS"))
    .default("8760h"),
    switch("cluster-init", "Start a cluster on managed etcd, or move this one there from SQLite").env("CLUSTER_INIT"),
    switch("cluster-reset", "Make this server the only member of managed etcd, and exit").env("CLUSTER_RESET"),
    text("cluster-reset-restore-path", "FILE", "Snapshot to restore with --cluster-reset: a path, or a name in S3"),
    switch("secrets-encryption", "Encrypt Secrets in the datastore"),
    text("secrets-encryption-provider", "NAME", "Cipher for Secrets: aescbc or secretbox").default("aescbc"),
    comma_text(
        "datastore-endpoint",
        "URL",
        "sqlite://PATH, postgres://…, mysql://…, or the URLs of an etcd; SQLite in the data directory if unset",
    )
    .env("DATASTORE_ENDPOINT")
    .secret(),
    text("datastore-cafile", "FILE", "CA of the datastore").env("DATASTORE_CAFILE"),
    text("datastore-certfile", "FILE", "Client certificate for the datastore").env("DATASTORE_CERTFILE"),
    text("datastore-keyfile", "FILE", "Key of that certificate").env("DATASTORE_KEYFILE"),
    switch("kine-tls", "Use TLS on the embedded datastore's socket")
        .hidden()
        .needless("the datastore is on a unix socket that only the server's user can open"),
];

const HUB: &[Flag] = &[
    comma_list("hub-server", "URL", "Hub to which this cluster keeps a tunnel, as a member")
        .variable(Variable::Ours("HUB_SERVER")),
    text("hub-token", "TOKEN", "Token from `coracle hub add NAME --tunnel`")
        .variable(Variable::Ours("HUB_TOKEN"))
        .secret(),
    text("hub-token-file", "FILE", "File that holds the hub's token; wins over --hub-token"),
];

const ROOTLESS: &[Flag] = &[
    text("rootless-cidr", "RANGE", "Addresses between a rootless node and its machine")
        .env("ROOTLESS_CIDR")
        .default("10.41.0.0/16"),
    text("rootless-mtu", "BYTES", "MTU of a rootless node's link").env("ROOTLESS_MTU").default("65520"),
    switch("rootless-disable-host-loopback", "Keep a rootless node and its pods from the machine's loopback")
        .env("ROOTLESS_DISABLE_HOST_LOOPBACK")
        .default("true"),
];

const PARTS: &[Flag] = &[
    comma_list(
        "disable",
        "NAME",
        "Part to leave out: coredns, servicelb, traefik, local-storage, metrics-server, hub, or a manifest's name",
    ),
    switch("disable-scheduler", "Run no scheduler"),
    switch("disable-cloud-controller", "Run no cloud controller"),
    switch("disable-kube-proxy", "Run no service proxy"),
    switch("disable-network-policy", "Do not enforce NetworkPolicy objects"),
    switch("disable-helm-controller", "Do not install HelmChart objects"),
    switch("ingress-allow-external-name", "Let an Ingress lead to an ExternalName Service"),
    switch("disable-agent", "Run no kubelet, so that this server is no node").hidden(),
    switch("disable-apiserver", "Run no kube-apiserver").hidden(),
    switch("disable-controller-manager", "Run no controller manager").hidden(),
    switch("disable-etcd", "Run no member of managed etcd").hidden(),
    arguments("kube-apiserver-arg", "Argument for kube-apiserver"),
    arguments("kube-scheduler-arg", "Argument for the scheduler"),
    arguments("kube-controller-manager-arg", "Argument for the controller manager").aliases(&["kube-controller-arg"]),
    arguments("kube-cloud-controller-manager-arg", "Argument for the cloud controller")
        .aliases(&["kube-cloud-controller-arg"]),
    arguments("etcd-arg", "Argument for managed etcd"),
    text("default-local-storage-path", "DIR", "Where local volumes are kept")
        .derived("storage in the data directory", storage_path),
    text("system-default-registry", "REGISTRY", "Registry for every node's --pause-image and imported images")
        .env("SYSTEM_DEFAULT_REGISTRY"),
    text("helm-job-image", "IMAGE", "Image that installs charts")
        .refused("helm runs on the server, without a pod", "leave it out, and give CAs and logins in the HelmChart"),
    arguments("helm-controller-arg", "Argument for the Helm controller")
        .refused("the built-in controller runs no jobs and takes no arguments", "leave it out"),
    switch("embedded-registry", "Share images between nodes").refused(
        "nodes serve no images",
        "name a mirror in registries.yaml, or put archives in agent/images in each node's data directory",
    ),
    switch("supervisor-metrics", "Add Coracle's own metrics to /metrics on the supervisor's port"),
];

const ETCD: &[Flag] = &[
    switch("etcd-expose-metrics", "Serve etcd's metrics beyond loopback"),
    switch("etcd-disable-snapshots", "Take no scheduled snapshots, of whichever datastore"),
    text("etcd-snapshot-name", "NAME", "Start of each snapshot's name").default("etcd-snapshot"),
    text("etcd-snapshot-schedule-cron", "CRON", "When to take snapshots: cron, @daily or @every 6h")
        .default("0 */12 * * *"),
    text("etcd-snapshot-retention", "COUNT", "Snapshots to keep of each name and node; 0 keeps all").default("5"),
    text("etcd-snapshot-dir", "DIR", "Where snapshots are kept; server/db/snapshots in the data directory if unset"),
    switch("etcd-snapshot-compress", "Compress snapshots harder; they are always compressed"),
    text("etcd-snapshot-reconcile-interval", "DURATION", "How often the clock is compared with the schedule")
        .default("10m"),
    switch("etcd-s3", "Copy snapshots to S3"),
    text("etcd-s3-endpoint", "HOST", "S3 endpoint").default("s3.amazonaws.com"),
    text("etcd-s3-endpoint-ca", "FILE", "CA of the S3 endpoint"),
    switch("etcd-s3-skip-ssl-verify", "Do not verify the S3 endpoint's certificate"),
    text("etcd-s3-access-key", "KEY", "S3 access key").variable(Variable::Ambient("AWS_ACCESS_KEY_ID")).secret(),
    text("etcd-s3-secret-key", "KEY", "S3 secret key").variable(Variable::Ambient("AWS_SECRET_ACCESS_KEY")).secret(),
    text("etcd-s3-session-token", "TOKEN", "S3 session token")
        .variable(Variable::Ambient("AWS_SESSION_TOKEN"))
        .secret(),
    text("etcd-s3-bucket", "NAME", "S3 bucket"),
    text("etcd-s3-bucket-lookup-type", "TYPE", "How the bucket is addressed: auto, dns or path").default("auto"),
    text("etcd-s3-region", "REGION", "S3 region").default("us-east-1"),
    text("etcd-s3-folder", "FOLDER", "Folder in the bucket"),
    text("etcd-s3-retention", "COUNT", "Snapshots to keep in S3")
        .derived("as --etcd-snapshot-retention", |resolved| resolved.text("etcd-snapshot-retention").map(Into::into)),
    text("etcd-s3-proxy", "URL", "Proxy for S3").secret(),
    text("etcd-s3-config-secret", "NAME", "Secret in kube-system that holds the S3 settings"),
    switch("etcd-s3-insecure", "Reach S3 over plain HTTP"),
    text("etcd-s3-timeout", "DURATION", "Time limit of an S3 request").default("5m"),
];

const REMOVED: &[Flag] = &[
    comma_list("no-deploy", "NAME", "Part to leave out").gone("use --disable"),
    switch("no-flannel", "Set up no pod network").gone("use --flannel-backend=none on the server"),
    text("cluster-secret", "TOKEN", "Secret for joining").env("CLUSTER_SECRET").secret().gone("use --token"),
    switch("disable-selinux", "Turn off SELinux in containerd").gone("SELinux is off unless --selinux is given"),
];

fn listen_port(resolved: &Resolved) -> Option<String> {
    Some(crate::value::parse_port(resolved.text("https-listen-port")?).ok()?.to_string())
}

fn port_after_listen_port(resolved: &Resolved) -> Option<String> {
    Some((listen_port(resolved)?.parse::<u32>().ok()? + 1).to_string())
}

/// Without `--node-ip` the host has the last word, when the typed settings are made.
fn by_family(resolved: &Resolved, ipv4: &str, ipv6: &str) -> Option<String> {
    let first = resolved.get("node-ip")?.items.first().and_then(|item| crate::value::parse_address(&item.text).ok());
    Some(if first.is_some_and(|address| address.is_ipv6()) { ipv6 } else { ipv4 }.to_owned())
}

fn dns_addresses(resolved: &Resolved) -> Option<String> {
    let services: Ranges = resolved.get("service-cidr")?.texts().join(",").parse().ok()?;
    Some(services.nth_addresses(DNS_ADDRESS_NUMBER).iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

fn storage_path(resolved: &Resolved) -> Option<String> {
    Some(format!("{}/storage", resolved.text("data-dir")?.trim_end_matches('/')))
}
