//! A node's half: runs the router while an Ingress is ours, and feeds it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use coracle_addon::{Assignment, Link};
use coracle_router::Router;
use coracle_router::table::Certificate;
use coracle_supervise::{Backoff, Supervisor, Tier};
use coracle_watch::{Changed, INGRESS_ANNOTATION, INGRESS_OBSTACLE_ANNOTATION, Items, Node, Service, View};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::Method;
use serde_json::json;
use tokio::sync::watch;

use crate::PART;
use crate::backends::backend;
use crate::orders::{Orders, Place};
use crate::ports::{HostPorts, Rivals, Word};

const PORTS_TOPIC: &str = "ingress ports";

/// Its two functions are called each time that the router starts, so an idle node follows nothing.
pub struct OnNode {
    pub name: String,
    /// Internal and external.
    pub addresses: Vec<IpAddr>,
    /// Cluster DNS.
    pub resolvers: Vec<SocketAddr>,
    pub services: Box<dyn Fn() -> View<Service> + Send + Sync>,
    /// Those of now, and again after each change.
    pub host_ports: Box<dyn Fn() -> BoxStream<'static, HostPorts> + Send + Sync>,
}

type Assigned = watch::Receiver<Assignment<Orders>>;

impl OnNode {
    /// `client` is the kubelet's. Until a server has answered and the Services are known, a router that runs is left
    /// alone.
    pub fn start(self, supervisor: &Supervisor, link: &Link, client: kube::Client, nodes: View<Node>) {
        let (say, said) = watch::channel(None);
        let name = self.name.clone();
        supervisor.task("telling which ingress ports this node holds", move || {
            announce(client.clone(), name.clone(), said.clone(), nodes.clone())
        });
        supervisor.background(Tier::Client, self.run(supervisor.clone(), link.follow(PART), say));
    }

    async fn run(self, supervisor: Supervisor, mut assigned: Assigned, say: watch::Sender<Option<Word>>) {
        const TOPIC: &str = "ingress process";
        let board = supervisor.board();
        until(&mut assigned, |assignment| !matches!(assignment, Assignment::Unknown)).await;
        loop {
            let mut router = None;
            if is_serving(&assigned.borrow()) {
                let router = router.insert(Router::start(&supervisor, self.resolvers.clone()));
                let feeding = self.feed(&supervisor, router, assigned.clone(), &say);
                tokio::select! {
                    biased;
                    () = until(&mut assigned, |assignment| !is_serving(assignment)) => {}
                    () = feeding => {}
                }
            }
            say.send_replace(Some(Word::default()));
            board.clear(PORTS_TOPIC);
            let stopped = match router {
                Some(router) => router.stop().await,
                None => Router::stop_earlier(&supervisor).await,
            };
            match stopped {
                Ok(()) => board.clear(TOPIC),
                Err(error) => board.warn(TOPIC, format!("ingress: {error}")),
            }
            until(&mut assigned, is_serving).await;
        }
    }

    async fn feed(
        &self,
        supervisor: &Supervisor,
        router: &Router,
        mut assigned: Assigned,
        say: &watch::Sender<Option<Word>>,
    ) {
        let (mut services, mut host_ports, mut status) =
            ((self.services)(), (self.host_ports)().fuse(), router.status());
        let (mut fed, mut rivals) = (Fed::default(), Rivals::default());
        services.next_changes(|all, changed| rivals.follow(all, &changed, &self.addresses)).await;
        rivals.pods = host_ports.next().await.unwrap_or_default();
        let mut ports = None;
        assigned.mark_changed();
        loop {
            let mut has_news = false;
            tokio::select! {
                biased;
                Ok(()) = assigned.changed() => {
                    let assignment = assigned.borrow_and_update().clone();
                    let Assignment::Work(orders) = assignment else { continue };
                    has_news = services.read(|all| fed.obey(router, orders, all)).is_some();
                }
                differs = services.next_changes(|all, changed| {
                    rivals.follow(all, &changed, &self.addresses);
                    fed.follow(router, all, &changed)
                }) => has_news = differs,
                Some(now) = host_ports.next() => rivals.pods = now,
                Ok(()) = status.changed() => {}
            }
            // A router that is adopted keeps its own state until there is a whole new one.
            if !fed.orders.serve {
                continue;
            }
            if ports.replace(rivals.free()) != Some(rivals.free()) {
                router.set_ports(rivals.free());
                has_news = true;
            }
            if has_news {
                router.publish();
            }
            let Some(word) = rivals.word(&status.borrow_and_update()) else { continue };
            match &word.obstacle {
                Some(why) => supervisor.board().warn(PORTS_TOPIC, format!("ingress: {why}")),
                None => supervisor.board().clear(PORTS_TOPIC),
            }
            say.send_if_modified(|said| said.replace(word.clone()) != Some(word));
        }
    }
}

