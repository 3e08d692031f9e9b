//! Requests to the API as plain data. Each change holds only for the version of the object that it was decided on.

use http::{Method, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::objects::{Kind, Meta, Object, Volume};

const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub method: Method,
    pub path: String,
    content_type: &'static str,
    pub body: Value,
}

impl Write {
    pub fn create(kind: Kind, body: Value) -> Self {
        Self {
            method: Method::POST,
            path: kind.collection(body["metadata"]["namespace"].as_str()),
            content_type: JSON,
            body,
        }
    }

    /// An apply, which RBAC can limit to one name, unlike a POST. It fails if it would change another's fields.
    pub fn create_by_name(kind: Kind, body: Value) -> Self {
        let path = kind.path(body["metadata"]["namespace"].as_str(), body["metadata"]["name"].as_str().unwrap_or(""));
        Self { method: Method::PATCH, path, content_type: APPLY, body }
    }

    pub fn patch(meta: &Meta, mut body: Value) -> Self {
        body["metadata"]["resourceVersion"] = json!(meta.version);
        body["metadata"]["uid"] = json!(meta.uid);
        Self { method: Method::PATCH, path: meta.path(), content_type: MERGE, body }
    }

    pub fn delete(meta: &Meta) -> Self {
        let body = json!({"preconditions": {"uid": meta.uid, "resourceVersion": meta.version}});
        Self { method: Method::DELETE, path: meta.path(), content_type: JSON, body }
    }

    /// Takes our finalizer off.
    pub fn let_go(volume: &Volume) -> Self {
        Self::patch(&volume.meta, json!({"metadata": {"finalizers": volume.other_finalizers()}}))
    }

    pub async fn send(&self, client: &kube::Client) -> kube::Result<()> {
        let path = format!("{}?fieldManager={}", self.path, coracle_watch::MANAGER);
        let request = Request::builder().method(&self.method).uri(path).header("content-type", self.content_type);
        let request = request.body(self.body.to_string().into_bytes()).map_err(kube::Error::HttpError)?;
        client.request_text(request).await.map(drop)
    }
}

/// Whether a write failed only because the object is no longer as it was seen.
pub fn is_outdated(error: &kube::Error) -> bool {
    coracle_watch::has_code(error, 409) || coracle_watch::has_code(error, 404)
}

/// The object as it is now, whichever server answers.
pub async fn get(client: &kube::Client, path: &str) -> kube::Result<Option<Object>> {
    match read(client, path).await {
        Err(error) if coracle_watch::has_code(&error, 404) => Ok(None),
        found => found.map(Some),
    }
}

pub async fn list(client: &kube::Client, kind: Kind) -> kube::Result<Vec<Object>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Object>,
    }
    Ok(read::<List>(client, &kind.collection(None)).await?.items)
}

async fn read<T: DeserializeOwned>(client: &kube::Client, path: &str) -> kube::Result<T> {
    client.request(Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?).await
}
