//! Ingress objects, as routes for each node.

use anyhow::Result;
use coracle_config::Packaged;

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    let Context { settings, cluster, nodes, .. } = context;
    if settings.disabled.packaged.contains(&Packaged::Traefik) {
        coracle_ingress::step_aside(cluster);
        return Ok(());
    }
    let serving = coracle_ingress::serve(cluster, (*nodes).clone(), settings.ingress_allow_external_name);
    started.desks.push((coracle_ingress::PART, serving.desk));
    started.awaited.push(("the IngressClass coracle", serving.class));
    Ok(())
}
