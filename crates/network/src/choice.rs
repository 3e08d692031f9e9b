//! Which addresses the settings ask for, and when a running node should move to others.

use std::net::IpAddr;

use coracle_config::Node;
use coracle_host::net::{Family, Topology};
use ipnet::IpNet;

use crate::{fallback_address, node_addresses};

/// `--node-ip`, else the addresses of `--flannel-iface` if it has one of the primary family yet, else none.
pub fn chosen_addresses(node: &Node, service_ranges: &[IpNet], topology: &Topology) -> Vec<IpAddr> {
    choose(&node.ips, node.flannel_iface.as_deref(), service_ranges, topology)
}

fn choose(given: &[IpAddr], link: Option<&str>, service_ranges: &[IpNet], topology: &Topology) -> Vec<IpAddr> {
    let link = topology.links.iter().find(|candidate| Some(candidate.name.as_str()) == link);
    let Some(link) = link.filter(|_| given.is_empty()) else { return given.to_vec() };
    let of_family = |range: &IpNet| {
        link.addresses.iter().map(IpNet::addr).find(|address| Family::of(*address) == Family::of(range.addr()))
    };
    service_ranges.iter().map_while(of_family).collect()
}

/// The addresses to take in place of `current`. A node stays while its own exist, wherever the default route goes.
pub fn better_addresses(
    current: &[IpAddr],
    chosen: &[IpAddr],
    service_ranges: &[IpNet],
    topology: &Topology,
) -> Option<Vec<IpAddr>> {
    let is_real =
        |address: &IpAddr| *address != fallback_address(Family::of(*address)) && topology.link_with(*address).is_some();
    let wanted = node_addresses(chosen, service_ranges, topology);
    // Fewer addresses are what a link looks like on its way back.
    let is_usable = wanted.iter().all(is_real) && (wanted.len() >= current.len() || wanted[0] != current[0]);
    let link_of = |addresses: &[IpAddr]| topology.link_with(*addresses.first()?).map(|link| link.index);
    let is_asked_for = !chosen.is_empty() && link_of(&wanted) != link_of(current);
    let is_needed = !current.iter().all(is_real) || wanted.len() > current.len() || is_asked_for;
    (wanted != current && is_usable && is_needed).then_some(wanted)
}

#[cfg(test)]
mod tests {
    use coracle_host::net::{DefaultRoute, Link};

    use super::*;
    use crate::ranges;

    /// The first link has the default route.
    fn moves_to(current: &str, iface: Option<&str>, links: &[(&str, &str)]) -> Option<String> {
        let link = |(&(name, addresses), index): (&(&str, &str), u32)| Link {
            index,
            name: name.into(),
            up: true,
            addresses: ranges(addresses),
            ..Link::default()
        };
        let topology = Topology {
            links: links.iter().zip(2..).map(link).collect(),
            default_routes: vec![DefaultRoute { family: Family::V4, link: 2, metric: 0 }],
        };
        let services = ranges("10.43.0.0/16");
        let chosen = choose(&[], iface, &services, &topology);
        better_addresses(&[current.parse().unwrap()], &chosen, &services, &topology).map(|new| new[0].to_string())
    }

    #[test]
    fn a_node_moves_only_when_its_address_is_gone_or_was_a_makeshift() {
        let (wired, wireless) = (("eth0", "192.0.2.1/24"), ("wlan0", "198.51.100.1/24"));
        assert_eq!(moves_to("192.0.2.1", None, &[wireless, wired]), None);
        assert_eq!(moves_to("192.0.2.1", None, &[]), None);
        assert_eq!(moves_to("192.0.2.1", None, &[wireless]).as_deref(), Some("198.51.100.1"));
        assert_eq!(moves_to("192.168.255.254", None, &[wired]).as_deref(), Some("192.0.2.1"));
        assert_eq!(moves_to("192.0.2.1", Some("wlan0"), &[wired]), None);
        assert_eq!(moves_to("192.0.2.1", Some("eth0"), &[("eth0", "192.0.2.9/24,192.0.2.1/24")]), None);
        assert_eq!(moves_to("192.0.2.1", Some("wlan0"), &[wired, wireless]).as_deref(), Some("198.51.100.1"));
    }
}
