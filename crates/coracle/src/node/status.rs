//! The socket on which a node says how it is: it writes one JSON object and hangs up.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coracle_config::Layout;
use coracle_supervise::{ChildState, Report, Supervisor, Tier};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use super::{Node, locate};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub role: String,
    /// Started, with every process running and nothing awaited.
    pub ready: bool,
    pub version: String,
    pub kubernetes_version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub data_dir: PathBuf,
    pub kubeconfig: Option<PathBuf>,
    #[serde(flatten)]
    pub report: Report,
    /// Each of `facts` in words.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub summaries: BTreeMap<String, String>,
    /// An object for each topic, such as the datastore. Last, since it takes every field that is left.
    #[serde(flatten)]
    pub facts: BTreeMap<String, serde_json::Value>,
}

pub(super) struct Reporter {
    started: Arc<AtomicBool>,
    kubernetes: Arc<OnceLock<String>>,
}

impl Reporter {
    pub(super) fn start(node: &Node, supervisor: &Supervisor) -> Result<Self> {
        let listener =
            UnixListener::from_std(coracle_host::socket::bind_private(&locate::status_socket(node.layout))?)?;
        let mut status = Status {
            role: node.role.to_owned(),
            ready: false,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            kubernetes_version: "not chosen yet".to_owned(),
            pid: std::process::id(),
            uptime_seconds: 0,
            data_dir: node.layout.root().to_owned(),
            kubeconfig: node.kubeconfig.clone(),
            report: Report::default(),
            summaries: BTreeMap::new(),
            facts: BTreeMap::new(),
        };
        let (started, began, board) = (Arc::new(AtomicBool::new(false)), Instant::now(), supervisor.board().clone());
        let kubernetes = Arc::new(OnceLock::new());
        let reporter = Self { started: Arc::clone(&started), kubernetes: Arc::clone(&kubernetes) };
        supervisor.background(Tier::Storage, async move {
            loop {
                let Ok((mut stream, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                (status.report, status.uptime_seconds) = (board.report(), began.elapsed().as_secs());
                if let Some(version) = kubernetes.get() {
                    status.kubernetes_version.clone_from(version);
                }
                let facts = board.facts().into_iter();
                (status.summaries, status.facts) =
                    facts.map(|(topic, fact)| ((topic.clone(), fact.line), (topic, fact.fields))).unzip();
                let running = status.report.processes.iter().all(|process| process.state == ChildState::Running);
                status.ready = started.load(Ordering::Relaxed) && running && status.report.waiting.is_empty();
                let json = serde_json::to_vec(&status).unwrap_or_default();
                tokio::spawn(async move { tokio::time::timeout(TIMEOUT, stream.write_all(&json)).await });
            }
        });
        Ok(reporter)
    }

    pub(super) fn started(&self) {
        self.started.store(true, Ordering::Relaxed);
    }

    pub(super) fn runs(&self, kubernetes: String) {
        self.kubernetes.get_or_init(|| kubernetes);
    }
}

pub fn ask(layout: &Layout) -> Result<Status> {
    let dir = layout.root().display();
    let mut stream = match coracle_host::socket::connect(&locate::status_socket(layout)) {
        Ok(stream) => stream,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!("only root may look into {dir}; use sudo"),
        Err(_) => bail!(
            "Coracle is not running with the data directory {dir}; start it with `coracle server`, or give --data-dir"
        ),
    };
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut json = Vec::new();
    stream.read_to_end(&mut json).context("Coracle runs but does not answer; the machine may be overloaded")?;
    serde_json::from_slice(&json)
        .context("the running Coracle's answer is not understood; use its version of this command")
}
