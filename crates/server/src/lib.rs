//! The server role: datastore, keys, the Kubernetes control plane, and the gateway in front of them.

mod addons;
mod address;
mod admin;
mod ahead;
mod api;
mod certificates;
mod check;
mod egress;
mod encryption;
mod etcd;
mod for_servers;
mod front;
mod hub;
pub mod leaves;
mod metrics;
mod moved;
mod node_digest;
mod ranges;
pub mod snapshots;
mod storage;
mod store;
mod trust;
pub mod upgrade;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use ahead::{NodeAhead, node_ahead};
use anyhow::Result;
pub use check::check_server;
use coracle_components::{Components, Program};
use coracle_config::{AgentSettings, Packaged, Secret, ServerSettings};
use coracle_control_plane::{Advertised, Agreement, Keyring, Plan, SharedSettings};
use coracle_host::fs;
use coracle_host::net::Topology;
use coracle_join::{ClusterConfig, NodeIdentity, NodePasswords};
use coracle_pki::Lifetime;
use coracle_pki::server::{Files, Issuer, Leaf};
use coracle_supervise::{Backoff, Child, Supervisor};
use coracle_tunnel::{Egress, NodeDialer, TunnelServer};
use coracle_watch::View;
pub use etcd::follow_etcd_data;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::runtime::watcher;
pub use moved::forget_move;
use parking_lot::Mutex;

use api::Api;
use certificates::Certificates;
use front::Front;

/// Agents ping every 5 s, so a tunnel that is silent for longer has no machine behind it.
const TUNNEL_SILENCE: std::time::Duration = std::time::Duration::from_secs(7);

/// An add-on that takes longer says why itself, and must not keep the server from being ready.
const ADDON_PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);

const API_HEAD_START: std::time::Duration = std::time::Duration::from_secs(2);

/// A server whose gateway answers, and whose API is on its way.
pub struct Server {
    /// How this server's own node joins; `None` with `--disable-agent`.
    pub local_agent: Option<AgentSettings>,
    /// Where this machine reaches the API.
    pub local_api: SocketAddr,
    /// Where other machines reach the API.
    pub advertised: SocketAddr,
    name: String,
    settings: ServerSettings,
    components: Components,
    supervisor: Supervisor,
    plan: Plan,
    ledger: upgrade::Ledger,
    /// The newest that any server had run when this one started.
    cluster_minor: coracle_components::Minor,
    certificates: Certificates,
    api: Api,
    egress: Option<Egress>,
    member: Option<coracle_etcd::LocalMember>,
    /// False while a shared database is out of reach.
    reachable: tokio::sync::watch::Receiver<bool>,
    nodes: View<coracle_watch::Node>,
    hub: Option<hub::Hub>,
    awaited: Mutex<Vec<(&'static str, BoxFuture<'static, ()>)>>,
}

/// What a server with these settings runs, its node aside.
pub fn programs(settings: &ServerSettings) -> Vec<Program> {
    let etcd = if settings.runs_etcd() { Program::ETCD } else { &[] };
    [Program::CONTROL_PLANE, &[Program::Kubectl], etcd].concat()
}

