//! Changes a node's taints on its behalf, which Kubernetes does not let a kubelet do.
//!
//! The reason for that rule is that a node must not shed a taint that keeps pods away from it. So a node may take
//! back only taints that it brought itself, and the list of those is kept where no node can write.

use std::collections::BTreeMap;

use coracle_config::Taint;
use futures::{StreamExt, TryStreamExt};
use http::{Method, StatusCode, request};
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Node};
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams, WatchEvent, WatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::task::AbortHandle;

use super::{JoinRoutes, Refusal, auth};

const MOST_TAINTS: usize = 64;
/// In the ConfigMap, with the format's version.
const OWNED_KEY: &str = "taints.v1";
/// Kubernetes acts on these, and sets them itself.
const RESERVED: [&str; 2] = ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"];

/// The body of `PUT /v1-k3s/taints`: `--node-taint` as it was and as it is.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaintChange {
    pub before: Vec<String>,
    pub now: Vec<String>,
}

/// Why, by the taint that was not set or not removed.
type Undone = BTreeMap<String, String>;

/// The nodes whose registration is awaited.
#[derive(Default)]
pub struct Registrations(Mutex<BTreeMap<String, AbortHandle>>);

impl JoinRoutes {
    /// POST says that the kubelet is about to start. PUT makes a change. The reply lists what was left undone.
    pub(super) async fn taints(&self, head: &request::Parts, body: &[u8]) -> Result<Undone, Refusal> {
        let not_a_node = || Refusal::new(StatusCode::FORBIDDEN, "this route needs a kubelet's certificate");
        let name = auth::certified_node(head).ok_or_else(not_a_node)?;
        match head.method {
            Method::POST => self.await_registration(name).await.map(|()| Undone::new()),
            Method::PUT => {
                let change: TaintChange = serde_json::from_slice(body).map_err(bad)?;
                change_taints(&self.api, name, &parse(&change.before)?, &parse(&change.now)?).await
            }
            _ => Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes POST or PUT")),
        }
    }

    /// Only the Node as it was created proves which taints came with it, so the node's own word is not taken.
    async fn await_registration(&self, name: &str) -> Result<(), Refusal> {
        let (client, named) = (self.api.clone(), format!("metadata.name={name}"));
        let nodes = Api::<Node>::all(client.clone());
        let listed = nodes.list(&ListParams::default().fields(&named)).await?;
        if !listed.items.is_empty() {
            return Ok(());
        }
        let note = async move {
            let version = listed.metadata.resource_version.unwrap_or_default();
            let mut events = nodes.watch(&WatchParams::default().fields(&named), &version).await?.boxed();
            while let Some(event) = events.try_next().await? {
                if let WatchEvent::Added(node) = event {
                    let brought: Vec<_> = taints_of(&node).into_iter().filter(|taint| !is_reserved(taint)).collect();
                    return write_owned(&client, &node, &brought).await;
                }
            }
            Ok::<_, kube::Error>(())
        };
        let task = tokio::spawn(async {
            if let Err(error) = note.await {
                tracing::warn!("Cannot note the taints that a node registers with: {}", coracle_watch::describe(error));
            }
        });
        let mut awaited = self.registrations.0.lock();
        awaited.retain(|_, task| !task.is_finished());
        if let Some(earlier) = awaited.insert(name.to_owned(), task.abort_handle()) {
            earlier.abort();
        }
        Ok(())
    }
}

fn bad(error: impl ToString) -> Refusal {
    Refusal::bad_request(error.to_string())
}

fn parse(texts: &[String]) -> Result<Vec<Taint>, Refusal> {
    if texts.len() > MOST_TAINTS {
        return Err(bad(format!("a node may have up to {MOST_TAINTS} taints of its own")));
    }
    texts.iter().map(|text| text.parse().map_err(bad)).collect()
}

fn is_reserved(taint: &Taint) -> bool {
    RESERVED.iter().any(|prefix| taint.key.starts_with(prefix))
}

fn slim(taint: &core::Taint) -> Option<Taint> {
    let value = taint.value.clone().unwrap_or_default();
    Some(Taint { key: taint.key.clone(), value, effect: taint.effect.parse().ok()? })
}

fn whole_taints(node: &Node) -> &[core::Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

fn taints_of(node: &Node) -> Vec<Taint> {
    whole_taints(node).iter().filter_map(slim).collect()
}

fn lists(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), "kube-system")
}

fn list_name(node: &Node) -> String {
    format!("{}.node-taints.coracle", node.name_any())
}

async fn read_owned(client: &Client, node: &Node) -> kube::Result<Vec<Taint>> {
    let is_of_this_node =
        |list: &ConfigMap| list.owner_references().iter().any(|it| Some(&it.uid) == node.uid().as_ref());
    let list = lists(client).get_opt(&list_name(node)).await?.filter(is_of_this_node);
    let text = list.and_then(|list| list.data?.remove(OWNED_KEY)).unwrap_or_default();
    Ok(parse_owned(&text))
}

fn parse_owned(text: &str) -> Vec<Taint> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

async fn write_owned(client: &Client, node: &Node, owned: &[Taint]) -> kube::Result<()> {
    let text = owned.iter().map(Taint::to_string).collect::<Vec<_>>().join("\n");
    let owner_references = Some(node.owner_ref(&()).into_iter().collect());
    let metadata = ObjectMeta { name: Some(list_name(node)), owner_references, ..Default::default() };
    let list = ConfigMap { metadata, data: Some([(OWNED_KEY.to_owned(), text)].into()), ..Default::default() };
    coracle_watch::apply(&lists(client), &list).await.map(drop)
}

