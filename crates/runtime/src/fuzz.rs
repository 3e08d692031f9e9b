//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use serde_json::json;

use crate::containerd::template::render;

pub fn template(text: &str) {
    let fields = json!({"On": true, "None": null, "Word": "w", "List": ["x", "y"], "Map": {"k": {"V": 1}}});
    let line = match render(text, &fields) {
        Ok(rendered) => rendered.line_at(0),
        Err((line, _)) => line,
    };
    assert!((1..=1 + text.matches('\n').count()).contains(&line));
}
