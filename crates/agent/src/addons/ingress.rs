//! Ingress objects, as routes for each node.

use anyhow::Result;

use super::Context;

pub(super) fn start(_context: &Context<'_>) -> Result<()> {
    Ok(())
}
