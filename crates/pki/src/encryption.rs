//! kube-apiserver's configuration for Secrets that are encrypted at rest.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Aescbc,
    Secretbox,
}

/// A configuration with one new key. `identity` follows it, so that Secrets from before stay readable.
pub(crate) fn new_configuration(provider: Provider) -> Vec<u8> {
    let name = match provider {
        Provider::Aescbc => "aescbc",
        Provider::Secretbox => "secretbox",
    };
    let key = json!({"name": format!("{name}key"), "secret": STANDARD.encode(crate::random_bytes::<32>())});
    let resource = json!({"resources": ["secrets"], "providers": [{name: {"keys": [key]}}, {"identity": {}}]});
    let kind = "EncryptionConfiguration";
    json!({"kind": kind, "apiVersion": "apiserver.config.k8s.io/v1", "resources": [resource]}).to_string().into_bytes()
}

pub(crate) fn first_state(configuration: &[u8]) -> Vec<u8> {
    format!("start-{}", crate::sha256_hex(configuration)).into_bytes()
}
