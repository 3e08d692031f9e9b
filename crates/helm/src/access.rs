//! helm's identity: a ServiceAccount that is cluster-admin for one run, and is then removed with its token.
//!
//! It is in kube-system. In the chart's namespace, whoever may run a pod there could borrow it, and none could be
//! made once that namespace is being deleted.

use std::time::Duration;

use coracle_supervise::Backoff;
use coracle_watch::{MANAGED_BY, MANAGER};
use serde_json::json;

use crate::api::Api;

const ACCOUNTS: &str = "/api/v1/namespaces/kube-system/serviceaccounts";
const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const RBAC: &str = "rbac.authorization.k8s.io";
/// Its value is the run's name.
const LABEL: &str = "coracle.io/helm-run";
/// The API makes no shorter token.
const SHORTEST: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(60);

/// A name that no other run has, so no cache in the API can mistake one account for another.
pub(crate) fn run_name(release: &str) -> String {
    let unique = format!("{:?} {release}", std::time::SystemTime::now());
    let start = release[..release.len().min(48)].trim_end_matches(['.', '-']);
    format!("helm-{start}-{}", &coracle_pki::sha256_hex(unique.as_bytes())[..8])
}

/// Returns a token that has its rights.
pub(crate) async fn grant(api: &Api, run: &str, time: Duration) -> Result<String, String> {
    let metadata = json!({"name": run, "labels": {MANAGED_BY: MANAGER, LABEL: run}});
    api.create(ACCOUNTS, &json!({"metadata": metadata, "automountServiceAccountToken": false})).await?;
    let binding = json!({
        "metadata": metadata, "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": run}],
    });
    api.create(BINDINGS, &binding).await?;
    let request = json!({"spec": {"expirationSeconds": (time + PATIENCE).max(SHORTEST).as_secs()}});
    let answer = api.create(&format!("{ACCOUNTS}/{run}/token"), &request).await?;

    let everything = json!({"group": "*", "resource": "*", "verb": "*"});
    let user = format!("system:serviceaccount:kube-system:{run}");
    let review = json!({"spec": {"user": user, "resourceAttributes": everything}});
    let (began, mut backoff) = (tokio::time::Instant::now(), Backoff::LOCAL);
    while api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?["status"]["allowed"] != true
    {
        if began.elapsed() > PATIENCE {
            return Err(format!("{user} is bound to cluster-admin, but lacks its rights; check that ClusterRole"));
        }
        backoff.sleep().await;
    }
    Ok(answer["status"]["token"].as_str().unwrap_or_default().to_owned())
}

pub(crate) async fn revoke(api: &Api, run: &str) -> Result<(), String> {
    api.delete(&format!("{BINDINGS}/{run}")).await?;
    api.delete(&format!("{ACCOUNTS}/{run}")).await
}

/// Revokes what a stopped or cut-off server has left, which also ends any helm that it still runs.
pub(crate) async fn revoke_all(api: &Api) -> Result<(), String> {
    for path in [BINDINGS, ACCOUNTS] {
        for left in api.list(&format!("{path}?labelSelector={LABEL}")).await? {
            let name = left["name"].as_str().ok_or("an object has no name")?;
            api.delete(&format!("{path}/{name}")).await?;
        }
    }
    Ok(())
}
