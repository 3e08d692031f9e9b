//! Reads the nodes that a request is about, unless that has just been done. While nobody asks it holds nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Subject, Trouble, Troubles};
use coracle_watch::{Node, View};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::figures::Figures;
use crate::kubelet::Connect;

/// A node is read no more often than this.
const FRESH: Duration = Duration::from_secs(5);
/// Unless it has given no figure.
const RETRY: Duration = Duration::from_secs(1);
/// Figures that were read longer ago are not shown.
const SHOWN: Duration = Duration::from_secs(30);
const FORGOTTEN: Duration = Duration::from_secs(90);
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for a node whose last figures would do.
const WARM_WAIT: Duration = Duration::from_millis(300);
/// How long it waits for any other to show that it lives, and then for its figures.
const CONNECT_WAIT: Duration = Duration::from_secs(1);
const COLD_WAIT: Duration = Duration::from_secs(4);
/// A kubelet that has just started takes its second sample within this time.
const FIRST_RATE_WAIT: Duration = Duration::from_secs(20);
/// Bounds the memory that answers take. A dead node never holds a place.
const AT_ONCE: usize = 16;
/// A node that has just joined may fail this often.
const QUIET_FAILURES: u32 = 2;
const KUBELET_PORT: u16 = 10250;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Dialling,
    Reading,
    Done,
}

/// The phases that a request waits for, and until when.
type Patience = [(Phase, Instant); 2];

struct Entry {
    /// Of the latest attempt.
    began: Instant,
    phase: watch::Receiver<Phase>,
    failures: u32,
    read: Option<(Instant, Arc<Figures>)>,
}

impl Entry {
    fn shown(&self) -> Option<&Arc<Figures>> {
        self.read.as_ref().filter(|(at, _)| at.elapsed() < SHOWN).map(|(_, figures)| figures)
    }

    fn is_warm(&self) -> bool {
        self.shown().is_some_and(|figures| figures.node().is_some())
    }

    fn is_due(&self) -> bool {
        *self.phase.borrow() == Phase::Done && self.began.elapsed() >= if self.is_warm() { FRESH } else { RETRY }
    }

    fn patience(&self, is_ready: bool) -> Patience {
        let (connect, all) = match self.failures {
            1.. => (Duration::ZERO, Duration::ZERO),
            0 if self.is_warm() => (WARM_WAIT, WARM_WAIT),
            0 => (if is_ready { CONNECT_WAIT } else { WARM_WAIT }, COLD_WAIT),
        };
        [(Phase::Reading, self.began + connect), (Phase::Done, self.began + all)]
    }
}

pub(crate) struct Collector {
    kubelets: Arc<dyn Connect>,
    nodes: View<Node>,
    entries: Mutex<HashMap<String, Entry>>,
    places: Semaphore,
    troubles: Option<Troubles>,
    attempts: Counter,
    failures: Counter,
}

impl Collector {
    pub(crate) fn new(kubelets: Arc<dyn Connect>, nodes: View<Node>, troubles: Option<Troubles>) -> Arc<Self> {
        let (entries, attempts, failures) = Default::default();
        Arc::new(Self { kubelets, nodes, entries, places: Semaphore::new(AT_ONCE), troubles, attempts, failures })
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("metrics_api");
        registry.register("scrapes", "Times that the metrics API has read a kubelet", self.attempts.clone());
        registry.register("scrape_failures", "Times that it could not", self.failures.clone());
    }

    /// Leaves out the nodes that have none.
    pub(crate) async fn figures(self: &Arc<Self>, names: BTreeSet<&str>) -> BTreeMap<String, Arc<Figures>> {
        let waits: Vec<_> = names.iter().filter_map(|name| self.refresh(name)).collect();
        for (mut phase, patience) in waits {
            for (wanted, deadline) in patience {
                if timeout_at(deadline, phase.wait_for(|phase| *phase >= wanted)).await.is_err() {
                    break;
                }
            }
        }
        let entries = self.entries.lock();
        names.into_iter().filter_map(|name| Some((name.to_owned(), entries.get(name)?.shown()?.clone()))).collect()
    }

