//! The settings that both roles have.

use std::net::IpAddr;
use std::path::Path;

use super::reader::Reader;
use super::types::*;
use crate::value::{parse_address, parse_number, parse_port};
use crate::{ExtraArgs, Invalid, Label, Layout, NodeName, Problems, Resolved, ServerUrl, Taint};

impl AgentSettings {
    pub fn from(resolved: &Resolved, host: &HostFacts) -> Result<Self, Problems> {
        let (settings, problems) = Self::best_effort(resolved, host);
        problems.into_result(settings)
    }

    /// A value with a mistake is replaced by a harmless one, so that checks of the host can go on.
    pub fn best_effort(resolved: &Resolved, host: &HostFacts) -> (Self, Problems) {
        let mut reader = Reader::new(resolved);
        let settings = Self::read(&mut reader, host);
        if !reader.is_set("server") {
            reader.problems.push("--server is missing; give a server's URL, such as https://192.0.2.10:6443");
        }
        if reader.on("rootless") {
            let why =
                "since no other node could reach this one's pods; run `coracle server --rootless`, or an agent as root";
            reader.problems.push(format!("{} is for a server, {why}", reader.label("rootless")));
        }
        require_token(&mut reader, &settings.layout.agent().join("client-kubelet.crt"));
        (settings, reader.problems)
    }

    pub(super) fn read(reader: &mut Reader, host: &HostFacts) -> Self {
        Self {
            layout: layout(reader),
            logging: logging(reader),
            components: Components {
                dir: reader.existing_dir("components-dir"),
                source: reader.parsed("components-source").unwrap_or_default(),
                kubernetes_minor: reader.one("kubernetes-version", kubernetes_minor),
                prefer_bundled_bin: reader.on("prefer-bundled-bin"),
            },
            join: Join {
                servers: last_of_each(servers(reader), Clone::clone),
                token: reader.token("token", "token-file"),
                server_ca_file: reader.existing_file("server-ca-file"),
                lb_server_port: reader.one("lb-server-port", parse_port).unwrap_or(6444),
                timeout: reader.one("join-timeout", crate::parse_duration).filter(|timeout| !timeout.is_zero()),
                disable_apiserver_lb: reader.on("disable-apiserver-lb"),
            },
            node: node(reader, host),
            runtime: runtime(reader),
            rootless: None,
        }
    }
}

/// A machine that has joined before, and so has `credential`, needs no token.
pub(super) fn require_token(reader: &mut Reader, credential: &Path) {
    if !reader.is_set("token") && !reader.is_set("token-file") && !credential.exists() {
        reader.problems.push("--token is missing; a server's data directory has it, in server/agent-token for agents and server/token for servers");
    }
}

/// One that does not parse is only a warning, while another is left.
fn servers(reader: &mut Reader) -> Vec<ServerUrl> {
    let usable: Vec<ServerUrl> = reader.resolved.server_urls().flatten().collect();
    if usable.is_empty() { reader.all_split("server", str::parse) } else { usable }
}

fn kubernetes_minor(text: &str) -> Result<u16, Invalid> {
    let number = text.strip_prefix('v').unwrap_or(text).strip_prefix("1.");
    let number = number.filter(|number| number.bytes().all(|byte| byte.is_ascii_digit()));
    let fix = "is not a minor of Kubernetes; write it like 1.34, since each release of Coracle chooses the patch";
    number.and_then(|number| number.parse().ok()).ok_or_else(|| Invalid::new(text, fix))
}

fn layout(reader: &mut Reader) -> Layout {
    let root = reader.path("data-dir").unwrap_or_else(|| reader.resolved.program().data_dir().into());
    if root.to_string_lossy().contains([':', ',']) {
        let why = "which overlay mounts read as a separator; choose another directory";
        reader.complain("data-dir", format_args!("{} holds ':' or ',', {why}", root.display()));
    }
    if let Some(file) = root.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
        reader.complain("data-dir", format_args!("{} is a file; name a directory", file.display()));
    }
    if root.parent().is_none() {
        reader.complain("data-dir", "/ would be closed to every other user; name a directory of its own");
    }
    Layout { root: root.components().collect() }
}

