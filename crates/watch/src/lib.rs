//! Clients of the Kubernetes API, and slim views of cluster objects.

mod balanced;
mod client;
mod digest;
mod feed;
mod node;
mod pod;
mod service;
mod services;
mod slice;
mod view;

pub use balanced::{BALANCER_MANAGER, Balanced, Listed, POOL_LABEL};
pub use client::{Https, api_client, api_client_expecting, describe, describe_chain, has_code, https};
pub use digest::{NODE_DIGEST_PATH, follow_nodes, node_digest};
pub use feed::{Changed, Feed, Items};
pub use node::{DNS_ANNOTATION, FLANNEL_PREFIX, MARKS_ANNOTATION, Node, UNINITIALIZED_TAINT, watch_nodes};
pub use node::{INGRESS_ANNOTATION, INGRESS_OBSTACLE_ANNOTATION, INGRESS_PORTS};
pub use pod::{Pod, watch_pods};
pub use service::{Protocol, ServiceKind, ServicePort, ServiceSpec};
pub use services::{Service, watch_services};
pub use slice::{Endpoint, Hints, Slice, SlicePort, slice_addresses};
pub use view::View;

/// Where the built-in DNS listens, on each of a node's addresses. It is below the node ports and the ephemeral ones.
pub const DNS_PORT: u16 = 10053;
/// The key of the Service that leads there.
pub const DNS_SERVICE: &str = "kube-system/kube-dns";
/// With [`MANAGER`] as its value, it marks a Service as Coracle's own.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// The field manager of everything that Coracle applies.
pub const MANAGER: &str = "coracle";

/// Creates the object, or makes the fields that it sets true again.
pub async fn apply<K>(api: &kube::Api<K>, object: &K) -> kube::Result<K>
where
    K: kube::Resource + Clone + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug,
{
    let name = object.meta().name.as_deref().unwrap_or_default();
    api.patch(name, &kube::api::PatchParams::apply(MANAGER).force(), &kube::api::Patch::Apply(object)).await
}
