//! The built-in add-ons' halves on a server.

mod cloud;
mod helm;
mod ingress;
mod manifests;
mod retired;
mod runtimes;
mod usage;
mod volumes;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use coracle_addon::{Cluster, Desk, NodeRoutes};
use coracle_config::ServerSettings;
use coracle_control_plane::Plan;
use coracle_gateway::{Aggregated, Routes};
use coracle_pki::server::Issuer;
use coracle_tunnel::Dial;
use coracle_watch::{Node, View};
use futures::future::BoxFuture;

use crate::api::Api;

pub(crate) struct Context<'a> {
    pub(crate) settings: &'a ServerSettings,
    pub(crate) cluster: Cluster,
    pub(crate) api: &'a Api,
    pub(crate) plan: &'a Plan,
    pub(crate) issuer: &'a Arc<Issuer>,
    pub(crate) nodes: &'a View<Node>,
    /// Reaches nodes as kube-apiserver does.
    pub(crate) dialer: Arc<dyn Dial>,
    /// This server among the API's endpoints.
    pub(crate) advertised: SocketAddr,
}

#[derive(Default)]
pub(crate) struct Started {
    desks: Vec<(&'static str, Arc<dyn Desk>)>,
    /// For the supervisor's port.
    pub(crate) routes: Vec<Arc<dyn Routes>>,
    pub(crate) aggregated: Option<Aggregated>,
    /// Dials for kube-apiserver, in place of the context's dialer.
    pub(crate) egress: Option<Arc<dyn Dial>>,
    /// What must be in place before the server calls itself ready, as `status` names it after "waiting for".
    pub(crate) awaited: Vec<(&'static str, BoxFuture<'static, ()>)>,
}

pub(crate) fn start(context: &Context<'_>) -> Result<Started> {
    let mut started = Started::default();
    let parts =
        [cloud::start, helm::start, ingress::start, manifests::start, runtimes::start, usage::start, volumes::start];
    retired::start(context, &mut started)?;
    for start in parts {
        start(context, &mut started)?;
    }
    started.routes.push(Arc::new(NodeRoutes::new(context.nodes.clone(), std::mem::take(&mut started.desks))));
    Ok(started)
}
