//! The few requests to the Kubernetes API.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_watch::{describe, has_code};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{Method, Request};
use kube::Client;
use serde::Deserialize;
use serde_json::json;

use crate::roster::Roster;

const ANNOTATION: &str = "k3s.io/encryption-config-hash";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?labelSelector=";
/// Above the 30 s that a webhook may take.
const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    name: String,
    labels: BTreeMap<String, String>,
    holder_identity: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Fields,
    spec: Fields,
    items: Vec<Object>,
}

/// `None` if there is no such thing.
async fn send(client: &Client, method: Method, path: &str, body: String) -> Result<Option<String>, String> {
    let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let head = Request::builder().method(method).uri(path).header(ACCEPT, "*/*");
    let request = head.header(CONTENT_TYPE, kind).body(body.into_bytes());
    let reply = client.request_text(request.map_err(|error| error.to_string())?);
    match tokio::time::timeout(PATIENCE, reply).await.map_err(|_| "the Kubernetes API does not answer")? {
        Ok(text) => Ok(Some(text)),
        Err(error) if has_code(&error, 404) => Ok(None),
        Err(error) => Err(describe(error)),
    }
}

async fn get(client: &Client, path: &str) -> Result<String, String> {
    send(client, Method::GET, path, String::new()).await?.ok_or_else(|| format!("the Kubernetes API has no {path}"))
}

async fn list(client: &Client, path: &str) -> Result<impl Iterator<Item = Object> + use<>, String> {
    let list: Object = serde_json::from_str(&get(client, path).await?).map_err(|error| error.to_string())?;
    Ok(list.items.into_iter())
}

fn segment(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

/// The roster without the reports.
pub(super) async fn traces(client: &Client) -> Result<Roster, String> {
    let servers = list(client, &format!("{LEASES}coracle.io/server")).await?;
    let apiservers = list(client, &format!("{LEASES}apiserver.kubernetes.io/identity%3Dkube-apiserver")).await?;
    let nodes = list(client, "/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane").await?;
    Ok(Roster {
        live: servers.map(|lease| lease.spec.holder_identity).collect(),
        hosts: apiservers.filter_map(|mut lease| lease.metadata.labels.remove("kubernetes.io/hostname")).collect(),
        nodes: nodes.map(|node| node.metadata.name).collect(),
        ..Roster::default()
    })
}

pub(super) async fn has_node(client: &Client, name: &str) -> Result<bool, String> {
    Ok(send(client, Method::GET, &format!("/api/v1/nodes/{}", segment(name)), String::new()).await?.is_some())
}

/// False if there is no such Node.
pub(super) async fn annotate(client: &Client, name: &str, value: &str) -> Result<bool, String> {
    let patch = json!({"metadata": {"annotations": {ANNOTATION: value}}}).to_string();
    Ok(send(client, Method::PATCH, &format!("/api/v1/nodes/{}", segment(name)), patch).await?.is_some())
}

pub(super) async fn answers(client: &Client) -> Result<bool, String> {
    get(client, "/version").await.map(|_| true)
}

pub(super) async fn reloads(client: &Client) -> Result<u64, String> {
    Ok(crate::witness::reloads(&get(client, "/metrics").await?))
}

/// kube-apiserver stores an unchanged object again if it is not under the key that writes.
pub(super) async fn rewrite(client: &Client, secret: &str) -> Result<(), String> {
    let (namespace, name) = secret.split_once('/').unwrap_or(("", secret));
    let path = format!("/api/v1/namespaces/{}/secrets/{}", segment(namespace), segment(name));
    send(client, Method::PATCH, &path, "{}".into()).await.map(drop)
}
