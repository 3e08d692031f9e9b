//! What should be in the kernel and in the file.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use coracle_watch::Items;

use crate::Policy;
use crate::members::{members, namespace_of};
use crate::plan::Plan;
use crate::pod::{Attached, Pod};
use crate::render::{Cluster, Router, render};
use crate::routers::Routers;
use crate::saved::Known;
use crate::selector::Labels;
use crate::spec::Specs;
use crate::stand_in::{self, StandIn};

/// The rules, and the least from which they can be made again.
pub fn decide(
    settings: &Policy,
    attached: &mut [Attached],
    specs: &Specs,
    pods: &Items<Arc<Pod>>,
    namespaces: &Items<Labels>,
    dns_hosts: &BTreeSet<IpAddr>,
    routers: &Routers,
) -> (Plan, Known) {
    if specs.is_empty() {
        return Default::default();
    }
    for Attached { attachment, pod } in &mut *attached {
        if let Some(listed) = pods.get(&attachment.key()).filter(|listed| listed.uid == attachment.uid) {
            *pod = Some(listed.clone());
        }
    }
    let hosts = || dns_hosts.iter().chain(&settings.node_ips).copied().collect();
    let dns = settings.dns.as_ref().map(|service| StandIn::dns(&settings.cluster_ranges, service, hosts()));
    let members = members(&settings.node_name, pods, attached);
    let traefik = StandIn::traefik(&settings.cluster_ranges, routers.hosts.clone());
    let router = settings.router_group.map(|group| Router {
        group,
        stand_in: &traefik,
        addresses: routers,
        cluster_ranges: &settings.cluster_ranges,
    });
    let stand_ins: Vec<_> = dns.iter().chain(Some(&traefik).filter(|_| !routers.hosts.is_empty())).collect();
    let (plan, mentioned) = render(&Cluster { specs, namespaces, members: &members, stand_ins: &stand_ins, router });

    let kept = pods.iter().filter(|(key, pod)| pod.node == settings.node_name || mentioned.contains(key.as_str()));
    let pods: Items<_> = kept.map(|(key, pod)| (key.clone(), pod.clone())).collect();
    let spaces = pods.keys().map(|key| namespace_of(key)).chain([stand_in::NAMESPACE]);
    let spaces: BTreeSet<_> = spaces.chain(attached.iter().map(|known| &*known.attachment.namespace)).collect();
    let namespaces =
        spaces.into_iter().filter_map(|name| Some((name.to_owned(), namespaces.get(name)?.clone()))).collect();
    let (dns_hosts, routers) = (dns_hosts.clone(), routers.clone());
    (plan, Known { specs: specs.clone(), attached: attached.to_vec(), pods, namespaces, dns_hosts, routers })
}
