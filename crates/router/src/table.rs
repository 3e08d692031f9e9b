//! What the router serves. These types also travel from the servers to the nodes, so a new field needs a default.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The key of the rules that name no host, and of the certificate for a name that has none.
pub const ANY_HOST: &str = "";

/// A request goes to the best path of its exact host, else of its wildcard, else of [`ANY_HOST`], else to `default`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routes {
    /// By `shop.example`, `*.example` (one label) or [`ANY_HOST`], in lower case.
    pub hosts: BTreeMap<String, Vec<Path>>,
    pub default: Option<Route>,
}

/// The longest one that matches wins, an exact one before a prefix, and of equal ones the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub path: String,
    pub kind: PathKind,
    pub route: Route,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathKind {
    Exact,
    /// By whole segments.
    Prefix,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub action: Action,
    #[serde(default)]
    pub options: Options,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// To the [`Backend`] of this name. One that is unknown or has no endpoint answers 503.
    Forward(String),
    /// Also refuses every path that a backend might take for this one. Anyone may read `reason`.
    Refuse { status: u16, reason: String },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Plain HTTP is answered with 308.
    pub redirect_to_https: bool,
    /// In bytes. `None` takes a request's body of any length.
    pub body_limit: Option<u64>,
    /// Seconds from the end of a request to the start of its answer. `None` is [`ANSWER`](crate::limits::ANSWER).
    pub answer_timeout: Option<u32>,
    /// Seconds that a connection with a body or WebSocket under way may be silent.
    /// `None` is [`SILENCE`](crate::limits::SILENCE).
    pub silence_timeout: Option<u32>,
}

/// One port of a Service, on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backend {
    pub protocol: Protocol,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    Http1,
    /// HTTP/2 without TLS.
    H2c,
    /// HTTP/2 or HTTP/1.1, as the endpoint chooses. Its certificate is not checked.
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// Those that should get new requests. Requests under way to any other finish.
    Endpoints(Vec<SocketAddr>),
    /// Of an ExternalName Service: a name for cluster DNS, or an address.
    Name { host: String, port: u16 },
}

/// By host as in [`Routes::hosts`]. Without one for [`ANY_HOST`], the router signs its own.
pub type Certificates = BTreeMap<String, Certificate>;

/// PEM, as in a `kubernetes.io/tls` Secret. Clones share the text. See [`check_certificate`](crate::check_certificate).
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Certificate {
    pub chain: Arc<str>,
    pub key: Arc<str>,
}

impl fmt::Debug for Certificate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Certificate").finish_non_exhaustive()
    }
}
