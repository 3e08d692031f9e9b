//! Brings one chart's release in line with its object, and again whenever something that it depends on changes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Part, Trouble, Troubles};
use coracle_supervise::Backoff;
use coracle_watch::View;
use futures::FutureExt;
use futures::future::select_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::api::{Api, Mark, Watched};
use crate::chart::{self, Chart, State, UNMANAGED};
use crate::inputs;
use crate::jail::{Fault, Job};
use crate::redact::Redactor;
use crate::release::{self, Action, Plan};
use crate::runner::Runner;
use crate::source::Source;
use crate::spec::{self, Wanted};
use crate::values::{self, Data, Values};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
/// Shorter, since the deletion of its namespace does not wake a chart that is deleted already.
const REMOVAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// After this many failed uninstalls, a chart no longer holds up the deletion of its namespace.
const LAST_TRIES: u32 = 3;
/// Nor does it wait longer than this for a hook then.
const LAST_TIMEOUT: Duration = Duration::from_secs(60);

/// What all charts' workers have in common, while this server leads.
pub(crate) struct Shared {
    pub part: Part,
    pub api: Api,
    pub runner: Arc<Runner>,
    pub troubles: Troubles,
}

/// Why a pass ended before its goal.
enum Halt {
    /// Only a change to the objects helps.
    Refused(&'static str, String),
    /// Something else is missing or busy. It does not count towards `backOffLimit`.
    Waiting(&'static str, String),
    Failed(&'static str, String),
    /// The API did not answer, so nothing can be stored either.
    Api(String),
    /// The objects have changed, and the next pass is due.
    Overtaken,
    /// Nothing has changed since the last failure, whose pause is not over.
    Early,
}

impl From<String> for Halt {
    fn from(error: String) -> Self {
        Self::Api(error)
    }
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    namespace: String,
    name: String,
    /// Of its troubles. A chart that is made anew has another worker, for a moment beside this one.
    key: String,
    /// Also wakes for the chart's config. Closed when the chart is gone.
    mark: watch::Receiver<Mark>,
    secrets: BTreeMap<String, View<Mark>>,
    /// What the last pass was to reach. Another goal starts without a pause.
    goal: String,
    backoff: Backoff,
    due: Option<Instant>,
    failed_uninstalls: u32,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, key: &str, mark: watch::Receiver<Mark>) -> Self {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        let key = format!("{key} {}", mark.borrow().uid);
        Self {
            shared,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            key,
            mark,
            secrets: BTreeMap::new(),
            goal: String::new(),
            backoff: BACKOFF,
            due: None,
            failed_uninstalls: 0,
        }
    }

    pub async fn run(mut self) {
        while self.mark.has_changed().is_ok() {
            self.mark.mark_unchanged();
            match self.pass().await {
                Ok(()) => (self.due, self.backoff) = (None, BACKOFF),
                Err(Halt::Refused(..)) => self.due = None,
                Err(Halt::Overtaken) => {
                    (self.due, self.goal) = (Some(Instant::now() + Duration::from_secs(1)), "".into())
                }
                Err(Halt::Early) => {}
                Err(Halt::Api(error)) => {
                    tracing::warn!("HelmChart {}/{} is tried again: {error}", self.namespace, self.name);
                    self.due = Some(Instant::now() + self.backoff.next_delay().min(Duration::from_secs(30)));
                }
                Err(_) => self.due = Some(Instant::now() + self.backoff.next_delay()),
            }
            match self.due {
                Some(due) => tokio::select! { () = sleep_until(due) => {}, () = self.change() => {} },
                None => self.change().await,
            }
        }
        self.shared.troubles.set(&self.key, Vec::new());
    }

    /// Returns when the chart, its config or a followed Secret has changed since the pass began.
    async fn change(&mut self) {
        let mut changes = vec![self.mark.changed().map(drop).boxed()];
        changes.extend(self.secrets.values_mut().map(|view| view.next_changes(|_, _| ()).boxed()));
        select_all(changes).await;
    }

    async fn pass(&mut self) -> Result<(), Halt> {
        let shared = self.shared.clone();
        let (api, mut troubles) = (&shared.api, Vec::new());
        let Some(mut chart) = Chart::get(api, &self.namespace, &self.name).await? else { return Ok(()) };
        let is_deleted = chart.metadata.deletion_timestamp.is_some();
        let outcome = if chart::is_foreign(&chart.metadata) {
            Ok(())
        } else if !chart::is_managed(&chart.metadata) {
            self.secrets.clear();
            chart.report(api, State::Open, "Unmanaged", &format!("it has the annotation {UNMANAGED}")).await?;
            Ok(chart.hold(api, false).await?)
        } else if is_deleted {
            self.remove(&mut chart).await
        } else {
            self.deploy(&mut chart, &mut troubles).await
        };
        match &outcome {
            Ok(()) => {}
            Err(Halt::Api(_) | Halt::Overtaken | Halt::Early) => return outcome,
            Err(Halt::Refused(reason, message) | Halt::Waiting(reason, message) | Halt::Failed(reason, message)) => {
                if matches!(outcome, Err(Halt::Failed(..))) && !is_deleted {
                    chart.status.failures = Some(chart.status.failures.unwrap_or(0) + 1);
                }
                troubles.push(Trouble { subject: chart.subject(), reason, message: message.clone() });
                chart.report(api, State::Failed, reason, message).await?;
            }
        }
        shared.troubles.set(&self.key, troubles);
        outcome
    }

    fn aim(&mut self, goal: String, backoff: Backoff) -> Result<(), Halt> {
        if goal != self.goal {
            (self.goal, self.backoff, self.due) = (goal, backoff, None);
        }
        if self.due.is_some_and(|due| Instant::now() < due) { Err(Halt::Early) } else { Ok(()) }
    }

    /// Watches only the named Secrets, and keeps none of their data.
    async fn follow_secrets(&mut self, wanted: &Wanted) {
        let names: Vec<&String> = wanted.secrets().filter(|one| !one.ignore_updates).map(|one| &one.name).collect();
        self.secrets.retain(|name, _| names.contains(&name));
        let (Shared { api, part, .. }, path) =
            (&*self.shared, format!("/api/v1/namespaces/{}/secrets", self.namespace));
        let slim =
            |secret: Watched| Mark { version: secret.metadata.resource_version.unwrap_or_default(), ..Mark::default() };
        for name in names {
            if !self.secrets.contains_key(name) {
                let mut view = api.watch(&part.supervisor, &path, Some(name), slim);
                view.next_changes(|_, _| ()).await;
                self.secrets.insert(name.clone(), view);
            }
        }
    }

    async fn deploy(&mut self, chart: &mut Chart, troubles: &mut Vec<Trouble>) -> Result<(), Halt> {
        let shared = self.shared.clone();
        let (api, invalid) = (&shared.api, |message| Halt::Refused("InvalidSpec", message));
        let config = chart.config(api).await?;
        let wanted = Wanted::new(&self.namespace, &self.name, &chart.spec, &config).map_err(invalid)?;
        values::check_keys(&wanted.chart.set).map_err(invalid)?;
        let source = Source::of(&wanted.chart, shared.runner.options.files).map_err(invalid)?;
        if !wanted.unknown.is_empty() {
            let message = format!("{} has no effect here; correct or remove it", wanted.unknown.join(", "));
            troubles.push(Trouble { subject: chart.subject(), reason: "UnknownField", message });
        }
        self.follow_secrets(&wanted).await;
        let secrets = inputs::values_secrets(api, &self.namespace, &wanted).await?;
        let values = Values::gather(&wanted, &secrets).map_err(|message| Halt::Refused("MissingValues", message))?;
        let digest = Some(values.digest.clone());

        if chart.status.digest != digest {
            if chart.status.failed_digest != digest {
                (chart.status.failed_digest, chart.status.failures) = (digest.clone(), None);
            }
            if chart.status.failures.is_some_and(|failures| failures > wanted.retries()) {
                let (reason, fix) = ("BackOffLimitExceeded", "change the chart or raise its backOffLimit");
                return Err(Halt::Refused(reason, standing(chart, reason, fix)));
            }
            self.aim(format!("{} {:?}", values.digest, wanted.policy()), BACKOFF)?;
            self.converge(chart, &wanted, source, &values, &secrets).await?;
            let history = release::history(api, &wanted.namespace, &wanted.release).await?;
            chart.status.revision = history.last().map(|last| last.number);
            chart.status.release_namespace = Some(wanted.namespace.clone());
            shared.part.event(chart.subject(), "Deployed", deployed(chart));
        }
        let status = &mut chart.status;
        (status.digest, status.failed_digest, status.failures, status.unfinished) = (digest, None, None, None);
        chart.hold(api, true).await?;
        Ok(chart.report(api, State::Deployed, "Deployed", &deployed(chart)).await?)
    }

    async fn converge(
        &mut self,
        chart: &mut Chart,
        wanted: &Wanted,
        source: Source,
        values: &Values,
        secrets: &BTreeMap<String, Data>,
    ) -> Result<(), Halt> {
        let shared = self.shared.clone();
        let (api, namespace) = (&shared.api, &wanted.namespace);
        if next_run(api, chart, wanted, values).await?.is_none() {
            return Ok(());
        }
        if !wanted.for_pod.is_empty() {
            let message = format!("{} has no effect: helm runs confined, with no pod", wanted.for_pod.join(", "));
            shared.part.event(chart.subject(), "NoJobPod", message);
        }
        // Nothing is touched until the chart is at hand.
        let (helm, archive) = tokio::select! {
            fetched = fetch(&shared, &chart.namespace, wanted, source) => fetched?,
            () = self.change() => return Err(Halt::Overtaken),
        };
        // The fetch may have taken minutes.
        let Some((forget, action)) = next_run(api, chart, wanted, values).await? else { return Ok(()) };
        if let Some(old) = chart.status.release_namespace.replace(namespace.clone()).filter(|old| old != namespace) {
            let message = format!("the release in {old} stays; remove it with `helm uninstall -n {old} {}`", self.name);
            shared.part.event(chart.subject(), "ReleaseLeft", message);
        }
        chart.hold(api, true).await?;
        (chart.status.digest, chart.status.unfinished) = (None, Some(true));
        let (doing, failure) = match action {
            Action::Install => ("Installing", "InstallFailed"),
            Action::Upgrade => ("Upgrading", "UpgradeFailed"),
            Action::Reinstall => ("Reinstalling", "InstallFailed"),
        };
        chart.report(api, State::Open, doing, "helm is at work").await?;
        if let Some(record) = forget {
            api.delete(&format!("/api/v1/namespaces/{namespace}/secrets/{record}")).await?;
            shared.part.event(chart.subject(), "Recovering", "the last revision was interrupted, and is made again");
        }
        let mut jobs = Vec::new();
        if action == Action::Reinstall {
            shared.part.event(chart.subject(), "Reinstalling", "the release has failed, and is uninstalled first");
            jobs.push(release::uninstall(namespace, &wanted.release, wanted.timeout, false));
        }
        jobs.push(release::deploy(wanted, values, archive, action == Action::Upgrade));
        for job in jobs {
            if let Err(fault) = self.run_helm(chart, helm.clone(), job).await? {
                chart.status.unfinished = matches!(fault, Fault::Ended(_)).then_some(true);
                let redactor = inputs::values_redactor(wanted, secrets);
                let Fault::Failed(output) = fault else { return Err(halt(failure, fault, &redactor)) };
                let hint = release::hint(&output, wanted);
                return Err(Halt::Failed(failure, redactor.tail(&values.name_origins(output)) + hint));
            }
        }
        Ok(())
    }

    /// Only the chart's deletion or release from management interrupts helm. Other changes wait for it.
    async fn run_helm(&self, chart: &Chart, helm: PathBuf, job: Job) -> Result<Result<(), Fault>, Halt> {
        let (mut mark, metadata) = (self.mark.clone(), &chart.metadata);
        let is_over = |mark: &Mark| {
            let is_same = metadata.uid.as_ref() == Some(&mark.uid);
            !is_same || !mark.is_managed || mark.is_deleted != metadata.deletion_timestamp.is_some()
        };
        let interruption = mark.wait_for(is_over).map(drop);
        self.shared.runner.change(helm, job, &self.name, interruption).await.ok_or(Halt::Overtaken)
    }

    async fn remove(&mut self, chart: &mut Chart) -> Result<(), Halt> {
        self.secrets.clear();
        if !chart.is_held() {
            return Ok(());
        }
        self.aim("removal".into(), REMOVAL_BACKOFF)?;
        let shared = self.shared.clone();
        let is_urgent = is_going(&shared.api, &self.namespace).await?;
        if let Err(halt) = self.uninstall(chart, is_urgent).await {
            let (Halt::Failed(_, cause) | Halt::Waiting(_, cause)) = halt else { return Err(halt) };
            self.failed_uninstalls += 1;
            if !is_urgent || self.failed_uninstalls < LAST_TRIES {
                let fix = format!("to delete the HelmChart and leave the release, annotate it with {UNMANAGED}=true");
                return Err(Halt::Failed("UninstallFailed", format!("{cause}; {fix}")));
            }
            tracing::warn!("{} goes with its namespace, but its release stays: {cause}", chart.subject());
        }
        Ok(chart.hold(&shared.api, false).await?)
    }

    async fn uninstall(&self, chart: &mut Chart, is_urgent: bool) -> Result<(), Halt> {
        let Shared { api, runner, part, .. } = &*self.shared;
        let given = |field: &str| chart.spec[field].as_str().unwrap_or_default();
        let target = chart.status.release_namespace.as_deref().unwrap_or(given("targetNamespace"));
        let Ok(namespace) = spec::target(&self.namespace, target) else { return Ok(()) };
        if release::history(api, &namespace, &self.name).await?.is_empty() {
            return Ok(());
        }
        if let Some(heir) = chart.heir(api, &namespace).await? {
            let message = format!("the release in {namespace} stays: the HelmChart {heir}/{} has it too", self.name);
            part.event(chart.subject(), "ReleaseLeft", message);
            return Ok(());
        }
        let timeout = spec::timeout(given("timeout")).unwrap_or(LAST_TIMEOUT);
        let timeout = if is_urgent { timeout.min(LAST_TIMEOUT) } else { timeout };
        // No hook can be made in a namespace that is going, and one that fails must not keep a namespace.
        let with_hooks = !(is_going(api, &namespace).await? || (is_urgent && self.failed_uninstalls > 0));
        let helm = runner.program().await.map_err(|message| Halt::Waiting("HelmMissing", message))?;
        chart.report(api, State::Open, "Uninstalling", "helm is at work").await?;
        let job = release::uninstall(&namespace, &self.name, timeout, with_hooks);
        if let Err(fault) = self.run_helm(chart, helm, job).await? {
            return Err(halt("UninstallFailed", fault, &self.last_redactor(chart).await?));
        }
        part.event(chart.subject(), "Uninstalled", format!("the release is gone from {namespace}"));
        Ok(())
    }

    /// For the values that the chart's objects still have.
    async fn last_redactor(&self, chart: &Chart) -> Result<Redactor, String> {
        let api = &self.shared.api;
        let config = chart.config(api).await?;
        let Ok(wanted) = Wanted::new(&self.namespace, &self.name, &chart.spec, &config) else {
            return Ok(Redactor::default());
        };
        Ok(inputs::values_redactor(&wanted, &inputs::values_secrets(api, &self.namespace, &wanted).await?))
    }
}

/// The record to forget and what to run, or `None` if the release is as wanted.
async fn next_run(
    api: &Api,
    chart: &Chart,
    wanted: &Wanted,
    values: &Values,
) -> Result<Option<(Option<String>, Action)>, Halt> {
    let history = release::history(api, &wanted.namespace, &wanted.release).await?;
    match release::plan(&history, &values.digest, wanted, chart.status.unfinished == Some(true)) {
        Plan::Done => Ok(None),
        Plan::Run { forget, action } => Ok(Some((forget, action))),
        Plan::Busy => {
            Err(Halt::Waiting("ReleaseBusy", "another helm is changing the release; it has until the timeout".into()))
        }
        // helm's records are not watched, so they are looked at again.
        Plan::Aborted => {
            let fix = "change the chart, or roll back or uninstall the release";
            Err(Halt::Waiting("Aborted", standing(chart, "Aborted", fix)))
        }
    }
}

/// helm, and the chart's archive.
async fn fetch(shared: &Shared, namespace: &str, wanted: &Wanted, source: Source) -> Result<(PathBuf, Vec<u8>), Halt> {
    let helm = shared.runner.program().await.map_err(|message| Halt::Waiting("HelmMissing", message))?;
    let url = match &source {
        Source::Inline(archive) => return Ok((helm, archive.clone())),
        Source::Repository { url, .. } | Source::Archive(url) | Source::Registry(url) => url,
    };
    let found = inputs::credentials(&shared.api, namespace, &wanted.chart).await;
    let (credentials, roots) = found.map_err(|message| Halt::Waiting("MissingCredentials", message))?;
    match shared.runner.fetch(helm.clone(), source.job(&wanted.chart, &credentials), url, roots).await {
        Ok(archive) => Ok((helm, archive)),
        Err(fault) => Err(halt("FetchFailed", fault, &inputs::fetch_redactor(&source, &credentials))),
    }
}

fn halt(reason: &'static str, fault: Fault, redactor: &Redactor) -> Halt {
    match fault {
        Fault::Setup(message) => Halt::Waiting("HelmCannotRun", message),
        Fault::Failed(output) => Halt::Failed(reason, redactor.tail(&output)),
        Fault::Ended(why) => Halt::Failed(reason, format!("helm {why}")),
    }
}

/// The last failure, with the news that no further try follows.
fn standing(chart: &Chart, reason: &str, fix: &str) -> String {
    let cause = if chart.status.failures.is_some() { chart.message() } else { "the release has failed" };
    if chart.reason() == reason { chart.message().into() } else { format!("{cause}; to try again, {fix}") }
}

fn deployed(chart: &Chart) -> String {
    let namespace = chart.status.release_namespace.as_deref().unwrap_or_default();
    format!("revision {} is deployed in {namespace}", chart.status.revision.unwrap_or_default())
}

async fn is_going(api: &Api, namespace: &str) -> Result<bool, String> {
    let found = api.get(&format!("/api/v1/namespaces/{namespace}")).await?;
    Ok(found.is_none_or(|namespace| namespace["metadata"]["deletionTimestamp"].is_string()))
}
