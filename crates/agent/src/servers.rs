//! The node's ways to its servers: the list of them, the balancers, the kubeconfigs and the tunnels.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use coracle_balancer::{Balancer, HttpsProbe, Remembered, Servers};
use coracle_config::{AgentSettings, EgressMode, ServerUrl};
use coracle_join::{ClusterConfig, NodeFiles, NodeLeaf};
use coracle_pki::{kubeconfig, tls};
use coracle_supervise::Tier;
use coracle_tunnel::{TunnelClient, Tunnels};
use coracle_watch::View;
use kube::runtime::watcher;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::sync::watch;

use crate::Joined;

/// Every kubelet's serving certificate names loopback too, so that address would prove nothing.
const API_NAME: &str = "kubernetes";

type Addresses = BTreeSet<SocketAddr>;

/// The servers' supervisor addresses: from the last run at first, then from the cluster.
#[derive(Clone)]
pub(crate) struct Known {
    given: Vec<ServerUrl>,
    learned: watch::Sender<Addresses>,
    /// The `kubernetes` endpoints have been read.
    is_watched: Arc<AtomicBool>,
    /// `None` for a server's own node, which joins through that server alone.
    file: Option<PathBuf>,
}

impl Known {
    pub(crate) fn load(settings: &AgentSettings, files: &NodeFiles, is_local: bool) -> Self {
        let mut known = Self {
            given: settings.join.servers.clone(),
            learned: watch::Sender::default(),
            is_watched: Arc::default(),
            file: (!is_local).then(|| files.remembered_servers()),
        };
        let remembered = known.file.as_deref().map(Remembered::load).unwrap_or_default();
        // A node that was pointed at other servers must not drift back to its old cluster.
        if remembered.server_url.split(',').filter_map(|url| url.parse().ok()).any(|url| known.given.contains(&url)) {
            known.learned =
                watch::Sender::new(remembered.addresses.iter().filter_map(|address| address.parse().ok()).collect());
        }
        known
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Addresses> {
        self.learned.subscribe()
    }

    /// Runs `race` on the servers, and anew whenever an agent hears of others.
    pub(crate) async fn racing<Race: Future>(&self, race: impl Fn(Vec<ServerUrl>) -> Race) -> Race::Output {
        loop {
            let mut learned = self.subscribe();
            tokio::select! {
                biased;
                outcome = race(self.to_race()) => return outcome,
                Ok(()) = learned.changed(), if self.file.is_some() => {}
            }
        }
    }

    pub(crate) fn to_race(&self) -> Vec<ServerUrl> {
        let learned = self.learned.borrow();
        let others = learned.iter().filter(|_| self.file.is_some()).map(|address| ServerUrl::from(*address));
        self.given.iter().cloned().chain(others.filter(|url| !self.given.contains(url))).collect()
    }

    /// A join that ends late may bring an older list than the watch has, which would not send its own again.
    pub(crate) fn learn_from_join(&self, cluster: &ClusterConfig, api_servers: Addresses) {
        if !self.is_watched.load(Ordering::Relaxed) {
            self.learn(cluster, api_servers);
        }
    }

    /// An empty list means that every server is restarting; the old addresses are the way back.
    pub(crate) fn learn(&self, cluster: &ClusterConfig, api_servers: Addresses) {
        let port = cluster.has_split_ports().then_some(cluster.supervisor_port);
        let addresses = on_port(&api_servers, port);
        if addresses.is_empty()
            || !self.learned.send_if_modified(|known| std::mem::replace(known, addresses.clone()) != addresses)
        {
            return;
        }
        let remembered = Remembered {
            server_url: self.given.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
            addresses: addresses.iter().map(ToString::to_string).collect(),
        };
        if let Some(Err(error)) = self.file.as_deref().map(|file| remembered.save(file)) {
            tracing::warn!("{error}");
        }
    }
}

fn on_port(addresses: &Addresses, port: Option<u16>) -> Addresses {
    addresses.iter().map(|address| SocketAddr::new(address.ip(), port.unwrap_or(address.port()))).collect()
}

pub(crate) struct Api {
    pub(crate) as_kubelet: kube::Client,
    pub(crate) as_controller: kube::Client,
    pub(crate) as_proxy: kube::Client,
    /// To the supervisor's routes, with the kubelet's certificate.
    pub(crate) supervisor: kube::Client,
}

impl Joined<'_> {
    /// Starts the balancers if this node needs any, and points the kubeconfigs at the API.
    pub(crate) fn reach_api(&self) -> Result<Api> {
        let split = self.cluster.has_split_ports().then_some(self.cluster.https_port);
        let url = match self.local {
            Some(local) => local.api.into(),
            None if self.is_plain || self.settings.join.disable_apiserver_lb => {
                self.server.with_port(split.unwrap_or(self.server.port()))
            }
            None => self.start_balancers(split)?.into(),
        };
        let supervisor = match self.local {
            None if !self.is_plain && !self.settings.join.disable_apiserver_lb => {
                url.with_port(self.settings.join.lb_server_port)
            }
            _ => self.server.clone(),
        };
        let is_one_port = supervisor == url;
        let (url, name) = (format!("https://{}", ServerUrl::authority(&url)), (!self.is_plain).then_some(API_NAME));
        let leaves = [NodeLeaf::KubeletClient, NodeLeaf::KubeProxy, NodeLeaf::Controller];
        for leaf in leaves.into_iter().take(if self.is_plain { 1 } else { 3 }) {
            kubeconfig::write_expecting(
                &self.files.kubeconfig(leaf),
                &url,
                name,
                &self.files.server_ca(),
                &self.files.leaf(leaf),
            )?;
        }
        let client = |url: &str, leaf: NodeLeaf| -> Result<kube::Client> {
            Ok(coracle_watch::api_client_expecting(
                url.parse()?,
                name.map(ServerName::try_from).transpose()?,
                self.tls(leaf)?,
            ))
        };
        let as_kubelet = client(&url, NodeLeaf::KubeletClient)?;
        Ok(Api {
            supervisor: match is_one_port {
                true => as_kubelet.clone(),
                false => client(&supervisor.to_string(), NodeLeaf::KubeletClient)?,
            },
            as_kubelet,
            as_controller: client(&url, NodeLeaf::Controller)?,
            as_proxy: client(&url, NodeLeaf::KubeProxy)?,
        })
    }

