//! The manifests directory, and the static files beside it.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use anyhow::Result;
use coracle_manifests::{Settings, StaticFiles};

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    let layout = &context.settings.layout;
    for directory in [layout.server_manifests(), layout.server_static()] {
        // One that exists keeps its mode: it may be a link, or mounted read-only.
        if let Err(error) = DirBuilder::new().mode(0o700).create(&directory)
            && error.kind() != ErrorKind::AlreadyExists
        {
            tracing::warn!("Cannot create {}: {error}", directory.display());
        }
    }
    let disabled = context.settings.disabled.manifests.clone();
    coracle_manifests::start(&context.cluster, Settings { directory: layout.server_manifests(), disabled });
    started.routes.push(Arc::new(StaticFiles::new(layout.server_static())));
    Ok(())
}
