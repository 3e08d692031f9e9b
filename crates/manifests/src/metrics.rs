//! This server's figures.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Clone, Default)]
pub(crate) struct Metrics {
    pub files: Gauge,
    pub failing: Gauge,
    pub applied: Counter,
    pub pruned: Counter,
}

impl Metrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        let (metrics, registry) = (Self::default(), registry.sub_registry_with_prefix("manifests"));
        registry.register("files", "Manifests in this server's directory", metrics.files.clone());
        registry.register("failing_files", "Manifests with a standing trouble", metrics.failing.clone());
        registry.register("applied_objects", "Objects applied", metrics.applied.clone());
        registry.register("pruned_objects", "Objects deleted", metrics.pruned.clone());
        metrics
    }
}
