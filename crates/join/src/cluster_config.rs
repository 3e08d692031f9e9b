//! `/v1-k3s/config`: what a server tells its nodes, spelled as Go's encoder writes k3s's settings.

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
    flannel_external_ip: bool,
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
    /// Ours alone; k3s passes over keys that it does not know.
    certificate_lifetime_seconds: Option<u64>,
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
            egress_selector_mode: network.egress_mode.to_string(),
            // Told otherwise, a node would wait, tainted, for a cloud controller that does not run.
            disable_cloud_controller: true,
            disable_network_policy: disabled.network_policy,
            disable_kube_proxy: disabled.kube_proxy,
            disable_helm_controller: disabled.helm_controller,
            disable_load_balancer: disabled.packaged.contains(&Packaged::Servicelb),
            encrypt_secrets: encryption.is_some(),
            encrypt_provider: encryption.unwrap_or_default().to_string(),
            certificate_lifetime_seconds: Some(settings.certificate_lifetime.as_secs()),
            ..Self::default()
        }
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
