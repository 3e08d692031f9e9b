//! Requests for objects of any kind, as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use coracle_watch::{describe, describe_chain};
use http::{Method, Request};
use http_body_util::BodyExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::object::{Address, Kind, OWNER_LABEL, OWNER_NAME, PRUNE_LABEL, owner_hash};
use crate::plan::Live;

/// Not the built-in parts' manager, or a file would take away the fields that they set.
pub(crate) const MANAGER: &str = "coracle-manifests";
/// Longer than the API waits for a webhook.
const PATIENCE: Duration = Duration::from_secs(40);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub(crate) const JSON: &str = "application/json";
pub(crate) const ONLY_METADATA: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// 0 without an answer.
    pub code: u16,
    pub message: String,
    /// The fields that the API found fault with.
    pub fields: Vec<String>,
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self { code: 0, message, fields: Vec::new() }
    }
}

impl Refusal {
    /// For an object that was applied, with the fix if YAML has made a number or a boolean of some text.
    pub(crate) fn explained(self, is_secret: bool) -> String {
        let mut found = self.message.split("expected string, got &value.valueUnstructured{Value:").skip(1);
        let is_unquoted = found.any(|value| !value.starts_with("map[") && !value.starts_with('['));
        let hint = if is_unquoted { "; a number or a boolean stands where text must, so put it in quotes" } else { "" };
        (if is_secret { self.without_values() } else { self.message }) + hint
    }

    /// The API and its webhooks quote the values that they refuse.
    pub(crate) fn without_values(self) -> String {
        let is_missing_namespace = self.code == 404 && self.message.starts_with("namespaces \"");
        if self.code == 0 || is_missing_namespace {
            return self.message;
        }
        let fields = if self.fields.is_empty() { String::new() } else { format!(" over {}", self.fields.join(", ")) };
        let fix = "`kubectl apply --server-side --dry-run=server` shows why";
        format!("the API refused it{fields} (status {}); {fix}", self.code)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Resource {
    plural: String,
    pub is_namespaced: bool,
    can_list: bool,
}

impl Resource {
    pub(crate) fn path(&self, address: &Address) -> String {
        let within = address.namespace.as_ref().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("{}{within}/{}/{}", base(&address.kind), self.plural, utf8_percent_encode(&address.name, ESCAPED))
    }
}

fn base(kind: &Kind) -> String {
    format!("/{}/{}", if kind.group.is_empty() { "api" } else { "apis" }, kind.api_version())
}

pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub(crate) fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(crate) fn parsed(answer: &[u8]) -> Result<Value, Refusal> {
    serde_json::from_slice(answer).map_err(|error| format!("the API's answer is not JSON: {error}").into())
}

#[derive(Clone)]
pub(crate) struct Api(pub kube::Client);

impl Api {
    /// Goes below the client's own handling of errors, which logs them.
    async fn exchange(&self, request: http::request::Builder, body: String) -> Result<Bytes, Refusal> {
        let exchange = async {
            let request = request.body(body.into_bytes().into()).map_err(|error| error.to_string())?;
            let (head, body) = self.0.send(request).await.map_err(describe)?.into_parts();
            Ok::<_, String>((head.status, body.collect().await.map_err(|error| describe_chain(&error))?.to_bytes()))
        };
        let late = |_| format!("the API gave no answer in {} s", PATIENCE.as_secs());
        let (code, answer) = tokio::time::timeout(PATIENCE, exchange).await.map_err(late)??;
        if code.is_success() {
            return Ok(answer);
        }
        let status: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let message = status["message"].as_str().map_or_else(|| format!("the API answered {code}"), str::to_owned);
        let fields = each(&status["details"]["causes"]).filter_map(|cause| cause["field"].as_str());
        Err(Refusal { code: code.as_u16(), message, fields: fields.map(str::to_owned).collect() })
    }

    pub(crate) async fn send(&self, method: Method, path: &str, form: &str, body: String) -> Result<Bytes, Refusal> {
        self.exchange(Request::builder().method(method).uri(path).header("content-type", form), body).await
    }

    /// Null if there is no such thing.
    pub(crate) async fn get(&self, path: &str, form: &str) -> Result<Value, Refusal> {
        match self.exchange(Request::get(path).header("accept", form), String::new()).await {
            Err(Refusal { code: 404, .. }) => Ok(Value::Null),
            answer => parsed(&answer?),
        }
    }

    pub(crate) async fn apply(&self, path: &str, patch: String) -> Result<Bytes, Refusal> {
        let path = format!("{path}?fieldManager={MANAGER}&force=true");
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", patch).await
    }

    /// Only if it has not changed since it was seen: another file may have taken it over.
    pub(crate) async fn delete(&self, path: &str, uid: &str, version: &str) -> Result<(), Refusal> {
        let options = json!({
            "apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": "Background",
            "preconditions": {"uid": uid, "resourceVersion": version},
        });
        match self.send(Method::DELETE, path, JSON, options.to_string()).await {
            Ok(_) | Err(Refusal { code: 404, .. }) => Ok(()),
            Err(refusal) => Err(refusal),
        }
    }
}

/// The kinds that the API serves, asked for one version at a time and kept for one pass.
pub(crate) struct Discovery<'a> {
    api: &'a Api,
    known: BTreeMap<String, Result<BTreeMap<String, Resource>, Refusal>>,
}

impl<'a> Discovery<'a> {
    pub(crate) fn new(api: &'a Api) -> Self {
        Self { api, known: BTreeMap::new() }
    }

