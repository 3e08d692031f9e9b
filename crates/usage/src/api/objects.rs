//! Asks kube-apiserver for the nodes or pods that a request selects, so that none need be watched.

use std::collections::BTreeMap;

use coracle_watch::{describe, has_code};
use http::{Request, StatusCode};
use serde::Deserialize;

use super::Refusal;
use super::query::{Query, Resource};

const PAGE_SIZE: &str = "250";
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Deserialize)]
struct Page {
    metadata: Position,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
struct Position {
    #[serde(default, rename = "continue")]
    next: String,
}

#[derive(Deserialize)]
pub(super) struct Object {
    pub(super) metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) namespace: String,
    pub(super) labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    init_containers: Vec<Metadata>,
    containers: Vec<Metadata>,
    ephemeral_containers: Vec<Metadata>,
}

impl Object {
    /// The node whose word counts for it.
    pub(super) fn node(&self, resource: Resource) -> &str {
        match resource {
            Resource::Nodes => &self.metadata.name,
            Resource::Pods => &self.spec.node_name,
        }
    }

    pub(super) fn containers(&self) -> impl Iterator<Item = &str> {
        let Spec { init_containers, containers, ephemeral_containers, .. } = &self.spec;
        init_containers.iter().chain(containers).chain(ephemeral_containers).map(|container| container.name.as_str())
    }
}

pub(super) async fn list(client: &kube::Client, query: &Query) -> Result<Vec<Object>, Refusal> {
    let within = query.namespace.as_ref().map(|namespace| format!("namespaces/{namespace}/")).unwrap_or_default();
    let (accept, fields) = match query.resource {
        Resource::Nodes => (ONLY_METADATA, query.fields.clone()),
        Resource::Pods => {
            ("application/json", format!("status.phase!=Succeeded,status.phase!=Failed,{}", query.fields))
        }
    };
    let failed = |cause: String| (StatusCode::SERVICE_UNAVAILABLE, format!("cannot list the objects: {cause}"));
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let parameters = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("labelSelector", &*query.labels), ("fieldSelector", &fields)])
            .extend_pairs([("limit", PAGE_SIZE), ("continue", &next)])
            .finish();
        let request = Request::get(format!("/api/v1/{within}{}?{parameters}", query.resource.plural()));
        let request = request.header("accept", accept).body(Vec::new());
        let request = request.or(Err((StatusCode::BAD_REQUEST, "the selectors are too long".to_owned())))?;
        let text = client.request_text(request).await.map_err(|error| match has_code(&error, 400) {
            true => (StatusCode::BAD_REQUEST, describe(error)),
            false => failed(describe(error)),
        })?;
        let page: Page = serde_json::from_str(&text).map_err(|error| failed(error.to_string()))?;
        objects.extend(page.items.into_iter().flatten());
        next = page.metadata.next;
        if next.is_empty() {
            return Ok(objects);
        }
    }
}
