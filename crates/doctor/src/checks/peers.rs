//! The other nodes: whether they are Ready, have their tunnels, and get pods' packets whole.

use std::net::{IpAddr, SocketAddr};

use coracle_host::net::{Family, Link};
use coracle_join::NodeLeaf;
use futures::future::join_all;

use crate::Id;
use crate::cluster::{self, Node};
use crate::examine::{Case, Notes, block_on};
use crate::probe::{Pinger, answers_tcp};

/// Of a larger cluster the servers and the first agents are probed.
const MOST_PEERS: usize = 64;

fn some_of<'a>(mut nodes: Vec<&'a Node>, notes: &Notes) -> Vec<&'a Node> {
    if nodes.len() > MOST_PEERS {
        notes.skipped(format!("only {MOST_PEERS} of {} other nodes were probed", nodes.len()));
    }
    nodes.truncate(MOST_PEERS);
    nodes
}

pub(super) fn nodes(case: &Case, notes: &Notes) {
    let view = case.view();
    let all = match &view.nodes {
        Ok(all) => all,
        Err(why) => return notes.skipped(why),
    };
    for (name, trouble) in all.iter().filter_map(|node| Some((&node.name, node.trouble.as_ref()?))) {
        // Another node's state is no fault of this one's.
        let (evidence, fix) =
            (format!("the node {name} is not Ready: {trouble}"), format!("run `coracle doctor` on {name}"));
        notes.found(match *name == view.own_name {
            true => {
                Id::NodeNotReady.problem(evidence, "mend the other findings; if there are none, read logs/kubelet.log")
            }
            false => Id::NodeNotReady.warning(evidence, fix + ", or delete the Node if the machine is gone"),
        });
    }
    let Some(own_api) = cluster::own_api(case) else { return };
    let ready = some_of(view.others().into_iter().filter(|node| node.trouble.is_none()).collect(), notes);
    block_on(async {
        let client = match cluster::client(case, &own_api, NodeLeaf::KubeletClient) {
            Ok(client) => client,
            Err(why) => return notes.skipped(why),
        };
        // The way that logs and exec take.
        let probes = ready.iter().map(async |Node { name, .. }| {
            let cause = match cluster::get(&client, &format!("/api/v1/nodes/{name}/proxy/healthz")).await {
                Ok(answer) if answer.body().contains("error trying to reach service") => {
                    let status = serde_json::from_str::<serde_json::Value>(answer.body()).unwrap_or_default();
                    status["message"].as_str().unwrap_or(answer.body()).to_owned()
                }
                Ok(answer) if answer.status().is_success() => return,
                Ok(answer) => {
                    return notes.skipped(format!("the tunnel of {name}: the API answers {}", answer.status()));
                }
                // A silent tunnel, unless the API is silent about that Node too.
                Err(cause) => match cluster::get(&client, &format!("/api/v1/nodes/{name}")).await {
                    Ok(answer) if answer.status().is_success() => cause,
                    _ => return notes.skipped(format!("the tunnel of {name}: this server's API does not answer")),
                },
            };
            notes.found(Id::TunnelMissing.problem(
                format!("this server cannot reach the kubelet of {name}, so logs and exec fail there: {cause}"),
                format!(
                    "run `coracle doctor` on {name}, which must be running and reach this server's supervisor port"
                ),
            ));
        });
        join_all(probes).await;
    });
}

