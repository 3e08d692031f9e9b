//! The rights that Coracle's own identities need beyond Kubernetes's defaults.

use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::{Api, Client};
use serde_json::json;

use crate::object;

const AGENT: &str = "system:k3s-controller";

/// Anyone with a join token can become `system:k3s-controller`, so it only reads, and no Secrets.
pub async fn grant_access(client: Client) -> Result<(), String> {
    let read = ["get", "list", "watch"];
    let role: ClusterRole = object(json!({
        "metadata": {"name": "coracle:agent"},
        "rules": [
            {"apiGroups": [""], "resources": ["nodes", "namespaces", "pods", "services", "endpoints"], "verbs": read},
            {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": read},
            {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": read},
        ],
    }))?;
    coracle_watch::apply(&Api::all(client.clone()), &role).await.map_err(coracle_watch::describe)?;
    let group = "rbac.authorization.k8s.io";
    let binding: ClusterRoleBinding = object(json!({
        "metadata": {"name": "coracle:agent"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "coracle:agent"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": AGENT}],
    }))?;
    coracle_watch::apply(&Api::all(client), &binding).await.map_err(coracle_watch::describe)?;
    Ok(())
}
