//! The one kind of write that this crate makes.

use std::time::Duration;

use coracle_watch::{BALANCER_MANAGER, describe, has_code};
use http::Request;
use serde::de::IgnoredAny;
use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(15);

/// `path` follows `/api/v1/`. False if the object has changed or gone, which its view is about to tell.
pub async fn merge(client: &kube::Client, path: &str, patch: &Value) -> Result<bool, String> {
    send(client, path, "application/merge-patch+json", patch).await
}

/// As [`merge`], but what the load balancer owned and now leaves out is removed.
pub async fn apply(client: &kube::Client, path: &str, object: &Value) -> Result<bool, String> {
    let path = format!("{path}?fieldManager={BALANCER_MANAGER}&force=true");
    send(client, &path, "application/apply-patch+yaml", object).await
}

async fn send(client: &kube::Client, path: &str, kind: &str, body: &Value) -> Result<bool, String> {
    let request = Request::patch(format!("/api/v1/{path}")).header("content-type", kind);
    let request = request.body(body.to_string().into_bytes()).map_err(|error| error.to_string())?;
    match tokio::time::timeout(TIME_LIMIT, client.request::<IgnoredAny>(request)).await {
        Ok(Ok(_)) => Ok(true),
        Ok(Err(error)) if has_code(&error, 404) || has_code(&error, 409) => Ok(false),
        Ok(Err(error)) => Err(describe(error)),
        Err(_) => Err("the API does not answer".to_owned()),
    }
}
