//! What is read of claims, volumes and classes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

use coracle_addon::Subject;
use coracle_watch::{MANAGED_BY, MANAGER};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::job::{Job, Step};

pub const PROVISIONER: &str = "rancher.io/local-path";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const VOLUME_NODE: &str = "local.path.provisioner/selected-node";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const IS_DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";
pub const FINALIZER: &str = "coracle.io/local-volume";
/// On a volume whose directory is not confirmed yet: its claim, as JSON.
pub const MADE_FOR: &str = "coracle.io/made-for";
/// On a volume: why its job is not done.
pub const FAILURE: &str = "coracle.io/volume-failure";

/// An object of any of the four kinds.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub metadata: ObjectMeta,
    spec: Value,
    status: Value,
    pub data: BTreeMap<String, String>,
    provisioner: String,
    parameters: BTreeMap<String, String>,
    reclaim_policy: String,
    volume_binding_mode: String,
    mount_options: Vec<String>,
}

impl Object {
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(name).map(String::as_str)
    }

    /// Whether Coracle made it, and nobody has applied their own over it.
    pub fn is_ours(&self) -> bool {
        let label = self.metadata.labels.as_ref().and_then(|labels| labels.get(MANAGED_BY));
        let others =
            self.metadata.managed_fields.iter().flatten().filter(|entry| entry.operation.as_deref() == Some("Apply"));
        let is_applied = self.annotation("kubectl.kubernetes.io/last-applied-configuration").is_some()
            || others.filter_map(|entry| entry.fields_v1.as_ref()).any(|set| set.0.get("f:provisioner").is_some());
        label.is_some_and(|label| label == MANAGER) && !is_applied
    }

    pub fn meta(&self, kind: Kind) -> Meta {
        let ObjectMeta { namespace, name, uid, resource_version, .. } = &self.metadata;
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        Meta { kind, namespace: namespace.clone(), name: text(name), uid: text(uid), version: text(resource_version) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Claim,
    Volume,
    Class,
    ConfigMap,
}

impl Kind {
    /// Its API version, name and plural.
    const fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Claim => ("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
            Self::Volume => ("v1", "PersistentVolume", "persistentvolumes"),
            Self::Class => ("storage.k8s.io/v1", "StorageClass", "storageclasses"),
            Self::ConfigMap => ("v1", "ConfigMap", "configmaps"),
        }
    }

    pub fn collection(self, namespace: Option<&str>) -> String {
        let (version, _, plural) = self.names();
        let prefix = if self == Self::Class { "apis" } else { "api" };
        let namespace = namespace.map(|name| format!("namespaces/{}/", escaped(name))).unwrap_or_default();
        format!("/{prefix}/{version}/{namespace}{plural}")
    }

    pub fn path(self, namespace: Option<&str>, name: &str) -> String {
        format!("{}/{}", self.collection(namespace), escaped(name))
    }

    fn subject(self, namespace: Option<String>, name: &str, uid: &str) -> Subject {
        let (api_version, kind, _) = self.names();
        Subject { api_version, kind, namespace, name: name.to_owned(), uid: uid.to_owned() }
    }
}

/// Kubernetes does not check the names in a volume's `claimRef`.
fn escaped(name: &str) -> impl std::fmt::Display {
    const UNSAFE: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    percent_encoding::utf8_percent_encode(name, UNSAFE)
}

macro_rules! watched {
    ($($name:ident => $kind:expr, $group:literal;)*) => {$(
        #[derive(Clone, Debug, Deserialize)]
        pub struct $name(pub Object);

        impl kube::Resource for $name {
            type DynamicType = ();
            type Scope = kube::core::DynamicResourceScope;

            fn kind(_: &()) -> Cow<'_, str> {
                $kind.names().1.into()
            }

            fn group(_: &()) -> Cow<'_, str> {
                $group.into()
            }

            fn version(_: &()) -> Cow<'_, str> {
                "v1".into()
            }

            fn plural(_: &()) -> Cow<'_, str> {
                $kind.names().2.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.0.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.0.metadata
            }
        }
    )*};
}

watched! {
    ClaimObject => Kind::Claim, "";
    VolumeObject => Kind::Volume, "";
    ClassObject => Kind::Class, "storage.k8s.io";
    ConfigObject => Kind::ConfigMap, "";
}

/// One version of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meta {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
    pub version: String,
}

impl Meta {
    pub fn path(&self) -> String {
        self.kind.path(self.namespace.as_deref(), &self.name)
    }

    pub fn subject(&self) -> Subject {
        self.kind.subject(self.namespace.clone(), &self.name, &self.uid)
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// A claim that Kubernetes has found no volume for, and has handed to this provisioner.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    pub class: String,
    pub node: Option<String>,
    pub volume_type: Option<String>,
    pub spec: Value,
}

impl Claim {
    pub fn waiting(object: Object) -> Option<Box<Self>> {
        let asked = object.annotation("volume.kubernetes.io/storage-provisioner");
        let asked = asked.or(object.annotation("volume.beta.kubernetes.io/storage-provisioner"));
        if asked != Some(PROVISIONER) || object.metadata.deletion_timestamp.is_some() || !volume_of(&object).is_empty()
        {
            return None;
        }
        let annotation = |name| object.annotation(name).map(str::to_owned);
        Some(Box::new(Self {
            meta: object.meta(Kind::Claim),
            class: annotation("volume.beta.kubernetes.io/storage-class")
                .unwrap_or_else(|| text(&object.spec["storageClassName"])),
            node: annotation(SELECTED_NODE).filter(|node| !node.is_empty()),
            volume_type: annotation("volumeType"),
            spec: object.spec,
        }))
    }

