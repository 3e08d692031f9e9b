//! Makes the pods' bridge again, and puts running pods back on it.
//!
//! Only pods with a record count, so a link that the bridge plugin is still working on is left to it.

use std::collections::BTreeSet;
use std::time::Duration;

use coracle_host::net::{Topology, netlink};
use futures::{FutureExt, StreamExt, TryStreamExt};
use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::{InfoBridgePort, InfoPortData, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::{Handle, LinkBridge, LinkBridgePort, LinkUnspec, MulticastGroup};
use serde_json::Value;
use tokio::time::sleep;

use super::records::items;
use super::{Attached, Attachment, portmap};
use crate::cni::{self, BRIDGE};
use crate::error::{Error, netlink_error};
use crate::{kernel, links};

/// One action comes as a burst of notifications, and so does each new pod.
const SETTLE: Duration = Duration::from_millis(250);

pub async fn keep(attached: Attached) -> Result<(), Error> {
    // The host's `Changes` passes over the pods' links, which matter here.
    let groups = [MulticastGroup::Link, MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (connection, _handle, mut events) = rtnetlink::new_multicast_connection(&groups)?;
    let mut records = attached.watch()?;
    let mending = async {
        loop {
            // A pod that goes, or the plugin making the bridge at the same moment, fails one try.
            if mend(&attached).await.is_err() {
                sleep(SETTLE).await;
                mend(&attached).await?;
            }
            sleep(records.pause()).await;
            tokio::select! {
                Some(_) = events.next() => {}
                changed = records.changed() => changed?,
            }
            sleep(SETTLE).await;
            while let Some(Some(_)) = events.next().now_or_never() {}
        }
    };
    tokio::select! {
        failure = mending => failure,
        () = connection => Err(netlink_error("follow the links")("the kernel closed the socket")),
    }
}

async fn mend(attached: &Attached) -> Result<(), Error> {
    let _turn = links::GATEWAYS.lock().await;
    let (list, mut pods) = attached.read()?;
    // A VLAN has links and addresses of its own, which are not known here.
    pods.retain(|pod| cni::bridge(&pod.list).is_some_and(|it| it["vlan"].is_null() && it["vlanTrunk"].is_null()));
    let Some(newest) = pods.last() else { return Ok(()) };
    let netlink = netlink()?;
    let mut all = all_links(&netlink).await?;
    if named(&all, BRIDGE).is_none() {
        create(&netlink, newest, cni::bridge_mtu(&list)).await?;
        all = all_links(&netlink).await?;
    }
    let action = format!("set {BRIDGE} up");
    let bridge = named(&all, BRIDGE).ok_or("the link has vanished").map_err(netlink_error(&action))?;
    let index = bridge.header.index;
    if !is_up(bridge) {
        kernel::ignore_routers(BRIDGE);
        let raise = netlink.link().set(LinkUnspec::new_with_index(index).up().build());
        raise.execute().await.map_err(netlink_error(action))?;
    }
    add_gateways(&netlink, index, gateways(&list, &pods)).await?;
    let mut outcome = Ok(());
    for pod in &pods {
        if let Some(veth) = pod.veth().and_then(|name| named(&all, name)) {
            outcome = outcome.and(attach(&netlink, pod, veth, index).await);
        }
    }
    outcome
}

/// With the hardware address that the pods remember.
async fn create(netlink: &Handle, pod: &Attachment, mtu: Option<u32>) -> Result<(), Error> {
    tracing::warn!("{BRIDGE} was removed while pods run on it; making it again");
    let mac = pod.host_links().find(|(name, _)| *name == BRIDGE).and_then(|(_, mac)| mac.as_str());
    let mac = mac.and_then(|mac| mac.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect());
    let mut bridge = LinkBridge::new(BRIDGE).down().promiscuous(asks_for(pod, "promiscMode"));
    if let Some(mac) = mac {
        bridge = bridge.address(mac);
    }
    if let Some(mtu) = mtu {
        bridge = bridge.mtu(mtu);
    }
    netlink.link().add(bridge.build()).execute().await.map_err(netlink_error(format!("create the bridge {BRIDGE}")))
}

/// Not those of ranges that the node has lost: the plugin refuses a bridge that has one.
fn gateways(list: &Value, pods: &[Attachment]) -> BTreeSet<IpNet> {
    let ranges = |list| cni::bridge(list).map(|bridge| (&bridge["ipam"]["ranges"], &bridge["ipam"]["subnet"]));
    let routed = pods.iter().filter(|pod| asks_for(pod, "isGateway") || asks_for(pod, "isDefaultGateway"));
    let gateway = |ip: &Value| {
        let address: IpNet = ip["address"].as_str()?.parse().ok()?;
        IpNet::new(ip["gateway"].as_str()?.parse().ok()?, address.prefix_len()).ok()
    };
    let current = routed.filter(|pod| ranges(&pod.list) == ranges(list));
    current.flat_map(|pod| items(&pod.result["ips"])).filter_map(gateway).collect()
}

async fn add_gateways(netlink: &Handle, bridge: u32, mut missing: BTreeSet<IpNet>) -> Result<(), Error> {
    for link in Topology::read().await?.links.iter().filter(|link| link.index == bridge) {
        missing.retain(|gateway| !link.addresses.contains(gateway));
    }
    for gateway in missing {
        tracing::info!("putting the pods' gateway {gateway} back on {BRIDGE}");
        let mut add = netlink.address().add(bridge, gateway.addr(), gateway.prefix_len()).replace();
        if gateway.addr().is_ipv6() {
            add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
        }
        add.execute().await.map_err(netlink_error(format!("put {gateway} on {BRIDGE}")))?;
    }
    Ok(())
}

async fn attach(netlink: &Handle, pod: &Attachment, veth: &LinkMessage, bridge: u32) -> Result<(), Error> {
    let (index, hairpin) = (veth.header.index, asks_for(pod, "hairpinMode"));
    if is_up(veth) && veth.attributes.contains(&LinkAttribute::Controller(bridge)) && (!hairpin || has_hairpin(veth)) {
        return Ok(());
    }
    let action = format!("put the pod {} back on {BRIDGE}", pod.pod);
    let join = netlink.link().set(LinkUnspec::new_with_index(index).controller(bridge).up().build());
    join.execute().await.map_err(netlink_error(&action))?;
    let port = LinkBridgePort::new(index).hairpin(hairpin).isolated(asks_for(pod, "portIsolation"));
    netlink.link().set_port(port.build()).execute().await.map_err(netlink_error(action))?;
    tracing::info!("the pod {} is back on {BRIDGE}", pod.pod);
    if portmap::serves_loopback(pod) {
        // portmap set it on the bridge that is gone.
        std::fs::write(format!("/proc/sys/net/ipv4/conf/{BRIDGE}/route_localnet"), "1")?;
    }
    Ok(())
}

fn asks_for(pod: &Attachment, option: &str) -> bool {
    cni::bridge(&pod.list).is_some_and(|bridge| bridge[option] == true)
}

async fn all_links(netlink: &Handle) -> Result<Vec<LinkMessage>, Error> {
    netlink.link().get().execute().try_collect().await.map_err(netlink_error("list the links"))
}

fn named<'a>(links: &'a [LinkMessage], name: &str) -> Option<&'a LinkMessage> {
    let name = LinkAttribute::IfName(name.to_owned());
    links.iter().find(|link| link.attributes.contains(&name))
}

fn is_up(link: &LinkMessage) -> bool {
    link.header.flags.contains(LinkFlags::Up)
}

fn has_hairpin(link: &LinkMessage) -> bool {
    let is_on = |info: &LinkInfo| match info {
        LinkInfo::PortData(InfoPortData::BridgePort(port)) => port.contains(&InfoBridgePort::HairpinMode(true)),
        _ => false,
    };
    link.attributes.iter().any(|it| matches!(it, LinkAttribute::LinkInfo(infos) if infos.iter().any(is_on)))
}
