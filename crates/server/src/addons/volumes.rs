//! Local volumes.

use anyhow::Result;
use coracle_config::Packaged;
use coracle_volumes::server::{self, Settings};

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    let Context { settings, cluster, nodes, .. } = context;
    if settings.disabled.packaged.contains(&Packaged::LocalStorage) {
        server::step_aside(cluster);
        return Ok(());
    }
    let chosen = settings.local_storage_path.clone();
    let own = Settings { is_root_chosen: chosen.is_some(), root: chosen.unwrap_or_else(|| settings.layout.storage()) };
    let running = server::start(cluster, nodes, own);
    started.desks.push((coracle_volumes::PART, running.desk));
    started.awaited.push(("the class local-path", running.installed));
    Ok(())
}
