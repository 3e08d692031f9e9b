//! One object of a file, checked and made fit for server-side apply.

use std::fmt::{self, Write};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

pub(crate) const OWNER_LABEL: &str = "objectset.rio.cattle.io/hash";
pub(crate) const OWNER_NAME: &str = "objectset.rio.cattle.io/owner-name";
/// With the value `false`, it keeps an object from being pruned.
pub(crate) const PRUNE_LABEL: &str = "objectset.rio.cattle.io/prune";
pub(crate) const ADDON_NAMESPACE: &str = "kube-system";
const ADDON_KIND: &str = "k3s.cattle.io/v1, Kind=Addon";

/// What `kubectl get -o yaml` shows, and the API refuses in an apply or takes as a condition.
const SET_BY_THE_API: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Kind {
    pub group: String,
    pub version: String,
    pub name: String,
}

impl Kind {
    /// Its parts are safe in a path.
    pub(crate) fn new(api_version: &str, name: &str) -> Option<Self> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let is_kind = (1..=63).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let is_valid = is_kind && (group.is_empty() || is_dns_name(group)) && is_dns_name(version);
        is_valid.then(|| Self { group: group.into(), version: version.into(), name: name.into() })
    }

    /// From the form that [`fmt::Display`] gives, which is k3s's.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        text.split_once(", Kind=").and_then(|(api_version, name)| Self::new(api_version, name))
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    pub(crate) fn is(&self, group: &str, name: &str) -> bool {
        self.group == group && self.name == name
    }

    pub(crate) fn is_crd(&self) -> bool {
        self.is("apiextensions.k8s.io", "CustomResourceDefinition")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}, Kind={}", self.group, self.version, self.name)
    }
}

pub(crate) fn is_dns_name(name: &str) -> bool {
    let is_inner = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
    let is_label = |label: &str| !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(is_inner);
    name.len() <= 253 && name.split('.').all(is_label)
}

/// Names an object in the cluster. The kind's version is only the way to reach it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub kind: Kind,
    /// `None` for a kind that has none.
    pub namespace: Option<String>,
    pub name: String,
}

/// An address without its version, in four bytes. It only narrows down the objects that carry an Addon's label.
pub(crate) type Mark = u32;

impl Address {
    pub(crate) fn mark(&self) -> Mark {
        let Self { kind, namespace, name } = self;
        let text = format!("{}/{}/{}/{name}", kind.group, kind.name, namespace.as_deref().unwrap_or_default());
        digest(&SHA256, text.as_bytes()).as_ref().first_chunk().map_or(0, |first| Mark::from_be_bytes(*first))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} {namespace}/{}", self.kind.name, self.name),
            None => write!(out, "{} {}", self.kind.name, self.name),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Object {
    pub line: usize,
    pub kind: Kind,
    /// Counts only if the kind has namespaces.
    pub namespace: String,
    pub name: String,
    /// The group and kind that a CRD brings.
    pub defines: Option<(String, String)>,
    /// Text takes a tenth of the memory of values.
    pub json: String,
}

impl fmt::Debug for Object {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} at line {}", self.address(true), self.line)
    }
}