impl Server {
    pub async fn start(settings: &ServerSettings, components: &Components, supervisor: &Supervisor) -> Result<Self> {
        let (layout, files) = (&settings.layout, Files::new(&settings.layout.server()));
        for dir in [layout.server(), files.tls(), files.cred()] {
            fs::create_private_dir(&dir)?;
        }
        let identity = NodeIdentity::load(&settings.node, layout)?;
        let (ranges, topology) = (settings.network.services.all(), Topology::read().await?);
        let given = coracle_network::chosen_addresses(&settings.node, ranges, &topology);
        let addresses = coracle_network::claim_node_addresses(&given, ranges, &topology).await?;
        address::follow(settings, &addresses, &topology, supervisor);
        let advertised = SocketAddr::new(advertise_address(settings, &addresses), settings.listen.advertise_port);
        let (datastore, bootstrapper) = (storage::datastore(settings), storage::bootstrapper(settings, supervisor)?);
        let plan = Plan::new(settings, &datastore, advertised.ip());
        let issue = || -> Result<_> {
            let lifetime = Lifetime::from_seconds(settings.certificate_lifetime.as_secs());
            let issuer = Arc::new(Issuer::open(files.clone(), lifetime)?);
            let certificates = Certificates::new(settings, &plan, &issuer, &identity.name, &addresses, advertised.ip());
            certificates.renew()?;
            Ok((issuer, certificates))
        };

        let reachable = store::start(settings, supervisor).await?;
        snapshots::allow_reset(layout)?;
        let member = if settings.uses_managed_etcd() {
            Box::pin(snapshots::migrate(settings, supervisor)).await?;
            let introduced = etcd::obtain_keys(settings, &bootstrapper, &identity).await?;
            issue()?;
            etcd::start(settings, components, &identity.name, &addresses, introduced, supervisor).await?
        } else {
            None
        };
        let of_etcd = member.as_ref().map(|_| trust::authorities_on_disk(&files)).transpose()?;
        let passwd = bootstrapper.settle(&datastore).await?;
        let started_on = trust::StartedOn { etcd: of_etcd, rest: trust::authorities_on_disk(&files)? };
        let (issuer, certificates) = issue()?;
        issuer.write_tokens(&passwd)?;
        storage::compare_flags_with_keys(settings, &issuer, supervisor.board())?;
        let gate = upgrade::Gate { settings, name: identity.name.as_str(), minor: components.minor(), supervisor };
        let (ledger, cluster_minor) = Box::pin(gate.pass(&datastore, &plan)).await?;
        let agent_token = Secret::new(issuer.token(&passwd.agent).reveal("node"));
        let keyring = Keyring::start(&bootstrapper, &datastore, passwd);

        let enrolled =
            encryption::enrol(settings, identity.name.as_str(), &plan, &datastore, &keyring, supervisor).await?;
        let egress_socket = egress::prepare(settings, &plan, supervisor)?;
        let api = Api::start(settings, &plan, &issuer, components, supervisor)?;
        let encryption = enrolled.start(&api, &plan, components);
        let listeners = front::listen(settings)?;
        let (tunnels, nodes) = (TunnelServer::new(), coracle_watch::watch_nodes(supervisor, api.client.clone(), None));
        let (name, own_node) = (identity.name.to_string(), (!settings.disabled.agent).then_some(identity));
        let dialer = NodeDialer::start(
            supervisor,
            api.client.clone(),
            nodes.clone(),
            settings.network.egress_mode,
            own_node.as_ref().map(|_| name.clone()),
            Arc::clone(&tunnels),
        );
        let heard = Arc::clone(&tunnels);
        let is_connected = move |node: &str| heard.heard_within(node, TUNNEL_SILENCE);
        let passwords = NodePasswords::new(api.client.clone(), api.ready.clone(), own_node, is_connected);
        passwords.keep(supervisor, &nodes);
        address::announce(settings, advertised.ip(), &addresses, name.clone(), nodes.clone(), supervisor);

        hub::connect(settings, &api, &issuer, supervisor)?;
        let cluster = coracle_addon::Cluster {
            supervisor: supervisor.clone(),
            admin: api.client.clone(),
            ready: api.ready.clone(),
            server: name.clone(),
            is_shared: datastore.is_shared(),
        };
        let addons = addons::start(&addons::Context {
            settings,
            cluster,
            api: &api,
            plan: &plan,
            issuer: &issuer,
            nodes: &nodes,
            dialer: dialer.clone(),
            advertised,
        })?;

        let server = Self {
            awaited: Mutex::new(addons.awaited),
            hub: hub::start(settings, &api, advertised, supervisor),
            local_agent: settings.local_agent(agent_token),
            local_api: api::local_address(settings),
            advertised,
            name,
            settings: settings.clone(),
            components: components.clone(),
            supervisor: supervisor.clone(),
            plan,
            ledger,
            cluster_minor,
            certificates,
            api,
            egress: egress_socket.map(|socket| egress::serve(socket, addons.egress.unwrap_or(dialer), supervisor)),
            member,
            reachable,
            nodes,
        };
        if let Some(member) = &server.member {
            etcd::keep(member, &server);
        }
        upgrade::show(server.ledger.clone(), server.nodes.clone(), supervisor);
        snapshots::start(settings, &server.api.client, supervisor)?;
        let (aggregated, addons) = (addons.aggregated, addons.routes);
        let trust = trust::Trust::start(&server, &issuer, &keyring, started_on).await?;
        Front { server: &server, trust, issuer, keyring, encryption, tunnels, passwords, addons, aggregated }
            .serve(listeners)?;
        Ok(server)
    }

    /// Returns when kube-apiserver has loaded, or has had its head start. Until then it needs every core, since all
    /// else waits for it.
    pub async fn let_api_load(&self) {
        let _ = tokio::time::timeout(API_HEAD_START, self.api_loaded()).await;
    }

    async fn api_loaded(&self) {
        if self.api.apiserver.is_some() {
            coracle_control_plane::first_answer(self.plan.apiserver_address(), self.api.tls.clone()).await;
        }
    }

