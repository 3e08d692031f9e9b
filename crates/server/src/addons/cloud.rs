//! The cloud controller and the load balancer.

use anyhow::Result;
use coracle_cloud::CloudController;
use coracle_config::Packaged;
use coracle_pki::server::{Ca, Leaf};

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, _started: &mut Started) -> Result<()> {
    let Context { settings, cluster, issuer, .. } = context;
    let disabled = &settings.disabled;
    if !disabled.agent {
        let (admin, nodes, name) = (cluster.admin.clone(), context.nodes.clone(), cluster.server.clone());
        coracle_cloud::keep_control_plane_role(&cluster.supervisor, admin, nodes, name, !disabled.apiserver);
    }
    if disabled.has_cloud_controller() {
        let identity = issuer.files().leaf(Leaf::CloudControllerClient);
        let tls = coracle_pki::tls::client(issuer.authority(Ca::Server).bundle(), Some(identity))?;
        let url = format!("https://{}", crate::api::local_address(settings)).parse()?;
        let coracle_config::CloudController { leader_elect, verbosity } = settings.control_plane.cloud_controller;
        CloudController { client: coracle_watch::api_client(url, tls), leader_elect, verbosity }.start(cluster);
    }
    if disabled.packaged.contains(&Packaged::Servicelb) {
        coracle_cloud::clear_load_balancers(cluster);
    } else {
        coracle_cloud::start_load_balancer(cluster);
    }
    Ok(())
}
