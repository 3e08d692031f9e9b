//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use crate::Registries;
use crate::rewrite::rewritten;

/// A path that containerd asks for, and from the next line on `registries.yaml`.
pub fn registries(text: &str) {
    let (path, file) = text.split_once('\n').unwrap_or((text, ""));
    let Ok(registries) = Registries::parse("registries.yaml".as_ref(), file, true) else { return };
    registries.containerd_credentials();
    for endpoint in registries.by_name.values().flat_map(|registry| &registry.endpoints) {
        let path = rewritten(&endpoint.rewrites, path).unwrap_or_default();
        assert!(!path.contains(['?', '#', '%', '\\']) && path.split('/').all(|part| part != ".."));
    }
}