fn is_serving(assignment: &Assignment<Orders>) -> bool {
    matches!(assignment, Assignment::Work(orders) if orders.serve)
}

async fn until(assigned: &mut Assigned, holds: impl FnMut(&Assignment<Orders>) -> bool) {
    if assigned.wait_for(holds).await.is_err() {
        std::future::pending().await
    }
}

/// What the router has been given.
#[derive(Default)]
struct Fed {
    orders: Arc<Orders>,
    /// The names of each Service's backends.
    by_service: BTreeMap<String, Vec<String>>,
    last_good: BTreeMap<String, Certificate>,
}

impl Fed {
    fn obey(&mut self, router: &Router, orders: Arc<Orders>, services: &Items<Service>) {
        for gone in self.orders.backends.keys().filter(|name| !orders.backends.contains_key(*name)) {
            router.set_backend(gone, None);
        }
        self.by_service.clear();
        for (name, source) in &orders.backends {
            if self.orders.backends.get(name) != Some(source) {
                router.set_backend(name, Some(backend(source, services)));
            }
            if let Place::Service { key, .. } = &source.place {
                self.by_service.entry(key.clone()).or_default().push(name.clone());
            }
        }
        router.set_routes(orders.routes.clone());
        router.set_certificates(orders.certificates(&mut self.last_good));
        self.orders = orders;
    }

    /// Returns whether the change concerns any backend.
    fn follow(&self, router: &Router, services: &Items<Service>, changed: &Changed<'_>) -> bool {
        let names: Vec<&String> = match changed {
            Changed::All => self.orders.backends.keys().collect(),
            Changed::Keys(keys) => keys.iter().filter_map(|key| self.by_service.get(*key)).flatten().collect(),
        };
        for (name, source) in names.iter().filter_map(|name| self.orders.backends.get_key_value(*name)) {
            router.set_backend(name, Some(backend(source, services)));
        }
        !names.is_empty()
    }
}

/// On the Node, where the leading server and every node's network policies see it.
async fn announce(
    client: kube::Client,
    name: String,
    mut said: watch::Receiver<Option<Word>>,
    mut nodes: View<Node>,
) -> Result<(), String> {
    let shown = |node: &Node| Word { ports: node.ingress_ports.clone(), obstacle: node.ingress_obstacle.clone() };
    let mut backoff = Backoff::REMOTE;
    loop {
        let word = said.borrow_and_update().clone();
        let seen = nodes.current(|nodes| nodes.get(&name).map(shown)).await;
        match word.filter(|word| seen.as_ref().is_some_and(|seen| seen != word)) {
            Some(Word { ports, obstacle }) => {
                let ports = ports.iter().map(u16::to_string).reduce(|list, next| format!("{list},{next}"));
                let patch = json!({"metadata": {"annotations": {
                    INGRESS_ANNOTATION: ports, INGRESS_OBSTACLE_ANNOTATION: obstacle,
                }}});
                let written =
                    crate::api::send(&client, Method::PATCH, &format!("/api/v1/nodes/{name}"), Some(&patch)).await;
                crate::api::unless_gone(written)?;
                // The view has yet to show it.
                backoff.sleep().await;
                continue;
            }
            None => backoff.reset(),
        }
        tokio::select! {
            changed = said.changed() => if changed.is_err() { return Ok(()) },
            () = nodes.changed() => {}
        }
    }
}
