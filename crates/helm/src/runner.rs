//! Gives a job its surroundings: helm itself, a turn, the network's settings, and access to the cluster.

use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::*;
use coracle_components::{Program, Quiet, Request};
use coracle_supervise::{Backoff, Supervisor};
use prometheus_client::metrics::counter::Counter;
use serde_json::json;
use tokio::sync::Semaphore;
use url::Url;

use crate::api::Api;
use crate::jail::{self, Fault, Job, WORK};
use crate::redact::Redactor;
use crate::{Options, access};

/// How many helms may be starting, which is when they use the processor.
const STARTING: usize = 4;
/// One that takes longer is waiting for something, and gives its turn to the next.
const TURN: Duration = Duration::from_secs(10);
const RUNNING: usize = 24;
const PROXIES: [&str; 6] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

pub(crate) struct Runner {
    pub options: Options,
    api: Api,
    supervisor: Supervisor,
    starting: Semaphore,
    running: Semaphore,
    runs: Counter,
    failures: Counter,
}

impl Runner {
    pub fn new(options: Options, api: Api, supervisor: Supervisor) -> Self {
        let (runs, failures) = (Counter::default(), Counter::default());
        let mut metrics = supervisor.metrics().lock();
        metrics.register("helm_runs", "Fetches, installs, upgrades and uninstalls of charts", runs.clone());
        metrics.register("helm_run_failures", "Those of them that failed", failures.clone());
        drop(metrics);
        let (starting, running) = (Semaphore::new(STARTING), Semaphore::new(RUNNING));
        Self { options, api, supervisor, starting, running, runs, failures }
    }

    /// Fetches helm if this machine does not have it yet.
    pub async fn program(&self) -> Result<PathBuf, String> {
        let request = Request { programs: vec![Program::Helm], ..self.options.components.clone() };
        let found = coracle_components::resolve(&request, &Quiet).await;
        found.map(|found| found.path(Program::Helm)).map_err(|error| format!("this server has no helm: {error}"))
    }

    /// Runs a job that reaches `source`. With `roots`, it trusts those in place of the machine's.
    pub async fn fetch(&self, helm: PathBuf, mut job: Job, source: &Url, roots: Vec<u8>) -> Result<Vec<u8>, Fault> {
        self.surround(&mut job, source.host_str().unwrap_or_default(), roots).await;
        self.in_turn(jail::run(helm, job)).await
    }

    /// Runs a job with the rights of cluster-admin. `None` if `interruption` came first.
    pub async fn change(
        &self,
        helm: PathBuf,
        mut job: Job,
        release: &str,
        interruption: impl Future<Output = ()>,
    ) -> Option<Result<(), Fault>> {
        self.surround(&mut job, "", Vec::new()).await;
        let run = access::run_name(release);
        let work = self.in_turn(async {
            let token = access::grant(&self.api, &run, job.limit).await;
            let token = token.map_err(|error| Fault::Setup(format!("cannot give helm its rights: {error}")))?;
            let kubeconfig = job.add("kubeconfig", self.kubeconfig(&token));
            job.env.push(("KUBECONFIG".into(), kubeconfig));
            jail::run(helm, job).await.map(drop).map_err(|fault| match fault {
                Fault::Failed(output) => Fault::Failed(output.replace(&token, "***")),
                other => other,
            })
        });
        let outcome = tokio::select! {
            biased;
            () = interruption => None,
            outcome = work => Some(outcome),
        };
        let mut backoff = Backoff::REMOTE;
        while let Err(error) = access::revoke(&self.api, &run).await {
            self.supervisor.board().warn(&run, format!("helm: cannot remove the ServiceAccount {run}: {error}"));
            backoff.sleep().await;
        }
        self.supervisor.board().clear(&run);
        outcome
    }

    async fn in_turn<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let (_place, turn) = (self.running.acquire().await, self.starting.acquire().await);
        let mut work = std::pin::pin!(work);
        let early = tokio::time::timeout(TURN, &mut work).await;
        drop(turn);
        let outcome = match early {
            Ok(outcome) => outcome,
            Err(_) => work.await,
        };
        self.runs.inc();
        self.failures.inc_by(outcome.is_err().into());
        outcome
    }

    fn kubeconfig(&self, token: &str) -> String {
        let server = format!("https://{}", self.options.api);
        let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(&self.options.ca)});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "own",
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        });
        kubeconfig.to_string()
    }

    async fn surround(&self, job: &mut Job, host: &str, mut roots: Vec<u8>) {
        let Options { domain, dns, direct, ca, .. } = &self.options;
        let folders = [("HOME", ""), ("TMPDIR", ""), ("HELM_CONFIG_HOME", "/config"), ("HELM_CACHE_HOME", "/cache")];
        job.env.extend(folders.map(|(name, folder)| (name.to_owned(), format!("{WORK}{folder}"))));
        job.env.extend(PROXIES.iter().filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?))));
        let bypass = coracle_host::proxy::bypass(domain, direct);
        job.env.extend(bypass.into_iter().map(|(name, value)| (name, value.to_string_lossy().into_owned())));

        if roots.is_empty() {
            roots = tokio::task::spawn_blocking(machine_roots).await.unwrap_or_default();
            roots.extend(ca);
        }
        let mut resolver = tokio::fs::read("/etc/resolv.conf").await.unwrap_or_default();
        // A pod of k3s would find a repository that runs in the cluster.
        if host.ends_with(".svc") || host.trim_end_matches('.').ends_with(&format!(".svc.{domain}")) {
            let servers: String = dns.iter().map(|address| format!("nameserver {address}\n")).collect();
            resolver = format!("{servers}search {domain}\noptions ndots:3\n").into_bytes();
        }
        job.files.extend([
            ("/etc/ssl/certs/ca-certificates.crt".to_owned(), roots),
            ("/etc/resolv.conf".to_owned(), resolver),
            ("/etc/hosts".to_owned(), tokio::fs::read("/etc/hosts").await.unwrap_or_default()),
        ]);
    }
}

fn machine_roots() -> Vec<u8> {
    let roots = rustls_native_certs::load_native_certs().certs;
    roots.iter().flat_map(|root| pem::encode(&pem::Pem::new("CERTIFICATE", root.to_vec())).into_bytes()).collect()
}

/// Go's errors may quote a proxy's address.
pub(crate) fn hide_proxies(redactor: &mut Redactor) {
    PROXIES.iter().filter_map(|name| Url::parse(&std::env::var(name).ok()?).ok()).for_each(|url| redactor.url(&url));
}
