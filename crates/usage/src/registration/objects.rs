//! The objects that make the API known.

use std::net::{IpAddr, SocketAddr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_watch::{MANAGED_BY, MANAGER};
use serde_json::{Value, json};

use crate::{GROUP, READER, VERSION};

pub(super) const NAMESPACE: &str = "kube-system";
/// Not `metrics-server`, which a user's own has.
pub(super) const SERVICE: &str = "coracle-metrics";
pub(crate) const HOST: &str = "coracle-metrics.kube-system.svc";
pub(crate) const SERVICE_PORT: u16 = 443;
pub(super) const API_SERVICE: &str = "v1beta1.metrics.k8s.io";
pub(super) const READER_ROLE: &str = "coracle:metrics-reader";
pub(super) const AGGREGATED_ROLE: &str = "system:aggregated-metrics-reader";
pub(super) const SLICE_LABEL: &str = "endpointslice.kubernetes.io/managed-by=metrics.coracle.io";

pub(super) const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
pub(super) const SERVICES: &str = "/api/v1/namespaces/kube-system/services";
pub(super) const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices";
pub(super) const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
pub(super) const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
pub(crate) const SERVICE_LIST: &str =
    "/api/v1/namespaces/kube-system/services?fieldSelector=metadata.name%3Dcoracle-metrics";
pub(crate) const SLICE_LIST: &str = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices\
                                     ?labelSelector=endpointslice.kubernetes.io/managed-by%3Dmetrics.coracle.io";

const RBAC: &str = "rbac.authorization.k8s.io";

/// This server.
#[derive(Clone)]
pub(crate) struct Own {
    pub(crate) server: String,
    pub(crate) endpoint: SocketAddr,
    /// The CA file that verifies its certificate.
    pub(crate) bundle: Vec<u8>,
    /// The one in that file that signs.
    pub(crate) signer: String,
    pub(crate) reserved: Vec<IpAddr>,
}

fn object(api_version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"]) = (api_version.into(), kind.into());
    rest["metadata"]["name"] = name.into();
    rest["metadata"]["labels"][MANAGED_BY] = MANAGER.into();
    rest
}

pub(super) fn api_service(own: &Own) -> Value {
    let spec = json!({
        "group": GROUP, "version": VERSION, "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": NAMESPACE, "name": SERVICE, "port": SERVICE_PORT},
        "caBundle": STANDARD.encode(&own.bundle),
    });
    object("apiregistration.k8s.io/v1", "APIService", API_SERVICE, json!({"spec": spec}))
}

/// While CAs are replaced, servers' bundles differ, and any will do that has our signer.
pub(super) fn trusts(api_service: &Value, own: &Own) -> bool {
    let bundle = STANDARD.decode(api_service["spec"]["caBundle"].as_str().unwrap_or_default()).unwrap_or_default();
    bundle == own.bundle || String::from_utf8_lossy(&bundle).contains(&own.signer)
}

pub(super) fn service() -> Value {
    let spec = json!({"type": "ClusterIP", "ports": [{"name": "https", "protocol": "TCP", "port": SERVICE_PORT}]});
    object("v1", "Service", SERVICE, json!({"spec": spec}))
}

/// Each server writes its own, so none is listed that cannot answer.
pub(super) fn slice(own: &Own) -> Value {
    let name = format!("{SERVICE}-{}", &coracle_pki::sha256_hex(own.server.as_bytes())[..10]);
    let (label, manager) = SLICE_LABEL.split_once('=').unwrap_or_default();
    let slice = json!({
        "metadata": {"labels": {label: manager, "kubernetes.io/service-name": SERVICE}},
        "addressType": if own.endpoint.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": [{"addresses": [own.endpoint.ip().to_string()], "conditions": {"ready": true}}],
        "ports": [{"name": "https", "protocol": "TCP", "port": own.endpoint.port()}],
    });
    object("discovery.k8s.io/v1", "EndpointSlice", &name, slice)
}

/// What kube-apiserver dials for our Service, or for one of its slices.
pub(crate) fn destination(object: &Value) -> Option<SocketAddr> {
    let (address, ports) = match object.get("spec") {
        Some(spec) => (&spec["clusterIP"], &spec["ports"]),
        None => (&object["endpoints"][0]["addresses"][0], &object["ports"]),
    };
    let port = u16::try_from(ports[0]["port"].as_u64()?).ok()?;
    Some(SocketAddr::new(address.as_str()?.parse().ok()?, port)).filter(|_| is_marked(object))
}

pub(super) fn is_marked(object: &Value) -> bool {
    object["metadata"]["labels"][MANAGED_BY] == MANAGER
}

pub(super) fn reader_role() -> Value {
    let rule = json!({"apiGroups": [""], "resources": ["nodes/metrics", "nodes/stats"], "verbs": ["get"]});
    object(&format!("{RBAC}/v1"), "ClusterRole", READER_ROLE, json!({"rules": [rule]}))
}

pub(super) fn reader_binding() -> Value {
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": READER_ROLE},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": READER}],
    });
    object(&format!("{RBAC}/v1"), "ClusterRoleBinding", READER_ROLE, binding)
}

pub(super) fn aggregated_role() -> Value {
    let rule = json!({"apiGroups": [GROUP], "resources": ["pods", "nodes"], "verbs": ["get", "list", "watch"]});
    let mut role = object(&format!("{RBAC}/v1"), "ClusterRole", AGGREGATED_ROLE, json!({"rules": [rule]}));
    for wider in ["view", "edit", "admin"] {
        role["metadata"]["labels"][format!("{RBAC}/aggregate-to-{wider}")] = "true".into();
    }
    role
}
