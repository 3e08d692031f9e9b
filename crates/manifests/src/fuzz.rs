//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use crate::parse::parse;

pub fn manifest(bytes: &[u8]) {
    for object in parse(bytes, true).map(|manifest| manifest.objects).unwrap_or_default() {
        assert!(serde_json::from_str::<serde_json::Value>(&object.json).is_ok(), "it is read again to be applied");
    }
}
