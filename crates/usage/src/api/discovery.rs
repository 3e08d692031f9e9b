//! The documents that describe the API.

use serde_json::{Value, json};

use super::JSON;
use super::query::Resource;
use crate::{GROUP, GROUP_VERSION, VERSION};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const VERBS: [&str; 2] = ["get", "list"];
const KIND: &str = "x-kubernetes-group-version-kind";

/// With its content type. Only kube-apiserver itself asks for `/apis`.
pub(super) fn document(path: &str) -> Option<(&'static str, Value)> {
    let document = match path.trim_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["apis"] => return Some((AGGREGATED, aggregated())),
        ["apis", GROUP, VERSION] => resources(),
        ["openapi", "v2"] => open_api(false),
        ["openapi", "v3"] => {
            let hash = coracle_pki::sha256_hex(open_api(true).to_string().as_bytes());
            let url = format!("/openapi/v3/apis/{GROUP_VERSION}?hash={hash}");
            json!({"paths": {format!("apis/{GROUP_VERSION}"): {"serverRelativeURL": url}}})
        }
        ["openapi", "v3", "apis", GROUP, VERSION] => open_api(true),
        _ => return None,
    };
    Some((JSON, document))
}

fn group_version_kind(kind: &str) -> Value {
    json!({"group": GROUP, "version": VERSION, "kind": kind})
}

fn aggregated() -> Value {
    let resources = Resource::ALL.map(|resource| {
        json!({
            "resource": resource.plural(), "singularResource": "", "verbs": VERBS,
            "scope": if resource == Resource::Pods { "Namespaced" } else { "Cluster" },
            "responseKind": group_version_kind(resource.kind()),
        })
    });
    json!({
        "kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2", "metadata": {},
        "items": [{"metadata": {"name": GROUP}, "versions": [{"version": VERSION, "resources": resources}]}],
    })
}

fn resources() -> Value {
    let resources = Resource::ALL.map(|resource| {
        json!({
            "name": resource.plural(), "singularName": "", "verbs": VERBS,
            "namespaced": resource == Resource::Pods, "kind": resource.kind(),
        })
    });
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": GROUP_VERSION, "resources": resources})
}

fn schema_name(kind: &str) -> String {
    format!("io.k8s.metrics.pkg.apis.metrics.{VERSION}.{kind}")
}

fn field(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn schema(kind: &str, description: &str, mut properties: Value) -> Value {
    properties["apiVersion"] = field("string", "The group and version of this object.");
    properties["kind"] = field("string", "The kind of this object.");
    properties["metadata"] = field("object", "Standard metadata.");
    json!({"type": "object", "description": description, "properties": properties, KIND: [group_version_kind(kind)]})
}

fn open_api(is_v3: bool) -> Value {
    let home = if is_v3 { "#/components/schemas" } else { "#/definitions" };
    let reference = |kind: &str| json!({"$ref": format!("{home}/{}", schema_name(kind))});
    let mut usage = field("object", "Quantities of cpu, in cores, and of memory, as the working set in bytes.");
    usage["additionalProperties"] = json!({"type": "string"});
    let mut containers = field("array", "Each of the pod's running containers.");
    containers["items"] =
        json!({"type": "object", "properties": {"name": field("string", "Its name."), "usage": usage}});

    let mut schemas = json!({});
    for (resource, name, figures) in [(Resource::Nodes, "usage", usage), (Resource::Pods, "containers", containers)] {
        let (kind, list) = (resource.kind(), format!("{}List", resource.kind()));
        let properties = json!({
            "timestamp": field("string", "When the figures were taken."),
            "window": field("string", "The time before that over which the use of CPU is averaged."),
            name: figures,
        });
        schemas[schema_name(kind)] = schema(kind, "The present use of CPU and memory.", properties);
        let items = json!({"items": {"type": "array", "items": reference(kind)}});
        schemas[schema_name(&list)] = schema(&list, "A list of metrics.", items);
    }

    let mut paths = json!({});
    for (path, resource, operation) in [
        ("nodes", Resource::Nodes, "listMetricsV1beta1NodeMetrics"),
        ("nodes/{name}", Resource::Nodes, "readMetricsV1beta1NodeMetrics"),
        ("pods", Resource::Pods, "listMetricsV1beta1PodMetricsForAllNamespaces"),
        ("namespaces/{namespace}/pods", Resource::Pods, "listMetricsV1beta1NamespacedPodMetrics"),
        ("namespaces/{namespace}/pods/{name}", Resource::Pods, "readMetricsV1beta1NamespacedPodMetrics"),
    ] {
        let is_list = operation.starts_with("list");
        let in_path = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let in_query = ["labelSelector", "fieldSelector"].into_iter().filter(|_| is_list);
        let parameters = in_path.map(|name| (name, "path")).chain(in_query.map(|name| (name, "query")));
        let parameters = parameters.map(|(name, place)| {
            let (key, kind) = if is_v3 { ("schema", json!({"type": "string"})) } else { ("type", json!("string")) };
            json!({"name": name, "in": place, "required": place == "path", key: kind})
        });
        let answer = reference(&format!("{}{}", resource.kind(), if is_list { "List" } else { "" }));
        let (key, answer) = if is_v3 { ("content", json!({JSON: {"schema": answer}})) } else { ("schema", answer) };
        paths[format!("/apis/{GROUP_VERSION}/{path}")] = json!({
            "parameters": parameters.collect::<Vec<_>>(),
            "get": {
                "operationId": operation, "responses": {"200": {"description": "OK", key: answer}},
                "x-kubernetes-action": if is_list { "list" } else { "get" }, KIND: group_version_kind(resource.kind()),
            },
        });
    }
    let info = json!({"title": GROUP, "version": VERSION});
    match is_v3 {
        true => json!({"openapi": "3.0.0", "info": info, "paths": paths, "components": {"schemas": schemas}}),
        false => json!({"swagger": "2.0", "info": info, "paths": paths, "definitions": schemas}),
    }
}
