use coracle_watch::Balanced;

use super::*;

const PORT: u16 = 80;

/// The built-in load balancer has listed `at` for `confirmed`, while the Service asks for port 80.
fn balanced(at: IpAddr, confirmed: u16) -> ServiceSpec {
    let listed = [(at, [Protocol::Tcp, Protocol::Udp].map(|protocol| (protocol, confirmed)).into())].into();
    let balanced = Some(Balanced { listed, ..Balanced::default() }.into());
    ServiceSpec { load_balancer_ips: vec![at], balanced, ..spec() }
}

fn own(ipv6: bool) -> SocketAddr {
    SocketAddr::new(gateway(OUTSIDE, ipv6), PORT)
}

#[test]
fn a_node_that_is_listed_by_its_public_address_answers_at_its_own_within_the_source_ranges() {
    let public = || balanced(PUBLIC_ADDRESS.parse().unwrap(), PORT);
    let lab = Lab::with(service(ServiceSpec { external_local: true, ..public() }, &["a"]));
    for ipv6 in [false, true] {
        assert_eq!(lab.ask(OUTSIDE, own(ipv6)), seen("a", address(OUTSIDE, ipv6)));
    }
    lab.set(service(ServiceSpec { source_ranges: vec![address(POD, false).into()], ..public() }, &["a"]));
    assert_eq!(lab.ask(POD, own(false)).name, "a");
    lab.assert_dropped(OUTSIDE, own(false));
    lab.assert_refused(OUTSIDE, own(true));
}

#[test]
fn the_host_keeps_a_port_that_was_not_confirmed_for_this_node() {
    let lab = Lab::new();
    let _daemon = lab.world.net(HOST).echo("daemon", PORT);
    let another_nodes = balancer_ip(false).ip();
    for spec in [balanced(own(false).ip(), PORT + 1), balanced(another_nodes, PORT)] {
        lab.set(service(spec, &["a"]));
        assert_eq!(lab.backends(OUTSIDE, own(false)), "daemon");
        assert_eq!(lab.ask(POD, own(false)).name, "daemon");
    }
}
