//! The router's Prometheus figures.

use std::sync::LazyLock;

use coracle_supervise::Supervisor;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use crate::feed::Counts;

#[derive(Default)]
struct Figures {
    answers: Family<[(&'static str, &'static str); 1], Counter>,
    retries: Counter,
    refused_connections: Counter,
}

/// Routers come and go with the Ingresses, but nothing leaves a registry.
static FIGURES: LazyLock<Figures> = LazyLock::new(Figures::default);

pub fn register(supervisor: &Supervisor) {
    let (mut registry, mut known) = (supervisor.metrics().lock(), String::new());
    let _ = prometheus_client::encoding::text::encode_registry(&mut known, &registry);
    if !known.contains("ingress_retries") {
        registry.register("ingress_requests", "Requests that this node answered", FIGURES.answers.clone());
        registry.register("ingress_retries", "Times that a request was tried again", FIGURES.retries.clone());
        let refused = FIGURES.refused_connections.clone();
        registry.register("ingress_refused_connections", "Connections past the limit", refused);
    }
}

pub fn add(counts: &Counts) {
    for (class, count) in ["1xx", "2xx", "3xx", "4xx", "5xx"].into_iter().zip(counts.answers) {
        FIGURES.answers.get_or_create(&[("code", class)]).inc_by(count);
    }
    FIGURES.retries.inc_by(counts.retries);
    FIGURES.refused_connections.inc_by(counts.refused_connections);
}
