//! The settings of `--rootless`, and the flags that cannot go with it.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

use super::reader::Reader;
use super::types::{ClusterNetwork, FlannelBackend, Listen};
use crate::Invalid;
use crate::value::{parse_address, parse_number, parse_range};

const USUAL_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 41, 0, 0), 16);
/// From what the overlay needs for IPv6's least, to the most that slirp4netns takes.
const MTUS: std::ops::RangeInclusive<u16> = 1330..=65521;

const ONE_NODE: &str = "a rootless cluster has one node, which no other machine can reach; leave it out";
const OWN_ADDRESS: &str =
    "the node has a network of its own; leave it out, and give the machine's address as --tls-san";
const OWN_RUNTIME: &str = "another runtime's containers would be outside the node's namespaces; leave it out";
const REFUSED: [(&str, &str); 14] = [
    ("server", ONE_NODE),
    ("cluster-init", ONE_NODE),
    ("cluster-reset", ONE_NODE),
    ("flannel-iface", ONE_NODE),
    ("flannel-external-ip", ONE_NODE),
    ("node-ip", OWN_ADDRESS),
    ("node-external-ip", OWN_ADDRESS),
    ("advertise-address", OWN_ADDRESS),
    ("apiserver-bind-address", "only the gateway's ports are forwarded; leave it out"),
    ("etcd-expose-metrics", "only the gateway's ports are forwarded; leave it out"),
    ("container-runtime-endpoint", OWN_RUNTIME),
    ("image-service-endpoint", OWN_RUNTIME),
    ("selinux", "a user cannot load its policy; leave it out"),
    (
        "write-kubeconfig-group",
        "the server has none of the machine's groups; leave it out, and share a copy of the file",
    ),
];

/// The network between a rootless node and its machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rootless {
    pub range: Ipv4Net,
    pub mtu: u16,
    /// The node and its pods may reach the machine's loopback, at the gateway's address.
    pub host_loopback: bool,
    /// `--bind-address`: where on the machine ports are forwarded from.
    pub bind_address: Ipv4Addr,
    /// The API's, and the supervisor's if it is another.
    pub gateway_ports: Vec<u16>,
}

pub(super) fn read(reader: &mut Reader, listen: &Listen, network: &ClusterNetwork) -> Option<Rootless> {
    if !reader.on("rootless") {
        for name in ["rootless-cidr", "rootless-mtu", "rootless-disable-host-loopback"] {
            if reader.is_set(name) {
                reader.problems.push(format!("{} needs --rootless; add it, or leave this out", reader.label(name)));
            }
        }
        return None;
    }
    let mut refused: Vec<_> =
        REFUSED.into_iter().filter(|(name, _)| reader.is_set(name) && reader.text(name) != Some("false")).collect();
    match network.flannel_backend {
        FlannelBackend::None => refused.push(("flannel-backend", "other CNI plugins need root; use vxlan or host-gw")),
        FlannelBackend::WireguardNative => refused.push(("flannel-backend", ONE_NODE)),
        FlannelBackend::Vxlan | FlannelBackend::HostGw => {}
    }
    let range = reader.one("rootless-cidr", range).unwrap_or(USUAL_RANGE);
    for (name, ranges) in [("cluster-cidr", &network.pods), ("service-cidr", &network.services)] {
        if ranges.has_ipv6() {
            refused.push((name, "its network has no IPv6; give only an IPv4 range"));
        }
        let own = IpNet::V4(range);
        if let Some(other) = ranges.iter().find(|other| other.contains(&own) || own.contains(other)) {
            reader.complain("rootless-cidr", format_args!("{range} and --{name} {other} overlap; move one of them"));
        }
    }
    for (name, why) in refused {
        reader.problems.push(format!("{} cannot be used with --rootless, since {why}", reader.label(name)));
    }
    let mut gateway_ports = vec![listen.https_port, listen.supervisor_port];
    gateway_ports.dedup();
    Some(Rootless {
        range,
        mtu: reader.one("rootless-mtu", mtu).unwrap_or(65520),
        host_loopback: !reader.on("rootless-disable-host-loopback"),
        bind_address: reader.one("bind-address", bind_address).unwrap_or(Ipv4Addr::UNSPECIFIED),
        gateway_ports,
    })
}

fn range(text: &str) -> Result<Ipv4Net, Invalid> {
    let is_usable = |range: &Ipv4Net| {
        (8..=25).contains(&range.prefix_len()) && super::node::reachable_address(&range.addr().to_string()).is_ok()
    };
    match parse_range(text)? {
        IpNet::V4(range) if is_usable(&range) => Ok(range),
        _ => Err(Invalid::new(text, "is not an ordinary IPv4 range from /8 to /25; write it like 10.41.0.0/16")),
    }
}

fn mtu(text: &str) -> Result<u16, Invalid> {
    let fix = format!("is out of range; give {} to {}", MTUS.start(), MTUS.end());
    u16::try_from(parse_number(text)?).ok().filter(|mtu| MTUS.contains(mtu)).ok_or_else(|| Invalid::new(text, fix))
}

fn bind_address(text: &str) -> Result<Ipv4Addr, Invalid> {
    match parse_address(text)? {
        IpAddr::V4(address) => Ok(address),
        IpAddr::V6(_) => {
            Err(Invalid::new(text, "is IPv6, from which --rootless forwards nothing; give an IPv4 address"))
        }
    }
}
