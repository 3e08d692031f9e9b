//! What the load balancer reads of a Node.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_supervise::Supervisor;
use coracle_watch::{Items, POOL_LABEL, View};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher;

use crate::report::{ANNOTATION, Report};

pub const ENABLE_LABEL: &str = "svccontroller.k3s.cattle.io/enablelb";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// When the Node was made, in seconds.
    pub created: i64,
    pub internal: Vec<IpAddr>,
    pub external: Vec<IpAddr>,
    pub is_ready: bool,
    /// `None` without the label.
    pub is_enabled: Option<bool>,
    pub pool: Option<String>,
    pub report: Report,
}

impl Host {
    /// All, or only the one with this name.
    pub fn watch(supervisor: &Supervisor, client: &kube::Client, only: Option<&str>) -> View<Self> {
        let field_selector = only.map(|name| format!("metadata.name={name}"));
        let config = watcher::Config { field_selector, ..Default::default() };
        View::start(supervisor, kube::Api::all(client.clone()), config, Self::slim)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.internal.iter().chain(&self.external).copied()
    }

    fn slim(node: Node) -> Self {
        let (status, mut labels) = (node.status.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
        let addresses = |kind: &str| -> Vec<IpAddr> {
            let of_kind = status.addresses.iter().flatten().filter(|address| address.type_ == kind);
            let parsed = of_kind.filter_map(|address| address.address.parse::<IpAddr>().ok());
            // Every node would send its own local traffic to the Service.
            parsed.filter(|address| !address.is_loopback() && !address.is_unspecified()).collect()
        };
        let annotation = node.metadata.annotations.as_ref().and_then(|all| all.get(ANNOTATION));
        Self {
            created: node.metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            internal: addresses("InternalIP"),
            external: addresses("ExternalIP"),
            is_ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
            is_enabled: labels.get(ENABLE_LABEL).map(|value| value == "true"),
            pool: labels.remove(POOL_LABEL),
            report: annotation.map(|text| Report::parse(text)).unwrap_or_default(),
        }
    }
}

/// Without the addresses that are another Node's internal one. Of several that name one as internal, the oldest has it.
pub fn without_borrowed_addresses(hosts: &Items<Host>) -> Cow<'_, Items<Host>> {
    let mut oldest_first: Vec<_> = hosts.iter().collect();
    oldest_first.sort_by_key(|(_, host)| host.created);
    let mut owners = BTreeMap::new();
    for (name, host) in oldest_first {
        host.internal.iter().for_each(|address| _ = owners.entry(*address).or_insert(name));
    }
    let mut trusted = Cow::Borrowed(hosts);
    for (name, host) in hosts {
        let is_own = |address: &IpAddr| owners.get(address).is_none_or(|owner| *owner == name);
        if !host.addresses().all(|address| is_own(&address))
            && let Some(host) = trusted.to_mut().get_mut(name)
        {
            host.internal.retain(is_own);
            host.external.retain(is_own);
        }
    }
    trusted
}
