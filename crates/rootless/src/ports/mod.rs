//! Keeps the ports of Services and of the ingress forwarded from the machine.

mod plan;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use coracle_config::{Layout, Rootless};
use coracle_supervise::{Fact, Supervisor};
use coracle_watch::{Node, Service, View};
use serde_json::json;

use self::plan::{Plan, plan};
use crate::slirp::{self, Api, Forward, Proto};

const TOPIC: &str = "ports";
/// Nothing tells when another program gives a port up.
const RETRY: Duration = Duration::from_secs(5);
const MOST_SHOWN: usize = 20;

#[derive(Clone)]
pub struct Forwarder {
    pub supervisor: Supervisor,
    pub layout: Layout,
    pub network: Rootless,
    pub node: String,
    pub nodes: View<Node>,
    pub services: View<Service>,
}

impl Forwarder {
    pub fn start(self) {
        self.supervisor.clone().task("forwarding ports", move || self.clone().keep());
    }

    async fn keep(mut self) -> Result<()> {
        let mut settled = None;
        loop {
            let ingress = self.nodes.current(|nodes| nodes.get(&self.node).map(|own| own.ingress_ports.clone())).await;
            let ingress = ingress.unwrap_or_default();
            let wanted = self.services.current(|services| plan(&self.network, &ingress, services)).await;
            if settled.as_ref() != Some(&wanted) {
                settled = self.apply(&wanted).await?.then_some(wanted);
            }
            tokio::select! {
                () = self.nodes.changed() => {}
                () = self.services.changed() => {}
                () = tokio::time::sleep(RETRY), if settled.is_none() => {}
            }
        }
    }

    /// Whether every port could be had.
    async fn apply(&self, plan: &Plan) -> Result<bool> {
        let api = Api::of(&self.layout);
        let wanted = plan.forwards.keys().copied().chain(slirp::gateway_forwards(&self.network)).collect();
        let open = tokio::task::spawn_blocking(move || converge(&api, wanted)).await??;
        let taken = plan.forwards.iter().filter(|(forward, _)| !open.contains(forward)).map(|(forward, owner)| {
            let Forward { guest_port, host_port, .. } = forward;
            let why = format!("the machine's {host_port} is in use; stop what has it, or choose another port");
            format!("port {guest_port} of {owner} is not forwarded: {why}")
        });
        let (taken, board) = (Vec::from_iter(taken), self.supervisor.board());
        let troubles: Vec<_> = taken.iter().chain(&plan.troubles).cloned().collect();
        if troubles.is_empty() {
            board.clear(TOPIC)
        } else {
            board.warn(TOPIC, abridged(troubles, "\n"))
        }
        board.show(TOPIC, move || fact(&open));
        Ok(taken.is_empty())
    }
}

/// Returns those that are open. slirp4netns's own list counts, since it outlasts a server that starts over.
fn converge(api: &Api, wanted: BTreeSet<Forward>) -> Result<BTreeSet<Forward>> {
    let mut open = BTreeSet::new();
    for (id, forward) in api.list()? {
        if wanted.contains(&forward) { _ = open.insert(forward) } else { api.remove(id)? }
    }
    for forward in wanted {
        if !open.contains(&forward) && api.add(forward)? {
            open.insert(forward);
        }
    }
    Ok(open)
}

fn fact(open: &BTreeSet<Forward>) -> Fact {
    let words = open.iter().map(|Forward { proto, host_addr, host_port, guest_port }| {
        format!("{host_addr}:{host_port} to {guest_port}{}", if *proto == Proto::Udp { "/udp" } else { "" })
    });
    let fields = open.iter().map(
        |it| json!({"protocol": it.proto, "address": it.host_addr, "port": it.host_port, "target": it.guest_port}),
    );
    Fact { line: abridged(words.collect(), ", "), fields: json!({"forwarded": Vec::from_iter(fields)}) }
}

fn abridged(mut items: Vec<String>, separator: &str) -> String {
    if items.len() > MOST_SHOWN {
        let rest = items.split_off(MOST_SHOWN).len();
        items.push(format!("and {rest} more"));
    }
    items.join(separator)
}
