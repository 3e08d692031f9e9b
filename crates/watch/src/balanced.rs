//! What the built-in load balancer, and the proxy on its behalf, read of a Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;

use crate::Protocol;

/// The field manager of the statuses that the built-in load balancer writes, by which they are told from others.
pub const BALANCER_MANAGER: &str = "coracle-servicelb";
/// On a Service and on a Node.
pub const POOL_LABEL: &str = "svccontroller.k3s.cattle.io/lbpool";

/// Addresses, each with the ports that were confirmed for it.
pub type Listed = BTreeMap<IpAddr, BTreeSet<(Protocol, u16)>>;

/// Of a LoadBalancer Service that has no class, and whose addresses no other controller has written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balanced {
    pub uid: String,
    pub version: String,
    pub pool: Option<String>,
    /// It has `spec.loadBalancerIP`.
    pub asks_for_address: bool,
    /// Its status. A port that was added to the Service since is not in here.
    pub listed: Listed,
}

impl Balanced {
    pub(crate) fn of(service: &core::Service) -> Option<Self> {
        let (metadata, spec) = (&service.metadata, service.spec.as_ref()?);
        if spec.type_.as_deref() != Some("LoadBalancer") || spec.load_balancer_class.is_some() {
            return None;
        }
        let entries = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref());
        let entries = entries.unwrap_or_default();
        // The list is one field, which belongs to whoever changed it last.
        let managers = metadata.managed_fields.iter().flatten();
        let is_ours = managers
            .filter(|entry| entry.manager.as_deref() == Some(BALANCER_MANAGER))
            .filter_map(|entry| entry.fields_v1.as_ref())
            .any(|fields| fields.0["f:status"]["f:loadBalancer"]["f:ingress"].is_object());
        let port = |it: &core::PortStatus| Some((Protocol::parse(Some(&it.protocol))?, u16::try_from(it.port).ok()?));
        let listed = entries.iter().filter_map(|entry| {
            Some((entry.ip.as_ref()?.parse().ok()?, entry.ports.iter().flatten().filter_map(port).collect()))
        });
        (is_ours || entries.is_empty()).then(|| Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            version: metadata.resource_version.clone().unwrap_or_default(),
            pool: metadata.labels.as_ref().and_then(|labels| labels.get(POOL_LABEL).cloned()),
            asks_for_address: spec.load_balancer_ip.as_ref().is_some_and(|address| !address.is_empty()),
            listed: listed.collect(),
        })
    }

    pub fn lists(&self, address: IpAddr, port: (Protocol, u16)) -> bool {
        self.listed.get(&address).is_some_and(|ports| ports.contains(&port))
    }
}
