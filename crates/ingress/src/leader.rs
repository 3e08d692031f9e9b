//! What one server writes for all: the class, the hosts' owners, each Ingress's addresses, and Events.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Part, Subject, Trouble};
use coracle_supervise::Backoff;
use coracle_watch::{Changed, INGRESS_PORTS, Items, MANAGED_BY, MANAGER, Node, View, describe};
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api::{CLASSES, apply, send, unless_gone};
use crate::class;
use crate::hosts::{RECORD, RECORD_KEY};
use crate::objects::{Ingress, NETWORKING, STATUS_MANAGER};
use crate::server::{State, States};

const TOPIC: &str = "ingress writes";
/// In an Ingress's status.
const MOST_ADDRESSES: usize = 100;
/// After writing: the watches catch up, and another controller that writes the same status is not raced.
const REST: Duration = Duration::from_millis(500);
const RECORDS: &str = "/api/v1/namespaces/kube-system/configmaps";

/// The nodes that have something to say of the router.
#[derive(Default)]
pub struct Routers(BTreeMap<String, Standing>);

#[derive(Clone, PartialEq, Eq)]
enum Standing {
    Serves { internal: Vec<IpAddr>, external: Vec<IpAddr> },
    Cannot { uid: String, why: String },
}

impl Standing {
    fn of(node: &Node) -> Option<Self> {
        if node.ingress_ports == INGRESS_PORTS {
            let (internal, external) = (node.internal_addresses.clone(), node.external_addresses.clone());
            return node.not_ready.is_none().then_some(Self::Serves { internal, external });
        }
        node.ingress_obstacle.clone().map(|why| Self::Cannot { uid: node.uid.clone(), why })
    }
}

impl Routers {
    /// Returns whether it makes a difference.
    pub fn follow(&mut self, nodes: &Items<Node>, changed: Changed<'_>) -> bool {
        let Changed::Keys(names) = changed else {
            self.0 = nodes.iter().filter_map(|(name, node)| Some((name.clone(), Standing::of(node)?))).collect();
            return true;
        };
        let mut differs = false;
        for name in names {
            let now = nodes.get(name).and_then(Standing::of);
            differs |= self.0.remove(name) != now;
            self.0.extend(now.map(|now| (name.to_owned(), now)));
        }
        differs
    }

    /// The external ones, or if no serving node has one the internal ones.
    pub fn addresses(&self) -> Vec<String> {
        let (mut inside, mut outside) = (BTreeSet::<&IpAddr>::new(), BTreeSet::<&IpAddr>::new());
        for standing in self.0.values() {
            if let Standing::Serves { internal, external } = standing {
                inside.extend(internal);
                outside.extend(external);
            }
        }
        let listed = if outside.is_empty() { inside } else { outside };
        listed.into_iter().take(MOST_ADDRESSES).map(ToString::to_string).collect()
    }

    /// On each node that cannot serve, and if none serves also on each Ingress.
    pub fn troubles(&self, ours: &[Ingress]) -> Vec<Trouble> {
        let hindered = self.0.iter().filter(|_| !ours.is_empty()).filter_map(|(name, standing)| match standing {
            Standing::Cannot { uid, why } => Some((name, uid, why)),
            Standing::Serves { .. } => None,
        });
        let mut troubles = Vec::new();
        for (name, uid, why) in hindered.clone() {
            let subject =
                Subject { api_version: "v1", kind: "Node", namespace: None, name: name.clone(), uid: uid.clone() };
            troubles.push(Trouble {
                subject,
                reason: "IngressNotServed",
                message: format!("it serves no Ingress: {why}"),
            });
        }
        if let Some((name, _, why)) = hindered.clone().next().filter(|_| troubles.len() == self.0.len()) {
            let message = format!("no node serves it; on {name}, {why}");
            let trouble =
                |ingress: &Ingress| Trouble { subject: ingress.subject(), reason: "NoNode", message: message.clone() };
            troubles.extend(ours.iter().map(trouble));
        }
        troubles
    }
}

