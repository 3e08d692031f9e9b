//! From resolved text to finished settings.

use std::time::Duration;

use super::*;

#[test]
fn no_flags_give_the_defaults_of_k3s() {
    let settings = server("").unwrap();
    let ServerSettings { network, listen, .. } = &settings;
    assert_eq!(
        format!("{} {} {:?}", network.pods, network.services, network.dns),
        "10.42.0.0/16 10.43.0.0/16 [10.43.0.10]"
    );
    assert_eq!(
        (listen.https_port, listen.advertise_port, listen.apiserver.to_string()),
        (6443, 6443, "127.0.0.1:6444".into())
    );
    assert_eq!(settings.node.name.as_str(), "box");
    assert_eq!(settings.datastore.endpoint, DatastoreEndpoint::Sqlite("/var/lib/coracle/server/db/state.db".into()));
    assert_eq!((settings.kubeconfig.mode, &settings.kubeconfig.link), (0o600, &None));
    assert_eq!(settings.local_agent(Secret::new("t")).unwrap().join.servers[0].to_string(), "https://127.0.0.1:6443");
}

#[test]
fn the_cloud_controller_takes_three_arguments_and_is_turned_off_by_either_name() {
    let given = ["node-status-update-frequency=1m", "leader-elect=false", "v=4"];
    let settings = server(&given.map(|arg| format!("--kube-cloud-controller-manager-arg {arg}")).join(" ")).unwrap();
    let cloud = settings.control_plane.cloud_controller;
    assert_eq!((cloud.leader_elect, cloud.verbosity, settings.disabled.has_cloud_controller()), (false, 4, true));
    for off in ["--disable ccm", "--disable-cloud-controller"] {
        assert!(!server(off).unwrap().disabled.has_cloud_controller());
    }
}

#[test]
fn an_ipv6_node_gets_ipv6_ranges_and_loopback() {
    let on_ipv6_host = ServerSettings::from(&Machine::new("").server(""), &HostFacts { ipv6_only: true, ..host() });
    for settings in [on_ipv6_host.unwrap(), server("--node-ip 2001:db8::1").unwrap()] {
        let network = &settings.network;
        assert_eq!(
            format!("{} {} {:?}", network.pods, network.services, network.dns),
            "fd00:42::/56 fd00:43::/112 [fd00:43::a]"
        );
        assert_eq!(settings.listen.apiserver.to_string(), "[::1]:6444");
    }
}

#[test]
fn dual_stack_advertises_in_the_family_that_comes_first() {
    let ranges = "--cluster-cidr fd00:42::/56,10.42.0.0/16 --service-cidr fd00:43::/112,10.43.0.0/16";
    let settings = server(&format!("{ranges} --node-ip 192.0.2.1,2001:db8::1")).unwrap();
    assert_eq!(settings.listen.advertise_address, "2001:db8::1".parse().ok());
    assert_eq!(format!("{:?}", settings.network.dns), "[fd00:43::a, 10.43.0.10]");
}

#[test]
fn each_mistake_gets_one_line_that_names_it() {
    let cases = [
        ("--cluster-cidr 10.32.0.0/11", "10.43.0.0/16 overlap"),
        ("--cluster-cidr 10.42.0.1/16", "write 10.42.0.0/16"),
        ("--cluster-cidr 10.1.0.0/16,10.2.0.0/16", "one IPv4 and one IPv6"),
        ("--cluster-cidr 10.42.0.0/25", "a /24 for each node"),
        ("--cluster-cidr 10.42.0.0/16,fd00:42::/56", "differ in address family"),
        ("--service-cidr 11.0.0.0/8", "too large; use a prefix from /12"),
        ("--service-cidr 10.43.0.0/29", "no address 10 for DNS"),
        ("--service-cidr nonsense --cluster-dns 10.96.0.10", "not an address range"),
        ("--cluster-dns 10.96.0.10", "is outside --service-cidr"),
        ("--cluster-dns 10.43.0.1", "reserved"),
        ("--node-ip 10.42.0.7", "is inside --cluster-cidr"),
        ("--node-ip 127.0.0.1", "loopback"),
        ("--node-ip 192.0.2.1,192.0.2.2", "one address of each family"),
        ("--advertise-address 2001:db8::1", "not in the family"),
        ("--https-listen-port 10250", "port 10250 is for both"),
        ("--https-listen-port 65535", "--apiserver-port (default)"),
        ("--https-listen-port 70000", "from 1 to 65535"),
        ("--supervisor-port 6444", "port 6444 is for both"),
        ("--kubelet-arg port=6443", "port 6443 is for both"),
        ("--kubelet-arg ==1", "write key=value"),
        ("--service-node-port-range 32767-30000", "lower port first"),
        ("--node-name under_score", "not a valid node name"),
        ("--node-label bare", "write key=value"),
        ("--node-label a=b/c", "bad value"),
        ("--node-label node-role.kubernetes.io/worker=true", "kubectl label node"),
        ("--node-taint a=b:Never", "not a taint"),
        ("--tls-san https://a.test:6443", "no scheme"),
        ("--tls-san 192.0.2.300", "neither an address"),
        ("--data-dir /srv/a:b", "holds ':' or ','"),
        ("--data-dir /dev/null/data", "/dev/null is a file"),
        ("--write-kubeconfig ~/config", "only a shell expands"),
        ("--write-kubeconfig /", "is a directory"),
        ("--write-kubeconfig-mode 0688", "in octal"),
        ("--resolv-conf /dev/null/absent", "does not exist"),
        ("--certificate-lifetime 59s", "1m or more"),
        ("--datastore-endpoint https://a --datastore-certfile /dev/null", "belong together"),
        ("--egress-selector-mode all", "disabled, agent, pod, cluster"),
        ("--node-internal-dns under_score.test", "not a valid domain name"),
        ("--kube-cloud-controller-manager-arg secure-port=0", "secure-port"),
        ("--kube-cloud-controller-manager-arg leader-elect=maybe", "true or false"),
        ("--kube-cloud-controller-arg node-status-update-frequency=often", "often"),
        ("--system-default-registry https://r.example", "is not a registry's name"),
        ("--embedded-registry", "is not supported, since nodes serve no images; name a mirror"),
        ("--tls-san-security=false", "list them with --tls-san"),
        ("--snapshotter stargz", "run containerd-stargz-grpc"),
        ("--no-deploy traefik", "--no-deploy no longer exists; use --disable"),
        ("--flannel-backend ipsec", "its successor is wireguard-native"),
    ];
    for (arguments, expected) in cases {
        let problems = server(arguments).expect_err(arguments);
        assert_mentions(&problems, expected);
        assert_eq!(problems.len(), 1, "{problems}");
    }
}

