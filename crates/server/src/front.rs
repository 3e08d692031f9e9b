//! Puts the gateway and its routes on the public ports.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use coracle_config::ServerSettings;
use coracle_control_plane::{Keyring, Plan};
use coracle_gateway::{Aggregated, Config, Credentials, Gateway, Limits, Pem, Policy, Routes};
use coracle_host::notify::FileWatch;
use coracle_join::{ClusterConfig, JoinRoutes, NodePasswords, Reserved};
use coracle_pki::server::{Ca, Files, Issuer, Leaf};
use coracle_supervise::Tier;
use coracle_tunnel::TunnelServer;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::Server;
use crate::for_servers::ForServers;
use crate::metrics::MetricsRoutes;
use crate::node_digest::NodeDigest;

pub(crate) struct Listeners {
    supervisor: TcpListener,
    /// Only when the supervisor's routes have moved to a port of their own.
    api: Option<TcpListener>,
}

pub(crate) fn listen(settings: &ServerSettings) -> Result<Listeners> {
    let listen = &settings.listen;
    let bind = |port: u16| {
        let address = SocketAddr::new(listen.bind_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port);
        coracle_host::ports::listen(address)
            .and_then(TcpListener::from_std)
            .with_context(|| format!("cannot listen on {address}"))
    };
    let api = (listen.https_port != listen.supervisor_port).then(|| bind(listen.https_port)).transpose()?;
    Ok(Listeners { supervisor: bind(listen.supervisor_port)?, api })
}

pub(crate) fn policy(plan: &Plan) -> Result<Policy, Vec<String>> {
    Policy::from_apiserver_args(|name| plan.apiserver.get_all(name).into_iter().map(str::to_owned).collect())
}

pub(crate) struct Front<'a> {
    pub(crate) server: &'a Server,
    pub(crate) trust: Arc<crate::trust::Trust>,
    pub(crate) issuer: Arc<Issuer>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) encryption: Arc<coracle_encryption::Encryption>,
    pub(crate) tunnels: Arc<TunnelServer>,
    pub(crate) passwords: Arc<NodePasswords>,
    pub(crate) addons: Vec<Arc<dyn Routes>>,
    pub(crate) aggregated: Option<Aggregated>,
}

impl Front<'_> {
    pub(crate) fn serve(mut self, listeners: Listeners) -> Result<()> {
        let server = self.server;
        let policy = policy(&server.plan).map_err(|refusals| anyhow!(refusals.join("\n")))?;
        let client_cas = policy.client_ca_file().map(|file| server.settings.layout.server().join(file));
        let sources = Sources::new(self.issuer.files(), client_cas);
        let (credentials, current) = watch::channel(parse(&sources.read()?)?);
        server
            .supervisor
            .task("reloading the gateway's certificates", move || sources.clone().follow(credentials.clone()));
        let config = Config {
            policy,
            credentials: current,
            upstream: server.api.apiserver.as_ref().map(|_| server.plan.apiserver_address()),
            ready: server.api.ready.clone(),
            limits: Limits::default(),
        };
        let gateway = Gateway::with_revocations(config, self.aggregated.take(), Some(self.trust.revoked.subscribe()));
        let mut on_both_ports = server.hub.as_ref().map(|hub| hub.routes.clone()).unwrap_or_default();
        on_both_ports.push(Arc::new(NodeDigest { nodes: server.nodes.clone(), api_ready: server.api.ready.clone() }));
        let metrics = MetricsRoutes::new(&server.settings, server.api.client.clone(), &server.supervisor);
        let mut routes = std::mem::take(&mut self.addons);
        routes.push(self.trust.clone());
        routes.extend([Arc::new(metrics) as Arc<dyn Routes>, self.tunnels.clone(), Arc::new(self.join_routes()?)]);
        routes.extend(on_both_ports.clone());
        for (listener, routes) in
            [(listeners.supervisor, routes)].into_iter().chain(listeners.api.map(|api| (api, on_both_ports)))
        {
            let gateway = gateway.clone();
            server.supervisor.service(Tier::Api, |stop| async move { gateway.serve(listener, routes, stop).await });
        }
        Ok(())
    }

    fn join_routes(self) -> Result<JoinRoutes> {
        let server = self.server;
        let mut config = ClusterConfig::of(&server.settings);
        config.ipsec_key =
            String::from_utf8_lossy(&coracle_host::fs::read(&self.issuer.files().ipsec_key())?).trim().to_owned();
        config.kubernetes_minor = Some(server.cluster_minor);
        config.min_tls_version = server.plan.apiserver.get("tls-min-version").unwrap_or_default().to_owned();
        config.cipher_suites =
            server.plan.apiserver.get("tls-cipher-suites").map(|list| list.split(',').map(str::to_owned).collect());
        Ok(JoinRoutes {
            passwd: self.keyring.passwd(),
            servers: Arc::new(ForServers {
                snapshots: crate::snapshots::Remote::new(&server.settings, server.api.client.clone()),
                files: self.issuer.files().clone(),
                etcd: server.settings.uses_managed_etcd().then(|| crate::etcd::access(&server.settings)),
                encryption: self.encryption,
                keyring: self.keyring,
                ledger: server.ledger.clone(),
            }),
            issuer: self.issuer,
            config,
            reserved: Reserved {
                names: server.certificates.names.of_the_api(),
                service_ranges: server.settings.network.services.all().to_vec(),
            },
            passwords: self.passwords,
            registrations: Default::default(),
            api: server.api.client.clone(),
            api_ready: server.api.ready.clone(),
            api_servers: server.api.servers.clone(),
        })
    }
}

/// The files behind the gateway's credentials. kube-apiserver follows edits to its client CAs, so the gateway must too.
#[derive(Clone)]
struct Sources([Option<PathBuf>; 6]);

impl Sources {
    fn new(files: &Files, client_cas: Option<PathBuf>) -> Self {
        let (serving, proxy, roots) =
            (files.leaf(Leaf::Gateway), files.leaf(Leaf::AuthProxy), files.authority(Ca::Server));
        Self([
            Some(serving.certificate),
            Some(serving.key),
            client_cas,
            Some(proxy.certificate),
            Some(proxy.key),
            Some(roots.certificate),
        ])
    }

    fn read(&self) -> Result<[Vec<u8>; 6]> {
        let mut contents: [Vec<u8>; 6] = Default::default();
        for (content, path) in contents.iter_mut().zip(&self.0) {
            *content = path.as_deref().map(coracle_host::fs::read).transpose()?.unwrap_or_default();
        }
        Ok(contents)
    }

    async fn follow(self, credentials: watch::Sender<Arc<Credentials>>) -> Result<()> {
        let mut files = FileWatch::new(self.0.iter().flatten().map(PathBuf::as_path))?;
        let mut applied = None;
        loop {
            let contents = self.read()?;
            if applied.as_ref() != Some(&contents) {
                credentials.send_replace(parse(&contents)?);
                applied = Some(contents);
            }
            files.changed().await?;
        }
    }
}

fn parse(
    [serving_chain, serving_key, client_cas, front_proxy_chain, front_proxy_key, upstream_roots]: &[Vec<u8>; 6],
) -> Result<Arc<Credentials>> {
    let pem = Pem { serving_chain, serving_key, client_cas, front_proxy_chain, front_proxy_key, upstream_roots };
    Ok(Arc::new(Credentials::from_pem(pem)?))
}
