//! Local volumes.

use anyhow::Result;

use super::Context;

pub(super) fn start(Context { node, link, .. }: &Context<'_>) -> Result<()> {
    coracle_volumes::node::start(node.supervisor, link, node.settings.layout.agent_volumes());
    Ok(())
}
