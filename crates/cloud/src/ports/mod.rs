//! The load balancer's half on a node: it finds out who holds the ports that Services ask for, and reports.

mod judge;
mod sockets;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use coracle_supervise::Supervisor;
use coracle_watch::{Changed, Items, Protocol, Service, View};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher;
use serde_json::json;

use self::judge::Judge;
use crate::api;
use crate::host::Host;
use crate::report::{ANNOTATION, MOST_PORTS, Port};

/// The kernel does not tell when a socket is bound.
const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct PortReporter {
    pub supervisor: Supervisor,
    /// The kubelet's.
    pub client: kube::Client,
    pub node: String,
    pub services: View<Service>,
    /// Coracle's own, with their purposes. They are held also while nothing listens.
    pub reserved: BTreeMap<Port, String>,
}

impl PortReporter {
    pub fn start(self) {
        self.supervisor.clone().task("reporting ports to the load balancer", move || self.clone().run());
    }

    async fn run(mut self) -> Result<(), String> {
        let mut asked = Asked::default();
        self.services.next_changes(|all, changed| asked.follow(all, changed)).await;
        loop {
            self.report_while_asked(&mut asked).await?;
            while asked.ports.is_empty() {
                self.services.next_changes(|all, changed| asked.follow(all, changed)).await;
            }
        }
    }

    /// Returns when no port is asked for, and the Node says nothing of any.
    async fn report_while_asked(&mut self, asked: &mut Asked) -> Result<(), String> {
        let mut own = Host::watch(&self.supervisor, &self.client, Some(&self.node));
        let before = own.current(|own| own.values().next().map(|host| host.report.clone())).await;
        let (mut judge, mut pods) = (Judge::resume(before.unwrap_or_default(), Instant::now()), None);
        let (mut next_look, mut looked_at, mut said) = (Instant::now(), BTreeSet::new(), judge.report());
        loop {
            if looked_at != asked.ports || next_look <= Instant::now() {
                looked_at.clone_from(&asked.ports);
                let holders = if looked_at.is_empty() {
                    BTreeMap::new()
                } else {
                    self.holders(&looked_at, pods.get_or_insert_with(|| self.watch_host_ports()), &judge).await?
                };
                judge.observe(&looked_at, holders, Instant::now());
                next_look = Instant::now() + LOOK_EVERY;
            }
            let report = judge.report();
            // The view may not show the last write yet, and others may have removed it.
            if report != said || own.read(|own| own.values().any(|host| host.report != report)) == Some(true) {
                let patch = json!({"metadata": {"annotations": {ANNOTATION: report.text()}}});
                api::merge(&self.client, &format!("nodes/{}", self.node), &patch).await?;
                said = report;
            }
            if looked_at.is_empty() {
                return Ok(());
            }
            while looked_at == asked.ports && next_look > Instant::now() {
                let changes = self.services.next_changes(|all, changed| asked.follow(all, changed));
                let _ = tokio::time::timeout_at(next_look.into(), changes).await;
            }
        }
    }

    async fn holders(
        &self,
        ports: &BTreeSet<Port>,
        pods: &mut View<Vec<Port>>,
        judge: &Judge,
    ) -> Result<BTreeMap<Port, String>, String> {
        let of_pods = |pods: &Items<Vec<Port>>| -> BTreeMap<Port, String> {
            let all = pods.iter().flat_map(|(pod, held)| held.iter().map(move |port| (*port, pod)));
            all.filter(|(port, _)| ports.contains(port)).map(|(port, pod)| (port, format!("the pod {pod}"))).collect()
        };
        let mut holders = pods.current(of_pods).await;
        holders.extend(ports.iter().filter_map(|port| Some((*port, self.reserved.get(port)?.clone()))));
        let rest: BTreeSet<Port> = ports.iter().filter(|port| !holders.contains_key(port)).copied().collect();
        // Finding a socket's process is dear, so it is done when the port turns out to be held.
        let mut named = judge.holders_at_last_look();
        let look = move || -> std::io::Result<Vec<(Port, String)>> {
            let name = |port| (port, named.remove(&port).unwrap_or_else(|| sockets::holder(port)));
            Ok(sockets::bound_among(&rest)?.into_iter().map(name).collect())
        };
        let bound = tokio::task::spawn_blocking(look).await.unwrap_or_else(|crash| Err(crash.into()));
        holders.extend(bound.map_err(|error| format!("cannot list the host's sockets in /proc: {error}"))?);
        Ok(holders)
    }

