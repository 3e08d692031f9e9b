//! A server's half. Every server plans, since a node may ask any; the leader alone writes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Cluster, Desk, Part, Work};
use coracle_supervise::{Backoff, Tier};
use coracle_watch::{Changed, Items, Node, View};
use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Api;
use kube::runtime::watcher::Config;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::hosts::{Owners, RECORD};
use crate::objects::{Class, Ingress, OwnersObject, SecretMetadata, Service};
use crate::plan::{Inputs, Plan, ours, plan};
use crate::secrets::{self, Secrets};
use crate::{PART, class, leader};

/// A burst of changes costs one plan.
const PACE: Duration = Duration::from_millis(50);
/// An admission webhook that refuses the class must not keep a server from being ready.
const CLASS_PATIENCE: Duration = Duration::from_secs(20);
/// Until then a server that has just started sends no plan that lacks a Secret which it could not read.
const FIRST_TRIES: u32 = 4;

pub struct Serving {
    pub desk: Arc<dyn Desk>,
    /// Returns once the IngressClass exists.
    pub class: BoxFuture<'static, ()>,
}

pub(crate) struct State {
    work: Work,
    has_class: bool,
    pub class_correction: Option<Value>,
    pub plan: Plan,
    pub is_recorded: bool,
    pub ours: Vec<Ingress>,
    /// No longer ours, and still with our addresses.
    pub lost: Vec<Ingress>,
}

pub(crate) type States = watch::Receiver<Option<Arc<State>>>;

/// With `external_names`, an ExternalName Service may be a backend.
pub fn serve(cluster: &Cluster, nodes: View<Node>, external_names: bool) -> Serving {
    let (part, (publish, states)) = (part(cluster), watch::channel(None));
    let (notify, changes) = watch::channel(());
    let planner = Planner { part: part.clone(), external_names, publish, notify, figures: Figures::register(&part) };
    part.supervisor.background(Tier::Client, planner.run());
    let (leading, followed, mut awaited) = (part.clone(), states.clone(), states.clone());
    part.lead(move || leader::lead(leading.clone(), followed.clone(), nodes.clone()));
    let class = async move {
        part.granted().await;
        let _ = timeout(CLASS_PATIENCE, awaited.wait_for(|state| state.as_ref().is_some_and(|it| it.has_class))).await;
    };
    Serving { desk: Arc::new(SameForAll { states, changes }), class: class.boxed() }
}

/// Takes back what an earlier run made, so that another controller finds no trace of this one.
pub fn step_aside(cluster: &Cluster) {
    let part = part(cluster);
    cluster.supervisor.task("removing the built-in ingress", move || leader::withdraw(part.clone()));
}

fn part(cluster: &Cluster) -> Part {
    let networking = ["networking.k8s.io"];
    let (read, keep) = (["list", "watch", "get"], ["list", "watch", "get", "create", "patch", "delete"]);
    let rules = json!([
        {"apiGroups": networking, "resources": ["ingresses", "ingressclasses"], "verbs": read},
        {"apiGroups": networking, "resources": ["ingresses/status"], "verbs": ["patch"]},
        {"apiGroups": networking, "resources": ["ingressclasses"], "resourceNames": [class::NAME], "verbs": keep},
        {"apiGroups": [""], "resources": ["services", "secrets"], "verbs": read},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [RECORD], "verbs": keep},
    ]);
    cluster.part(PART, rules)
}

/// Every node serves every Ingress.
struct SameForAll {
    states: States,
    changes: watch::Receiver<()>,
}

impl Desk for SameForAll {
    fn work(&self, _node: &str) -> Option<Work> {
        self.states.borrow().as_ref().map(|state| state.work.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone()
    }
}

#[derive(Default)]
struct Figures {
    ingresses: Gauge,
    closed: Gauge,
    certificates: Gauge,
}

impl Figures {
    fn register(part: &Part) -> Self {
        let (figures, mut metrics) = (Self::default(), part.supervisor.metrics().lock());
        metrics.register("ingress_objects", "Ingresses that are the built-in ingress's", figures.ingresses.clone());
        metrics.register("ingress_objects_closed", "Those that an annotation keeps closed", figures.closed.clone());
        metrics.register("ingress_certificates", "TLS Secrets in use", figures.certificates.clone());
        figures
    }

    fn show(&self, state: &State) {
        self.ingresses.set(state.ours.len() as i64);
        self.closed.set(state.ours.iter().filter(|ingress| ingress.wishes.is_closed).count() as i64);
        self.certificates.set(state.plan.orders.secrets.len() as i64);
    }
}

/// What is followed only while an Ingress is ours.
struct Details {
    services: View<Service>,
    versions: View<String>,
    owners: View<Owners>,
    secrets: Secrets,
    named_services: BTreeSet<String>,
    named_secrets: BTreeSet<String>,
}

impl Details {
    fn start(Part { supervisor, client, .. }: &Part) -> Self {
        let record = Config::default().fields(&format!("metadata.name={RECORD}"));
        Self {
            services: View::start(supervisor, Api::all(client.clone()), Config::default(), Service::slim),
            versions: View::start(supervisor, Api::all(client.clone()), Config::default(), SecretMetadata::version),
            owners: View::start(supervisor, Api::namespaced(client.clone(), "kube-system"), record, OwnersObject::slim),
            secrets: Secrets::new(),
            named_services: BTreeSet::new(),
            named_secrets: BTreeSet::new(),
        }
    }

