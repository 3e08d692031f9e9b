//! What Coracle reads of the `kubernetes` EndpointSlice.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;

/// The ready addresses, with the first port.
pub fn slice_addresses(slice: EndpointSlice) -> BTreeSet<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
    let ready = slice
        .endpoints
        .into_iter()
        .filter(|endpoint| endpoint.conditions.as_ref().and_then(|c| c.ready) != Some(false));
    ready
        .flat_map(|endpoint| endpoint.addresses)
        .filter_map(|ip| Some(SocketAddr::new(ip.parse().ok()?, port?)))
        .collect()
}