    /// The same, but rather than come back with no node's own figure, it waits for a kubelet that has just started.
    pub(crate) async fn node_figures(self: &Arc<Self>, names: BTreeSet<&str>) -> BTreeMap<String, Arc<Figures>> {
        let deadline = Instant::now() + FIRST_RATE_WAIT;
        loop {
            let found = self.figures(names.clone()).await;
            if found.is_empty() || found.values().any(|figures| figures.node().is_some()) || Instant::now() >= deadline
            {
                return found;
            }
            sleep(RETRY).await;
        }
    }

    fn refresh(self: &Arc<Self>, name: &str) -> Option<(watch::Receiver<Phase>, Patience)> {
        let node = self.nodes.read(|nodes| nodes.get(name).cloned())??;
        let (mut entries, is_ready) = (self.entries.lock(), node.not_ready.is_none());
        if entries.get(name).is_none_or(Entry::is_due) {
            let ((progress, phase), began) = (watch::channel(Phase::Dialling), Instant::now());
            let (failures, read) = entries.remove(name).map_or((0, None), |old| (old.failures, old.read));
            entries.insert(name.to_owned(), Entry { began, phase, failures, read });
            tokio::spawn(self.clone().attempt(name.to_owned(), node, began, progress));
        }
        entries.get(name).map(|entry| (entry.phase.clone(), entry.patience(is_ready)))
    }

    async fn attempt(self: Arc<Self>, name: String, node: Node, began: Instant, progress: watch::Sender<Phase>) {
        self.attempts.inc();
        let late = |_| Err(format!("it takes longer than {} s", TIMEOUT.as_secs()));
        let outcome = timeout(TIMEOUT, Box::pin(self.read(&name, &node, &progress))).await.unwrap_or_else(late);
        let mut lasting = None;
        if let Some(entry) = self.entries.lock().get_mut(&name) {
            match outcome {
                Ok(figures) => (entry.failures, entry.read) = (0, Some((Instant::now(), Arc::new(figures)))),
                Err(cause) => {
                    tracing::debug!("cannot read the kubelet of {name}: {cause}");
                    self.failures.inc();
                    entry.failures = entry.failures.saturating_add(1);
                    // Of a node that is not ready, Kubernetes tells.
                    lasting = (entry.failures > QUIET_FAILURES && node.not_ready.is_none()).then_some(cause);
                }
            }
        }
        self.report(&name, &node.uid, lasting);
        progress.send_replace(Phase::Done);

        sleep(FORGOTTEN).await;
        let mut entries = self.entries.lock();
        if entries.get(&name).is_some_and(|entry| entry.began == began) {
            entries.remove(&name);
            self.report(&name, &node.uid, None);
        }
    }

    async fn read(&self, name: &str, node: &Node, progress: &watch::Sender<Phase>) -> Result<Figures, String> {
        let address = node.internal_addresses.iter().chain(&node.external_addresses).next();
        let address = SocketAddr::new(*address.ok_or("it has no address")?, node.kubelet_port.unwrap_or(KUBELET_PORT));
        let mut kubelet = self.kubelets.connect(name, address).await?;
        progress.send_replace(Phase::Reading);
        let _place = self.places.acquire().await;
        let samples = kubelet.samples().await?;
        let earlier = self.entries.lock().get(name).and_then(|entry| entry.read.clone());
        let mut figures = earlier.map(|(_, figures)| figures).unwrap_or_default().next(samples);
        let lacking = figures.lacking();
        if !lacking.is_empty() {
            // Without it, figures only come later.
            match kubelet.rates(&lacking).await {
                Ok(rates) => figures.fill(rates),
                Err(cause) => tracing::debug!("cannot read the summary of {name}: {cause}"),
            }
        }
        Ok(figures)
    }

