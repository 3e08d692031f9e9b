//! Arguments, readiness and endpoints of kube-apiserver, the controller manager and the scheduler.

mod access;
mod bootstrap;
mod datastore;
mod dns;
mod endpoints;
mod plan;
mod readiness;

pub use access::grant_access;
pub use bootstrap::{BootstrapError, Bootstrapper, Keyring, ROTATION_NOTE};
pub use datastore::Datastore;
pub use dns::{keep_dns_service, remove_dns_service};
pub use endpoints::{Advertised, Agreement, Disagreement, SharedSettings, keep_endpoints};
pub use plan::{EGRESS_SOCKET, Plan};
pub use readiness::{first_answer, follow_readiness, follow_remote_readiness};

/// A Kubernetes object from its JSON form, which is shorter and easier to hold against the API's documents.
fn object<K: serde::de::DeserializeOwned>(json: serde_json::Value) -> Result<K, String> {
    serde_json::from_value(json).map_err(|error| error.to_string())
}
