//! `/v1-k3s/config`: what a server tells its nodes, spelled as Go's encoder writes k3s's settings.

use std::collections::BTreeMap;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_config::{Packaged, ServerSettings};
use coracle_pki::Lifetime;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ClusterConfig {
    #[serde(rename = "HTTPSPort")]
    pub https_port: u16,
    pub supervisor_port: u16,
    #[serde(rename = "ClusterIPRange")]
    pod_range: Option<Network>,
    #[serde(rename = "ClusterIPRanges")]
    pod_ranges: Option<Vec<Network>>,
    #[serde(rename = "ServiceIPRange")]
    service_range: Option<Network>,
    #[serde(rename = "ServiceIPRanges")]
    service_ranges: Option<Vec<Network>>,
    /// Go writes a missing address as an empty string.
    #[serde(rename = "ClusterDNS")]
    dns_address: Option<String>,
    #[serde(rename = "ClusterDNSs")]
    dns_addresses: Option<Vec<IpAddr>>,
    service_node_port_range: Option<PortRange>,
    pub cluster_domain: String,
    pub flannel_backend: String,
    #[serde(rename = "FlannelIPv6Masq")]
    pub flannel_ipv6_masq: bool,
    #[serde(rename = "FlannelExternalIP")]
    pub flannel_external_ip: bool,
    pub egress_selector_mode: String,
    #[serde(rename = "IPSECPSK")]
    pub ipsec_key: String,
    #[serde(rename = "MinTLSVersion")]
    pub min_tls_version: String,
    pub cipher_suites: Option<Vec<String>>,
    #[serde(rename = "DisableCCM")]
    pub disable_cloud_controller: bool,
    #[serde(rename = "DisableNPC")]
    pub disable_network_policy: bool,
    pub disable_kube_proxy: bool,
    disable_helm_controller: bool,
    #[serde(rename = "DisableServiceLB")]
    disable_load_balancer: bool,
    encrypt_secrets: bool,
    encrypt_provider: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub system_default_registry: String,
    /// These are ours alone; k3s passes over keys that it does not know.
    cloud_controller_turned_off: Option<bool>,
    certificate_lifetime_seconds: Option<u64>,
    #[serde(rename = "BuiltInDNS", skip_serializing_if = "Option::is_none")]
    built_in_dns: Option<bool>,
    /// The newest minor that any server had run when this one started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_minor: Option<coracle_components::Minor>,
}

impl ClusterConfig {
    pub fn of(settings: &ServerSettings) -> Self {
        let (network, disabled) = (&settings.network, &settings.disabled);
        let encryption = settings.control_plane.secrets_encryption;
        Self {
            https_port: settings.listen.https_port,
            supervisor_port: settings.listen.supervisor_port,
            pod_range: Some(Network(network.pods.primary())),
            pod_ranges: Some(network.pods.iter().map(Network).collect()),
            service_range: Some(Network(network.services.primary())),
            service_ranges: Some(network.services.iter().map(Network).collect()),
            dns_address: network.dns.first().map(IpAddr::to_string),
            dns_addresses: Some(network.dns.clone()),
            service_node_port_range: Some(PortRange {
                base: network.node_ports.first,
                size: network.node_ports.size(),
            }),
            cluster_domain: network.domain.to_string(),
            flannel_backend: network.flannel_backend.to_string(),
            flannel_ipv6_masq: network.flannel_ipv6_masq,
            flannel_external_ip: network.flannel_external_ip,
            built_in_dns: Some(!disabled.packaged.contains(&Packaged::Coredns)),
            egress_selector_mode: network.egress_mode.to_string(),
            disable_cloud_controller: !disabled.has_cloud_controller(),
            cloud_controller_turned_off: Some(disabled.cloud_controller),
            disable_network_policy: disabled.network_policy,
            disable_kube_proxy: disabled.kube_proxy,
            disable_helm_controller: disabled.helm_controller,
            disable_load_balancer: disabled.packaged.contains(&Packaged::Servicelb),
            encrypt_secrets: encryption.is_some(),
            encrypt_provider: encryption.unwrap_or_default().to_string(),
            system_default_registry: settings.system_default_registry.clone().unwrap_or_default(),
            certificate_lifetime_seconds: Some(settings.certificate_lifetime.as_secs()),
            ..Self::default()
        }
    }

    /// A plain upstream control plane says nothing of itself, and brings its own network, proxy and cloud.
    pub fn of_plain_cluster() -> Self {
        let (cluster_domain, flannel_backend) = ("cluster.local".to_owned(), "none".to_owned());
        Self {
            cluster_domain,
            flannel_backend,
            disable_kube_proxy: true,
            disable_cloud_controller: true,
            ..Self::default()
        }
    }

    /// Servers from before the split ports name only one.
    pub fn has_split_ports(&self) -> bool {
        self.supervisor_port != 0 && self.supervisor_port != self.https_port
    }

    pub fn pod_ranges(&self) -> Vec<IpNet> {
        list_or_single(&self.pod_ranges, self.pod_range).into_iter().map(|network| network.0).collect()
    }

    pub fn service_ranges(&self) -> Vec<IpNet> {
        list_or_single(&self.service_ranges, self.service_range).into_iter().map(|network| network.0).collect()
    }

    pub fn dns_addresses(&self) -> Vec<IpAddr> {
        list_or_single(&self.dns_addresses, self.dns_address.as_ref().and_then(|address| address.parse().ok()))
    }