async fn change_taints(client: &Client, name: &str, before: &[Taint], now: &[Taint]) -> Result<Undone, Refusal> {
    let nodes = Api::<Node>::all(client.clone());
    let node = nodes.get(name).await?;
    let (live, owned) = (taints_of(&node), read_owned(client, &node).await?);
    let Plan { remove, add, undone } = plan(name, &live, &owned, before, now);
    let kept: Vec<_> = owned.iter().filter(|taint| live.contains(taint) && !remove.contains(taint)).cloned().collect();
    if kept.len() + add.len() > MOST_TAINTS {
        return Err(bad(format!("a node may have up to {MOST_TAINTS} taints of its own")));
    }
    if !remove.is_empty() || !add.is_empty() {
        let stays = |taint: &&core::Taint| slim(taint).is_none_or(|taint| !remove.contains(&taint));
        let new = add.iter().map(|it| json!({"key": it.key, "value": it.value, "effect": it.effect.to_string()}));
        let taints: Vec<_> = whole_taints(&node).iter().filter(stays).map(|taint| json!(taint)).chain(new).collect();
        // The list is replaced whole, so the version keeps a taint that another has just set from being lost.
        let patch = json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": taints}});
        nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    // Second, so that a failure in between leaves the node with less, and never with a claim on what it did not set.
    let after = [kept, add].concat();
    if after != owned {
        write_owned(client, &node, &after).await?;
    }
    Ok(undone)
}

#[derive(Debug, Default, PartialEq)]
struct Plan {
    remove: Vec<Taint>,
    add: Vec<Taint>,
    undone: Undone,
}

/// Only what differs between `before` and `now` is touched: a taint that someone has lifted stays lifted.
fn plan(node: &str, live: &[Taint], owned: &[Taint], before: &[Taint], now: &[Taint]) -> Plan {
    let mut plan = Plan::default();
    for taint in before.iter().filter(|taint| !now.contains(taint) && live.contains(taint)) {
        if owned.contains(taint) {
            plan.remove.push(taint.clone());
        } else {
            plan.undone.insert(taint.to_string(), format!(
                "the taint {taint} stays, since this node is not known to have set it; remove it with `kubectl taint \
                 node {node} {taint}-`"
            ));
        }
    }
    for taint in now.iter().filter(|taint| !before.contains(taint) && !live.contains(taint)) {
        let mut staying = live.iter().filter(|other| !plan.remove.contains(other)).chain(&plan.add);
        let obstacle = match staying.find(|other| (&other.key, other.effect) == (&taint.key, taint.effect)) {
            _ if is_reserved(taint) => "its key is Kubernetes's own".to_owned(),
            Some(other) => format!("the node has {other}"),
            None => {
                plan.add.push(taint.clone());
                continue;
            }
        };
        plan.undone.insert(taint.to_string(), format!(
            "the taint {taint} is not set, since {obstacle}; set it with `kubectl taint node {node} {taint} --overwrite`"
        ));
    }
    plan
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn taints(text: &str) -> Vec<Taint> {
        text.split_whitespace().map(|pair| format!("{pair}:NoSchedule").parse().unwrap()).collect()
    }

    fn planned(live: &str, owned: &str, before: &str, now: &str) -> Plan {
        plan("n", &taints(live), &taints(owned), &taints(before), &taints(now))
    }

    #[test]
    fn a_node_adds_changes_and_removes_its_own_taints() {
        let expected = Plan { remove: taints("a=1 b"), add: taints("a=2 c"), undone: Undone::new() };
        assert_eq!(planned("a=1 b admins", "a=1 b", "a=1 b", "a=2 c"), expected);
    }

    #[test]
    fn format_1_opens() {
        assert_eq!(parse_owned("a=1:NoSchedule\nb:NoSchedule"), taints("a=1 b"));
    }

    #[test]
    fn a_taint_that_was_lifted_is_not_put_back() {
        assert_eq!(planned("", "starting", "starting", "starting a").add, taints("a"));
    }

    #[test]
    fn what_is_anothers_stays_and_is_reported() {
        for (before, now) in [("admins=1", ""), ("", "admins=2"), ("", "node.kubernetes.io/out-of-service")] {
            let Plan { remove, add, undone } = planned("admins=1", "admins=2", before, now);
            assert!(
                remove.is_empty()
                    && add.is_empty()
                    && undone[&taints(&[before, now].concat())[0].to_string()].contains("kubectl taint node n"),
                "{undone:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(8),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_requests_remove_a_taint_that_another_set(
            requests in prop::collection::vec(("([ab]=[12] ){0,3}", "([ab]=[12] ){0,3}"), 1..8),
        ) {
            let (mut live, mut owned) = (taints("a=1"), Vec::new());
            for (before, now) in requests {
                let Plan { remove, add, .. } = plan("n", &live, &owned, &taints(&before), &taints(&now));
                for list in [&mut live, &mut owned] {
                    list.retain(|taint| !remove.contains(taint));
                    list.extend(add.clone());
                }
                prop_assert!(live.contains(&taints("a=1")[0]) && live.len() <= 2);
            }
        }
    }
}
