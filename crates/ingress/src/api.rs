//! Requests with JSON both ways.

use std::time::Duration;

use http::{Method, Request};
use serde_json::Value;

pub const CLASSES: &str = "/apis/networking.k8s.io/v1/ingressclasses";
const PATIENCE: Duration = Duration::from_secs(30);

/// A PATCH is an apply if its path names a field manager, and otherwise a merge.
pub async fn send(client: &kube::Client, method: Method, path: &str, body: Option<&Value>) -> kube::Result<Value> {
    let kind =
        if path.contains("fieldManager=") { "application/apply-patch+yaml" } else { "application/merge-patch+json" };
    let request = Request::builder().method(method).uri(path).header("content-type", kind);
    let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes());
    let answer = tokio::time::timeout(PATIENCE, client.request(request.map_err(kube::Error::HttpError)?)).await;
    answer.unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
}

pub async fn apply(client: &kube::Client, path: &str, manager: &str, object: &Value) -> kube::Result<()> {
    send(client, Method::PATCH, &format!("{path}?fieldManager={manager}&force=true"), Some(object)).await.map(drop)
}

/// What is gone needs no change.
pub fn unless_gone<T>(outcome: kube::Result<T>) -> Result<(), String> {
    match outcome {
        Err(error) if !coracle_watch::has_code(&error, 404) => Err(coracle_watch::describe(error)),
        _ => Ok(()),
    }
}
