//! The settings that only a server has.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::node::{last_of_each, reachable_address, require_token};
use super::ports::{OwnPort, in_use, moved, node_ports};
use super::reader::Reader;
use super::types::*;
use crate::value::{parse_address, parse_duration, parse_mode, parse_number, parse_port};
use crate::{Args, DatastoreEndpoint, Invalid, Layout, Problems, Resolved};

const SHORTEST_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(60);

impl ServerSettings {
    pub fn from(resolved: &Resolved, host: &HostFacts) -> Result<Self, Problems> {
        let (settings, problems) = Self::best_effort(resolved, host);
        problems.into_result(settings)
    }

    /// A value with a mistake is replaced by a harmless one, so that checks of the host can go on.
    pub fn best_effort(resolved: &Resolved, host: &HostFacts) -> (Self, Problems) {
        let mut reader = Reader::new(resolved);
        let settings = Self::read(&mut reader, host);
        check_combinations(&mut reader, &settings);
        let ports = settings.ports();
        for (place, first) in ports.iter().enumerate() {
            for second in ports[place + 1..].iter().filter(|second| second.port == first.port) {
                let (port, first, second) = (first.port, first.purpose, second.purpose);
                reader.problems.push(format_args!("port {port} is for both {first} and {second}; move one of them"));
            }
        }
        (settings, reader.problems)
    }

    /// Every port that will be listened on, after the `*-arg` overrides.
    pub fn ports(&self) -> Vec<OwnPort> {
        let Self { listen, disabled, control_plane, node, .. } = self;
        let etcd = |flag: &str| self.runs_etcd() && self.datastore.etcd_args.keys().all(|key| key != flag);
        let ports = [
            (true, listen.https_port, "the API (--https-listen-port)"),
            (listen.supervisor_port != listen.https_port, listen.supervisor_port, "the supervisor (--supervisor-port)"),
            (!disabled.apiserver, listen.apiserver.port(), "kube-apiserver (--apiserver-port)"),
            (disabled.apiserver, self.join.lb_server_port, "the API balancer (--lb-server-port)"),
            (disabled.etcd, ETCD_CLIENT_PORT, "the etcd balancer"),
            (etcd("listen-client-urls"), ETCD_CLIENT_PORT, "etcd's clients"),
            (etcd("listen-peer-urls"), ETCD_PEER_PORT, "etcd's peers (--etcd-arg listen-peer-urls)"),
            (etcd("listen-metrics-urls"), ETCD_METRICS_PORT, "etcd's metrics (--etcd-arg listen-metrics-urls)"),
            (etcd("listen-client-http-urls"), ETCD_HTTP_PORT, "etcd's HTTP API (--etcd-arg listen-client-http-urls)"),
            (
                !disabled.controller_manager,
                moved(&control_plane.controller_manager_args, "secure-port", CONTROLLER_MANAGER_PORT),
                "the controller manager (--kube-controller-manager-arg secure-port)",
            ),
            (
                !disabled.scheduler,
                moved(&control_plane.scheduler_args, "secure-port", SCHEDULER_PORT),
                "the scheduler (--kube-scheduler-arg secure-port)",
            ),
        ];
        let nodes = if disabled.agent { Vec::new() } else { node_ports(node, &self.runtime, !disabled.kube_proxy) };
        [in_use(ports), nodes].concat()
    }