fn logging(reader: &mut Reader) -> Logging {
    let vmodule = |text: &str| {
        let is_rule =
            |rule: &str| rule.split_once('=').is_some_and(|(p, level)| !p.is_empty() && parse_number(level).is_ok());
        if !text.split_terminator(',').all(is_rule) {
            return Err(Invalid::new(text, "is not a list of PATTERN=LEVEL; write it like kubelet*=4,pleg=2"));
        }
        Ok(text.to_owned())
    };
    Logging {
        debug: reader.on("debug"),
        verbosity: reader.one("v", parse_number).unwrap_or(0),
        vmodule: reader.one("vmodule", vmodule),
        file: reader.output_file("log"),
        also_to_stderr: reader.on("alsologtostderr"),
    }
}

fn node(reader: &mut Reader, host: &HostFacts) -> Node {
    let ips = last_of_each(reader.all("node-ip", reachable_address), Clone::clone);
    if ips.len() > 2 || matches!(ips[..], [a, b] if a.is_ipv4() == b.is_ipv4()) {
        reader.complain("node-ip", "a node has one address of each family; give one, or one IPv4 and one IPv6");
    }
    let kube_proxy_args = reader.extra_args("kube-proxy-arg");
    // A rootless server's is an address of the machine, which its node does not have.
    let bind_address = reader.one("bind-address", parse_address).filter(|_| !reader.on("rootless"));
    Node {
        name: node_name(reader, host).unwrap_or_else(|| NodeName("localhost".into())),
        with_node_id: reader.on("with-node-id"),
        labels: last_of_each(reader.all_split("node-label", kubelet_label), |label| label.key.clone()),
        taints: last_of_each(reader.all_split("node-taint", str::parse), |t: &Taint| (t.key.clone(), t.effect)),
        ips,
        external_ips: last_of_each(reader.all("node-external-ip", reachable_address), Clone::clone),
        internal_dns: last_of_each(reader.all("node-internal-dns", str::parse), Clone::clone),
        external_dns: last_of_each(reader.all("node-external-dns", str::parse), Clone::clone),
        bind_address: bind_address.filter(|address| !address.is_unspecified()),
        resolv_conf: reader.existing_file("resolv-conf"),
        protect_kernel_defaults: reader.on("protect-kernel-defaults"),
        kubelet_args: reader.extra_args("kubelet-arg"),
        service_proxy: service_proxy(reader, &kube_proxy_args),
        kube_proxy_args,
        flannel_iface: reader.one("flannel-iface", link_name),
        flannel_conf: reader.existing_file("flannel-conf"),
        flannel_cni_conf: reader.existing_file("flannel-cni-conf"),
    }
}

fn service_proxy(reader: &mut Reader, kube_proxy_args: &ExtraArgs) -> ServiceProxy {
    let chosen = reader.parsed("service-proxy");
    if *kube_proxy_args == ExtraArgs::default() {
        return chosen.unwrap_or_default();
    }
    if chosen == Some(ServiceProxy::BuiltIn) {
        reader.complain("service-proxy", "the built-in proxy takes no --kube-proxy-arg; leave out one of the two");
    }
    ServiceProxy::KubeProxy
}

/// By the kernel's own rule.
fn link_name(text: &str) -> Result<String, Invalid> {
    if !(1..16).contains(&text.len()) || text.contains(|c: char| c.is_whitespace() || c == '/' || c == ':') {
        return Err(Invalid::new(text, "cannot name an interface; `ip link` lists them"));
    }
    Ok(text.to_owned())
}

fn node_name(reader: &mut Reader, host: &HostFacts) -> Option<NodeName> {
    let name: NodeName = if reader.is_set("node-name") {
        reader.parsed("node-name")?
    } else {
        let complain = |error| reader.problems.push(format_args!("the host name {error}, or give --node-name"));
        host.hostname.trim().parse().map_err(complain).ok()?
    };
    // The name is also the value of the label kubernetes.io/hostname.
    let longest = if reader.on("with-node-id") { 63 - "-01234567".len() } else { 63 };
    if name.as_str().len() > longest {
        reader
            .problems
            .push(format_args!("the node name {name} is over {longest} characters; give a shorter --node-name"));
    }
    Some(name)
}

