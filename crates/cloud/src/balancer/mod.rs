//! The load balancer's controller: it keeps the Services' statuses as `plan` decides.

mod plan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Cluster, Part, Subject, Trouble, Troubles};
use coracle_supervise::{Backoff, Supervisor};
use coracle_watch::{Balanced, Changed, Items, Listed, Service, ServiceSpec, View};
use kube::runtime::watcher;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use self::plan::{Outcome, Tenures, Wish, plan};
use crate::api;
use crate::host::Host;
use crate::report::{MOST_PORTS, Port};

/// All nodes report at about the same time, which should cost one plan and one write.
const PACE: Duration = Duration::from_millis(100);
/// Longer than any node takes to confirm a port.
const CONFIRMATION_TIME: Duration = Duration::from_secs(60);
const ADDRESS_IGNORED: &str =
    "spec.loadBalancerIP has no effect: the Service answers at the nodes' addresses; choose nodes by their labels";

pub fn start_load_balancer(cluster: &Cluster) {
    let rules = json!([
        {"apiGroups": [""], "resources": ["services/status"], "verbs": ["patch"]},
        {"apiGroups": [""], "resources": ["services", "nodes"], "verbs": ["list", "watch"]},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
    ]);
    let (part, gauges) = (cluster.part("servicelb", rules), Gauges::default());
    let mut metrics = cluster.supervisor.metrics().lock();
    metrics.register("load_balancer_services", "Services that this server balances", gauges.all.clone());
    metrics.register("load_balancer_pending_services", "Those of them without an address", gauges.pending.clone());
    let own = part.clone();
    part.lead(move || run(own.clone(), gauges.clone()));
}

/// For a load balancer that is turned off: empties the statuses that it wrote, and no others.
pub fn clear_load_balancers(cluster: &Cluster) {
    let own = cluster.clone();
    cluster.supervisor.task("clearing the load balancer's addresses", move || clear(own.clone()));
}

async fn clear(mut cluster: Cluster) -> Result<(), String> {
    let _ = cluster.ready.wait_for(|ready| *ready).await;
    let mut services = watch_load_balancers(&cluster.supervisor, &cluster.admin);
    let is_listed = |(_, spec): &(&String, &Arc<ServiceSpec>)| {
        spec.balanced.as_ref().is_some_and(|balanced| !balanced.listed.is_empty())
    };
    loop {
        let ours: Vec<_> = services
            .current(|all| all.iter().filter(is_listed).map(|(key, spec)| (key.clone(), spec.clone())).collect())
            .await;
        if ours.is_empty() {
            return Ok(());
        }
        for (key, spec) in ours {
            write(&cluster.admin, &key, &spec, &Listed::new()).await?;
        }
        services.changed().await;
    }
}

fn watch_load_balancers(supervisor: &Supervisor, client: &kube::Client) -> View<Arc<ServiceSpec>> {
    let config = watcher::Config::default().fields("spec.type=LoadBalancer");
    View::start(supervisor, kube::Api::all(client.clone()), config, |service| Arc::new(ServiceSpec::slim(service)))
}

#[derive(Clone, Default)]
struct Gauges {
    all: Gauge,
    pending: Gauge,
}

/// Until a Service is ours, one narrow watch is all.
async fn run(part: Part, gauges: Gauges) -> Result<(), Infallible> {
    loop {
        let mut balancers = watch_load_balancers(&part.supervisor, &part.client);
        balancers.wait_for(|all| all.values().find(|spec| spec.balanced.is_some()).map(drop)).await;
        drop(balancers);
        let (silent, tenures, told) = (BTreeMap::new(), Tenures::new(), BTreeSet::new());
        let mut keeper = Keeper { troubles: part.troubles(), part: &part, gauges: &gauges, silent, tenures, told };
        keeper.keep_while_wanted().await;
    }
}

struct Keeper<'a> {
    part: &'a Part,
    troubles: Troubles,
    gauges: &'a Gauges,
    /// The Services for which no node has spoken, and when that becomes a trouble.
    silent: BTreeMap<String, Instant>,
    tenures: Tenures,
    /// The uids of the Services that were told that their `loadBalancerIP` has no effect.
    told: BTreeSet<String>,
}