    fn read(reader: &mut Reader, host: &HostFacts) -> Self {
        let AgentSettings { layout, logging, components, join, node, runtime, .. } = AgentSettings::read(reader, host);
        let control_plane = control_plane(reader);
        let (network, ranges_are_usable) =
            super::network::read(reader, host, &node, &control_plane.controller_manager_args);
        let listen = listen(reader, &node, &network);
        if ranges_are_usable {
            check_families(reader, &listen, &node, &network);
        }
        Self {
            datastore: datastore(reader, &layout),
            snapshots: super::snapshots::read(reader, &layout),
            kubeconfig: kubeconfig(reader),
            disabled: disabled(reader),
            local_storage_path: local_storage_path(reader),
            ingress_allow_external_name: reader.on("ingress-allow-external-name"),
            system_default_registry: reader.one("system-default-registry", registry_name),
            hub: hub(reader),
            rootless: super::rootless::read(reader, &listen, &network),
            agent_token: reader.token("agent-token", "agent-token-file"),
            certificate_lifetime: reader.one("certificate-lifetime", lifetime).unwrap_or(Duration::from_hours(8760)),
            layout,
            logging,
            components,
            join,
            node,
            runtime,
            listen,
            network,
            control_plane,
        }
    }
}

fn lifetime(text: &str) -> Result<Duration, Invalid> {
    let lifetime = parse_duration(text)?;
    if lifetime < SHORTEST_CERTIFICATE_LIFETIME {
        return Err(Invalid::new(text, "leaves no time to renew; give 1m or more"));
    }
    Ok(lifetime)
}

fn registry_name(text: &str) -> Result<String, Invalid> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:[]".contains(c));
    if !is_plain || text.contains("//") || !text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[') {
        return Err(Invalid::new(text, "is not a registry's name; write it like registry.example.com:5000"));
    }
    Ok(text.trim_end_matches('/').to_owned())
}

fn kubeconfig_name(text: &str) -> Result<String, Invalid> {
    if text.len() > 253 || !text.chars().all(|c| c.is_ascii_graphic() || c == ' ' || c.is_alphanumeric()) {
        return Err(Invalid::new(text, "cannot name a context; use up to 253 letters, digits and punctuation marks"));
    }
    Ok(text.to_owned())
}

fn local_storage_path(reader: &mut Reader) -> Option<std::path::PathBuf> {
    const FLAG: &str = "default-local-storage-path";
    let path = reader.is_set(FLAG).then(|| reader.path(FLAG))??;
    if path.parent().is_none() || path.iter().any(|name| name == "..") {
        reader.complain(FLAG, "must be a directory below /, without '..'; write its full path");
    }
    Some(path.components().collect())
}

fn hub(reader: &mut Reader) -> Option<HubMembership> {
    let servers: Vec<String> = reader.texts("hub-server").into_iter().map(str::to_owned).collect();
    if servers.is_empty() == (reader.is_set("hub-token") || reader.is_set("hub-token-file")) {
        reader
            .problems
            .push("--hub-server and --hub-token go together; `coracle hub add NAME --tunnel` on the hub prints both");
    }
    Some(HubMembership { token: reader.token("hub-token", "hub-token-file")?, servers })
}

fn control_plane(reader: &mut Reader) -> ControlPlane {
    let provider = reader.parsed("secrets-encryption-provider").unwrap_or_default();
    ControlPlane {
        apiserver_args: reader.extra_args("kube-apiserver-arg"),
        controller_manager_args: reader.extra_args("kube-controller-manager-arg"),
        scheduler_args: reader.extra_args("kube-scheduler-arg"),
        cloud_controller: cloud_controller(reader),
        secrets_encryption: reader.on("secrets-encryption").then_some(provider),
    }
}

fn cloud_controller(reader: &mut Reader) -> CloudController {
    const FLAG: &str = "kube-cloud-controller-manager-arg";
    let mut settings = CloudController::default();
    for (key, value) in reader.extra_args(FLAG).merge(Args::new()).iter() {
        let outcome = match (key, value) {
            ("leader-elect", "true" | "false") => {
                settings.leader_elect = value == "true";
                Ok(())
            }
            ("leader-elect", _) => Err(Invalid::new(value, "is no value for leader-elect; give true or false")),
            ("v", _) => parse_number(value).map(|level| settings.verbosity = level),
            // Addresses follow each change at once, which meets any frequency.
            ("node-status-update-frequency", _) => parse_duration(value).map(drop),
            _ => Err(Invalid::new(
                key,
                "is unknown to the built-in cloud controller, which takes node-status-update-frequency, leader-elect \
                 and v; leave it out",
            )),
        };
        if let Err(invalid) = outcome {
            reader.complain(FLAG, invalid);
        }
    }
    settings
}

