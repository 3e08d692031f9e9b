//! Dials for kube-apiserver: through a node's tunnel, or from this machine.

pub(crate) mod route;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use coracle_config::EgressMode;
use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{Items, Node, View, watch_pods};
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{Dial, Direct, Stream, TunnelServer};
use route::{Map, NoRoute, NodeIndex, PodIndex, Route};

/// An agent is back within this time when either end has restarted.
const PATIENCE: Duration = Duration::from_secs(3);

/// `None` until the first list has arrived.
pub(crate) type Index<T> = watch::Receiver<Option<Arc<T>>>;

pub struct NodeDialer {
    pub(crate) mode: EgressMode,
    pub(crate) own_node: Option<String>,
    pub(crate) nodes: Index<NodeIndex>,
    pub(crate) pods: Index<PodIndex>,
    pub(crate) tunnels: Arc<TunnelServer>,
}

impl NodeDialer {
    /// `client` is used only in mode `pod`, to watch all pods.
    pub fn start(
        supervisor: &Supervisor,
        client: kube::Client,
        nodes: View<Node>,
        mode: EgressMode,
        own_node: Option<String>,
        tunnels: Arc<TunnelServer>,
    ) -> Arc<dyn Dial> {
        tunnels.end_with(supervisor);
        let pods = match mode {
            EgressMode::Disabled => return Arc::new(Direct),
            EgressMode::Pod => keep_index(supervisor, watch_pods(supervisor, client, None), PodIndex::new),
            EgressMode::Agent | EgressMode::Cluster => watch::channel(Some(Arc::default())).1,
        };
        Arc::new(Self { mode, own_node, nodes: keep_index(supervisor, nodes, NodeIndex::new), pods, tunnels })
    }

    async fn find(&self, host: &str, port: u16) -> Result<Route, NoRoute> {
        let deadline = Instant::now() + PATIENCE;
        let mut changes = self.nodes.clone();
        loop {
            changes.mark_unchanged();
            let arrival = self.tunnels.next_arrival();
            let (nodes, pods) = (latest(&self.nodes, deadline).await, latest(&self.pods, deadline).await);
            let map = Map { mode: self.mode, own_node: self.own_node.as_deref(), nodes: &nodes, pods: &pods };
            let found = map.route(host, port, |node| self.tunnels.session(node).is_some());
            if found.is_ok() || Instant::now() >= deadline {
                return found;
            }
            tokio::select! {
                () = arrival => {}
                Ok(()) = changes.changed() => {}
                () = sleep_until(deadline) => {}
            }
        }
    }
}

impl Dial for NodeDialer {
    fn dial<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let unreachable = |why| io::Error::new(ErrorKind::HostUnreachable, why);
        Box::pin(async move {
            match self.find(host, port).await.map_err(unreachable)? {
                Route::Direct => Direct.dial(host, port).await,
                Route::Tunnel { node, target } => {
                    let session = self.tunnels.session(&node).ok_or_else(|| unreachable(NoRoute::NoTunnel(node)))?;
                    Ok(Box::new(session.open(&target.to_string())?) as Box<dyn Stream>)
                }
            }
        })
    }
}

/// An empty index if the first list is late: kube-apiserver may need a webhook in order to produce it.
async fn latest<T: Default>(index: &Index<T>, deadline: Instant) -> Arc<T> {
    let _ = timeout_at(deadline, index.clone().wait_for(Option::is_some)).await;
    index.borrow().clone().unwrap_or_default()
}

fn keep_index<Item, T>(supervisor: &Supervisor, mut view: View<Item>, build: fn(&Items<Item>) -> T) -> Index<T>
where
    Item: Send + Sync + 'static,
    T: Send + Sync + 'static,
{
    let (sender, index) = watch::channel(None);
    supervisor.background(Tier::Api, async move {
        loop {
            let (began, built) = view.current(|items| (Instant::now(), build(items))).await;
            sender.send_replace(Some(Arc::new(built)));
            // However large and busy the cluster, this takes a twentieth of a core at most.
            tokio::time::sleep(began.elapsed() * 20).await;
            view.changed().await;
        }
    });
    index
}
