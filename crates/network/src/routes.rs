//! Routes for the Service ranges, on a machine with no default route.
//!
//! The kernel looks for a route before the proxy's rules rewrite a Service address, so it must find one,
//! though no packet takes it.

use std::future::ready;
use std::net::IpAddr;

use coracle_host::net::{Family, Topology, netlink};
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};
use rtnetlink::{Handle, RouteMessageBuilder};

use crate::error::{Error, netlink_error};

/// Marks our routes. No routing daemon has this number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(201);
/// High, so that it replaces no route of the user's and loses to any.
const METRIC: u32 = 60_443;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Route {
    range: IpNet,
    link: u32,
}

fn plan(service_ranges: &[IpNet], node_ips: &[IpAddr], topology: &Topology) -> Result<Vec<Route>, Error> {
    let mut routes = Vec::new();
    for range in service_ranges {
        let family = Family::of(range.addr());
        let address = node_ips.iter().find(|&&address| Family::of(address) == family).or(node_ips.first());
        if let (None, Some(&address)) = (topology.default_link(family), address) {
            let link = topology.link_with(address).ok_or(Error::NoSuchAddress(address))?;
            routes.push(Route { range: range.trunc(), link: link.index });
        }
    }
    Ok(routes)
}

/// Also removes those of ours that are no longer wanted.
pub async fn ensure(service_ranges: &[IpNet], node_ips: &[IpAddr]) -> Result<(), Error> {
    let wanted = plan(service_ranges, node_ips, &Topology::read().await?)?;
    let netlink = netlink()?;
    for message in ours(&netlink).await? {
        if !describe(&message).is_some_and(|route| wanted.contains(&route)) {
            netlink.route().del(message).execute().await.map_err(netlink_error("remove a Service route"))?;
        }
    }
    for Route { range, link } in wanted {
        let action = format!("add a route for the Service range {range}");
        let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(range.addr(), range.prefix_len());
        let route = route.map_err(netlink_error(&action))?.output_interface(link).protocol(PROTOCOL).priority(METRIC);
        netlink.route().add(route.build()).replace().execute().await.map_err(netlink_error(action))?;
    }
    Ok(())
}

async fn ours(netlink: &Handle) -> Result<Vec<RouteMessage>, Error> {
    let all = netlink.route().get(RouteMessage::default()).execute();
    let is_ours = |route: &RouteMessage| {
        route.header.protocol == PROTOCOL && route.attributes.contains(&RouteAttribute::Priority(METRIC))
    };
    all.try_filter(|route| ready(is_ours(route))).try_collect().await.map_err(netlink_error("list the routes"))
}

fn describe(message: &RouteMessage) -> Option<Route> {
    let (mut destination, mut link) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(address)) => destination = Some(IpAddr::from(*address)),
            RouteAttribute::Destination(RouteAddress::Inet6(address)) => destination = Some(IpAddr::from(*address)),
            RouteAttribute::Oif(index) => link = Some(*index),
            _ => {}
        }
    }
    Some(Route { range: IpNet::new(destination?, message.header.destination_prefix_length).ok()?, link: link? })
}

#[cfg(test)]
mod tests {
    use coracle_host::net::{DefaultRoute, Link};

    use super::*;
    use crate::ranges;

    #[test]
    fn only_a_family_with_no_default_route_gets_a_route() {
        let link = |index, addresses| Link { index, addresses: ranges(addresses), ..Link::default() };
        let topology = Topology {
            links: vec![link(2, "192.0.2.1/24"), link(3, "2001:db8::1/64")],
            default_routes: vec![DefaultRoute { family: Family::V4, link: 2, metric: 0 }],
        };
        let services = ranges("10.43.0.0/16,fd00:43::/112");
        let node_ips = ["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()];
        assert_eq!(plan(&services, &node_ips, &topology).unwrap(), [Route { range: services[1], link: 3 }]);
        assert!(plan(&services, &node_ips, &Topology::default()).unwrap_err().to_string().contains("--node-ip"));
    }
}