    /// As opposed to a k3s server, whose add-ons are pods.
    pub fn is_from_coracle(&self) -> bool {
        self.cloud_controller_turned_off.is_some()
    }

    /// A k3s server runs CoreDNS pods instead.
    pub fn has_built_in_dns(&self) -> bool {
        self.built_in_dns == Some(true)
    }

    /// What all servers must agree on, by the flag that sets it.
    pub fn shared_settings(&self) -> BTreeMap<String, String> {
        fn list(items: Vec<impl ToString>) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
        }
        let provider = if self.encrypt_provider.is_empty() { "aescbc" } else { &self.encrypt_provider };
        let settings = [
            ("cluster-cidr", list(self.pod_ranges())),
            ("service-cidr", list(self.service_ranges())),
            ("cluster-dns", list(self.dns_addresses())),
            ("cluster-domain", self.cluster_domain.clone()),
            ("flannel-backend", self.flannel_backend.clone()),
            ("flannel-ipv6-masq", self.flannel_ipv6_masq.to_string()),
            ("flannel-external-ip", self.flannel_external_ip.to_string()),
            ("egress-selector-mode", self.egress_selector_mode.clone()),
            ("disable-network-policy", self.disable_network_policy.to_string()),
            ("disable-helm-controller", self.disable_helm_controller.to_string()),
            ("disable=servicelb", self.disable_load_balancer.to_string()),
            ("secrets-encryption", self.encrypt_secrets.to_string()),
            ("secrets-encryption-provider", provider.to_owned()),
            // Agents dial every server's address at this one port.
            ("supervisor-port", self.supervisor_port.to_string()),
        ];
        let ours = self.cloud_controller_turned_off.map(|off| ("disable-cloud-controller", off.to_string()));
        let dns = self.built_in_dns.map(|on| ("disable=coredns", (!on).to_string()));
        settings.into_iter().chain(ours).chain(dns).map(|(flag, value)| (flag.to_owned(), value)).collect()
    }

    /// One line for each setting that both name and that differs.
    pub fn differences(here: &BTreeMap<String, String>, there: &BTreeMap<String, String>) -> Vec<String> {
        let differing =
            here.iter().filter_map(|(flag, own)| Some((flag, own, there.get(flag).filter(|other| *other != own)?)));
        differing.map(|(flag, own, other)| format!("--{flag} is {own} here and {other} there")).collect()
    }

    pub fn certificate_lifetime(&self) -> Lifetime {
        self.certificate_lifetime_seconds.map_or(Lifetime::DEFAULT, Lifetime::from_seconds)
    }
}

fn list_or_single<T: Clone>(list: &Option<Vec<T>>, single: Option<T>) -> Vec<T> {
    list.clone().filter(|list| !list.is_empty()).unwrap_or_else(|| single.into_iter().collect())
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PortRange {
    base: u16,
    size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "GoNetwork", into = "GoNetwork")]
struct Network(IpNet);

#[derive(Serialize, Deserialize)]
struct GoNetwork {
    #[serde(rename = "IP")]
    address: IpAddr,
    #[serde(rename = "Mask")]
    mask: String,
}

impl From<Network> for GoNetwork {
    fn from(Network(network): Network) -> Self {
        let mask = match network.netmask() {
            IpAddr::V4(mask) => STANDARD.encode(mask.octets()),
            IpAddr::V6(mask) => STANDARD.encode(mask.octets()),
        };
        Self { address: network.addr(), mask }
    }
}

impl TryFrom<GoNetwork> for Network {
    type Error = String;

    fn try_from(GoNetwork { address, mask }: GoNetwork) -> Result<Self, String> {
        let bytes = STANDARD.decode(&mask).unwrap_or_default();
        // Go may hold an IPv4 mask in 16 bytes.
        let netmask = match address {
            IpAddr::V4(_) => bytes.last_chunk::<4>().map(|bytes| IpAddr::from(*bytes)),
            IpAddr::V6(_) => bytes.last_chunk::<16>().map(|bytes| IpAddr::from(*bytes)),
        };
        let network = netmask.and_then(|netmask| IpNet::with_netmask(address, netmask).ok());
        network.map(|network| Self(network.trunc())).ok_or_else(|| format!("{mask:?} is not a mask for {address}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_reply_in_the_style_of_2020_is_read() {
        let json = r#"{"HTTPSPort":6443,"ClusterIPRange":{"IP":"10.42.0.0","Mask":"//8AAA=="},"ClusterIPRanges":null,
            "ServiceIPRange":null,"ClusterDNS":"10.43.0.10","CipherSuites":null,"Unknown":[1]}"#;
        let config: ClusterConfig = serde_json::from_str(json).unwrap();
        assert_eq!(config.pod_ranges(), ["10.42.0.0/16".parse::<IpNet>().unwrap()]);
        assert_eq!(config.service_ranges(), []);
        assert_eq!(config.dns_addresses(), [IpAddr::from([10, 43, 0, 10])]);
        assert_eq!(config.certificate_lifetime(), Lifetime::DEFAULT);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_network_survives_the_wire(address: IpAddr, length in 0..=128u8) {
            let length = if address.is_ipv4() { length % 33 } else { length };
            let network = Network(IpNet::new(address, length).unwrap().trunc());
            prop_assert_eq!(serde_json::from_value::<Network>(serde_json::json!(network)).unwrap(), network);
        }
    }
}
