//! Which ports of the machine lead to which of the node.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use coracle_config::Rootless;
use coracle_watch::{Items, Protocol, Service, ServiceSpec};

use crate::slirp::{Forward, Proto};

/// A user cannot listen below this, so those ports are moved up, as k3s moves them.
const FIRST_OPEN: u16 = 1024;
const SHIFT: u16 = 10_000;
/// slirp4netns polls every socket at every packet.
const MOST: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    /// Each with whom it is for. The gateway's are not among them.
    pub forwards: BTreeMap<Forward, String>,
    pub troubles: Vec<String>,
}

/// Of two that want a port of the machine, the gateway has it, then the ingress, then the older Service.
pub(super) fn plan(network: &Rootless, ingress_ports: &[u16], services: &Items<Service>) -> Plan {
    let mut by_age: Vec<_> = services.iter().collect();
    by_age.sort_by_key(|(key, service)| (service.spec.created, *key));
    let of_ingress = ingress_ports.iter().map(|&port| ("the ingress".to_owned(), (Protocol::Tcp, port)));
    let of_services = by_age.into_iter().flat_map(|(key, service)| {
        outward_ports(&service.spec).into_iter().map(move |port| (format!("the Service {key}"), port))
    });

    let gateways = network.gateway_ports.iter().map(|&port| ((Proto::Tcp, port), "the API".to_owned()));
    let (mut holders, mut plan) = (BTreeMap::from_iter(gateways), Plan::default());
    for (owner, (protocol, guest_port)) in of_ingress.chain(of_services) {
        let host_port = if guest_port < FIRST_OPEN { guest_port + SHIFT } else { guest_port };
        let mut leave_out =
            |why: String| plan.troubles.push(format!("port {guest_port} of {owner} is not forwarded: {why}"));
        let proto = match protocol {
            Protocol::Tcp => Proto::Tcp,
            Protocol::Udp => Proto::Udp,
            Protocol::Sctp => {
                leave_out("it is SCTP; use TCP or UDP".to_owned());
                continue;
            }
        };
        match holders.entry((proto, host_port)) {
            Entry::Occupied(holder) => {
                leave_out(format!("the machine's {host_port} is for {}; choose another port", holder.get()));
            }
            Entry::Vacant(_) if plan.forwards.len() >= MOST => leave_out(format!("{MOST} are already; use fewer")),
            Entry::Vacant(free) => {
                let forward = Forward { proto, host_port, host_addr: network.bind_address, guest_port };
                plan.forwards.insert(forward, free.insert(owner).clone());
            }
        }
    }
    plan
}

/// Only what the load balancer has confirmed: a port that a Service merely asks for may be the kubelet's.
fn outward_ports(spec: &ServiceSpec) -> std::collections::BTreeSet<(Protocol, u16)> {
    let balanced = spec.balanced.iter().flat_map(|balanced| balanced.listed.values().flatten().copied());
    balanced.chain(spec.ports.iter().filter_map(|port| Some((port.protocol, port.node_port?)))).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use coracle_watch::Protocol::{Sctp, Tcp, Udp};
    use coracle_watch::{Balanced, ServicePort};

    use super::*;

    fn balancer(created: i64, listed: &[(Protocol, u16)], ports: Vec<ServicePort>) -> Service {
        let listed = [([10, 41, 0, 100].into(), listed.iter().copied().collect())].into();
        let balanced = Some(Box::new(Balanced { listed, ..Balanced::default() }));
        Service { spec: Arc::new(ServiceSpec { created, balanced, ports, ..ServiceSpec::default() }), slices: vec![] }
    }

    fn planned(ingress: &[u16], services: Vec<(&str, Service)>) -> (Vec<(Proto, u16, u16)>, Vec<String>) {
        let network = Rootless {
            range: "10.41.0.0/16".parse().unwrap(),
            mtu: 1500,
            host_loopback: false,
            bind_address: [0; 4].into(),
            gateway_ports: vec![6443],
        };
        let plan = plan(&network, ingress, &services.into_iter().map(|(key, it)| (key.to_owned(), it)).collect());
        (plan.forwards.keys().map(|it| (it.proto, it.host_port, it.guest_port)).collect(), plan.troubles)
    }

    #[test]
    fn low_ports_move_up_and_only_confirmed_ones_and_node_ports_are_forwarded() {
        let unconfirmed = ServicePort { port: 10250, node_port: Some(30001), ..ServicePort::default() };
        let web = balancer(0, &[(Tcp, 1023), (Tcp, 1024), (Udp, 80)], vec![unconfirmed]);
        let (forwards, troubles) = planned(&[80], vec![("a/web", web)]);
        let tcp = [(1024, 1024), (10080, 80), (11023, 1023), (30001, 30001)].map(|(from, to)| (Proto::Tcp, from, to));
        assert_eq!(forwards, [&tcp[..], &[(Proto::Udp, 10080, 80)]].concat());
        assert_eq!(troubles, [""; 0]);
    }

    #[test]
    fn whoever_goes_without_a_port_is_told_who_has_it() {
        let new = balancer(2, &[(Tcp, 22), (Tcp, 6443), (Tcp, 10443), (Sctp, 9000)], vec![]);
        let (forwards, troubles) =
            planned(&[443], vec![("a/new", new), ("a/old", balancer(1, &[(Tcp, 10022)], vec![]))]);
        assert_eq!(forwards, [(Proto::Tcp, 10022, 10022), (Proto::Tcp, 10443, 443)]);
        let causes = ["10022 is for the Service a/old", "6443 is for the API", "10443 is for the ingress", "SCTP"];
        assert_eq!(troubles.len(), causes.len());
        for (trouble, cause) in troubles.iter().zip(causes) {
            assert!(trouble.contains("of the Service a/new") && trouble.contains(cause), "{trouble}");
        }
    }

    #[test]
    fn the_number_of_forwards_is_limited() {
        let ports: Vec<_> = (2000..=3000).map(|port| (Tcp, port)).collect();
        let (forwards, troubles) = planned(&[], vec![("a/wide", balancer(0, &ports, vec![]))]);
        assert_eq!((forwards.len(), troubles.len()), (MOST, 1));
    }
}
