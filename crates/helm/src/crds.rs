//! The two kinds, with k3s's names and fields.

use coracle_watch::{MANAGED_BY, MANAGER};
use serde_json::{Value, json};

use crate::api::{Api, GROUP};

const PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Succeeds once both are served.
pub(crate) async fn establish(api: &Api) -> Result<(), String> {
    let mut is_served = true;
    for definition in [chart(), config()] {
        let name = definition["metadata"]["name"].as_str().unwrap_or_default();
        let applied = api.apply(&format!("{PATH}/{name}"), &definition).await?;
        let mut conditions = applied["status"]["conditions"].as_array().into_iter().flatten();
        is_served &= conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True");
    }
    if is_served { Ok(()) } else { Err("they are not served yet".into()) }
}

fn field(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn typed(fields: &[(&str, &str, &str)]) -> Value {
    Value::Object(fields.iter().map(|(name, kind, text)| ((*name).to_owned(), field(kind, text))).collect())
}

/// The fields that both kinds have.
fn shared(own: &[(&str, &str, &str)]) -> Value {
    #[rustfmt::skip]
    let both = [
        ("valuesContent", "string", "Values, as YAML text."),
        ("values", "object", "Values that win over valuesContent."),
        ("valuesSecrets", "array", "Secrets of this namespace whose keys hold values."),
        ("failurePolicy", "string", "What follows when the release has failed: reinstall (default), retry or abort."),
        ("serverSide", "string", "Whether helm applies on the server's side: false (default), true or auto."),
        ("forceConflicts", "boolean", "With serverSide, take over fields that others manage."),
    ];
    let mut fields = typed(&[own, &both].concat());
    fields["values"]["x-kubernetes-preserve-unknown-fields"] = true.into();
    fields["failurePolicy"]["enum"] = ["reinstall", "retry", "abort"].as_slice().into();
    fields["serverSide"]["enum"] = ["true", "false", "auto"].as_slice().into();
    let mut secret = typed(&[
        ("name", "string", "The Secret's name."),
        ("keys", "array", "Its keys to read, weakest first."),
        ("ignoreUpdates", "boolean", "The Secret may be missing, and a change to it starts no upgrade."),
    ]);
    secret["keys"]["items"] = json!({"type": "string"});
    fields["valuesSecrets"]["items"] = json!({"type": "object", "properties": secret});
    fields
}

fn chart() -> Value {
    let mut spec = shared(&[
        ("chart", "string", "A name in repo, or an https://, http:// or oci:// address."),
        ("chartContent", "string", "A chart's archive in base64. It wins over chart."),
        ("repo", "string", "The address of a chart repository."),
        ("version", "string", "A version or a range; the latest by default."),
        ("targetNamespace", "string", "The release's namespace; this object's by default."),
        ("createNamespace", "boolean", "Make the target namespace if it is missing."),
        ("set", "object", "Single values, which win over all others."),
        ("repoCA", "string", "Certificates in PEM that vouch for the chart's source."),
        ("repoCAConfigMap", "object", "A ConfigMap with more such certificates."),
        ("authSecret", "object", "A Secret with username and password, or tls.crt and tls.key."),
        ("dockerRegistrySecret", "object", "A Secret with .dockerconfigjson, for an OCI registry."),
        ("authPassCredentials", "boolean", "Send the password to other hosts that the repository names."),
        ("insecureSkipTLSVerify", "boolean", "Do not check the certificate of the chart's source."),
        ("plainHTTP", "boolean", "Reach the OCI registry without TLS."),
        ("takeOwnership", "boolean", "Adopt objects that exist already."),
        ("timeout", "string", "How long helm waits for each hook; 300s by default."),
        ("backOffLimit", "integer", "How often a failure is tried again; 1000 by default."),
        ("bootstrap", "boolean", "Changes nothing: no chart needs a node or a network."),
    ]);
    spec["set"]["additionalProperties"] = json!({"x-kubernetes-int-or-string": true});
    for reference in ["repoCAConfigMap", "authSecret", "dockerRegistrySecret"] {
        spec[reference]["properties"] = typed(&[("name", "string", "Its name, in this namespace.")]);
    }
    let condition = |name: &str, field: &str| format!(".status.conditions[?(@.type=='{name}')].{field}");
    let column = |name: &str, kind: &str, path: &str, priority: u8| json!({"name": name, "type": kind, "jsonPath": path, "priority": priority});
    let mut definition = definition("HelmChart", "hc", spec);
    let version = &mut definition["spec"]["versions"][0];
    version["subresources"] = json!({"status": {}});
    version["schema"]["openAPIV3Schema"]["properties"]["status"] = open("What became of the release.");
    version["additionalPrinterColumns"] = Value::Array(vec![
        column("Repo", "string", ".spec.repo", 0),
        column("Chart", "string", ".spec.chart", 0),
        column("Version", "string", ".spec.version", 0),
        column("TargetNamespace", "string", ".spec.targetNamespace", 0),
        column("Bootstrap", "boolean", ".spec.bootstrap", 1),
        column("Failed", "string", &condition("Failed", "status"), 0),
        column("State", "string", &condition("Deployed", "reason"), 0),
        column("Revision", "integer", ".status.revision", 0),
        column("Age", "date", ".metadata.creationTimestamp", 0),
        column("Message", "string", &condition("Deployed", "message"), 1),
    ]);
    definition
}

fn config() -> Value {
    definition("HelmChartConfig", "hcc", shared(&[]))
}

fn open(description: &str) -> Value {
    json!({"type": "object", "description": description, "x-kubernetes-preserve-unknown-fields": true})
}

fn definition(kind: &str, short: &str, fields: Value) -> Value {
    // Unknown fields are kept, so that they can be reported and are not lost on the way back to k3s.
    let mut spec = open("What to install, and how.");
    spec["properties"] = fields;
    let singular = kind.to_ascii_lowercase();
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{singular}s.{GROUP}"), "labels": {MANAGED_BY: MANAGER}},
        "spec": {
            "group": GROUP, "scope": "Namespaced",
            "names": {"kind": kind, "singular": singular, "plural": format!("{singular}s"), "shortNames": [short]},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}},
            }],
        },
    })
}
