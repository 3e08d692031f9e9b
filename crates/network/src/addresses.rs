//! Which addresses a node goes by.

use std::net::IpAddr;

use coracle_host::net::{Family, Topology};
use ipnet::IpNet;

use crate::{Error, ensure_fallback_address, fallback_address};

/// Those given, else one per family of the Service ranges; the primary family first, and never none.
pub fn node_addresses(given: &[IpAddr], service_ranges: &[IpNet], topology: &Topology) -> Vec<IpAddr> {
    let mut families = service_ranges.iter().map(|range| Family::of(range.addr()));
    let primary = families.next().unwrap_or(Family::V4);
    if given.is_empty() {
        let first = topology.node_address(primary).unwrap_or(fallback_address(primary));
        return [first].into_iter().chain(families.filter_map(|family| topology.node_address(family))).collect();
    }
    let mut addresses = given.to_vec();
    addresses.sort_by_key(|address| Family::of(*address) != primary);
    addresses
}

/// [`node_addresses`] for this machine, after making the fallback address if it comes to that.
pub async fn claim_node_addresses(
    given: &[IpAddr],
    service_ranges: &[IpNet],
    topology: &Topology,
) -> Result<Vec<IpAddr>, Error> {
    let addresses = node_addresses(given, service_ranges, topology);
    for &address in addresses.iter().filter(|address| **address == fallback_address(Family::of(**address))) {
        ensure_fallback_address(Family::of(address)).await?;
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ranges;

    #[test]
    fn the_primary_family_comes_first_and_a_bare_machine_gets_the_fallback() {
        let (v4, v6) = (IpAddr::from([192, 0, 2, 1]), "fd00::1".parse().unwrap());
        let (services, bare) = (ranges("fd00:43::/112,10.43.0.0/16"), Topology::default());
        assert_eq!(node_addresses(&[v4, v6], &services, &bare), [v6, v4]);
        assert_eq!(node_addresses(&[], &services, &bare), [fallback_address(Family::V6)]);
    }
}