impl Object {
    pub(crate) fn new(line: usize, mut value: Value) -> Result<Self, &'static str> {
        if !value.is_object() {
            return Err("this is no Kubernetes object; expected apiVersion, kind and metadata");
        }
        let (Some(api_version), Some(kind)) = (value["apiVersion"].as_str(), value["kind"].as_str()) else {
            return Err("this object lacks apiVersion or kind; add them, or give the file another extension");
        };
        let kind = Kind::new(api_version, kind).ok_or("expected an apiVersion like apps/v1, and a kind like Job")?;
        let metadata = value["metadata"].as_object_mut().ok_or("this object lacks metadata.name; add it")?;
        let name = match metadata.get("name").unwrap_or(&Value::Null) {
            Value::String(name) if is_segment(name) => name.clone(),
            Value::String(_) => return Err("metadata.name must have 1 to 253 characters, and no '/' or '%'"),
            Value::Null => return Err("this object lacks metadata.name; add it, since generateName cannot be applied"),
            _ => return Err("metadata.name is not text; put it in quotes"),
        };
        let namespace = match metadata.remove("namespace").unwrap_or_default() {
            Value::String(namespace) if is_dns_name(&namespace) => namespace,
            unset if unset.is_null() || unset == "" => "default".to_owned(),
            _ => return Err("metadata.namespace must be text, of lower-case letters, digits and '-'"),
        };
        metadata.retain(|field, _| !SET_BY_THE_API.contains(&field.as_str()));
        if ["labels", "annotations"].iter().filter_map(|field| metadata.get(*field)).any(|map| !is_map_or_null(map)) {
            return Err("metadata.labels and metadata.annotations must be maps");
        }
        if kind.is("", "Secret") {
            settle_secret(&mut value)?;
        }
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let defines =
            text(&value["spec"]["group"]).zip(text(&value["spec"]["names"]["kind"])).filter(|_| kind.is_crd());
        Ok(Self { line, kind, namespace, name, defines, json: value.to_string() })
    }

    pub(crate) fn address(&self, is_namespaced: bool) -> Address {
        let namespace = is_namespaced.then(|| self.namespace.clone());
        Address { kind: self.kind.clone(), namespace, name: self.name.clone() }
    }

    /// In whichever version.
    pub(crate) fn is_at(&self, address: &Address) -> bool {
        self.name == address.name
            && self.kind.is(&address.kind.group, &address.kind.name)
            && address.namespace.as_ref().is_none_or(|namespace| *namespace == self.namespace)
    }

    /// With k3s's marks of ownership. The namespace is in the request's path.
    pub(crate) fn patch(&self, addon: &str) -> serde_json::Result<String> {
        let mut value: Value = serde_json::from_str(&self.json)?;
        value["metadata"]["labels"][OWNER_LABEL] = owner_hash(addon).into();
        let annotations = &mut value["metadata"]["annotations"];
        annotations["objectset.rio.cattle.io/id"] = "".into();
        annotations["objectset.rio.cattle.io/owner-gvk"] = ADDON_KIND.into();
        annotations[OWNER_NAME] = addon.into();
        annotations["objectset.rio.cattle.io/owner-namespace"] = ADDON_NAMESPACE.into();
        // The API reads a patch as YAML, which refuses some characters that JSON allows, and folds others.
        let mut patch = String::new();
        for letter in value.to_string().chars() {
            match letter {
                '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                    _ = write!(patch, "\\u{:04x}", u32::from(letter));
                }
                _ => patch.push(letter),
            }
        }
        Ok(patch)
    }
}

pub(crate) fn owner_hash(addon: &str) -> String {
    hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{ADDON_KIND}{addon}{ADDON_NAMESPACE}").as_bytes()))
}

fn is_segment(name: &str) -> bool {
    (1..=253).contains(&name.len()) && !matches!(name, "." | "..") && !name.contains(['/', '%'])
}

fn is_map_or_null(value: &Value) -> bool {
    value.is_object() || value.is_null()
}

/// Moves `stringData` into `data`: the API would not remove a key that is later taken out of the former.
fn settle_secret(secret: &mut Value) -> Result<(), &'static str> {
    let mut data = Map::new();
    for (field, is_encoded) in [("data", true), ("stringData", false)] {
        let entries = match secret.as_object_mut().and_then(|secret| secret.remove(field)) {
            Some(Value::Object(entries)) => entries,
            None | Some(Value::Null) => continue,
            Some(_) => return Err("a Secret's data and stringData must be maps"),
        };
        for (key, value) in entries {
            let text = value.as_str().or(value.is_null().then_some(""));
            let text = text.ok_or("a value of this Secret is not text; put numbers, yes and no in quotes")?;
            let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte);
            if is_encoded && !text.bytes().all(is_base64) {
                return Err("a value in this Secret's data is not base64; encode it, or put it under stringData");
            }
            data.insert(key, if is_encoded { text.into() } else { BASE64_STANDARD.encode(text).into() });
        }
    }
    if !data.is_empty() {
        secret["data"] = data.into();
    }
    Ok(())
}
