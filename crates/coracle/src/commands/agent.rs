//! `coracle agent`: a node that joins a cluster.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use coracle_agent::choose_minor;
use coracle_components::Offer;
use coracle_config::{AgentFlags, AgentSettings, Resolved};
use coracle_supervise::Supervisor;

use crate::node::{self, Host, Node};

#[tokio::main]
pub async fn run(flags: AgentFlags) -> Result<ExitCode> {
    let (began, resolved) = (Instant::now(), flags.resolve());
    let settings = checked_settings(&resolved).await?;
    let node = Node {
        role: "agent",
        layout: &settings.layout,
        logging: &settings.logging,
        components: node::components_request(
            &settings.components,
            &settings.layout,
            coracle_agent::programs(&settings.node),
        ),
        kubeconfig: None,
    };
    let choose = async |offer: &Offer, supervisor: &Supervisor| choose_minor(&settings, offer, supervisor).await;
    node.run(choose, async |components, supervisor| {
        coracle_agent::start(&settings, None, components, supervisor).await?;
        tracing::info!("The node is ready, after {:.1} s", began.elapsed().as_secs_f64());
        Ok(())
    })
    .await
}

/// Every mistake at once, before anything starts or is written.
pub(super) async fn checked_settings(resolved: &Resolved) -> Result<AgentSettings> {
    let (settings, mut problems) = AgentSettings::best_effort(resolved, &Host::survey(resolved).await?.facts);
    coracle_agent::check_agent(&settings, &mut problems);
    node::check_exclusive(&settings.layout, settings.node.bind_address, &settings.ports(), &mut problems);
    Ok(problems.into_result(settings)?)
}
