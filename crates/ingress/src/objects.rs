//! What is read of the API's objects. k8s-openapi's types would each bring their own code into memory.

use std::borrow::Cow;
use std::collections::BTreeMap;

use coracle_addon::Subject;
use coracle_router::table::{ANY_HOST, PathKind};
use coracle_watch::{MANAGED_BY, MANAGER};
use kube::api::ObjectMeta;
use kube::core::{ClusterResourceScope, NamespaceResourceScope};
use serde::Deserialize;
use serde_json::Value;

use crate::annotations::Wishes;
use crate::class::{CONTROLLER, DEFAULT_ANNOTATION};
use crate::hosts::Owners;

pub const NETWORKING: &str = "networking.k8s.io/v1";
/// The field manager of an Ingress's status, by which it is known as ours later.
pub const STATUS_MANAGER: &str = "coracle-ingress";
pub const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";

macro_rules! kind {
    ($name:ident, $scope:ty, $group:literal, $kind:literal, $plural:literal, $only_metadata:literal, [$($field:ident),*]) => {
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default)]
        pub struct $name {
            metadata: ObjectMeta,
            $($field: Value,)*
        }

        impl kube::Resource for $name {
            type DynamicType = ();
            type Scope = $scope;

            fn kind((): &()) -> Cow<'_, str> {
                $kind.into()
            }

            fn group((): &()) -> Cow<'_, str> {
                $group.into()
            }

            fn version((): &()) -> Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> Cow<'_, str> {
                $plural.into()
            }

            fn metadata_api() -> bool {
                $only_metadata
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(IngressObject, NamespaceResourceScope, "networking.k8s.io", "Ingress", "ingresses", false, [spec, status]);
kind!(ClassObject, ClusterResourceScope, "networking.k8s.io", "IngressClass", "ingressclasses", false, [spec]);
kind!(ServiceObject, NamespaceResourceScope, "", "Service", "services", false, [spec]);
kind!(OwnersObject, NamespaceResourceScope, "", "ConfigMap", "configmaps", false, [data]);
kind!(SecretMetadata, NamespaceResourceScope, "", "Secret", "secrets", true, []);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ingress {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// In Unix seconds.
    pub created: i64,
    pub class: Option<String>,
    /// The annotation, unlike `spec.ingressClassName`, need not name an IngressClass.
    pub has_class_field: bool,
    pub wishes: Wishes,
    pub rules: Vec<Rule>,
    pub default: Option<Destination>,
    pub tls: Vec<Tls>,
    /// Those of its status.
    pub addresses: Vec<String>,
    has_our_status: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub host: String,
    pub paths: Vec<RulePath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RulePath {
    /// A prefix other than `/` ends in no slash, so two that match alike are equal.
    pub path: String,
    pub kind: PathKind,
    pub to: Destination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Service { name: String, port: Port },
    Resource { kind: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    Named(String),
    Numbered(u16),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    pub hosts: Vec<String>,
    /// `NAMESPACE/NAME`.
    pub secret: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub has_our_controller: bool,
    pub is_default: bool,
    /// Coracle made it.
    pub built_in: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub external_name: Option<String>,
    /// Of its first family.
    pub is_ipv6: bool,
    /// Only those of TCP.
    pub ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePort {
    pub name: String,
    pub number: u16,
    pub app_protocol: Option<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

fn number(value: &Value) -> u16 {
    value.as_u64().and_then(|number| number.try_into().ok()).unwrap_or_default()
}

impl Ingress {
    pub fn slim(IngressObject { metadata, spec, status }: IngressObject) -> Self {
        let (namespace, annotations) =
            (metadata.namespace.unwrap_or_default(), metadata.annotations.unwrap_or_default());
        let rule = |rule: &Value| Rule {
            host: text(&rule["host"]).unwrap_or_else(|| ANY_HOST.to_owned()),
            paths: items(&rule["http"]["paths"]).filter_map(RulePath::slim).collect(),
        };
        let tls = |tls: &Value| {
            let secret = format!("{namespace}/{}", text(&tls["secretName"])?);
            Some(Tls { hosts: items(&tls["hosts"]).filter_map(text).collect(), secret })
        };
        let listed = items(&status["loadBalancer"]["ingress"]);
        let mut managers = metadata.managed_fields.into_iter().flatten().filter_map(|entry| entry.manager);
        Self {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            class: text(&spec["ingressClassName"])
                .or_else(|| annotations.get(CLASS_ANNOTATION).filter(|class| !class.is_empty()).cloned()),
            has_class_field: text(&spec["ingressClassName"]).is_some(),
            wishes: Wishes::read(&annotations),
            rules: items(&spec["rules"]).map(rule).collect(),
            default: Destination::slim(&spec["defaultBackend"]),
            tls: items(&spec["tls"]).filter_map(tls).collect(),
            addresses: listed.filter_map(|entry| text(&entry["ip"]).or_else(|| text(&entry["hostname"]))).collect(),
            has_our_status: managers.any(|manager| manager == STATUS_MANAGER),
            namespace,
        }
    }

    pub fn subject(&self) -> Subject {
        let (namespace, name, uid) = (Some(self.namespace.clone()), self.name.clone(), self.uid.clone());
        Subject { api_version: NETWORKING, kind: "Ingress", namespace, name, uid }
    }

    pub fn shows_our_addresses(&self) -> bool {
        self.has_our_status && !self.addresses.is_empty()
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Those that its rules and certificates name.
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        let all = self.rules.iter().map(|rule| &rule.host).chain(self.tls.iter().flat_map(|tls| &tls.hosts));
        all.map(String::as_str).filter(|host| *host != ANY_HOST)
    }

    /// As `NAMESPACE/NAME`.
    pub fn services(&self) -> impl Iterator<Item = String> {
        let paths = self.rules.iter().flat_map(|rule| &rule.paths);
        paths.map(|path| &path.to).chain(&self.default).filter_map(|to| match to {
            Destination::Service { name, .. } => Some(format!("{}/{name}", self.namespace)),
            Destination::Resource { .. } => None,
        })
    }
}

impl RulePath {
    fn slim(path: &Value) -> Option<Self> {
        let given = path["path"].as_str().unwrap_or_default();
        let (kind, given) = match path["pathType"].as_str() {
            Some("Exact") => (PathKind::Exact, given),
            _ => (PathKind::Prefix, given.trim_end_matches('/')),
        };
        let to = Destination::slim(&path["backend"])?;
        Some(Self { path: if given.is_empty() { "/" } else { given }.to_owned(), kind, to })
    }
}

impl Destination {
    fn slim(backend: &Value) -> Option<Self> {
        let (service, port) = (&backend["service"], &backend["service"]["port"]);
        let port = text(&port["name"]).map_or(Port::Numbered(number(&port["number"])), Port::Named);
        match text(&service["name"]) {
            Some(name) => Some(Self::Service { name, port }),
            None => text(&backend["resource"]["kind"]).map(|kind| Self::Resource { kind }),
        }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Named(name) => name.fmt(out),
            Self::Numbered(number) => number.fmt(out),
        }
    }
}

fn has(all: Option<&BTreeMap<String, String>>, name: &str, value: &str) -> bool {
    all.and_then(|all| all.get(name)).is_some_and(|given| given == value)
}

impl Class {
    pub fn slim(ClassObject { metadata, spec }: ClassObject) -> Self {
        Self {
            has_our_controller: spec["controller"] == CONTROLLER,
            is_default: has(metadata.annotations.as_ref(), DEFAULT_ANNOTATION, "true"),
            built_in: has(metadata.labels.as_ref(), MANAGED_BY, MANAGER),
        }
    }
}

impl Service {
    pub fn slim(ServiceObject { spec, .. }: ServiceObject) -> Self {
        let tcp = items(&spec["ports"]).filter(|port| port["protocol"].as_str().is_none_or(|name| name == "TCP"));
        let port = |port: &Value| ServicePort {
            name: text(&port["name"]).unwrap_or_default(),
            number: number(&port["port"]),
            app_protocol: text(&port["appProtocol"]),
        };
        Self {
            external_name: text(&spec["externalName"]).filter(|_| spec["type"] == "ExternalName"),
            is_ipv6: spec["ipFamilies"][0] == "IPv6",
            ports: tcp.map(port).collect(),
        }
    }
}

impl OwnersObject {
    /// What cannot be read counts as no record, and is written anew.
    pub fn slim(self) -> Owners {
        serde_json::from_str(self.data[crate::hosts::RECORD_KEY].as_str().unwrap_or_default()).unwrap_or_default()
    }
}

impl SecretMetadata {
    pub fn version(self) -> String {
        self.metadata.resource_version.unwrap_or_default()
    }
}
