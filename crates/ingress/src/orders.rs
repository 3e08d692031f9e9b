//! What the servers tell every node. Nodes of other releases read it too, so a new field needs a default.

use std::collections::BTreeMap;

use coracle_router::table::{Certificate, Certificates, Protocol, Routes};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Orders {
    /// Whether any Ingress is ours.
    pub serve: bool,
    pub routes: Routes,
    /// By the names that the routes use.
    pub backends: BTreeMap<String, Source>,
    /// From host to Secret.
    pub tls: BTreeMap<String, String>,
    /// Those of the Secrets in `tls` of which the server has seen a good version.
    pub secrets: BTreeMap<String, Certificate>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub protocol: Protocol,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// The node looks up the endpoints itself. `port` is the name of the Service's port, which may be empty.
    Service {
        key: String,
        port: String,
        is_ipv6: bool,
    },
    External {
        host: String,
        port: u16,
    },
}

impl Orders {
    /// By host. `last_good` makes up for what a server that has just started never saw, and is brought up to date.
    pub fn certificates(&self, last_good: &mut BTreeMap<String, Certificate>) -> Certificates {
        let newest = |key: &String| Some((key.clone(), self.secrets.get(key).or(last_good.get(key))?.clone()));
        *last_good = self.tls.values().filter_map(newest).collect();
        self.tls.iter().filter_map(|(host, key)| Some((host.clone(), last_good.get(key)?.clone()))).collect()
    }
}