#[test]
fn the_combinations_that_k3s_refuses_are_refused() {
    let cases = [
        ("--cluster-reset-restore-path /a", "needs --cluster-reset"),
        ("--cluster-reset --server https://a", "--cluster-reset cannot be used with --server"),
        ("--disable-etcd", "needs --server"),
        ("--disable-etcd --datastore-endpoint https://a", "--disable-etcd cannot be used with --datastore-endpoint"),
        ("--disable-apiserver --datastore-endpoint https://a", "--disable-apiserver cannot be used"),
    ];
    for (arguments, expected) in cases {
        assert_mentions(server(arguments).unwrap_err(), expected);
    }
}

#[test]
fn mistakes_from_every_source_are_reported_together() {
    let machine = Machine::new("debug: maybe\nnode-label: [a, b]\n");
    let resolved =
        machine.load(Role::Server, "--enable-pprof --cluster-dns 192.0.2.1", &[("K3S_KUBECONFIG_MODE", "rw")]);
    let problems = ServerSettings::from(&resolved, &host()).unwrap_err();
    assert_eq!(problems.len(), 6, "{problems}");
    assert_mentions(problems, "(environment K3S_KUBECONFIG_MODE)");
}

#[test]
fn a_flag_that_asks_for_nothing_new_is_accepted() {
    let arguments = "--docker=false --no-flannel=false --etcd-snapshot-retention 5 --etcd-disable-snapshots \
                     --disable traefik,mine --disable-helm-controller --flannel-backend none --advertise-port 0 \
                     --node-label topology.kubernetes.io/zone=a,node.kubernetes.io/x=";
    let resolved = Machine::new("").load(Role::Server, arguments, &[("AWS_ACCESS_KEY_ID", "for-another-program")]);
    let settings = ServerSettings::from(&resolved, &host()).unwrap();
    assert_eq!(settings.disabled.manifests, ["mine".to_owned()].into());
    assert_eq!((settings.disabled.packaged, settings.node.labels.len()), ([Packaged::Traefik].into(), 2));
}

#[test]
fn a_token_file_beats_the_token_and_is_trimmed() {
    let machine = Machine::new("token: flag");
    let from = |content| {
        let file = machine.write("token", content);
        ServerSettings::from(&machine.server(&format!("--token-file {file}")), &host())
    };
    assert_eq!(from("\u{feff} file \r\n").unwrap().join.token, Some(Secret::new("file")));
    assert_mentions(from("\n").unwrap_err(), "it is empty");
}

#[test]
fn the_lifetime_variable_of_k3s_counts_days() {
    let resolved = Machine::new("").load(Role::Server, "", &[("CATTLE_NEW_SIGNED_CERT_EXPIRATION_DAYS", "2")]);
    assert_eq!(ServerSettings::from(&resolved, &host()).unwrap().certificate_lifetime, Duration::from_hours(48));
}

#[test]
fn secrets_reach_neither_errors_nor_debug_output() {
    for endpoint in
        ["postgres://me:hunter2@db/k", "https://me:hunter2@db", "me:hunter2@tcp(db)", "http://a,x://hunter2"]
    {
        let resolved = Machine::new("token: hunter2\nagent-token: hunter2\nvpn-auth: hunter2\ncluster-secret: hunter2")
            .server(&format!("--datastore-endpoint {endpoint}"));
        let everything = format!("{resolved:?} {:?}", ServerSettings::best_effort(&resolved, &host()));
        assert!(!everything.contains("hunter2"), "{everything}");
    }
}

#[test]
fn an_agent_takes_a_list_of_servers_and_needs_a_token() {
    let machine = Machine::new("server: https://a:6443/, ftp://b, https://[2001:db8::1]:9345,https://A:6443");
    let resolved = machine.load(Role::Agent, &format!("-d {}", machine.path("data").display()), &[]);
    let (settings, problems) = AgentSettings::best_effort(&resolved, &host());
    let servers: Vec<_> = settings.join.servers.iter().map(ServerUrl::authority).collect();
    assert_eq!(servers, ["a:6443", "[2001:db8::1]:9345"]);
    assert_mentions(resolved.warnings().join("\n"), "entry 2 is skipped");
    assert_mentions(problems, "--token is missing");
}
