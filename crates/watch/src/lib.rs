//! Clients of the Kubernetes API, and slim views of cluster objects.

mod client;
mod node;
mod pod;
mod slice;
mod view;

pub use client::{Https, api_client, api_client_expecting, describe, describe_chain, has_code, https};
pub use node::{Node, watch_nodes};
pub use pod::{Pod, watch_pods};
pub use slice::slice_addresses;
pub use view::{Items, View};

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
