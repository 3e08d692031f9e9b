//! A rootless node's ports, on its machine.

use anyhow::Result;
use coracle_rootless::Forwarder;

use super::Context;

pub(super) fn start(Context { node, api, shared, .. }: &Context<'_>) -> Result<()> {
    let Some(network) = node.settings.rootless.clone() else { return Ok(()) };
    let own_watch = || coracle_watch::watch_services(node.supervisor, api.as_proxy.clone());
    let forwarder = Forwarder {
        supervisor: node.supervisor.clone(),
        layout: node.settings.layout.clone(),
        network,
        node: node.identity.name.to_string(),
        nodes: shared.nodes.clone(),
        services: shared.services.clone().unwrap_or_else(own_watch),
    };
    forwarder.start();
    Ok(())
}
