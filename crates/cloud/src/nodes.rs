//! The cloud controller: it completes each Node from what its agent has noted on it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;

use coracle_addon::{Cluster, Part, Subject, Trouble};
use coracle_supervise::{Backoff, Supervisor};
use coracle_watch::{Changed, UNINITIALIZED_TAINT, View};
use k8s_openapi::api::core::v1::Node;
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value, json};

use crate::api;

/// The name in its certificate.
const USER: &str = "k3s-cloud-controller-manager";
const PROVIDER: &str = "k3s://";
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// A kubelet sets it when it leaves the addresses to a cloud controller. Any other would write its own back.
const LEFT_TO_CLOUD: &str = "alpha.kubernetes.io/provided-node-ip";
/// Marks a Node that was completed here, though its kubelet brought a provider ID.
const ADOPTED: &str = "coracle.io/cloud-controller";
const ADDRESSES: [(&str, &str); 5] = [
    ("InternalIP", "k3s.io/internal-ip"),
    ("ExternalIP", "k3s.io/external-ip"),
    ("InternalDNS", "k3s.io/internal-dns"),
    ("ExternalDNS", "k3s.io/external-dns"),
    ("Hostname", "k3s.io/hostname"),
];
const MOST_OF_A_KIND: usize = 32;
const LONGEST_NAME: usize = 253;

pub struct CloudController {
    /// With the cloud controller's certificate.
    pub client: kube::Client,
    /// Without it every server acts, which is safe: each write names the version that it was decided on.
    pub leader_elect: bool,
    /// From 2 on, every write is logged.
    pub verbosity: u32,
}

impl CloudController {
    pub fn start(self, cluster: &Cluster) {
        let rules = json!([
            {"apiGroups": [""], "resources": ["nodes", "nodes/status"], "verbs": ["patch"]},
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]},
        ]);
        let cluster = Cluster { is_shared: cluster.is_shared && self.leader_elect, ..cluster.clone() };
        let (part, writes) = (cluster.part_as("cloud-controller", USER, self.client, rules), Counter::default());
        cluster.supervisor.metrics().lock().register("cloud_node_writes", "Changes made to Nodes", writes.clone());
        let (own, is_verbose) = (part.clone(), self.verbosity >= 2);
        part.lead(move || run(own.clone(), writes.clone(), is_verbose));
    }
}

async fn run(part: Part, writes: Counter, is_verbose: bool) -> Result<(), Infallible> {
    let slim = |node: Node| Some((next_step(&node)?, node.metadata.uid.unwrap_or_default()));
    let mut steps = View::start(&part.supervisor, kube::Api::all(part.client.clone()), Default::default(), slim);
    let (troubles, mut failed, mut backoff) = (part.troubles(), BTreeSet::<String>::new(), Backoff::REMOTE);
    let mut troubled = BTreeSet::<String>::new();
    loop {
        let names: Vec<String> = tokio::select! {
            names = steps.next_changes(|all, changed| match changed {
                Changed::All => all.keys().chain(&troubled).cloned().collect(),
                Changed::Keys(keys) => keys.into_iter().map(str::to_owned).collect(),
            }) => names,
            () = backoff.sleep(), if !failed.is_empty() => failed.iter().cloned().collect(),
        };
        for name in names {
            failed.remove(&name);
            troubled.remove(&name);
            let Some((step, uid)) = steps.read(|all| all.get(&name).cloned()).flatten().flatten() else {
                troubles.set(&name, Vec::new());
                continue;
            };
            let outcome = match step {
                Step::Patch(resource, patch) => {
                    let outcome = api::merge(&part.client, &format!("nodes/{name}{resource}"), &patch).await;
                    if outcome == Ok(true) {
                        writes.inc();
                        if is_verbose {
                            tracing::info!("The cloud controller has changed the Node {name}: {patch}");
                        }
                    }
                    failed.extend(outcome.is_err().then(|| name.clone()));
                    outcome.map_err(|cause| ("NodeNotUpdated", format!("cannot complete it: {cause}")))
                }
                Step::Refuse(cause) => Err(("InvalidAddress", cause)),
            };
            troubled.extend(outcome.is_err().then(|| name.clone()));
            let subject = Subject { api_version: "v1", kind: "Node", namespace: None, name: name.clone(), uid };
            let trouble = outcome.err().map(|(reason, message)| Trouble { subject, reason, message });
            troubles.set(&name, Vec::from_iter(trouble));
        }
        if failed.is_empty() {
            backoff.reset();
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    /// To the Node, or to a subresource.
    Patch(&'static str, Value),
    Refuse(String),
}

/// The addresses go first, so that no pod is scheduled to a Node without them.
fn next_step(node: &Node) -> Option<Step> {
    let (metadata, spec) = (&node.metadata, node.spec.clone().unwrap_or_default());
    let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
    let instance_type = metadata.labels.as_ref().and_then(|labels| labels.get(INSTANCE_TYPE));
    noted(node, ADDRESSES[0].1).next()?;
    let mut taints = spec.taints.unwrap_or_default();
    let is_tainted = taints.extract_if(.., |taint| taint.key == UNINITIALIZED_TAINT).count() > 0;
    let id = spec.provider_id.unwrap_or_default();
    let has_other_id = !id.is_empty() && !id.starts_with(PROVIDER);
    if has_other_id && !is_tainted && instance_type.is_some_and(|it| it != "k3s") && annotation(ADOPTED).is_none() {
        // Another cloud's controller has completed it.
        return None;
    }
    let version = &metadata.resource_version;
    if is_tainted || annotation(LEFT_TO_CLOUD).is_some() {
        let wanted = match addresses(node) {
            Ok(wanted) => wanted,
            Err(cause) => return Some(Step::Refuse(cause)),
        };
        let present = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        if !present.map(|it| (it.type_.as_str(), &it.address)).eq(wanted.iter().map(|(kind, it)| (*kind, it))) {
            let list: Vec<_> = wanted.iter().map(|(kind, it)| json!({"type": kind, "address": it})).collect();
            let patch = json!({"metadata": {"resourceVersion": version}, "status": {"addresses": list}});
            return Some(Step::Patch("/status", patch));
        }
    }
    if !is_tainted && !id.is_empty() {
        return None;
    }
    let mut patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}});
    if id.is_empty() {
        patch["spec"]["providerID"] = format!("{PROVIDER}{}", metadata.name.as_ref()?).into();
    }
    if instance_type.is_none() {
        patch["metadata"]["labels"] = json!({INSTANCE_TYPE: "k3s", "beta.kubernetes.io/instance-type": "k3s"});
    }
    if has_other_id {
        patch["metadata"]["annotations"] = json!({ADOPTED: "true"});
    }
    Some(Step::Patch("", patch))
}

