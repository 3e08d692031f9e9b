//! Lets stock kubelets join with a bootstrap token.
//!
//! Kubernetes's own approver would grant any name to any token, and so get around node passwords. This one
//! grants only a name that is free. Other requests stay pending, for an administrator to judge.

use std::time::Duration;

use coracle_supervise::{Board, Supervisor};
use coracle_watch::{View, describe, has_code};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client};
use serde_json::json;

const TOPIC: &str = "kubelet requests";
/// A name comes free when its Node is deleted, which no request's event announces.
const RECHECK: Duration = Duration::from_secs(3);
/// Each waiting request costs two reads at every look.
const MOST_AT_ONCE: usize = 64;

#[derive(Clone, PartialEq)]
struct Pending {
    node: String,
    mark: String,
    version: Option<String>,
}

pub fn approve_kubelets(supervisor: &Supervisor, client: Client) {
    let config = watcher::Config::default().fields("spec.signerName=kubernetes.io/kube-apiserver-client-kubelet");
    let (requests, board) =
        (View::start(supervisor, Api::all(client.clone()), config, pending), supervisor.board().clone());
    supervisor.task("approving kubelets", move || follow(client.clone(), requests.clone(), board.clone()));
}

fn pending(request: CertificateSigningRequest) -> Option<Pending> {
    let undecided = request.status.and_then(|status| status.conditions).unwrap_or_default().is_empty();
    let by_token = request.spec.groups.iter().flatten().any(|group| group == "system:bootstrappers");
    let node = coracle_pki::requested_node(&request.spec.request.0).filter(|_| undecided && by_token)?;
    node.parse::<coracle_config::NodeName>().ok().filter(|name| name.as_str() == node)?;
    let mark = format!("request:{}", coracle_pki::sha256_hex(&request.spec.request.0));
    Some(Pending { node, mark, version: request.metadata.resource_version })
}

async fn follow(client: Client, mut requests: View<Option<Pending>>, board: Board) -> Result<(), String> {
    loop {
        let waiting = requests.current(|all| {
            all.iter()
                .filter_map(|(name, pending)| Some((name.clone(), pending.clone()?)))
                .take(MOST_AT_ONCE)
                .collect::<Vec<_>>()
        });
        let mut held = Vec::new();
        for (name, request) in waiting.await {
            match crate::routes::reserve(&client, &request.node, &request.mark).await.map_err(describe)? {
                false => held.push(format!("{} (request {name})", request.node)),
                true => approve(&client, &name, &request).await?,
            }
        }
        if held.is_empty() {
            board.clear(TOPIC);
            requests.changed().await;
        } else {
            let advice = "delete the old Node if its machine is gone, or give the new one another name";
            board
                .warn(TOPIC, format!("kubelets ask for names that other machines have: {}; {advice}", held.join(", ")));
            let _ = tokio::time::timeout(RECHECK, requests.changed()).await;
        }
    }
}

async fn approve(client: &Client, name: &str, request: &Pending) -> Result<(), String> {
    let approved = json!({"type": "Approved", "status": "True", "reason": "NameIsFree", "message": "No other machine has this name"});
    // The version makes sure that this is still the request that was judged.
    let patch =
        Patch::Merge(json!({"metadata": {"resourceVersion": request.version}, "status": {"conditions": [approved]}}));
    match Api::<CertificateSigningRequest>::all(client.clone())
        .patch_approval(name, &PatchParams::default(), &patch)
        .await
    {
        Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => Err(describe(error)),
        _ => Ok(()),
    }
}
