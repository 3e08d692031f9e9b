//! The annotation by which a Node names its etcd member.

use coracle_supervise::Supervisor;
use coracle_watch::{View, describe, has_code};
use k8s_openapi::api::core::v1::Node;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

const ANNOTATION: &str = "etcd.k3s.cattle.io/node-name";
const ROLE: &str = "node-role.kubernetes.io/etcd";

/// Every Node, with the member that it names.
pub(crate) type Marks = View<Option<String>>;

pub(crate) fn watch(supervisor: &Supervisor, client: Client) -> Marks {
    let mark = |node: Node| node.annotations().get(ANNOTATION).cloned();
    View::start(supervisor, Api::all(client), watcher::Config::default(), mark)
}

/// Asks the API itself, since a view may lag.
pub(crate) async fn exists(client: &Client, node: &str) -> Result<bool, String> {
    let found: Option<PartialObjectMeta<Node>> =
        Api::all(client.clone()).get_metadata_opt(node).await.map_err(describe)?;
    Ok(found.is_some())
}

#[derive(Clone)]
pub(crate) struct Own {
    pub(crate) node: String,
    /// `None` on a server that runs no node: a Node left from when it did must not take the member with it.
    pub(crate) member: Option<String>,
}

impl Own {
    pub(crate) async fn mark(self, client: Client, mut nodes: Marks) -> Result<(), String> {
        let metadata =
            json!({"annotations": {ANNOTATION: self.member}, "labels": {ROLE: self.member.as_ref().map(|_| "true")}});
        let (api, patch) = (Api::<Node>::all(client), Patch::Merge(json!({"metadata": metadata})));
        loop {
            nodes.wait_for(|nodes| nodes.get(&self.node).filter(|mark| **mark != self.member).map(drop)).await;
            match api.patch(&self.node, &PatchParams::default(), &patch).await {
                Err(error) if !has_code(&error, 404) => return Err(describe(error)),
                _ => nodes.changed().await,
            }
        }
    }
}