/// The k3s agents of 2020 wrote labels.
fn noted<'a>(node: &'a Node, key: &str) -> impl Iterator<Item = &'a str> {
    let list = [&node.metadata.annotations, &node.metadata.labels].into_iter().find_map(|all| all.as_ref()?.get(key));
    list.into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

fn addresses(node: &Node) -> Result<Vec<(&'static str, String)>, String> {
    let mut all = Vec::new();
    for (kind, key) in ADDRESSES {
        if noted(node, key).count() > MOST_OF_A_KIND {
            return Err(format!("the annotation {key} has more than {MOST_OF_A_KIND} entries; remove some"));
        }
        for text in noted(node, key) {
            let address = match kind {
                "InternalIP" | "ExternalIP" => text.parse::<IpAddr>().ok().map(|address| address.to_string()),
                _ => (text.len() <= LONGEST_NAME).then(|| text.to_owned()),
            };
            let complaint = || format!("the annotation {key} has {text:.60}, which is no {kind}; correct it");
            let entry = (kind, address.ok_or_else(complaint)?);
            // The API refuses a repeat.
            if !all.contains(&entry) {
                all.push(entry);
            }
        }
    }
    if all.iter().all(|(kind, _)| *kind != "Hostname") {
        all.extend(node.metadata.name.clone().map(|name| ("Hostname", name)));
    }
    Ok(all)
}

/// Run by a server for its own Node: no kubelet may give itself a role, and nothing that a Node says earns it one.
pub fn keep_control_plane_role(
    supervisor: &Supervisor,
    client: kube::Client,
    nodes: View<coracle_watch::Node>,
    name: String,
    has_role: bool,
) {
    let patch = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": has_role.then_some("true")}}});
    supervisor.task("labelling this server's node", move || {
        label_each_registration(client.clone(), nodes.clone(), name.clone(), patch.clone())
    });
}

