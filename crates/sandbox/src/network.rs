//! A sandbox's network.
//!
//! ```text
//! hosts ── bridge ── router ── the machine
//!                       └───── the router of every other sandbox
//! ```
//!
//! The router is a namespace of its own, so the machine's forwarding and firewall play no part. It has a route
//! for each of those neighbours and, unless the sandbox has the internet, for nothing else.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use anyhow::{Result, ensure};
use ipnet::{Ipv4Net, Ipv6Net};
use rtnetlink::LinkBridge;

use crate::layout::{Member, Subnet};
use crate::netlink::Namespace;
use crate::state::Record;

const BRIDGE: &str = "hosts";
/// A bridge that is never up. Its ports keep their carrier and lose every packet.
const VOID: &str = "void";
const UPLINK: &str = "machine";
const HOST_LINK: &str = "eth0";
const NEAR_END: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
const FAR_END: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2);

fn has_ipv6() -> bool {
    Path::new("/proc/sys/net/ipv6").exists()
}

pub fn machine_link(subnet: Subnet) -> String {
    format!("coracle{}", subnet.0)
}

/// Tells this sandbox's link from a later one's of the same name.
fn machine_hardware_address(record: &Record) -> Result<Vec<u8>> {
    Ok([0x02].into_iter().chain(hex::decode(&record.id)?).take(6).collect())
}

pub fn create_router(subnet: Subnet) -> Result<Namespace> {
    let router = Namespace::create()?;
    router.set_sysctls(&[
        ("ipv4/ip_forward", "1"),
        // A new namespace starts with the machine's values.
        ("ipv4/conf/all/rp_filter", "0"),
        ("ipv4/conf/default/rp_filter", "0"),
        ("ipv4/conf/all/arp_ignore", "0"),
        ("ipv4/conf/default/arp_ignore", "0"),
        // The router is the hosts' resolver, and must refuse every query at once.
        ("ipv4/icmp_ratemask", "0"),
    ])?;
    if has_ipv6() {
        router.set_sysctls(&[("ipv6/conf/all/forwarding", "1"), ("ipv6/conf/default/accept_dad", "0")])?;
    }
    router.set_up("lo")?;
    router.add_link(LinkBridge::new(VOID).down().build())?;
    let bridge = LinkBridge::new(BRIDGE).mcast_snooping(false).address(subnet.router_hardware_address());
    router.add_link(bridge.up().build())?;
    // The machine's address is in the hosts' range, but behind the router.
    let (proxy, delay) = (format!("ipv4/conf/{BRIDGE}/proxy_arp"), format!("ipv4/neigh/{BRIDGE}/proxy_delay"));
    router.set_sysctls(&[(&proxy, "1"), (&delay, "0")])?;
    router.add_address(BRIDGE, subnet.router(), 24)?;
    if has_ipv6() {
        router.add_address(BRIDGE, subnet.router6(), 64)?;
    }
    Ok(router)
}

/// False if the subnet's link exists already, which means that a sandbox in another directory has the subnet.
pub fn connect_machine(router: &Namespace, record: &Record) -> Result<bool> {
    let (machine, subnet) = (Namespace::current()?, record.subnet);
    let link = machine_link(subnet);
    if !router.add_cable(UPLINK, &machine, &link, Some(machine_hardware_address(record)?))? {
        return Ok(false);
    }
    router.set_up(UPLINK)?;
    machine.set_up(&link)?;
    machine.add_address(&link, subnet.machine(), 32)?;
    machine.add_route(subnet.range(), &link, Some(subnet.router().into()))?;
    router.add_route(Ipv4Net::from(subnet.machine()), UPLINK, None)?;
    if record.internet {
        router.add_route(Ipv4Net::default(), UPLINK, Some(subnet.machine().into()))?;
    }
    let ipv6_switch = std::fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"));
    if ipv6_switch.is_ok_and(|disabled| disabled.trim() == "0") {
        router.add_address(UPLINK, NEAR_END, 64)?;
        machine.add_address(&link, FAR_END, 64)?;
        machine.add_address(&link, subnet.machine6(), 128)?;
        machine.add_route(subnet.range6(), &link, Some(NEAR_END.into()))?;
        router.add_route(Ipv6Net::from(subnet.machine6()), UPLINK, Some(FAR_END.into()))?;
    }
    router.await_carrier(UPLINK)?;
    machine.await_carrier(&link)?;
    Ok(true)
}

/// The link would also go with the router's namespace, but only some time after its last process.
pub fn disconnect_machine(record: &Record) -> Result<()> {
    Namespace::current()?.delete(&machine_link(record.subnet), Some(machine_hardware_address(record)?))
}

pub fn connect_routers(near: (&Namespace, Subnet), far: (&Namespace, Subnet)) -> Result<()> {
    let link_to = |subnet: Subnet| format!("sandbox{}", subnet.0);
    far.0.delete(&link_to(near.1), None)?; // An earlier owner of the subnet may have only just gone.
    ensure!(near.0.add_cable(&link_to(far.1), far.0, &link_to(near.1), None)?, "two sandboxes share a subnet");
    let ends = [(near.0, far.1, NEAR_END, FAR_END), (far.0, near.1, FAR_END, NEAR_END)];
    for (router, other, own_end, other_end) in ends {
        let link = link_to(other);
        router.set_up(&link)?;
        router.add_route(other.range(), &link, Some(other.router().into()))?;
        if has_ipv6() {
            router.add_address(&link, own_end, 64)?;
            router.add_route(other.range6(), &link, Some(other_end.into()))?;
        }
    }
    ends.iter().try_for_each(|(router, other, ..)| router.await_carrier(&link_to(*other)))
}

pub fn create_host(router: &Namespace, subnet: Subnet, member: &Member, number: u8, cut: bool) -> Result<Namespace> {
    let host = Namespace::create()?;
    host.set_sysctls(&[("ipv4/ip_forward", "0")])?; // As on a fresh machine, whatever this one has.
    let hardware = Some(subnet.hardware_address(number));
    ensure!(router.add_cable(&member.name, &host, HOST_LINK, hardware)?, "{} is plugged in already", member.name);
    set_cut(router, member, cut)?;
    host.set_up("lo")?;
    host.set_up(HOST_LINK)?;
    give_addresses(&host, subnet, number)?;
    host.await_carrier(HOST_LINK)?;
    router.await_carrier(&member.name)?;
    Ok(host)
}

fn give_addresses(host: &Namespace, subnet: Subnet, number: u8) -> Result<()> {
    host.add_address(HOST_LINK, subnet.address(number), 24)?;
    host.replace_route(Ipv4Net::default(), HOST_LINK, Some(IpAddr::V4(subnet.router())))?;
    if has_ipv6() {
        host.add_address(HOST_LINK, subnet.address6(number), 64)?;
        host.replace_route(Ipv6Net::default(), HOST_LINK, Some(IpAddr::V6(subnet.router6())))?;
    }
    Ok(())
}

/// The hardware address goes with the number, so that neighbours' caches stay right.
pub fn renumber(host: &Namespace, subnet: Subnet, old: u8, new: u8) -> Result<()> {
    host.remove_address(subnet.address(old).into())?;
    host.remove_address(subnet.address6(old).into())?;
    host.set_hardware_address(HOST_LINK, subnet.hardware_address(new))?;
    give_addresses(host, subnet, new)
}

pub fn set_cut(router: &Namespace, member: &Member, cut: bool) -> Result<()> {
    router.attach(&member.name, if cut { VOID } else { BRIDGE })
}

pub fn unplug(router: &Namespace, member: &Member) -> Result<()> {
    router.delete(&member.name, None)
}