fn kubelet_label(text: &str) -> Result<Label, Invalid> {
    let label: Label = text.parse()?;
    if !label.kubelet_may_set() {
        let fix = "is a label that a node may not give itself; leave it out and set it with `kubectl label node`";
        return Err(Invalid::new(text, fix));
    }
    Ok(label)
}

pub(super) fn reachable_address(text: &str) -> Result<IpAddr, Invalid> {
    let address = parse_address(text)?;
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast() {
        let fix = "is loopback, link-local, multicast or unspecified, which Kubernetes refuses; give the machine's own address";
        return Err(Invalid::new(text, fix));
    }
    Ok(address)
}

fn runtime(reader: &mut Reader) -> Runtime {
    let image = |text: &str| {
        if !text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c)) || text.contains("://") {
            return Err(Invalid::new(text, "is not an image's name; write it like registry.k8s.io/pause:3.10"));
        }
        Ok(text.to_owned())
    };
    let registry = |text: &str| match image(text.trim_end_matches('/')) {
        Ok(name) if name.starts_with(|c: char| c.is_ascii_alphanumeric()) => Ok(name),
        _ => Err(Invalid::new(text, "is not a registry's name; write it like registry.example.com:5000")),
    };
    let mut endpoint = reader.one("container-runtime-endpoint", unix_socket);
    let docker = reader.on("docker").then(|| {
        endpoint.replace("/run/k3s/cri-dockerd/cri-dockerd.sock".into()).unwrap_or_else(|| "/run/docker.sock".into())
    });
    Runtime {
        endpoint,
        docker,
        image_endpoint: reader.one("image-service-endpoint", unix_socket),
        default_runtime: reader.text("default-runtime").filter(|name| !name.is_empty()).map(str::to_owned),
        selinux: reader.on("selinux"),
        snapshotter: reader.parsed("snapshotter").filter(|_| reader.is_set("snapshotter")),
        pause_image: reader.one("pause-image", image),
        private_registry: reader
            .path("private-registry")
            .filter(|path| reader.is_set("private-registry") || path.exists()),
        disable_default_registry_endpoint: reader.on("disable-default-registry-endpoint"),
        extra_registries: reader.all_split("airgap-extra-registry", registry),
        nonroot_devices: reader.on("nonroot-devices"),
        image_credential_provider: image_credential_provider(reader),
    }
}

fn unix_socket(text: &str) -> Result<std::path::PathBuf, Invalid> {
    const LONGEST: usize = 107;
    let path = text.strip_prefix("unix://").unwrap_or(text);
    if !path.starts_with('/') || path.len() > LONGEST {
        let fix = "is not a socket's absolute path of at most 107 bytes; write it like unix:///run/crio/crio.sock";
        return Err(Invalid::new(text, fix));
    }
    Ok(path.into())
}

/// The default paths count only if they are there; paths that were asked for must be.
fn image_credential_provider(reader: &mut Reader) -> Option<ImageCredentialProvider> {
    const BIN_DIR: &str = "image-credential-provider-bin-dir";
    const CONFIG: &str = "image-credential-provider-config";
    let (bin_dir, config) = if reader.is_set(BIN_DIR) || reader.is_set(CONFIG) {
        (reader.existing_dir(BIN_DIR), reader.existing_file(CONFIG))
    } else {
        (reader.path(BIN_DIR).filter(|path| path.is_dir()), reader.path(CONFIG).filter(|path| path.is_file()))
    };
    Some(ImageCredentialProvider { bin_dir: bin_dir?, config: config? })
}

/// One item for each key: the last one given, in the place of the first.
pub(super) fn last_of_each<T, K: PartialEq>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let (mut keys, mut kept) = (Vec::new(), Vec::new());
    for item in items {
        let item_key = key(&item);
        match keys.iter().position(|known| *known == item_key) {
            Some(place) => kept[place] = item,
            None => {
                keys.push(item_key);
                kept.push(item);
            }
        }
    }
    kept
}
