//! `coracle server`: a control plane, and a node that joins it.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use coracle_agent::LocalServer;
use coracle_components::{Components, Offer};
use coracle_config::{Resolved, Secret, ServerFlags, ServerSettings};
use coracle_host::net::Topology;
use coracle_server::upgrade;
use coracle_server::{NodeAhead, Server, snapshots};
use coracle_supervise::Supervisor;
use sd_notify::NotifyState;

use crate::node::{self, Host, Node};

pub fn run(flags: ServerFlags) -> Result<ExitCode> {
    let resolved = flags.resolve();
    // SAFETY: the first other thread is the runtime's, which starts below.
    if let Some(code) = unsafe { node::rootless::wrap(&resolved) }? {
        return Ok(code);
    }
    // SAFETY: as above.
    unsafe { node::hide_secrets() };
    serve(&resolved)
}

#[tokio::main]
async fn serve(resolved: &Resolved) -> Result<ExitCode> {
    let began = Instant::now();
    let settings = checked_settings(resolved).await?;
    let mut programs = coracle_server::programs(&settings);
    if !settings.disabled.agent {
        programs.extend(coracle_agent::programs(&settings.node));
    }
    let mut node = Node {
        role: "server",
        layout: &settings.layout,
        logging: &settings.logging,
        components: node::components_request(&settings.components, &settings.layout, programs),
        kubeconfig: Some(settings.kubeconfig.path.clone()),
    };
    if settings.datastore.cluster_reset {
        node.components.programs = snapshots::reset_programs(&settings);
        let reset = node.once(async |programs, supervisor| snapshots::reset(&settings, programs, supervisor).await);
        super::print(Box::pin(reset).await?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let choose = async |offer: &Offer, supervisor: &Supervisor| upgrade::choose(&settings, offer, supervisor).await;
    node.run(choose, async |components, supervisor| {
        start(&settings, components, supervisor).await?;
        tracing::info!(
            "The cluster is ready, after {:.1} s. Next:\n\n    coracle kubectl get nodes\n    \
             export KUBECONFIG={}    # for your own kubectl or helm\n    coracle status\n",
            began.elapsed().as_secs_f64(),
            settings.kubeconfig.path.display()
        );
        Ok(())
    })
    .await
}

async fn start(settings: &ServerSettings, components: &Components, supervisor: &Supervisor) -> Result<()> {
    let local = |api, advertised| LocalServer { api, advertised, is_etcd_member: settings.runs_etcd() };
    let mut starting = Box::pin(Server::start(settings, components, supervisor));
    let mut server = tokio::select! {
        server = &mut starting => server?,
        Some(NodeAhead { agent, local_api, advertised }) = coracle_server::node_ahead(settings) => {
            let agent = coracle_agent::start_ahead(&agent, local(local_api, advertised), components, supervisor);
            return tokio::try_join!(async { starting.await?.finish().await }, agent).map(drop);
        }
    };
    if settings.disabled.apiserver {
        // Whoever starts the servers one after another must go on to one that has an API.
        let _ = sd_notify::notify(&[NotifyState::Ready]);
    }
    server.let_api_load().await;
    let (local, local_agent) = (local(server.local_api, server.advertised), server.local_agent.take());
    let agent = async {
        let Some(agent) = &local_agent else { return Ok(()) };
        coracle_agent::start(agent, Some(local), components, supervisor).await
    };
    tokio::try_join!(server.finish(), agent).map(drop)
}

/// Every mistake at once, before anything starts or is written.
pub(super) async fn checked_settings(resolved: &Resolved) -> Result<ServerSettings> {
    let host = Host::survey(resolved).await?;
    let (mut settings, mut problems) = ServerSettings::best_effort(resolved, &host.facts);
    if node::has_started_over() && settings.join.token.is_some() {
        // The token may have been rotated since it was given.
        let in_force = coracle_config::read_text(&settings.layout.server_token()).ok();
        settings.join.token = in_force.map(|text| Secret::new(text.trim())).or(settings.join.token);
    }
    for warning in coracle_server::follow_etcd_data(&mut settings) {
        eprintln!("warning: {warning}");
    }
    check(&settings, &host.topology, &mut problems);
    node::check_exclusive(&settings.layout, settings.listen.bind_address, &settings.ports(), &mut problems);
    Ok(problems.into_result(settings)?)
}

/// All but who else has the data directory or the ports.
pub(super) fn check(settings: &ServerSettings, topology: &Topology, problems: &mut coracle_config::Problems) {
    coracle_server::check_server(settings, topology, problems);
    if !settings.disabled.agent {
        coracle_agent::check_node(&settings.node, problems);
        coracle_agent::check_runtime(&settings.runtime, problems);
        coracle_agent::check_containerd(&settings.layout, &settings.runtime, problems);
    }
}