    /// Returns the API's balancer. As in k3s, it takes the port below the supervisor's when there are two.
    fn start_balancers(&self, api_port: Option<u16>) -> Result<SocketAddr> {
        let port = self.settings.join.lb_server_port;
        if api_port.is_none() {
            return self.start_balancer("API balancer", port, None, "/readyz");
        }
        self.start_balancer("supervisor balancer", port, None, "/ping")?;
        self.start_balancer("API balancer", port - 1, api_port, "/readyz")
    }

    fn start_balancer(&self, name: &'static str, listen: u16, port: Option<u16>, health: &str) -> Result<SocketAddr> {
        let ranges = self.cluster.service_ranges();
        let only_ipv6 = !ranges.is_empty() && ranges.iter().all(|range| range.addr().is_ipv6());
        let address = SocketAddr::new(
            if only_ipv6 { IpAddr::V6(Ipv6Addr::LOCALHOST) } else { Ipv4Addr::LOCALHOST.into() },
            listen,
        );
        let listener = coracle_host::ports::listen(address)
            .with_context(|| format!("the {name} cannot listen on {address}; move it with --lb-server-port"))?;
        let fallback: Vec<String> =
            self.known.given.iter().map(|url| url.with_port(port.unwrap_or(url.port())).authority()).collect();
        let servers = self.derive(move |known| Servers {
            preferred: on_port(known, port).iter().map(ToString::to_string).collect(),
            fallback: fallback.clone(),
        });
        let (tls, expected) = (self.tls(NodeLeaf::KubeletClient)?, ServerName::try_from(API_NAME)?);
        let probe = |path| HttpsProbe::new(tls.clone(), expected.clone(), path);
        let balancer = Balancer::start(self.supervisor, name, listener, servers, Arc::new(probe(health)));
        if port.is_none() {
            self.await_moved_servers(&balancer, probe("/ping"));
        }
        Ok(address)
    }

    /// Follows the `kubernetes` endpoints, and holds a tunnel to each server there that has a use for one.
    pub(crate) fn start_tunnels(&self, api: &Api, kubelet: SocketAddr) -> Result<Option<Tunnels>> {
        if self.is_plain {
            return Ok(None);
        }
        let slices = kube::Api::default_namespaced(api.as_controller.clone());
        let config = watcher::Config::default().labels("kubernetes.io/service-name=kubernetes");
        let mut view = View::start(self.supervisor, slices, config, coracle_watch::slice_addresses);
        let (known, cluster) = (self.known.clone(), self.cluster.clone());
        self.supervisor.background(Tier::Client, async move {
            loop {
                let listed = view.current(|slices| slices.values().flatten().copied().collect()).await;
                known.is_watched.store(true, Ordering::Relaxed);
                known.learn(&cluster, listed);
                view.changed().await;
            }
        });
        let mode = self.egress_mode();
        if mode == EgressMode::Disabled {
            return Ok(None);
        }
        let client = TunnelClient {
            servers: self.known.subscribe(),
            tls: self.tls(NodeLeaf::KubeletClient)?,
            node: self.identity.name.to_string(),
            node_addresses: [&self.addresses[..], &self.settings.node.external_ips].concat(),
            kubelet,
            mode,
            cluster_ranges: self.cluster.pod_ranges(),
            client: api.as_kubelet.clone(),
        };
        Ok(Some(client.start_except(self.local.map(|local| local.advertised.ip()), self.supervisor)))
    }

    /// Servers from before the modes name none, and mean the default.
    pub(crate) fn egress_mode(&self) -> EgressMode {
        self.cluster.egress_selector_mode.parse().unwrap_or_default()
    }

    /// A value that follows the known servers.
    fn derive<T: Send + Sync + 'static>(&self, shape: impl Fn(&Addresses) -> T + Send + 'static) -> watch::Receiver<T> {
        let mut known = self.known.learned.subscribe();
        let (derived, seen) = watch::channel(shape(&known.borrow_and_update()));
        self.supervisor.background(Tier::Client, async move {
            while known.changed().await.is_ok() {
                derived.send_replace(shape(&known.borrow_and_update()));
            }
        });
        seen
    }

    fn tls(&self, leaf: NodeLeaf) -> Result<ClientConfig> {
        Ok(tls::client(&coracle_host::fs::read(&self.files.server_ca())?, Some(self.files.leaf(leaf)))?)
    }
}
