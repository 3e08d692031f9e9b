//! The store's figures, for Prometheus.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::state::Shared;

/// Outlives any one opening of the store, so that counters never start over.
#[derive(Clone, Debug, Default)]
pub struct Metrics(Arc<Figures>);

#[derive(Debug)]
struct Figures {
    open: Mutex<Weak<Shared>>,
    read_seconds: Histogram,
    write_seconds: Histogram,
    commit_seconds: Histogram,
    commit_requests: Histogram,
    failures: Counter,
    reloads: Counter,
}

impl Default for Figures {
    fn default() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.000_125, 2.0, 17));
        Self {
            open: Mutex::default(),
            read_seconds: seconds(),
            write_seconds: seconds(),
            commit_seconds: seconds(),
            commit_requests: Histogram::new(exponential_buckets(1.0, 2.0, 10)),
            failures: Counter::default(),
            reloads: Counter::default(),
        }
    }
}

impl Metrics {
    /// Adds every figure under the prefix `store`.
    pub fn register(&self, registry: &mut Registry) {
        let (registry, figures) = (registry.sub_registry_with_prefix("store"), &self.0);
        for (name, help, histogram) in [
            ("read_duration_seconds", "Time to answer a read", &figures.read_seconds),
            ("write_duration_seconds", "Time to answer a write, waiting included", &figures.write_seconds),
            ("commit_duration_seconds", "Time to store and sync one group of writes", &figures.commit_seconds),
            ("commit_requests", "Writes that shared one commit", &figures.commit_requests),
        ] {
            registry.register(name, help, histogram.clone());
        }
        registry.register("failures", "Calls to the database that failed", figures.failures.clone());
        registry.register("reloads", "Times that a shared database was loaded anew", figures.reloads.clone());
        registry.register_collector(Box::new(self.clone()));
    }

    pub(crate) fn follow(&self, shared: &Arc<Shared>) {
        *self.0.open.lock() = Arc::downgrade(shared);
    }

    pub(crate) fn read(&self, took: Duration) {
        self.0.read_seconds.observe(took.as_secs_f64());
    }

    pub(crate) fn wrote(&self, took: Duration) {
        self.0.write_seconds.observe(took.as_secs_f64());
    }

    pub(crate) fn committed(&self, requests: usize, took: Duration) {
        self.0.commit_seconds.observe(took.as_secs_f64());
        self.0.commit_requests.observe(requests as f64);
    }

    pub(crate) fn failed(&self) {
        self.0.failures.inc();
    }

    pub(crate) fn reloaded(&self) {
        self.0.reloads.inc();
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut gauge = |name: &str, help: &str, value: i64| {
            let gauge = ConstGauge::new(value);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)
        };
        let shared = self.0.open.lock().upgrade();
        let is_well = shared.as_ref().is_some_and(|shared| shared.trouble.borrow().is_none());
        gauge("writable", "1 while the store is open and can write.", is_well.into())?;
        let Some(shared) = shared else { return Ok(()) };
        let (stats, watches) = (shared.stats(), shared.hub.lock().watches());
        let leases = shared.leases.lock().count();
        gauge("revision", "The newest revision.", stats.revision)?;
        gauge("compacted_revision", "The revision of the last compaction.", stats.compacted)?;
        gauge("uncompacted_revisions", "Revisions since the last compaction.", stats.uncompacted as i64)?;
        gauge("unswept_rows", "Rows that are compacted and not yet removed.", stats.unswept as i64)?;
        gauge("size_bytes", "What the database takes on disk.", stats.size_bytes as i64)?;
        gauge("keys", "Live keys.", stats.keys as i64)?;
        gauge("leases", "Live leases.", leases as i64)?;
        gauge("watches", "Open watches.", watches as i64)
    }
}
