//! The server role: datastore, keys, the Kubernetes control plane, and the gateway in front of them.

mod admin;
mod certificates;
mod check;
mod front;
mod storage;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
pub use check::check_server;
use coracle_components::{Components, Program};
use coracle_config::{AgentSettings, Secret, ServerSettings};
use coracle_control_plane::{Advertised, EGRESS_SOCKET, Plan};
use coracle_host::fs;
use coracle_host::net::Topology;
use coracle_join::{NodeIdentity, NodePasswords};
use coracle_pki::server::{Ca, Files, Issuer, Leaf};
use coracle_pki::{Lifetime, tls};
use coracle_supervise::{Backoff, Child, Supervisor, Tier};
use coracle_tunnel::{Direct, Egress};
use coracle_watch::View;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::runtime::watcher;
use tokio::sync::watch;

use certificates::Certificates;
use front::Front;

/// A server whose gateway answers, and whose API is on its way.
pub struct Server {
    /// How this server's own node joins; `None` with `--disable-agent`.
    pub local_agent: Option<AgentSettings>,
    /// Where other machines reach the API.
    pub advertised: SocketAddr,
    settings: ServerSettings,
    components: Components,
    supervisor: Supervisor,
    plan: Plan,
    certificates: Certificates,
    apiserver: Child,
    egress: Option<Egress>,
    client: kube::Client,
    api_ready: watch::Receiver<bool>,
    api_servers: watch::Receiver<std::collections::BTreeSet<SocketAddr>>,
}

impl Server {
    pub async fn start(settings: &ServerSettings, components: &Components, supervisor: &Supervisor) -> Result<Self> {
        let (layout, files) = (&settings.layout, Files::new(&settings.layout.server()));
        for dir in [layout.server(), files.tls(), files.cred()] {
            fs::create_private_dir(&dir)?;
        }
        let identity = NodeIdentity::load(&settings.node, layout)?;
        let (ranges, topology) = (settings.network.services.all(), Topology::read().await?);
        let addresses = coracle_network::claim_node_addresses(&settings.node.ips, ranges, &topology).await?;
        let advertised = SocketAddr::new(advertise_address(settings, &addresses), settings.listen.advertise_port);

        let datastore = storage::start(settings, supervisor).await?;
        let passwd = storage::bootstrapper(settings, supervisor)?.settle(&datastore).await?;
        let plan = Plan::new(settings, &datastore, advertised.ip());
        let issuer =
            Arc::new(Issuer::open(files.clone(), Lifetime::from_seconds(settings.certificate_lifetime.as_secs()))?);
        let certificates = Certificates::new(settings, &plan, &issuer, &identity.name, &addresses, advertised.ip());
        certificates.renew()?;
        issuer.write_kubeconfigs(&format!("https://{}", plan.apiserver_address()))?;

        let egress = start_egress(settings, &plan, supervisor)?;
        let apiserver = supervisor.spawn(plan.apiserver_process(&components.path(Program::KubeApiserver)));
        issuer.write_tokens(&passwd)?;
        let tls = tls::client(issuer.authority(Ca::Server).bundle(), Some(files.leaf(Leaf::Supervisor)))?;
        let api_ready =
            coracle_control_plane::follow_readiness(supervisor, &apiserver, plan.apiserver_address(), tls.clone());

        // Our own requests go through the gateway too: it holds them until the API is ready, and ends
        // a connection before its certificate expires.
        let listeners = front::listen(settings)?;
        let client = coracle_watch::api_client(format!("https://{}", local_api(settings)).parse()?, tls);
        let own =
            Advertised { server_name: identity.name.to_string(), address: advertised, shared: datastore.is_shared() };
        let api_servers = coracle_control_plane::keep_endpoints(supervisor, client.clone(), own);
        let passwords =
            NodePasswords::new(client.clone(), api_ready.clone(), (!settings.disabled.agent).then_some(identity));
        passwords.keep(supervisor, &coracle_watch::watch_nodes(supervisor, client.clone(), None));

        let server = Self {
            local_agent: settings.local_agent(Secret::new(issuer.token(&passwd.agent).reveal("node"))),
            advertised,
            settings: settings.clone(),
            components: components.clone(),
            supervisor: supervisor.clone(),
            plan,
            certificates,
            apiserver,
            egress,
            client,
            api_ready,
            api_servers,
        };
        Front { server: &server, issuer, passwd, passwords }.serve(listeners)?;
        Ok(server)
    }

    /// Starts what needs the API, and returns when a pod could be made in the default namespace.
    pub async fn finish(mut self) -> Result<()> {
        self.api_ready.wait_for(|ready| *ready).await?;
        let (supervisor, disabled) = (&self.supervisor, &self.settings.disabled);
        let mut clients = Vec::new();
        if !disabled.controller_manager {
            let program = self.components.path(Program::KubeControllerManager);
            clients.push((Leaf::ControllerClient, supervisor.spawn(self.plan.controller_manager_process(&program))));
        }
        if !disabled.scheduler {
            let program = self.components.path(Program::KubeScheduler);
            clients.push((Leaf::SchedulerClient, supervisor.spawn(self.plan.scheduler_process(&program))));
        }
        tracing::info!("The API is ready at https://{}", self.advertised);
        self.certificates.keep(supervisor, clients, self.apiserver, self.egress);
        supervisor
            .retry("Coracle's roles to be applied", Backoff::REMOTE, || {
                coracle_control_plane::grant_access(self.client.clone())
            })
            .await;
        let wait = supervisor.board().wait("the API's endpoints to be published");
        self.api_servers.wait_for(|published| !published.is_empty()).await?;
        drop(wait);
        if !disabled.controller_manager {
            wait_for_default_namespace(supervisor, &self.client).await;
        }
        Ok(())
    }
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

/// Where this machine reaches its own gateway.
fn local_api(settings: &ServerSettings) -> SocketAddr {
    SocketAddr::new(settings.local_supervisor().ip(), settings.listen.https_port)
}

fn start_egress(settings: &ServerSettings, plan: &Plan, supervisor: &Supervisor) -> Result<Option<Egress>> {
    let Some((path, configuration)) = plan.egress_configuration() else { return Ok(None) };
    fs::write_if_changed(&path, configuration, 0o600)?;
    let listener = coracle_host::socket::bind_private(&settings.layout.server().join(EGRESS_SOCKET))?;
    let egress = Egress::new(Arc::new(Direct));
    supervisor.background(Tier::Api, egress.clone().serve(tokio::net::UnixListener::from_std(listener)?));
    Ok(Some(egress))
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
