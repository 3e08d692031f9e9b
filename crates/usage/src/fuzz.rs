//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use crate::kubelet::exposition;

pub fn exposition(text: &str) {
    let _ = exposition::parse(text, 0);
}