impl Keeper<'_> {
    async fn keep_while_wanted(&mut self) {
        let (supervisor, client) = (&self.part.supervisor, &self.part.client);
        let mut services = coracle_watch::watch_services(supervisor, client.clone());
        let (mut hosts, mut wishes, mut backoff) =
            (Host::watch(supervisor, client, None), Items::new(), Backoff::REMOTE);
        loop {
            if wishes.is_empty() || services.has_changes() {
                services.next_changes(|all, changed| follow(&mut wishes, all, changed, Wish::of)).await;
            }
            let outcomes = hosts.current(|hosts| plan(&wishes, hosts, &mut self.tenures)).await;
            if outcomes.is_empty() {
                return;
            }
            let has_failed = self.carry_out(outcomes).await;
            if !has_failed {
                backoff.reset();
            }
            let retry = has_failed.then(|| Instant::now() + backoff.next_delay());
            let due = self.silent.values().copied().filter(|due| *due > Instant::now()).chain(retry).min();
            let wishes_change = async {
                while !services.next_changes(|all, changed| follow(&mut wishes, all, changed, Wish::of)).await {}
            };
            tokio::select! {
                () = wishes_change => {}
                () = hosts.changed() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
            if wishes.is_empty() {
                return;
            }
            sleep(PACE).await;
        }
    }

    /// Says whether a write failed. One Service's failure stops no other.
    async fn carry_out(&mut self, outcomes: Vec<Outcome<'_>>) -> bool {
        let (mut troubles, mut has_failed, silent) = (Vec::new(), false, std::mem::take(&mut self.silent));
        let told = std::mem::take(&mut self.told);
        self.gauges.all.set(outcomes.len() as i64);
        self.gauges.pending.set(outcomes.iter().filter(|outcome| outcome.listed.is_empty()).count() as i64);
        for Outcome { key, spec, balanced, listed, mut complaints, is_unconfirmed } in outcomes {
            let subject = subject(key, balanced);
            if balanced.asks_for_address {
                if !told.contains(&balanced.uid) {
                    self.part.event(subject.clone(), "LoadBalancerIPIgnored", ADDRESS_IGNORED);
                }
                self.told.insert(balanced.uid.clone());
            }
            if is_unconfirmed {
                let due = silent.get(key).copied().unwrap_or_else(|| Instant::now() + CONFIRMATION_TIME);
                self.silent.insert(key.to_owned(), due);
                let cause = format!(
                    "no node has confirmed that its ports are free; nodes must run this release of Coracle or a later \
                     one, and all Services together may ask for {MOST_PORTS} ports"
                );
                complaints.extend((due <= Instant::now()).then_some(("NoNode", cause)));
            }
            if listed != balanced.listed {
                match write(&self.part.client, key, spec, &listed).await {
                    Ok(true) => self.part.event(subject.clone(), "UpdatedLoadBalancer", summary(&listed)),
                    Ok(false) => {}
                    Err(cause) => {
                        has_failed = true;
                        complaints.push(("StatusNotWritten", format!("cannot write its status: {cause}")));
                    }
                }
            }
            let trouble = |(reason, message)| Trouble { subject: subject.clone(), reason, message };
            troubles.extend(complaints.into_iter().map(trouble));
        }
        self.troubles.set("services", troubles);
        has_failed
    }
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        self.gauges.all.set(0);
        self.gauges.pending.set(0);
    }
}

/// Keeps what `pick` makes of the Services that matter, and says whether that has changed.
pub fn follow<T: PartialEq>(
    kept: &mut Items<T>,
    services: &Items<Service>,
    changed: Changed<'_>,
    pick: impl Fn(&Service) -> Option<T>,
) -> bool {
    let Changed::Keys(keys) = changed else {
        *kept = services.iter().filter_map(|(key, service)| Some((key.clone(), pick(service)?))).collect();
        return true;
    };
    let mut has_changed = false;
    for key in keys {
        let picked = services.get(key).and_then(&pick);
        has_changed |= kept.remove(key) != picked;
        kept.extend(picked.map(|picked| (key.to_owned(), picked)));
    }
    has_changed
}

fn subject(key: &str, balanced: &Balanced) -> Subject {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let (namespace, name, uid) = (Some(namespace.to_owned()), name.to_owned(), balanced.uid.clone());
    Subject { api_version: "v1", kind: "Service", namespace, name, uid }
}

fn summary(listed: &Listed) -> String {
    match listed.keys().map(IpAddr::to_string).collect::<Vec<_>>() {
        none if none.is_empty() => "No node serves it now".to_owned(),
        addresses => format!("It answers at {}", addresses.join(", ")),
    }
}

/// Only to the version that was read: the ports may have changed since, or another controller may have written.
async fn write(client: &kube::Client, key: &str, spec: &ServiceSpec, listed: &Listed) -> Result<bool, String> {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let version = spec.balanced.as_ref().map(|balanced| &balanced.version);
    let mut entries: Vec<_> = listed.iter().collect();
    // The Service's first family goes first.
    entries.sort_by_key(|(address, _)| spec.cluster_ips.first().map(IpAddr::is_ipv4) != Some(address.is_ipv4()));
    let port = |&(protocol, number): &_| json!({"port": number, "protocol": Port(protocol, number).protocol_name()});
    let entries = entries.into_iter().map(
        |(address, ports)| json!({"ip": address, "ipMode": "VIP", "ports": Value::from_iter(ports.iter().map(port))}),
    );
    let metadata = json!({"name": name, "resourceVersion": version});
    let mut object = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata});
    if !listed.is_empty() {
        object["status"] = json!({"loadBalancer": {"ingress": Value::from_iter(entries)}});
    }
    api::apply(client, &format!("namespaces/{namespace}/services/{name}/status"), &object).await
}
