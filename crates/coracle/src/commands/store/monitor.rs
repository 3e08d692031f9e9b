//! `/metrics` and `/health`, which answer also while the store waits for its database.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use coracle_store::Metrics;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

/// More wait their turn, so that this port cannot use up the store's descriptors.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Monitor {
    registry: Registry,
    trouble: Mutex<watch::Receiver<Option<String>>>,
}

impl Monitor {
    pub fn new(metrics: &Metrics) -> Arc<Self> {
        let mut registry = Registry::with_prefix("coracle");
        metrics.register(&mut registry);
        Arc::new(Self { registry, trouble: Mutex::new(watch::channel(Some("opening the database".into())).1) })
    }

    pub fn waiting(&self, reason: &str) {
        self.follow(watch::channel(Some(reason.into())).1);
    }

    pub fn follow(&self, trouble: watch::Receiver<Option<String>>) {
        *self.trouble.lock() = trouble;
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let monitor = self.clone();
            let service = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(monitor.answer(&request))));
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _place = place;
                let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
            });
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        let (status, kind, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => {
                let mut text = String::new();
                match prometheus_client::encoding::text::encode(&mut text, &self.registry) {
                    Ok(()) => (StatusCode::OK, OPEN_METRICS, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, "text/plain", error.to_string()),
                }
            }
            // In etcd's shape, for the probes that were written for it.
            (&Method::GET | &Method::HEAD, "/health") => {
                let trouble = self.trouble.lock().borrow().clone();
                let status = if trouble.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
                let (health, reason) = (trouble.is_none().to_string(), trouble.unwrap_or_default());
                (status, "application/json", serde_json::json!({ "health": health, "reason": reason }).to_string())
            }
            _ => (StatusCode::NOT_FOUND, "text/plain", "there are GET /metrics and GET /health\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }
}
