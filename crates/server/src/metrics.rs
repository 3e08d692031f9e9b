//! Coracle's own metrics, for whoever may read kube-apiserver's.

use std::sync::Arc;

use coracle_config::ServerSettings;
use coracle_gateway::{Body, Caller, OwnApi, Routes, body, status};
use coracle_hub::{Reviews, User};
use coracle_supervise::Supervisor;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio_util::sync::CancellationToken;

const OURS: &str = "/v1-coracle/metrics";
const USUAL: &str = "/metrics";
const TEXT: HeaderValue = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

type Refusal = (StatusCode, String);

pub(crate) struct MetricsRoutes {
    supervisor: Supervisor,
    reviews: Reviews,
    /// `--supervisor-metrics`.
    claims_usual: bool,
    /// kube-apiserver answers `/metrics` on the same port.
    follows_api: bool,
}

impl Routes for MetricsRoutes {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path() == OURS || (self.claims_usual && head.uri.path() == USUAL && head.method == Method::GET)
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let (head, _) = request.into_parts();
        Box::pin(async { self.answer(head).await.unwrap_or_else(|(code, message)| status(code, &message)) })
    }
}

impl MetricsRoutes {
    pub(crate) fn new(settings: &ServerSettings, api: kube::Client, supervisor: &Supervisor) -> Self {
        let listen = &settings.listen;
        Self {
            supervisor: supervisor.clone(),
            reviews: Reviews::new(api),
            claims_usual: listen.supervisor_metrics,
            follows_api: listen.supervisor_port == listen.https_port && !settings.disabled.apiserver,
        }
    }

    async fn answer(&self, head: request::Parts) -> Result<Response<Body>, Refusal> {
        if head.method != Method::GET {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this route takes GET".to_owned()));
        }
        let own_api = head.extensions.get::<OwnApi>().cloned().ok_or_else(unauthorized)?;
        if self.follows_api && head.uri.path() == USUAL {
            return Ok(self.after_the_apis(head, &own_api).await);
        }
        self.authorize(&head, &own_api).await?;
        let mut response = Response::new(body::full(self.text()));
        response.headers_mut().insert(CONTENT_TYPE, TEXT);
        Ok(response)
    }

    /// kube-apiserver judges the caller, and ours follow only an answer of its own.
    async fn after_the_apis(&self, mut head: request::Parts, own_api: &OwnApi) -> Response<Body> {
        // Nothing can be appended to protobuf or to gzip.
        head.headers.insert(ACCEPT, TEXT);
        head.headers.remove(ACCEPT_ENCODING);
        let mut response = own_api.forward(head, body::empty(), CancellationToken::new()).await;
        if response.status() != StatusCode::OK {
            return response;
        }
        response.headers_mut().remove(CONTENT_LENGTH);
        let ours = stream::iter([Ok(Frame::data(self.text().into()))]);
        response.map(|theirs| Body::new(StreamBody::new(BodyStream::new(theirs).chain(ours))))
    }

    async fn authorize(&self, head: &request::Parts, own_api: &OwnApi) -> Result<(), Refusal> {
        let cannot_review = |cause: String| {
            let way = "only a certificate of system:masters works without it";
            (StatusCode::SERVICE_UNAVAILABLE, format!("cannot ask kube-apiserver about the caller ({cause}); {way}"))
        };
        let user = match head.extensions.get::<Caller>().and_then(|caller| caller.identity.as_deref()) {
            // kube-apiserver asks no authorizer about these either.
            Some(identity) if identity.groups.iter().any(|group| group == "system:masters") => return Ok(()),
            Some(identity) => Arc::new(User::certified(identity)),
            None => {
                let token = coracle_hub::bearer_token(&head.headers).ok_or_else(unauthorized)?;
                self.reviews.owner(&token).await.map_err(cannot_review)?.ok_or_else(unauthorized)?
            }
        };
        own_api.vouch();
        if self.reviews.may_get(&user, USUAL).await.map_err(cannot_review)? {
            return Ok(());
        }
        let fix = "a ClusterRole must grant `get` on the non-resource URL /metrics";
        Err((StatusCode::FORBIDDEN, format!("user {:?} may not read metrics; {fix}", user.name)))
    }

    fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode_registry(&mut text, &self.supervisor.metrics().lock());
        in_prometheus_format(&text)
    }
}

fn unauthorized() -> Refusal {
    (StatusCode::UNAUTHORIZED, "Unauthorized".to_owned())
}

/// From OpenMetrics, which has more types, and describes a counter by its name without `_total`.
fn in_prometheus_format(open_metrics: &str) -> String {
    let (mut text, mut help) = (String::with_capacity(open_metrics.len()), "");
    for line in open_metrics.lines() {
        let mut words = line.splitn(4, ' ');
        match [words.next(), words.next(), words.next(), words.next()] {
            [Some("#"), Some("HELP"), _, said] => help = said.unwrap_or_default(),
            [Some("#"), Some("TYPE"), Some(name), Some(kind)] => {
                let (suffix, kind) = match kind {
                    "counter" => ("_total", kind),
                    "info" => ("_info", "gauge"),
                    "gauge" | "histogram" => ("", kind),
                    _ => ("", "untyped"),
                };
                text += &format!("# HELP {name}{suffix} {}\n# TYPE {name}{suffix} {kind}\n", std::mem::take(&mut help));
            }
            [Some("#"), ..] => {}
            _ => text.extend([line, "\n"]),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::counter::Counter;
    use prometheus_client::metrics::gauge::Gauge;
    use prometheus_client::registry::{Registry, Unit};

    #[test]
    fn each_sample_is_described_under_its_own_name() {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register("writes", "Writes so far", Counter::<u64>::default());
        registry.register_with_unit("size", "The size", Unit::Bytes, Gauge::<i64>::default());
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        assert_eq!(
            super::in_prometheus_format(&text),
            "# HELP writes_total Writes so far.\n# TYPE writes_total counter\nwrites_total 0\n\
             # HELP size_bytes The size.\n# TYPE size_bytes gauge\nsize_bytes 0\n"
        );
    }
}
