//! The manifests directory.

use anyhow::Result;

use super::{Context, Started};

pub(super) fn start(_context: &Context<'_>, _started: &mut Started) -> Result<()> {
    Ok(())
}
