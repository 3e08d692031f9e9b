//! Ingress objects, as routes for each node.

use anyhow::Result;
use coracle_ingress::{HostPorts, OnNode};
use coracle_network::Attached;
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Context;

pub(super) fn start(Context { node, api, shared, link }: &Context<'_>) -> Result<()> {
    let (supervisor, client, services) = (node.supervisor.clone(), api.as_proxy.clone(), shared.services.clone());
    let attached = (!node.has_own_cni()).then(|| Attached::new(node.settings.layout.clone()));
    let half = OnNode {
        name: node.identity.name.to_string(),
        addresses: [&node.addresses[..], &node.settings.node.external_ips].concat(),
        resolvers: node.cluster.dns_addresses().into_iter().map(|address| (address, 53).into()).collect(),
        services: Box::new(move || {
            services.clone().unwrap_or_else(|| coracle_watch::watch_services(&supervisor, client.clone()))
        }),
        host_ports: Box::new(move || attached.clone().map_or_else(|| stream::empty().boxed(), host_ports)),
    };
    half.start(node.supervisor, link, api.as_kubelet.clone(), shared.nodes.clone());
    Ok(())
}

/// Whoever keeps the host ports reads the same records, and says when they cannot be read.
fn host_ports(attached: Attached) -> BoxStream<'static, HostPorts> {
    let changes = stream::unfold(attached.watch().ok(), |records| async {
        let mut records = records?;
        records.changed().await.ok().map(|()| ((), Some(records)))
    });
    stream::iter([()]).chain(changes).map(move |()| attached.tcp_host_ports().unwrap_or_default()).boxed()
}
