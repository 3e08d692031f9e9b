//! What a node says of the ports that load balancers ask for. It is an annotation on its own Node, so that it counts
//! for no other, and outlasts a restart of the node and a change of the leading server.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use coracle_watch::{Protocol, ServiceSpec};
use serde::{Deserialize, Serialize};

pub const ANNOTATION: &str = "coracle.io/load-balancer-ports";
/// A Node's annotations may have 256 KiB together.
pub const MOST_PORTS: usize = 2000;
pub const LONGEST_HOLDER: usize = 80;
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Port(pub Protocol, pub u16);

impl Port {
    pub(crate) fn all_of(spec: &ServiceSpec) -> impl Iterator<Item = Self> {
        spec.ports.iter().map(|port| Self(port.protocol, port.port))
    }

    pub(crate) fn protocol_name(self) -> String {
        self.0.lower_case().to_uppercase()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.1, self.protocol_name())
    }
}

impl From<Port> for String {
    fn from(port: Port) -> Self {
        port.to_string()
    }
}

impl TryFrom<String> for Port {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse =
            |(number, protocol): (&str, &str)| Some(Self(Protocol::parse(Some(protocol))?, number.parse().ok()?));
        text.split_once('/').and_then(parse).ok_or("not a port")
    }
}

/// A port that is in neither list has not been looked at for long enough.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub free: BTreeSet<Port>,
    /// With their holders, in words.
    pub held: BTreeMap<Port, String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    report: Report,
}

impl Report {
    /// What is not understood confirms nothing.
    pub fn parse(text: &str) -> Self {
        let stored = serde_json::from_str::<Stored>(text).ok().filter(|stored| stored.version == VERSION);
        let mut report = stored.map(|stored| stored.report).unwrap_or_default();
        report.free.retain(|port| !report.held.contains_key(port));
        report.held.values_mut().for_each(shorten);
        report
    }

    /// `None` if there is nothing to say.
    pub fn text(&self) -> Option<String> {
        serde_json::to_string(&Stored { version: VERSION, report: self.clone() })
            .ok()
            .filter(|_| *self != Self::default())
    }
}

pub fn shorten(holder: &mut String) {
    holder.truncate(holder.floor_char_boundary(LONGEST_HOLDER));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_version_is_read_and_written_and_nothing_else_confirms_a_port() {
        let text = r#"{"version":1,"free":["80/TCP","53/UDP"],"held":{"22/TCP":"the process sshd"}}"#;
        let report = Report::parse(text);
        assert_eq!(report.free, [Port(Protocol::Tcp, 80), Port(Protocol::Udp, 53)].into());
        assert_eq!(report.text().unwrap(), text);
        for other in [&text.replace(":1,", ":2,"), &text.replace("80/", "80000/"), &text[..30], ""] {
            assert_eq!(Report::parse(other).text(), None);
        }
    }
}