    pub fn reference(&self) -> ClaimRef {
        let Meta { namespace, name, uid, .. } = self.meta.clone();
        ClaimRef { namespace: namespace.unwrap_or_default(), name, uid }
    }

    pub fn volume_name(&self) -> String {
        format!("pvc-{}", self.meta.uid)
    }
}

/// The volume that a claim names, or nothing.
pub fn volume_of(claim: &Object) -> &str {
    claim.spec["volumeName"].as_str().unwrap_or_default()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl ClaimRef {
    pub fn subject(&self) -> Subject {
        Kind::Claim.subject(Some(self.namespace.clone()), &self.name, &self.uid)
    }
}

/// Any PersistentVolume: one that is not this provisioner's may still hold a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub meta: Meta,
    pub is_provisioned: bool,
    /// Coracle made it, and not another provisioner of the same name.
    pub is_ours: bool,
    pub path: Option<PathBuf>,
    /// By its annotation, which old versions of k3s's provisioner did not write.
    pub node: Option<String>,
    /// The one host name or node name that its affinity allows.
    pub host: Option<String>,
    pub claim: ClaimRef,
    pub is_half_made: bool,
    pub is_bound: bool,
    pub is_released: bool,
    /// Its reclaim policy is Delete.
    pub is_disposable: bool,
    pub is_terminating: bool,
    pub finalizers: Vec<String>,
    pub failure: Option<String>,
}

impl Volume {
    pub fn of(object: Object) -> Self {
        let (spec, phase) = (&object.spec, &object.status["phase"]);
        let claim = ClaimRef::deserialize(&spec["claimRef"]).unwrap_or_default();
        let made_for = object.annotation(MADE_FOR).filter(|_| claim.uid.is_empty());
        let made_for: Option<ClaimRef> = made_for.and_then(|json| serde_json::from_str(json).ok());
        Self {
            meta: object.meta(Kind::Volume),
            is_provisioned: object.annotation(PROVISIONED_BY) == Some(PROVISIONER),
            is_ours: object.is_ours() || made_for.is_some(),
            path: spec["local"]["path"].as_str().or(spec["hostPath"]["path"].as_str()).map(PathBuf::from),
            node: object.annotation(VOLUME_NODE).filter(|node| !node.is_empty()).map(str::to_owned),
            host: only_host(&spec["nodeAffinity"]["required"]["nodeSelectorTerms"]),
            is_half_made: made_for.is_some(),
            is_bound: phase == "Bound",
            // The phase lags behind an administrator who offers the volume again.
            is_released: phase == "Released" && !claim.uid.is_empty(),
            claim: made_for.unwrap_or(claim),
            is_disposable: spec["persistentVolumeReclaimPolicy"] == "Delete",
            is_terminating: object.metadata.deletion_timestamp.is_some(),
            failure: object.annotation(FAILURE).map(str::to_owned),
            finalizers: object.metadata.finalizers.unwrap_or_default(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    pub fn other_finalizers(&self) -> Vec<&str> {
        self.finalizers.iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER).collect()
    }

    /// Its node and path, if it is bound to a claim that it was not made for.
    pub fn reuse(&self) -> Option<(&str, &PathBuf)> {
        let is_reused = self.is_bound && self.meta.name.strip_prefix("pvc-") != Some(&self.claim.uid);
        Some((self.node.as_ref().or(self.host.as_ref())?, self.path.as_ref().filter(|_| is_reused)?))
    }

    /// What is to be done for it, and by which node.
    pub fn job(&self) -> Option<(&str, Job)> {
        let step = match self {
            _ if !self.is_provisioned || !self.is_held() => return None,
            Self { is_half_made: true, is_terminating: false, .. } => Step::Make,
            Self { is_half_made: true, .. } => Step::Discard,
            Self { is_released: true, is_disposable: true, .. } => Step::Remove,
            _ => return None,
        };
        let (volume, uid, claim) = (self.meta.name.clone(), self.meta.uid.clone(), self.claim.uid.clone());
        let job = Job { volume, uid, claim, step, path: self.path.clone()? };
        Some((self.node.as_deref()?, job))
    }
}

fn only_host(terms: &Value) -> Option<String> {
    let [term] = terms.as_array()?.as_slice() else { return None };
    let mut rules = ["matchExpressions", "matchFields"].into_iter().filter_map(|list| term[list].as_array()).flatten();
    let rule =
        rules.find(|rule| (rule["key"] == HOSTNAME || rule["key"] == "metadata.name") && rule["operator"] == "In")?;
    let [host] = rule["values"].as_array()?.as_slice() else { return None };
    Some(text(host))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub meta: Meta,
    pub is_ours: bool,
    pub is_served: bool,
    pub annotations: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
    pub retains: bool,
    pub binds_at_once: bool,
    pub has_mount_options: bool,
}

impl Class {
    pub fn of(object: Object) -> Self {
        Self {
            meta: object.meta(Kind::Class),
            is_ours: object.is_ours(),
            is_served: object.provisioner == PROVISIONER,
            annotations: object.metadata.annotations.unwrap_or_default(),
            parameters: object.parameters,
            retains: object.reclaim_policy == "Retain",
            binds_at_once: object.volume_binding_mode != "WaitForFirstConsumer",
            has_mount_options: !object.mount_options.is_empty(),
        }
    }

    pub fn is_default(&self) -> bool {
        let names = [IS_DEFAULT, "storageclass.beta.kubernetes.io/is-default-class"];
        names.iter().any(|name| self.annotations.get(*name).is_some_and(|value| value == "true"))
    }
}
