//! Answers what kube-apiserver passes on. The gateway lets nobody else in here.

mod access;
mod discovery;
mod objects;
mod query;
mod render;

use std::sync::Arc;
use std::time::Duration;

use coracle_addon::Part;
use coracle_gateway::{Body, Routes, body, status};
use futures::future::BoxFuture;
use http::header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use hyper::body::Incoming;

use crate::GROUP;
use crate::collector::Collector;
use access::Access;
use query::{Query, Resource};
use render::Item;

const TIMEOUT: Duration = Duration::from_secs(30);
const JSON: &str = "application/json";

type Refusal = (StatusCode, String);

/// Without a backend there is only discovery.
pub(crate) struct Api(pub(crate) Option<Backend>);

pub(crate) struct Backend {
    part: Part,
    access: Access,
    collector: Arc<Collector>,
}

impl Routes for Api {
    fn claims(&self, head: &request::Parts) -> bool {
        let mut segments = head.uri.path().trim_matches('/').split('/');
        matches!((segments.next(), segments.next()), (Some("openapi"), _) | (Some("apis"), None | Some(GROUP)))
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let (head, _) = request.into_parts();
        Box::pin(async move { self.answer(&head).await.unwrap_or_else(|(code, message)| status(code, &message)) })
    }
}

impl Api {
    async fn answer(&self, head: &request::Parts) -> Result<Response<Body>, Refusal> {
        if head.method != Method::GET {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "metrics can only be read".into()));
        }
        // These hold no secret, and are asked for before kube-apiserver can review anybody's access.
        if let Some((content_type, document)) = discovery::document(head.uri.path()) {
            return Ok(unless_known(head, content_type, document.to_string()));
        }
        let query = Query::parse(&head.uri, &head.headers)?;
        let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, why.to_owned());
        let backend = self.0.as_ref().ok_or_else(|| unavailable("this server has --disable metrics-server"))?;
        let answer = tokio::time::timeout(TIMEOUT, backend.answer(head, &query)).await;
        // Clients that prefer protobuf take JSON too.
        Ok(respond(JSON, answer.map_err(|_| unavailable("kube-apiserver does not answer"))??))
    }
}

impl Backend {
    pub(crate) fn new(part: Part, collector: Arc<Collector>) -> Self {
        Self { access: Access::new(part.client.clone()), part, collector }
    }

    async fn answer(&self, head: &request::Parts, query: &Query) -> Result<String, Refusal> {
        self.part.granted().await;
        self.access.check(&head.headers, query).await?;
        let objects = objects::list(&self.part.client, query).await?;
        let nodes = objects.iter().map(|object| object.node(query.resource)).collect();
        let figures = match query.resource {
            Resource::Nodes => self.collector.node_figures(nodes).await,
            Resource::Pods => self.collector.figures(nodes).await,
        };
        let items = objects.iter().filter_map(|object| {
            // Only the node that a pod is bound to is asked about it.
            let (figures, metadata) = (figures.get(object.node(query.resource))?, &object.metadata);
            let parts = match query.resource {
                Resource::Nodes => vec![("", figures.node()?)],
                Resource::Pods => figures.pod(&metadata.namespace, &metadata.name, object.containers())?,
            };
            Some(Item { metadata, parts })
        });
        let items: Vec<_> = items.collect();
        if let Some(name) = query.name.as_ref().filter(|_| items.is_empty()) {
            let resource = query.resource.plural();
            return Err((
                StatusCode::NOT_FOUND,
                format!("{resource}.{GROUP} {name:?} not found, or without figures yet"),
            ));
        }
        Ok(render::answer(query, &items, jiff::Timestamp::now().as_millisecond()))
    }
}

fn respond(content_type: &'static str, text: String) -> Response<Body> {
    let mut response = Response::new(body::full(text));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// kube-apiserver asks every minute, and would merge its whole OpenAPI document anew for each answer.
fn unless_known(head: &request::Parts, content_type: &'static str, text: String) -> Response<Body> {
    let tag = HeaderValue::try_from(format!("\"{}\"", coracle_pki::sha256_hex(text.as_bytes()))).ok();
    let mut response = respond(content_type, text);
    if head.headers.get(IF_NONE_MATCH) == tag.as_ref() {
        (*response.status_mut(), *response.body_mut()) = (StatusCode::NOT_MODIFIED, body::empty());
    }
    response.headers_mut().extend(tag.map(|tag| (ETAG, tag)));
    response
}