    /// From the API, which knows of a pod before its rules exist, whatever the network plugin.
    fn watch_host_ports(&self) -> View<Vec<Port>> {
        let here = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", self.node);
        // k3s's own load balancer is on its way out after a migration, and must not cost a Service its addresses.
        let config = watcher::Config::default().fields(&here).labels("!svccontroller.k3s.cattle.io/svcname");
        View::start(&self.supervisor, kube::Api::all(self.client.clone()), config, host_ports)
    }
}

fn host_ports(pod: Pod) -> Vec<Port> {
    let spec = pod.spec.unwrap_or_default();
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let held = containers.flat_map(|container| container.ports.iter().flatten()).filter_map(|port| {
        let address = port.host_ip.as_ref().and_then(|address| address.parse::<IpAddr>().ok());
        let number = if spec.host_network == Some(true) { Some(port.container_port) } else { port.host_port };
        let held = Port(Protocol::parse(port.protocol.as_deref())?, u16::try_from(number?).ok()?);
        address.is_none_or(|address| !address.is_loopback()).then_some(held)
    });
    held.collect()
}

/// The ports that Services ask of the load balancer.
#[derive(Default)]
struct Asked {
    by_service: BTreeMap<String, Request>,
    /// If there are too many: those that are listed, and then those of the oldest Services.
    ports: BTreeSet<Port>,
}

#[derive(PartialEq)]
struct Request {
    created: i64,
    listed: Vec<Port>,
    waiting: Vec<Port>,
}

impl Request {
    fn of(Service { spec, .. }: &Service) -> Option<Self> {
        let status = &spec.balanced.as_ref()?.listed;
        let is_listed = |port: &Port| status.values().any(|ports| ports.contains(&(port.0, port.1)));
        let (listed, waiting) = Port::all_of(spec).partition(is_listed);
        Some(Self { created: spec.created, listed, waiting })
    }
}

impl Asked {
    fn follow(&mut self, services: &Items<Service>, changed: Changed<'_>) {
        if !crate::balancer::follow(&mut self.by_service, services, changed, Request::of) {
            return;
        }
        let mut oldest_first: Vec<_> = self.by_service.values().collect();
        oldest_first.sort_by_key(|request| request.created);
        self.ports.clear();
        let listed = oldest_first.iter().flat_map(|request| &request.listed);
        for port in listed.chain(oldest_first.iter().flat_map(|request| &request.waiting)) {
            if self.ports.len() < MOST_PORTS {
                self.ports.insert(*port);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use coracle_watch::{Balanced, ServicePort, ServiceSpec};

    use super::*;

    fn service(created: i64, asked: impl IntoIterator<Item = u16>, listed: u16) -> Service {
        let port = |port| ServicePort { protocol: Protocol::Tcp, port, ..Default::default() };
        let listed = [(IpAddr::from([192, 0, 2, 1]), [(Protocol::Tcp, listed)].into())].into();
        let balanced = Some(Box::new(Balanced { listed, ..Default::default() }));
        let spec =
            ServiceSpec { created, balanced, ports: asked.into_iter().map(port).collect(), ..Default::default() };
        Service { spec: spec.into(), slices: Vec::new() }
    }

    #[test]
    fn an_old_service_that_asks_for_too_much_pushes_out_no_port_that_is_served() {
        let services = [("old".into(), service(1, 1000..4000, 1000)), ("new".into(), service(2, [80, 81], 80))].into();
        let mut asked = Asked::default();
        asked.follow(&services, Changed::All);
        let has = |number| asked.ports.contains(&Port(Protocol::Tcp, number));
        assert_eq!((asked.ports.len(), [80, 1000, 1001, 81].map(has)), (MOST_PORTS, [true, true, true, false]));
    }
}
