//! The API as plain JSON. Typed objects would each bring their own code into memory.

use std::borrow::Cow;

use coracle_supervise::Supervisor;
use coracle_watch::{MANAGER, View, describe, has_code};
use http::{Method, Request};
use kube::api::ObjectMeta;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher;
use serde::Deserialize;
use serde_json::Value;

pub(crate) const GROUP: &str = "helm.cattle.io";
pub(crate) const VERSION: &str = "helm.cattle.io/v1";

const JSON: &str = "application/json";
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone)]
pub(crate) struct Api(pub kube::Client);

impl Api {
    async fn send(&self, method: Method, path: &str, kinds: [&str; 2], body: Option<&Value>) -> kube::Result<Value> {
        let request = Request::builder().method(method).uri(path);
        let request = request.header("content-type", kinds[0]).header("accept", kinds[1]);
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        self.0.request(request.body(body).map_err(kube::Error::HttpError)?).await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>, String> {
        if_there(self.send(Method::GET, path, [JSON, JSON], None).await)
    }

    /// The `metadata` of each item.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>, String> {
        let mut list = if_there(self.send(Method::GET, path, [JSON, METADATA_ONLY], None).await)?.unwrap_or_default();
        Ok(list["items"].as_array_mut().into_iter().flatten().map(|item| item["metadata"].take()).collect())
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value, String> {
        self.send(Method::POST, path, [JSON, JSON], Some(object)).await.map_err(describe)
    }

    pub async fn apply(&self, path: &str, object: &Value) -> Result<Value, String> {
        let path = format!("{path}?fieldManager={MANAGER}&force=true");
        self.send(Method::PATCH, &path, ["application/apply-patch+yaml", JSON], Some(object)).await.map_err(describe)
    }

    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value, String> {
        self.send(Method::PATCH, path, ["application/merge-patch+json", JSON], Some(patch)).await.map_err(describe)
    }

    pub async fn delete(&self, path: &str) -> Result<(), String> {
        if_there(self.send(Method::DELETE, path, [JSON, JSON], None).await).map(drop)
    }

    /// Follows the collection at `path`, or one object of it, keeping what `slim` makes of each one's metadata.
    pub fn watch(
        &self,
        supervisor: &Supervisor,
        path: &str,
        name: Option<&str>,
        slim: fn(Watched) -> Mark,
    ) -> View<Mark> {
        let field_selector = name.map(|name| format!("metadata.name={name}"));
        let config = watcher::Config { field_selector, ..Default::default() };
        View::start(supervisor, kube::Api::namespaced(self.0.clone(), path), config, slim)
    }
}

fn if_there(outcome: kube::Result<Value>) -> Result<Option<Value>, String> {
    match outcome {
        Err(error) if has_code(&error, 404) => Ok(None),
        other => other.map(Some).map_err(describe),
    }
}

/// What is remembered of an object: enough to notice that it has changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Mark {
    pub uid: String,
    pub version: String,
    pub is_deleted: bool,
    pub is_managed: bool,
}

/// An object of any kind. Its collection's whole path is given in place of a namespace, so that one copy of the
/// watcher's code serves charts, their configs and Secrets.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Watched {
    pub metadata: ObjectMeta,
}

impl kube::Resource for Watched {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "HelmChart".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "HelmCharts or their values".into()
    }

    fn url_path((): &(), path: Option<&str>) -> String {
        path.unwrap_or_default().to_owned()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