pub(super) fn overlay(case: &Case, notes: &Notes) {
    let subject = &case.subject;
    if !subject.runs_pods() || case.config.as_ref().is_some_and(|config| config.flannel_backend == "none") {
        return;
    }
    let view = case.view();
    if let Err(why) = &view.nodes {
        return notes.skipped(why);
    }
    let devices = case.overlay_devices();
    // One that is not Ready has its own finding, and may be off.
    let peers = some_of(view.others().into_iter().filter(|node| node.trouble.is_none()).collect(), notes);
    std::thread::scope(|scope| {
        for (peer, &public) in peers.iter().flat_map(|peer| peer.public.iter().map(move |public| (*peer, public))) {
            let family = Family::of(public);
            let is_of_family = |(name, _): &&(String, u16)| name.contains("-v6") == (family == Family::V6);
            let device = devices.iter().find(is_of_family).or(devices.first());
            let link = device.and_then(|(name, _)| subject.topology.links.iter().find(|link| link.name == *name));
            let way = Way { peer, public, tunnel: link.zip(device.map(|(_, port)| *port)) };
            if device.is_some() && link.is_none() {
                notes.skipped("the overlay's device is made when the node starts");
                continue;
            }
            scope.spawn(move || way.probe_tunnel(notes));
            scope.spawn(move || way.probe_width(case, notes));
        }
    });
}

#[derive(Clone, Copy)]
struct Way<'a> {
    peer: &'a Node,
    public: IpAddr,
    /// The device and its UDP port. `None` for host-gw.
    tunnel: Option<(&'a Link, u16)>,
}

impl Way<'_> {
    /// A node's end of the overlay has the first address of its pod range. Silence there counts only if the same
    /// question is answered outside the overlay.
    fn probe_tunnel(self, notes: &Notes) {
        let (Self { peer, public, .. }, Some((device, port))) = (self, self.tunnel) else { return };
        let Some(range) = peer.pod_ranges.iter().find(|range| range.addr().is_ipv4() == public.is_ipv4()) else {
            return;
        };
        let answers = |address: IpAddr| {
            Pinger::to(address).is_ok_and(|pinger| pinger.answers())
                || answers_tcp(SocketAddr::new(address, peer.kubelet_port))
        };
        let (inner, name) = (range.network(), &peer.name);
        let (inside, outside) = std::thread::scope(|scope| {
            let outside = scope.spawn(|| answers(public));
            (answers(inner), outside.join().unwrap_or(false))
        });
        match (inside, outside) {
            (true, _) => {}
            (false, false) => notes.skipped(format!("{name} answers neither pings nor TCP, in the overlay or outside")),
            (false, true) => notes.found(Id::OverlayBlocked.problem(
                format!(
                    "{name} answers at {public} but not at {inner}, through {}, so pods there are cut off",
                    device.name
                ),
                format!(
                    "allow UDP {port} both ways between this node and {public}, in every firewall and security group"
                ),
            )),
        }
    }

    fn probe_width(self, case: &Case, notes: &Notes) {
        let (Self { peer: Node { name, .. }, public, .. }, topology) = (self, &case.subject.topology);
        let facing = topology.links.iter().find(|link| link.addresses.iter().any(|network| network.contains(&public)));
        let Some(uplink) = facing.or(topology.default_link(Family::of(public))) else { return };
        let wanted = match self.tunnel {
            // Wrapping is larger by IPv6's header, and by WireGuard's.
            Some((device, _)) => {
                let wrapping = if device.name.starts_with("flannel-wg") { 60 } else { 50 };
                device.mtu + wrapping + if public.is_ipv6() { 20 } else { 0 }
            }
            None => topology.links.iter().find(|link| link.name == "cni0").map_or(uplink.mtu, |bridge| bridge.mtu),
        };
        let wanted = u16::try_from(wanted).unwrap_or(u16::MAX);
        match Pinger::to(public).map(|pinger| pinger.widest(wanted)) {
            Err(error) => notes.skipped(format!("the path MTU to {name}: {error}")),
            Ok(None) => notes.skipped(format!("the path MTU to {name}, which answers no ping")),
            Ok(Some(widest)) if widest >= wanted => {}
            Ok(Some(widest)) => notes.found(Id::PathMtu.problem(
                format!("the path to {name} ({public}) carries packets of {widest} bytes, and pods send {wanted}"),
                format!(
                    "raise the MTU on the way; or on every node set that of {} to {widest}, or give a --flannel-conf \
                     with {{\"Backend\": {{\"MTU\": {widest}}}}}",
                    uplink.name
                ),
            )),
        }
    }
}