    /// Starts what needs the API, and returns when a pod could be made in the default namespace.
    pub async fn finish(mut self) -> Result<()> {
        // Where there can be other servers, no controller acts before this one's settings are held against theirs.
        let mut early = None;
        if !storage::datastore(&self.settings).is_shared() {
            self.api_loaded().await;
            early = Some(self.start_controllers());
        }
        self.api.ready.wait_for(|ready| *ready).await?;
        self.announce().await?;
        ranges::record(&self.settings)?;
        moved::record(&self.settings)?;
        let controllers = early.unwrap_or_else(|| self.start_controllers());
        let (supervisor, client) = (&self.supervisor, &self.api.client);
        let (ledger, ranges) = (&self.ledger, ranges::of(&self.settings));
        supervisor.retry("the datastore", Backoff::REMOTE, || ledger.record_ranges(&ranges)).await;
        if self.api.apiserver.is_some() {
            tracing::info!("The API is ready at https://{}", self.advertised);
            coracle_join::approve_kubelets(supervisor, client.clone());
            if self.settings.disabled.packaged.contains(&Packaged::Coredns) {
                coracle_control_plane::remove_dns_service(supervisor, client.clone());
            } else {
                coracle_control_plane::keep_dns_service(
                    supervisor,
                    client.clone(),
                    &self.settings.network.dns,
                    self.nodes,
                );
            }
        }
        self.certificates.keep(supervisor, controllers, self.api.apiserver, self.egress);
        let grant = || coracle_control_plane::grant_access(client.clone());
        supervisor.retry("Coracle's roles to be applied", Backoff::REMOTE, grant).await;
        let wait = supervisor.board().wait("the API's endpoints to be published");
        self.api.servers.wait_for(|published| !published.is_empty()).await?;
        drop(wait);
        if let Some(hub) = &self.hub {
            hub.await_clusters(supervisor).await;
        }
        if !self.settings.disabled.controller_manager {
            wait_for_default_namespace(supervisor, client).await;
        }
        let deadline = tokio::time::Instant::now() + ADDON_PATIENCE;
        for (what, ready) in self.awaited.into_inner() {
            let _wait = supervisor.board().wait(what);
            let _ = tokio::time::timeout_at(deadline, ready).await;
        }
        Ok(())
    }

    /// Enters the API's endpoints, unless the other servers were set up differently.
    async fn announce(&self) -> Result<()> {
        let (supervisor, client) = (&self.supervisor, &self.api.client);
        let own = Advertised { server_name: self.name.clone(), address: self.advertised };
        let shared = storage::datastore(&self.settings).is_shared().then(|| shared_settings(&self.settings));
        let shared = shared.map(encryption::without_its_flags);
        if let Some(settings) = &shared {
            let own = self.api.apiserver.as_ref().map(|_| &own);
            Agreement { settings, differences: ClusterConfig::differences, own }.reach(supervisor, client).await?;
        }
        if let Some(published) = self.api.published.clone() {
            coracle_control_plane::keep_endpoints(supervisor, client.clone(), own, shared, published);
        }
        Ok(())
    }

    fn start_controllers(&self) -> Vec<(Leaf, Child)> {
        let (disabled, mut clients) = (&self.settings.disabled, Vec::new());
        // A leader exits when it cannot renew its Lease.
        let spawn = |process| self.supervisor.spawn_needing(process, self.reachable.clone());
        if !disabled.controller_manager {
            let program = self.components.path(Program::KubeControllerManager);
            clients.push((Leaf::ControllerClient, spawn(self.plan.controller_manager_process(&program))));
        }
        if !disabled.scheduler {
            let program = self.components.path(Program::KubeScheduler);
            clients.push((Leaf::SchedulerClient, spawn(self.plan.scheduler_process(&program))));
        }
        clients
    }
}

/// The endpoints of a Service have one port, so the servers in them must advertise the same.
fn shared_settings(settings: &ServerSettings) -> SharedSettings {
    let mut shared = ClusterConfig::of(settings).shared_settings();
    shared.extend((!settings.disabled.apiserver).then(|| advertised_port(settings.listen.advertise_port)));
    shared
}

fn advertised_port(port: u16) -> (String, String) {
    ("advertise-port".to_owned(), port.to_string())
}

fn advertise_address(settings: &ServerSettings, node_addresses: &[IpAddr]) -> IpAddr {
    // Bound to one address, the gateway cannot be reached at any other.
    let bound = settings.listen.bind_address.filter(|address| !address.is_unspecified() && !address.is_loopback());
    settings
        .listen
        .advertise_address
        .or(bound)
        .or(node_addresses.first().copied())
        .unwrap_or(settings.network.loopback())
}

/// Until the controller manager has made these two, a pod is refused or cannot mount its token.
async fn wait_for_default_namespace(supervisor: &Supervisor, client: &kube::Client) {
    let _wait = supervisor.board().wait("the controller manager to prepare the default namespace");
    let named = |name: &str| watcher::Config::default().fields(&format!("metadata.name={name}"));
    let account = View::start(
        supervisor,
        kube::Api::<ServiceAccount>::default_namespaced(client.clone()),
        named("default"),
        drop,
    );
    let ca = View::start(
        supervisor,
        kube::Api::<ConfigMap>::default_namespaced(client.clone()),
        named("kube-root-ca.crt"),
        drop,
    );
    for mut view in [account, ca] {
        view.wait_for(|items| items.values().next().copied()).await;
    }
}