pub async fn lead(part: Part, mut states: States, mut nodes: View<Node>) -> Result<(), String> {
    let (troubles, board) = (part.troubles(), part.supervisor.board());
    let (mut routers, mut noticed, mut backoff) = (Routers::default(), BTreeSet::new(), Backoff::REMOTE);
    nodes.next_changes(|nodes, changed| routers.follow(nodes, changed)).await;
    loop {
        let state: Option<Arc<State>> = states.borrow_and_update().clone();
        let mut outcome = Ok(false);
        if let Some(state) = state {
            troubles.set("ingresses", state.plan.troubles.clone());
            troubles.set("nodes", routers.troubles(&state.ours));
            for Trouble { subject, reason, message } in state.plan.notices.difference(&noticed).cloned() {
                part.event(subject, reason, message);
            }
            noticed.clone_from(&state.plan.notices);
            outcome = write(&part.client, &state, &routers.addresses()).await;
        }
        match outcome {
            Err(why) => {
                board.warn(TOPIC, format!("ingress: {why}"));
                backoff.sleep().await;
                if nodes.has_changes() {
                    nodes.next_changes(|nodes, changed| routers.follow(nodes, changed)).await;
                }
                continue;
            }
            Ok(has_written) => {
                board.clear(TOPIC);
                backoff.reset();
                if has_written {
                    sleep(REST).await;
                }
            }
        }
        loop {
            tokio::select! {
                changed = states.changed() => if changed.is_ok() { break } else { return Ok(()) },
                differs = nodes.next_changes(|nodes, changed| routers.follow(nodes, changed)) => if differs { break },
            }
        }
    }
}

/// One failure stops no other write. Returns whether there was any.
async fn write(client: &kube::Client, state: &State, addresses: &[String]) -> Result<bool, String> {
    let mut outcomes = Vec::new();
    if let Some(class) = &state.class_correction {
        let written = apply(client, &format!("{CLASSES}/{}", class::NAME), MANAGER, class).await;
        outcomes.push(written.map_err(|error| format!("cannot write the IngressClass: {}", describe(error))));
    }
    if !state.is_recorded {
        let record = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": RECORD, "labels": {MANAGED_BY: MANAGER}},
            "data": {RECORD_KEY: json!(state.plan.owners).to_string()},
        });
        let written = apply(client, &format!("{RECORDS}/{RECORD}"), MANAGER, &record).await;
        outcomes.push(written.map_err(|error| format!("cannot write the ConfigMap {RECORD}: {}", describe(error))));
    }
    for ingress in state.ours.iter().filter(|ingress| ingress.addresses != addresses) {
        // While no node serves, another controller may have the ports, and its addresses stay.
        if !addresses.is_empty() || ingress.shows_our_addresses() {
            outcomes.push(set_status(client, ingress, addresses).await);
        }
    }
    for ingress in &state.lost {
        outcomes.push(set_status(client, ingress, &[]).await);
    }
    let has_written = !outcomes.is_empty();
    outcomes.into_iter().collect::<Result<(), _>>().map(|()| has_written)
}

/// An empty list takes back our addresses, and leaves those that another controller has written since.
async fn set_status(client: &kube::Client, ingress: &Ingress, addresses: &[String]) -> Result<(), String> {
    let Ingress { namespace, name, .. } = ingress;
    let listed: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    let status = if listed.is_empty() { json!({}) } else { json!({"loadBalancer": {"ingress": listed}}) };
    let object = json!({"apiVersion": NETWORKING, "kind": "Ingress", "metadata": {"name": name}, "status": status});
    let path = format!("/apis/{NETWORKING}/namespaces/{namespace}/ingresses/{name}/status");
    let written = unless_gone(apply(client, &path, STATUS_MANAGER, &object).await);
    written.map_err(|why| format!("cannot write the status of the Ingress {namespace}/{name}: {why}"))
}

/// Every step is safe to repeat, so each server that has the part turned off takes them all.
pub async fn withdraw(part: Part) -> Result<(), String> {
    part.granted().await;
    let client = &part.client;
    for path in [format!("{CLASSES}/{}", class::NAME), format!("{RECORDS}/{RECORD}")] {
        let found = send(client, Method::GET, &path, None).await;
        if found.as_ref().is_ok_and(|object| object["metadata"]["labels"][MANAGED_BY] == MANAGER) {
            unless_gone(send(client, Method::DELETE, &path, None).await)?;
        }
        unless_gone(found)?;
    }
    let mut onward = String::new();
    loop {
        let path = format!("/apis/{NETWORKING}/ingresses?limit=100&continue={onward}");
        let mut page = send(client, Method::GET, &path, None).await.map_err(describe)?;
        let objects = page["items"].as_array_mut().into_iter().flatten().map(Value::take);
        let listed: Vec<_> =
            objects.filter_map(|object| serde_json::from_value(object).ok()).map(Ingress::slim).collect();
        for ingress in listed.iter().filter(|ingress| ingress.shows_our_addresses()) {
            set_status(client, ingress, &[]).await?;
        }
        match page["metadata"]["continue"].as_str() {
            Some(token) if !token.is_empty() => onward = token.to_owned(),
            _ => return Ok(()),
        }
    }
}