    /// Returns whether every Secret could be read.
    async fn follow(&mut self, client: &kube::Client, ours: &[Ingress]) -> bool {
        self.named_services = ours.iter().flat_map(Ingress::services).collect();
        self.named_secrets = ours.iter().flat_map(|ingress| &ingress.tls).map(|tls| tls.secret.clone()).collect();
        let Self { versions, secrets, named_secrets, .. } = self;
        let outdated = versions.current(|versions| secrets::outdated(secrets, named_secrets, versions)).await;
        secrets::read(client, secrets, outdated).await
    }

    /// Also says whether the record of owners is up to date.
    async fn plan(&mut self, ours: &[Ingress], external_names: bool) -> (Plan, bool) {
        let owners = self.owners.current(|records| records.values().next().cloned().unwrap_or_default()).await;
        let (ingresses, secrets): (Vec<_>, _) = (ours.iter().collect(), &self.secrets);
        let make = |services: &Items<Service>| {
            plan(&Inputs { ingresses: &ingresses, services, secrets, owners: &owners, external_names })
        };
        let plan = self.services.current(make).await;
        let is_recorded = plan.owners == owners;
        (plan, is_recorded)
    }

    async fn changed(&mut self) {
        loop {
            let matters = tokio::select! {
                matters = self.services.next_changes(|_, changed| touches(&changed, &self.named_services)) => matters,
                matters = self.versions.next_changes(|_, changed| touches(&changed, &self.named_secrets)) => matters,
                () = self.owners.changed() => true,
            };
            if matters {
                return;
            }
        }
    }
}

fn touches(changed: &Changed<'_>, named: &BTreeSet<String>) -> bool {
    match changed {
        Changed::All => true,
        Changed::Keys(keys) => keys.iter().any(|key| named.contains(*key)),
    }
}

struct Planner {
    part: Part,
    external_names: bool,
    publish: watch::Sender<Option<Arc<State>>>,
    notify: watch::Sender<()>,
    figures: Figures,
}

impl Planner {
    async fn run(self) {
        self.part.granted().await;
        let Part { supervisor, client, .. } = &self.part;
        let mut ingresses = View::start(supervisor, Api::all(client.clone()), Config::default(), Ingress::slim);
        let mut classes = View::start(supervisor, Api::all(client.clone()), Config::default(), Class::slim);
        let (mut details, mut backoff, mut failures) = (None, Backoff::REMOTE, 0);
        loop {
            let known = classes.current(Items::clone).await;
            let unknown =
                |all: &Items<Ingress>| Vec::from_iter(all.values().filter_map(|it| class::unknown(it, &known)));
            let ((ours, lost), notices) = ingresses.current(|all| (sort_out(all, &known), unknown(all))).await;
            let (mut planned, mut is_complete) = ((Plan::default(), true), true);
            if ours.is_empty() {
                details = None;
            } else {
                let details = details.get_or_insert_with(|| Details::start(&self.part));
                is_complete = details.follow(client, &ours).await;
                planned = details.plan(&ours, self.external_names).await;
            }
            failures = if is_complete { 0 } else { failures + 1 };
            if is_complete {
                backoff.reset();
            }
            if is_complete || failures >= FIRST_TRIES || self.publish.borrow().is_some() {
                let (mut plan, is_recorded) = planned;
                plan.notices.extend(notices);
                let (has_class, class_correction) = (known.contains_key(class::NAME), class::correction(&known));
                let work = Work::new(&plan.orders);
                self.announce(State { work, has_class, class_correction, plan, is_recorded, ours, lost });
            }
            sleep(PACE).await;
            let in_details = async {
                match &mut details {
                    Some(details) => details.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = ingresses.changed() => {}
                () = classes.changed() => {}
                () = in_details => {}
                () = backoff.sleep(), if !is_complete => {}
            }
        }
    }

    fn announce(&self, state: State) {
        self.figures.show(&state);
        let work = state.work.clone();
        if self.publish.send_replace(Some(Arc::new(state))).is_none_or(|before| before.work != work) {
            self.notify.send_replace(());
        }
    }
}

fn sort_out(all: &Items<Ingress>, classes: &Items<Class>) -> (Vec<Ingress>, Vec<Ingress>) {
    let is_lost =
        |ingress: &&Ingress| ingress.shows_our_addresses() && !class::is_ours(ingress.class.as_deref(), classes);
    (ours(all, classes).into_iter().cloned().collect(), all.values().filter(is_lost).cloned().collect())
}
