//! The metrics API.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use coracle_config::Packaged;
use coracle_pki::Chain;
use coracle_usage::MetricsApi;

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    let Context { settings, plan, api, .. } = context;
    if api.apiserver.is_none() {
        return Ok(());
    }
    // Where agents open their tunnels.
    let listen = &settings.listen;
    let port = if listen.supervisor_port == listen.https_port { listen.advertise_port } else { listen.supervisor_port };
    let endpoint = SocketAddr::new(context.advertised.ip(), port);
    let named_by = |flag: &str| {
        let file = plan.apiserver.get(flag).filter(|file| !file.is_empty()).context("it is empty");
        let chain = file.and_then(|file| Ok(Chain::load(&settings.layout.server().join(file))?));
        chain.with_context(|| format!("the metrics API cannot use kube-apiserver's --{flag}"))
    };
    let (proxy, proxy_cas) = match (named_by("proxy-client-cert-file"), named_by("requestheader-client-ca-file")) {
        (Ok(proxy), Ok(proxy_cas)) => (proxy, proxy_cas),
        (Err(error), _) | (_, Err(error)) => {
            context.cluster.supervisor.board().warn("metrics API's certificates", format!("{error:#}"));
            // An APIService that nobody answers for holds up the deletion of namespaces.
            coracle_usage::step_aside(context.cluster.clone(), endpoint, api.servers.clone());
            return Ok(());
        }
    };
    let running = MetricsApi {
        is_enabled: !settings.disabled.packaged.contains(&Packaged::MetricsServer),
        cluster: context.cluster.clone(),
        issuer: context.issuer.clone(),
        proxy_cas,
        proxy_name: proxy.first().common_name.clone(),
        direct: coracle_watch::api_client(format!("https://{}", plan.apiserver_address()).parse()?, api.tls.clone()),
        nodes: context.nodes.clone(),
        dialer: context.dialer.clone(),
        endpoint,
        local: settings.local_supervisor(),
        servers: api.servers.clone(),
        reserved: settings.network.dns.to_vec(),
    }
    .start()?;
    (started.aggregated, started.egress) = (Some(running.aggregated), Some(running.egress));
    started.awaited.push(("the metrics API", running.settled));
    Ok(())
}