    pub(crate) fn forget(&mut self, kind: &Kind) {
        self.known.remove(&base(kind));
    }

    pub(crate) async fn find(&mut self, kind: &Kind) -> Result<Option<Resource>, Refusal> {
        let base = base(kind);
        if !self.known.contains_key(&base) {
            let resources = self.api.get(&base, JSON).await.map(|list| resources(&list));
            self.known.insert(base.clone(), resources);
        }
        self.known[&base].as_ref().map(|resources| resources.get(&kind.name).cloned()).map_err(Refusal::clone)
    }

    /// In another version, if its own is no longer served.
    async fn find_any(&mut self, kind: &Kind) -> Result<Option<(Kind, Resource)>, Refusal> {
        if let Some(resource) = self.find(kind).await? {
            return Ok(Some((kind.clone(), resource)));
        }
        let group = self.api.get(&format!("/apis/{}", kind.group), JSON).await?;
        let versions = each(&group["versions"]).map(|version| text(&version["groupVersion"]));
        let others: Vec<Kind> = versions.filter_map(|version| Kind::new(&version, &kind.name)).collect();
        for other in others {
            if let Some(resource) = self.find(&other).await? {
                return Ok(Some((other, resource)));
            }
        }
        Ok(None)
    }

    /// The objects of these kinds that belong to the Addon, each once, and not those that are being deleted.
    pub(crate) async fn labelled(&mut self, addon: &str, kinds: Vec<Kind>) -> Result<Vec<Live>, Refusal> {
        let (mut found, mut seen) = (Vec::new(), Vec::<Kind>::new());
        for kind in kinds {
            if seen.iter().any(|seen| seen.is(&kind.group, &kind.name)) {
                continue;
            }
            let Some((kind, resource)) = self.find_any(&kind).await?.filter(|(_, found)| found.can_list) else {
                continue;
            };
            let path =
                format!("{}/{}?labelSelector={OWNER_LABEL}%3D{}", base(&kind), resource.plural, owner_hash(addon));
            let list = self.api.get(&path, ONLY_METADATA).await?;
            // Controllers copy labels to the objects that they make, but not the annotation with them.
            let own = each(&list["items"]).map(|item| &item["metadata"]);
            let own = own.filter(|about| about["annotations"][OWNER_NAME] == addon);
            found.extend(own.filter(|about| about["deletionTimestamp"].is_null()).map(|about| Live {
                address: Address {
                    kind: kind.clone(),
                    namespace: resource.is_namespaced.then(|| text(&about["namespace"])),
                    name: text(&about["name"]),
                },
                uid: text(&about["uid"]),
                version: text(&about["resourceVersion"]),
                is_protected: about["labels"][PRUNE_LABEL] == "false",
                defines: None,
            }));
            seen.push(kind);
        }
        Ok(found)
    }

    /// Of an object that [`Self::labelled`] gave.
    pub(crate) async fn path(&mut self, address: &Address) -> Result<String, Refusal> {
        let resource = self.find(&address.kind).await?;
        Ok(resource.ok_or_else(|| format!("the API no longer serves {}", address.kind))?.path(address))
    }
}

fn resources(list: &Value) -> BTreeMap<String, Resource> {
    let whole = each(&list["resources"]).filter(|resource| !text(&resource["name"]).contains('/'));
    let describe = |resource: &Value| Resource {
        plural: utf8_percent_encode(&text(&resource["name"]), ESCAPED).to_string(),
        is_namespaced: resource["namespaced"] == true,
        can_list: each(&resource["verbs"]).any(|verb| verb == "list"),
    };
    whole.map(|resource| (text(&resource["kind"]), describe(resource))).collect()
}