fn in_primary_family(address: &IpAddr, network: &ClusterNetwork) -> bool {
    address.is_ipv4() == network.services.primary().addr().is_ipv4()
}

fn listen(reader: &mut Reader, node: &Node, network: &ClusterNetwork) -> Listen {
    let https_port = reader.one("https-listen-port", parse_port).unwrap_or(6443);
    // k3s's help gives 0 as the default of these, so it is in people's files.
    let mut port_or = |name: &str, usual: u16| match reader.text(name) {
        Some("0") => usual,
        _ => reader.one(name, parse_port).unwrap_or(usual),
    };
    let supervisor_port = port_or("supervisor-port", https_port);
    let apiserver_port = port_or("apiserver-port", https_port.checked_add(1).unwrap_or(6444));
    let advertise_port = port_or("advertise-port", https_port);
    let apiserver_address = reader.one("apiserver-bind-address", parse_address).unwrap_or(network.loopback());
    let own_address = node.external_ips.iter().chain(&node.ips).find(|ip| in_primary_family(ip, network)).copied();
    let mut tls_sans = reader.all("tls-san", str::parse);
    if reader.on("rootless") {
        let forwarded_from = reader.one("bind-address", parse_address).filter(|address| !address.is_unspecified());
        tls_sans.extend(forwarded_from.and_then(|address| address.to_string().parse().ok()));
    }
    Listen {
        bind_address: node.bind_address,
        https_port,
        supervisor_port,
        apiserver: SocketAddr::new(apiserver_address, apiserver_port),
        advertise_address: reader.one("advertise-address", reachable_address).or(own_address),
        advertise_port,
        tls_sans: last_of_each(tls_sans, Clone::clone),
        supervisor_metrics: reader.on("supervisor-metrics"),
    }
}

/// kube-apiserver exits unless the address it advertises is in the first Service range's family.
fn check_families(reader: &mut Reader, listen: &Listen, node: &Node, network: &ClusterNetwork) {
    let primary = network.services.primary();
    let fix =
        format!("is not in the family of the first --service-cidr, {primary}; give one that is, or change the ranges");
    if let Some(address) = listen.advertise_address.filter(|address| !in_primary_family(address, network)) {
        reader.complain("advertise-address", format_args!("{address} {fix}"));
    }
    if let Some(address) = node.ips.first().filter(|_| !node.ips.iter().any(|ip| in_primary_family(ip, network))) {
        reader.complain("node-ip", format_args!("{address} {fix}"));
    }
    if let Some(problem) = listen.advertise_address.and_then(|address| network.node_address_problem(address)) {
        reader.problems.push(problem);
    }
}

fn datastore(reader: &mut Reader, layout: &Layout) -> Datastore {
    let endpoint = match reader.parsed("datastore-endpoint") {
        // k3s runs its datastore from the server directory.
        Some(DatastoreEndpoint::Sqlite(path)) => {
            DatastoreEndpoint::Sqlite(layout.server().join(path).components().collect())
        }
        Some(endpoint) => endpoint,
        None => DatastoreEndpoint::Sqlite(layout.state_db()),
    };
    if reader.is_set("datastore-certfile") != reader.is_set("datastore-keyfile") {
        reader.problems.push("--datastore-certfile and --datastore-keyfile belong together; give both or neither");
    }
    if matches!(endpoint, DatastoreEndpoint::Sqlite(_)) {
        for name in ["datastore-cafile", "datastore-certfile"] {
            if reader.is_set(name) {
                reader.complain(name, "SQLite has no use for it; leave it out, or give another --datastore-endpoint");
            }
        }
    }
    Datastore {
        endpoint,
        ca_file: reader.existing_file("datastore-cafile"),
        cert_file: reader.existing_file("datastore-certfile"),
        key_file: reader.existing_file("datastore-keyfile"),
        cluster_init: reader.on("cluster-init"),
        cluster_reset: reader.on("cluster-reset"),
        restore_path: reader.text("cluster-reset-restore-path").map(str::to_owned),
        etcd_args: reader.extra_args("etcd-arg"),
        etcd_expose_metrics: reader.on("etcd-expose-metrics"),
    }
}

