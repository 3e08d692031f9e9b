//! What k3s ran in place of the built-in parts, after a migration.

use anyhow::Result;
use coracle_manifests::Retirement;

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    if let Some(done) = Retirement::start(&context.cluster, &context.settings.layout.server())? {
        started.awaited.push(("k3s's packaged components to give way", Box::pin(done)));
    }
    Ok(())
}
