//! The Kubernetes API as this server has it: its own kube-apiserver, or a balancer to those of other servers.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_balancer::{Balancer, HttpsProbe, Servers};
use coracle_components::{Components, Program};
use coracle_config::ServerSettings;
use coracle_control_plane::{Plan, follow_readiness, follow_remote_readiness};
use coracle_pki::server::{Ca, Issuer, Leaf};
use coracle_supervise::{Child, Supervisor, Tier};
use rustls::ClientConfig;
use tokio::sync::watch;

type Addresses = BTreeSet<SocketAddr>;

pub(crate) struct Api {
    pub(crate) apiserver: Option<Child>,
    pub(crate) client: kube::Client,
    /// The supervisor's identity.
    pub(crate) tls: ClientConfig,
    pub(crate) ready: watch::Receiver<bool>,
    /// The API's endpoints.
    pub(crate) servers: watch::Receiver<Addresses>,
    /// Feeds `servers` where this server helps to write the endpoints.
    pub(crate) published: Option<watch::Sender<Addresses>>,
}

/// Our own requests go through a gateway too: it holds them until the API is ready, and ends a connection
/// before its certificate expires.
pub(crate) fn local_address(settings: &ServerSettings) -> SocketAddr {
    match settings.disabled.apiserver {
        true => SocketAddr::new(settings.network.loopback(), settings.join.lb_server_port),
        false => SocketAddr::new(settings.local_supervisor().ip(), settings.listen.https_port),
    }
}

impl Api {
    pub(crate) fn start(
        settings: &ServerSettings,
        plan: &Plan,
        issuer: &Issuer,
        components: &Components,
        supervisor: &Supervisor,
    ) -> Result<Self> {
        let identity = issuer.files().leaf(Leaf::Supervisor);
        let tls = coracle_pki::tls::client(issuer.authority(Ca::Server).bundle(), Some(identity))?;
        let local = local_address(settings);
        let client = coracle_watch::api_client(format!("https://{local}").parse()?, tls.clone());
        issuer.write_gateway_kubeconfigs(&format!("https://{local}"))?;
        if settings.disabled.apiserver {
            issuer.write_kubeconfigs(&format!("https://{local}"))?;
            let servers = coracle_etcd::follow_api_addresses(supervisor, &crate::etcd::access(settings));
            start_balancer(local, servers.clone(), tls.clone(), supervisor)?;
            let ready = follow_remote_readiness(supervisor, local, tls.clone());
            return Ok(Self { apiserver: None, client, tls, ready, servers, published: None });
        }
        issuer.write_kubeconfigs(&format!("https://{}", plan.apiserver_address()))?;
        let apiserver = supervisor.spawn(plan.apiserver_process(&components.path(Program::KubeApiserver)));
        let ready = follow_readiness(supervisor, &apiserver, plan.apiserver_address(), tls.clone());
        let (published, servers) = watch::channel(Addresses::new());
        if settings.uses_managed_etcd() {
            coracle_etcd::keep_api_addresses(supervisor, &crate::etcd::access(settings), servers.clone());
        }
        Ok(Self { apiserver: Some(apiserver), client, tls, ready, servers, published: Some(published) })
    }
}

fn start_balancer(
    address: SocketAddr,
    mut known: watch::Receiver<Addresses>,
    tls: ClientConfig,
    supervisor: &Supervisor,
) -> Result<()> {
    let listener = coracle_host::ports::listen(address).with_context(|| format!("cannot listen on {address}"))?;
    let (listed, servers) = watch::channel(Servers::default());
    Balancer::start(supervisor, "API balancer", listener, servers, Arc::new(HttpsProbe::new(tls, None, "/readyz")));
    supervisor.background(Tier::Api, async move {
        loop {
            let preferred = known.borrow_and_update().iter().map(ToString::to_string).collect();
            listed.send_replace(Servers { preferred, fallback: Vec::new() });
            if known.changed().await.is_err() {
                return;
            }
        }
    });
    Ok(())
}
