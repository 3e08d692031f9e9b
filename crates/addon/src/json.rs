//! The API as plain JSON. Typed objects would each bring their own code into memory.

use http::{Method, Request};
use serde_json::Value;

/// One request with JSON both ways. A PATCH is a server-side apply.
pub async fn send(client: &kube::Client, method: Method, path: &str, body: Option<&Value>) -> kube::Result<Value> {
    let kind = if method == Method::PATCH { "application/apply-patch+yaml" } else { "application/json" };
    let request = Request::builder().method(method).uri(path).header("content-type", kind);
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    client.request(request.body(body).map_err(kube::Error::HttpError)?).await
}
