//! The cluster's ranges against the networks that this machine is on, or has routes to.

use std::io;
use std::net::IpAddr;

use coracle_host::net::Topology;
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};

use crate::examine::{Case, Notes, block_on};
use crate::{Finding, Id, Level, State};

const OWN_LINKS: [&str; 4] = ["cni0", "flannel", "veth", "kube-ipvs"];
/// VPNs take over the default route with halves and quarters of it.
const WIDEST_NETWORK: u8 = 7;

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) to: IpNet,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) link: String,
    pub(crate) table: u8,
    pub(crate) protocol: u8,
}

pub(crate) async fn routes(topology: &Topology) -> io::Result<Vec<Route>> {
    let netlink = coracle_host::net::netlink()?;
    let messages: Vec<RouteMessage> =
        netlink.route().get(RouteMessage::default()).execute().try_collect().await.map_err(io::Error::other)?;
    Ok(messages.iter().filter_map(|message| route(message, topology)).collect())
}

fn route(message: &RouteMessage, topology: &Topology) -> Option<Route> {
    let header = &message.header;
    let address = |address: &RouteAddress| match address {
        RouteAddress::Inet(v4) => Some(IpAddr::from(*v4)),
        RouteAddress::Inet6(v6) => Some(IpAddr::from(*v6)),
        _ => None,
    };
    let mut destination = match header.address_family {
        _ if header.kind != RouteType::Unicast => return None,
        AddressFamily::Inet => IpAddr::from([0_u8; 4]),
        AddressFamily::Inet6 => IpAddr::from([0_u8; 16]),
        _ => return None,
    };
    let (mut gateway, mut link) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(given) => destination = address(given)?,
            RouteAttribute::Gateway(given) => gateway = address(given),
            RouteAttribute::Oif(index) => link = topology.links.iter().find(|link| link.index == *index),
            _ => {}
        }
    }
    Some(Route {
        to: IpNet::new(destination, header.destination_prefix_length).ok()?,
        gateway,
        link: link.map_or("several links", |link| link.name.as_str()).to_owned(),
        table: header.table,
        protocol: header.protocol.into(),
    })
}

pub(super) fn check(case: &Case, notes: &Notes) {
    let (subject, Some(config)) = (&case.subject, &case.config) else { return notes.skipped(super::NOT_JOINED) };
    let mut routes = match block_on(routes(&subject.topology)) {
        Ok(routes) => routes,
        Err(error) => return notes.skipped(format!("cannot read the routes: {error}")),
    };
    // A network plugin of the user's makes links and routes in these ranges, by names that we do not know.
    if config.flannel_backend == "none" {
        let addresses = subject.addresses(&config.service_ranges());
        routes.retain(|route| route.gateway.is_none() && addresses.iter().any(|own| route.to.contains(own)));
    }
    // An address with a full-length prefix has no route.
    for address in subject.addresses(&config.service_ranges()) {
        if let Some(link) = subject.topology.link_with(address)
            && routes.iter().all(|route| route.gateway.is_some() || !route.to.contains(&address))
        {
            routes.push(Route { to: address.into(), gateway: None, link: link.name.clone(), table: 0, protocol: 0 });
        }
    }
    let is_new = subject.state == State::New;
    for (flag, ranges) in [("--cluster-cidr", config.pod_ranges()), ("--service-cidr", config.service_ranges())] {
        for range in ranges {
            notes.all(routes.iter().filter_map(|route| clash(flag, range, route, is_new)));
        }
    }
}

fn clash(flag: &str, range: IpNet, route: &Route, is_new: bool) -> Option<Finding> {
    let Route { to, link, .. } = route;
    let is_ours =
        coracle_network::ROUTE_PROTOCOLS.contains(&route.protocol) || OWN_LINKS.iter().any(|own| link.starts_with(own));
    if is_ours || to.prefix_len() < WIDEST_NETWORK || !(range.contains(to) || to.contains(&range)) {
        return None;
    }
    let (level, network) = match route.gateway {
        None => (Level::Problem, format!("the network {to} on {link}")),
        Some(gateway) => (Level::Warning, format!("the route to {to} through {gateway} on {link}")),
    };
    let fix = match is_new {
        true => format!("give the servers a {flag} that no network of yours uses"),
        false => format!("renumber that network, or make the cluster anew with another {flag}, which cannot change"),
    };
    let evidence = format!("{flag} {range} overlaps {network}, so machines there and pods are taken for one another");
    Some(Id::RangeClash.at(level, evidence, fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_foreign_networks_that_share_addresses_clash() {
        let level = |to: &str, link: &str, gateway: Option<[u8; 4]>, protocol| {
            let route = Route {
                to: to.parse().unwrap(),
                gateway: gateway.map(Into::into),
                link: link.into(),
                table: 254,
                protocol,
            };
            clash("--cluster-cidr", "10.42.0.0/16".parse().unwrap(), &route, true).map(|finding| finding.level)
        };
        let via = Some([192, 0, 2, 1]);
        assert_eq!(level("10.42.7.0/24", "eth0", None, 2), Some(Level::Problem));
        assert_eq!(level("10.0.0.0/8", "tun0", via, 3), Some(Level::Warning));
        assert_eq!(level("10.41.0.0/16", "eth0", None, 2), None);
        assert_eq!(level("0.0.0.0/1", "tun0", via, 3), None);
        assert_eq!(level("10.42.0.0/24", "cni0", None, 2), None);
        assert_eq!(level("10.42.1.0/24", "eth0", via, coracle_network::ROUTE_PROTOCOLS[1]), None);
    }
}