fn kubeconfig(reader: &mut Reader) -> KubeconfigOutput {
    let in_home = reader.resolved.rootless_default("write-kubeconfig");
    let usual = std::path::PathBuf::from(in_home.as_deref().unwrap_or(reader.resolved.program().kubeconfig()));
    let path = reader.output_file("write-kubeconfig").unwrap_or_else(|| usual.clone());
    KubeconfigOutput {
        link: (path != usual).then_some(usual),
        path,
        mode: reader.one("write-kubeconfig-mode", parse_mode).unwrap_or(0o600),
        group: reader.text("write-kubeconfig-group").map(str::to_owned),
        name: reader.one("write-kubeconfig-name", kubeconfig_name).unwrap_or_else(|| "default".to_owned()),
    }
}

fn disabled(reader: &Reader) -> Disabled {
    Disabled {
        agent: reader.on("disable-agent"),
        apiserver: reader.on("disable-apiserver"),
        controller_manager: reader.on("disable-controller-manager"),
        scheduler: reader.on("disable-scheduler"),
        etcd: reader.on("disable-etcd"),
        cloud_controller: reader.on("disable-cloud-controller"),
        kube_proxy: reader.on("disable-kube-proxy"),
        network_policy: reader.on("disable-network-policy"),
        helm_controller: reader.on("disable-helm-controller"),
        manifests: (reader.texts("disable").into_iter())
            .filter(|name| name.parse::<Packaged>().is_err())
            .map(str::to_owned)
            .collect(),
        packaged: reader.texts("disable").into_iter().filter_map(|name| name.parse().ok()).collect(),
    }
}

fn check_combinations(reader: &mut Reader, settings: &ServerSettings) {
    let ServerSettings { disabled, datastore, layout, .. } = settings;
    let (joins, resets) = (reader.is_set("server"), reader.on("cluster-reset"));
    let has_endpoint = reader.is_set("datastore-endpoint");
    let rules = [
        (
            reader.is_set("cluster-reset-restore-path") && !resets,
            "cluster-reset-restore-path",
            "needs --cluster-reset; add it",
        ),
        (resets && joins, "cluster-reset", "cannot be used with --server; leave that out for the reset"),
        (
            resets && !matches!(datastore.endpoint, DatastoreEndpoint::Sqlite(_)),
            "cluster-reset",
            "is for managed etcd; with --datastore-endpoint use `coracle snapshot restore`",
        ),
        (disabled.etcd && !joins, "disable-etcd", "needs --server; name a server that runs etcd"),
        (disabled.etcd && has_endpoint, "disable-etcd", "cannot be used with --datastore-endpoint; leave one out"),
        (disabled.etcd && disabled.apiserver, "disable-etcd", "cannot be used with --disable-apiserver; run an agent"),
        (
            disabled.apiserver && has_endpoint,
            "disable-apiserver",
            "cannot be used with --datastore-endpoint; leave one out",
        ),
        (
            datastore.cluster_init && !matches!(datastore.endpoint, DatastoreEndpoint::Sqlite(_)),
            "cluster-init",
            "cannot be used with an external --datastore-endpoint; leave one out",
        ),
    ];
    for (_, name, complaint) in rules.into_iter().filter(|(broken, ..)| *broken) {
        reader.problems.push(format!("{} {complaint}", reader.label(name)));
    }
    if joins {
        require_token(reader, &layout.server_token());
    }
}