async fn label_each_registration(
    client: kube::Client,
    mut nodes: View<coracle_watch::Node>,
    name: String,
    patch: Value,
) -> Result<(), String> {
    let mut done = String::new();
    loop {
        done = nodes.wait_for(|nodes| Some(nodes.get(&name)?.uid.clone()).filter(|uid| *uid != done)).await;
        api::merge(&client, &format!("nodes/{name}"), &patch).await?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(into: &mut Value, patch: &Value) {
        match patch.as_object().filter(|_| into.is_object()) {
            Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut into[key], value)),
            None => *into = patch.clone(),
        }
    }

    /// An agent's Node with `edit`, once the controller has nothing left to do.
    fn settled(edit: Value) -> Result<Value, String> {
        let mut node = json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": "n", "resourceVersion": "7", "annotations": {"k3s.io/internal-ip": "192.0.2.1"}},
            "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]},
        });
        merge(&mut node, &edit);
        for _ in 0..3 {
            match next_step(&serde_json::from_value(node.clone()).unwrap()) {
                None => return Ok(node),
                Some(Step::Refuse(cause)) => return Err(cause),
                Some(Step::Patch(_, patch)) => {
                    assert_eq!(patch["metadata"]["resourceVersion"], "7");
                    merge(&mut node, &patch);
                }
            }
        }
        panic!("{node} does not settle");
    }

    fn listed(node: &Value) -> String {
        let line = |it: &Value| format!("{}={}", it["type"], it["address"]).replace('"', "");
        node["status"]["addresses"].as_array().unwrap().iter().map(line).collect::<Vec<_>>().join(" ")
    }

    fn taint(key: &str) -> Value {
        json!({"key": key, "effect": "NoSchedule"})
    }

    #[test]
    fn a_new_node_gets_its_id_type_and_addresses_and_loses_only_our_taint() {
        let annotations = json!({
            "k3s.io/external-ip": "2001:DB8::1, 203.0.113.1,203.0.113.1", "k3s.io/hostname": "host",
            "k3s.io/internal-dns": "in.test", "k3s.io/external-dns": "out.test",
        });
        let taints = [taint("mine"), taint(UNINITIALIZED_TAINT)];
        let node = settled(json!({"metadata": {"annotations": annotations}, "spec": {"taints": taints}})).unwrap();
        assert_eq!(node["spec"], json!({"providerID": "k3s://n", "taints": [taint("mine")]}));
        assert_eq!(node["metadata"]["labels"][INSTANCE_TYPE], "k3s");
        let expected = "InternalIP=192.0.2.1 ExternalIP=2001:db8::1 ExternalIP=203.0.113.1 InternalDNS=in.test \
                        ExternalDNS=out.test Hostname=host";
        assert_eq!(listed(&node), expected);
    }

    #[test]
    fn a_node_of_an_earlier_release_gets_its_id_and_keeps_its_addresses_until_its_kubelet_leaves_them_to_us() {
        let old = settled(json!({})).unwrap();
        assert_eq!((&old["spec"]["providerID"], listed(&old)), (&json!("k3s://n"), "InternalIP=192.0.2.9".into()));
        let upgraded = settled(json!({"metadata": {"annotations": {LEFT_TO_CLOUD: "192.0.2.1"}}})).unwrap();
        assert_eq!(listed(&upgraded), "InternalIP=192.0.2.1 Hostname=n");
    }

    #[test]
    fn a_node_without_an_agent_or_of_another_cloud_is_left_alone() {
        let tainted = json!({"taints": [taint(UNINITIALIZED_TAINT)]});
        let plain = settled(json!({"metadata": {"annotations": null}, "spec": tainted})).unwrap();
        assert_eq!(plain["spec"], tainted);
        let metadata = json!({"labels": {INSTANCE_TYPE: "large"}, "annotations": {LEFT_TO_CLOUD: "192.0.2.1"}});
        let theirs = settled(json!({"metadata": metadata, "spec": {"providerID": "other://1"}})).unwrap();
        assert_eq!(listed(&theirs), "InternalIP=192.0.2.9");
    }

    #[test]
    fn a_kubelets_own_id_and_type_are_kept_and_its_addresses_still_followed() {
        let metadata = json!({"labels": {INSTANCE_TYPE: "large"}, "annotations": {LEFT_TO_CLOUD: "192.0.2.1"}});
        let spec = json!({"providerID": "other://1", "taints": [taint(UNINITIALIZED_TAINT)]});
        let mut node = settled(json!({"metadata": metadata, "spec": spec})).unwrap();
        assert_eq!(node["spec"], json!({"providerID": "other://1", "taints": []}));
        assert_eq!(node["metadata"]["labels"][INSTANCE_TYPE], "large");
        node["metadata"]["annotations"]["k3s.io/internal-ip"] = "192.0.2.2".into();
        assert_eq!(listed(&settled(node).unwrap()), "InternalIP=192.0.2.2 Hostname=n");
    }

    #[test]
    fn a_bad_annotation_is_named_and_changes_nothing() {
        for list in ["203.0.113.300".to_owned(), "203.0.113.1,".repeat(MOST_OF_A_KIND + 1)] {
            let annotations = json!({"k3s.io/external-ip": list, LEFT_TO_CLOUD: "192.0.2.1"});
            let cause = settled(json!({"metadata": {"annotations": annotations}})).unwrap_err();
            assert!(cause.contains("k3s.io/external-ip"), "{cause}");
        }
    }
}
