//! What Coracle reads of a Service.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;

use crate::Balanced;
use crate::slice::compact;

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const NOT_FOR_THE_PROXY: [&str; 2] = ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// As the API spells it.
    pub fn parse(name: Option<&str>) -> Option<Self> {
        match name {
            None | Some("TCP") => Some(Self::Tcp),
            Some("UDP") => Some(Self::Udp),
            Some("SCTP") => Some(Self::Sctp),
            Some(_) => None,
        }
    }

    /// As nftables and SRV records spell it.
    pub fn lower_case(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServiceKind {
    #[default]
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceSpec {
    pub kind: ServiceKind,
    /// Seconds since 1970.
    pub created: i64,
    /// None for a headless or an ExternalName Service.
    pub cluster_ips: Vec<IpAddr>,
    pub external_name: Option<Box<str>>,
    pub ports: Vec<ServicePort>,
    pub external_ips: Vec<IpAddr>,
    /// From the status, without those whose `ipMode` is `Proxy`.
    pub load_balancer_ips: Vec<IpAddr>,
    /// Set if it is for the built-in load balancer.
    pub balanced: Option<Box<Balanced>>,
    /// Empty means anyone.
    pub source_ranges: Vec<IpNet>,
    pub internal_local: bool,
    /// `externalTrafficPolicy: Local`.
    pub external_local: bool,
    pub health_check_port: Option<u16>,
    /// Set with `sessionAffinity: ClientIP`.
    pub affinity_seconds: Option<u32>,
    pub publish_not_ready: bool,
    /// It has a label for which kube-proxy would leave it alone.
    pub other_proxy: bool,
    /// Coracle made it.
    pub built_in: bool,
}

impl ServiceSpec {
    /// Whether the built-in load balancer may answer in this address's family. A proxy admits anyone in a family
    /// that the source ranges leave out, so that one is not served.
    pub fn balances_family_of(&self, address: IpAddr) -> bool {
        let is_alike = |other: IpAddr| other.is_ipv4() == address.is_ipv4();
        self.cluster_ips.iter().copied().any(is_alike)
            && (self.source_ranges.is_empty() || self.source_ranges.iter().map(IpNet::addr).any(is_alike))
    }

    pub fn slim(service: core::Service) -> Self {
        let balanced = Balanced::of(&service).map(Box::new);
        // Other load balancers enforce the annotation themselves.
        let annotated = service.metadata.annotations.as_ref().and_then(|all| all.get(SOURCE_RANGES));
        let annotated = annotated.filter(|_| balanced.is_some()).map(|list| list.split(',').map(Into::into).collect());
        let (spec, labels) = (service.spec.unwrap_or_default(), service.metadata.labels.unwrap_or_default());
        let balancers = service.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let balancers = balancers.into_iter().filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
        let ports = spec.ports.into_iter().flatten().filter_map(|port| {
            Some(ServicePort {
                protocol: Protocol::parse(port.protocol.as_deref())?,
                port: number(port.port)?,
                node_port: port.node_port.and_then(number),
                name: port.name.unwrap_or_default(),
            })
        });
        let timeout = spec.session_affinity_config.and_then(|config| config.client_ip?.timeout_seconds);
        let timeout = timeout.and_then(|seconds| u32::try_from(seconds).ok()).unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let ranges = spec.load_balancer_source_ranges.filter(|it| !it.is_empty()).or(annotated).into_iter().flatten();
        Self {
            kind: match spec.type_.as_deref() {
                Some("NodePort") => ServiceKind::NodePort,
                Some("LoadBalancer") => ServiceKind::LoadBalancer,
                Some("ExternalName") => ServiceKind::ExternalName,
                _ => ServiceKind::ClusterIp,
            },
            created: service.metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            cluster_ips: addresses(spec.cluster_ips.into_iter().flatten()),
            external_name: spec.external_name.map(Into::into),
            ports: compact(ports),
            external_ips: addresses(spec.external_ips.into_iter().flatten()),
            load_balancer_ips: addresses(balancers.filter_map(|ingress| ingress.ip)),
            balanced,
            // The API lets these keep the spaces of a comma-separated annotation.
            source_ranges: compact(ranges.filter_map(|range| Some(range.trim().parse::<IpNet>().ok()?.trunc()))),
            internal_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            external_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            health_check_port: spec.health_check_node_port.and_then(number),
            affinity_seconds: (spec.session_affinity.as_deref() == Some("ClientIP")).then_some(timeout),
            publish_not_ready: spec.publish_not_ready_addresses.unwrap_or_default(),
            other_proxy: NOT_FOR_THE_PROXY.iter().any(|label| labels.contains_key(*label)),
            built_in: labels.get(crate::MANAGED_BY).is_some_and(|manager| manager == crate::MANAGER),
        }
    }
}

fn number(port: i32) -> Option<u16> {
    u16::try_from(port).ok().filter(|port| *port != 0)
}

fn addresses(texts: impl Iterator<Item = String>) -> Vec<IpAddr> {
    compact(texts.filter_map(|text| text.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_labels_that_kube_proxy_passes_over_count_whatever_their_value() {
        let is_passed_over = |label: &str| {
            let mut service = core::Service::default();
            service.metadata.labels = Some([(label.to_owned(), String::new())].into());
            ServiceSpec::slim(service).other_proxy
        };
        assert!(is_passed_over("service.kubernetes.io/headless"));
        assert!(is_passed_over("service.kubernetes.io/service-proxy-name"));
        assert!(!is_passed_over("app"));
    }
}