    fn report(&self, node: &str, uid: &str, cause: Option<String>) {
        let Some(troubles) = &self.troubles else { return };
        let trouble = cause.map(|cause| Trouble {
            subject: Subject { api_version: "v1", kind: "Node", namespace: None, name: node.into(), uid: uid.into() },
            reason: "MetricsUnavailable",
            message: format!("cannot read its kubelet, so it and its pods have no metrics: {cause}"),
        });
        troubles.set(node, trouble.into_iter().collect());
    }
}

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;
    use crate::kubelet::Kubelet;

    /// Each node behaves as its name says.
    struct Cast(Instant);

    impl Connect for Cast {
        fn connect<'a>(&'a self, node: &'a str, _: SocketAddr) -> BoxFuture<'a, Result<Kubelet, String>> {
            let mut samples = "node_cpu_usage_seconds_total 5 1000\nnode_memory_working_set_bytes 4096\n".to_owned();
            match node {
                "dead" => return Box::pin(std::future::pending()),
                "endless" => samples += &"#".repeat(4 << 20),
                _ => {}
            }
            let rate = if node == "new" && self.0.elapsed() < Duration::from_secs(6) { 0 } else { 7 };
            let summary = serde_json::json!({"node": {"cpu": {"usageNanoCores": rate}}}).to_string();
            let ((near, far), is_mute) = (tokio::io::duplex(1 << 20), node == "mute");
            tokio::spawn(async move {
                let (mut far, mut head) = (BufReader::new(far), String::new());
                while far.read_line(&mut head).await.is_ok_and(|length| length > 0) {
                    if head.ends_with("\r\n\r\n") && !is_mute {
                        let is_summary = std::mem::take(&mut head).starts_with("GET /stats/summary");
                        let body = if is_summary { &summary } else { &samples };
                        let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                        let _ = far.write_all(answer.as_bytes()).await;
                    }
                }
            });
            Box::pin(Kubelet::over(Box::new(near)))
        }
    }

    fn collector() -> Arc<Collector> {
        let (feed, nodes) = View::manual();
        let node = Node { internal_addresses: vec![[192, 0, 2, 1].into()], ..Default::default() };
        feed.replace(["good", "new", "dead", "mute", "endless"].map(|name| (name.to_owned(), node.clone())).into());
        Collector::new(Arc::new(Cast(Instant::now())), nodes, None)
    }

    /// The nodes that had figures, and how long that took on the paused clock.
    async fn ask(collector: &Arc<Collector>, names: &[&str]) -> (Vec<String>, Duration) {
        let began = Instant::now();
        (collector.figures(names.iter().copied().collect()).await.into_keys().collect(), began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_request_gets_figures_and_nothing_is_read_or_kept_without_one() {
        let collector = collector();
        for _ in 0..3 {
            let figures = collector.figures(["good", "unknown"].into()).await;
            assert_eq!(figures["good"].node().map(|figure| (figure.nanocores, figure.memory)), Some((7, 4096)));
        }
        sleep(FORGOTTEN * 2).await;
        assert_eq!((collector.attempts.get(), collector.entries.lock().len()), (1, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_kubelet_is_waited_for_only_if_there_is_nothing_else_to_show() {
        let collector = collector();
        assert_eq!(collector.node_figures(["good", "new"].into()).await["new"].node(), None);
        assert!(collector.node_figures(["new"].into()).await["new"].node().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_fails_is_waited_for_once_and_briefly() {
        for (node, first_wait) in [("dead", CONNECT_WAIT), ("mute", COLD_WAIT), ("endless", Duration::ZERO)] {
            let collector = collector();
            assert_eq!(ask(&collector, &[node, "good"]).await, (vec!["good".into()], first_wait), "{node}");
            for _ in 0..5 {
                assert_eq!(ask(&collector, &[node, "good"]).await, (vec!["good".into()], Duration::ZERO), "{node}");
                sleep(TIMEOUT).await;
            }
            assert!(collector.failures.get() > 1);
        }
    }
}
