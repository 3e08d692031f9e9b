use super::*;

const HOME: &[(&str, &str)] = &[("HOME", "/home/a")];

fn rootless(arguments: &str) -> Result<ServerSettings, Problems> {
    ServerSettings::from(&Machine::new("").load(Role::Server, &format!("--rootless {arguments}"), HOME), &host())
}

#[test]
fn a_rootless_server_keeps_to_its_home_under_either_name() {
    let places = |program, env: &[(&str, &str)]| {
        let matches = command(Role::Server).try_get_matches_from(["server", "--rootless"]).unwrap();
        let resolved = Resolved::load(Role::Server, &matches, &env.iter().copied().collect(), program);
        ["data-dir", "write-kubeconfig", "config"].map(|flag| resolved.text(flag).unwrap().to_owned()).join(" ")
    };
    let usual = "/home/a/.local/share/coracle /home/a/.kube/coracle.yaml /home/a/.config/coracle/config.yaml";
    assert_eq!(places(Program::Coracle, HOME), usual);
    assert_eq!(places(Program::Coracle, &[("HOME", "/home/a/"), ("XDG_DATA_HOME", "relative")]), usual);
    assert_mentions(places(Program::Coracle, &[HOME[0], ("XDG_DATA_HOME", "/big")]), "/big/coracle ");
    assert_eq!(places(Program::K3s, HOME), "/home/a/.rancher/k3s /home/a/.kube/k3s.yaml /etc/rancher/k3s/config.yaml");

    let from_a_file = Machine::new("rootless: true").load(Role::Server, "", HOME);
    let settings = ServerSettings::from(&from_a_file, &host()).unwrap();
    assert_eq!(settings.layout.root().to_str(), Some("/home/a/.local/share/coracle"));
    assert_eq!(settings.kubeconfig.link, None);
    assert_mentions(server("--rootless").unwrap_err(), "HOME");
}

#[test]
fn the_bind_address_of_a_rootless_server_is_the_machines() {
    let settings = rootless("--bind-address 192.0.2.1 --supervisor-port 9345").unwrap();
    assert_eq!((settings.listen.bind_address, settings.node.bind_address), (None, None));
    assert_eq!(settings.listen.tls_sans, ["192.0.2.1".parse().unwrap()]);
    let network = settings.rootless.unwrap();
    assert_eq!((network.bind_address.octets(), network.gateway_ports), ([192, 0, 2, 1], vec![6443, 9345]));
    assert!(!network.host_loopback);
}

#[test]
fn what_cannot_work_rootless_is_refused_by_name() {
    let cases = [
        ("--cluster-init", "--cluster-init cannot be used with --rootless"),
        ("--server https://a --token t", "--server cannot be used with --rootless"),
        ("--node-ip 192.0.2.1", "--node-ip cannot be used with --rootless"),
        ("--flannel-backend none", "--flannel-backend cannot be used with --rootless"),
        ("--container-runtime-endpoint /run/a.sock", "--container-runtime-endpoint cannot be used"),
        ("--cluster-cidr fd00::/56 --service-cidr fd01::/112", "--cluster-cidr cannot be used with --rootless"),
        ("--bind-address ::1", "give an IPv4 address"),
        ("--rootless-cidr 10.42.3.0/24", "and --cluster-cidr 10.42.0.0/16 overlap"),
        ("--rootless-cidr 10.0.0.0/26", "from /8 to /25"),
        ("--rootless-cidr 127.0.0.0/16", "from /8 to /25"),
        ("--rootless-mtu 65536", "give 1330 to 65521"),
    ];
    for (arguments, expected) in cases {
        assert_mentions(rootless(arguments).unwrap_err(), expected);
    }
    rootless("--cluster-init=false --selinux=false --flannel-backend host-gw").unwrap();
    assert_mentions(server("--rootless-mtu 1500").unwrap_err(), "--rootless-mtu needs --rootless");
    let agent = Machine::new("").load(Role::Agent, "--rootless --server https://a --token t", HOME);
    assert_mentions(AgentSettings::from(&agent, &host()).unwrap_err(), "--rootless is for a server");
}
