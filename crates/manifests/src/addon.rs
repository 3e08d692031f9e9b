//! k3s's Addon object, one for each name of a file.

use std::time::Duration;

use coracle_addon::Subject;
use coracle_supervise::Backoff;
use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::api::{Api, JSON, MANAGER, Refusal, parsed, text};
use crate::ledger::Ledger;
use crate::object::{ADDON_NAMESPACE, Kind};

const API_VERSION: &str = "k3s.cattle.io/v1";
const KINDS: &str = "addon.k3s.cattle.io/gvks";
const LEDGER: &str = "coracle.io/manifests";
/// For a new CRD to be served.
pub(crate) const CRD_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn subject(name: String, uid: String) -> Subject {
    Subject { api_version: API_VERSION, kind: "Addon", namespace: Some(ADDON_NAMESPACE.to_owned()), name, uid }
}

fn path(name: &str) -> String {
    format!("/apis/{API_VERSION}/namespaces/{ADDON_NAMESPACE}/addons/{name}")
}

/// The part of an Addon that is written here.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct State {
    pub source: String,
    /// Of the last content that was applied in full.
    pub checksum: String,
    pub ledger: Ledger,
}

pub(crate) struct Addon {
    pub name: String,
    pub uid: String,
    version: String,
    /// As annotated, perhaps by k3s.
    pub kinds: Vec<Kind>,
    pub state: State,
}

impl Addon {
    fn from(object: &Value) -> Result<Self, Refusal> {
        let (about, spec) = (&object["metadata"], &object["spec"]);
        let ledger = Ledger::read(&text(&about["annotations"][LEDGER]))?;
        Ok(Self {
            name: text(&about["name"]),
            uid: text(&about["uid"]),
            version: text(&about["resourceVersion"]),
            kinds: text(&about["annotations"][KINDS]).split(';').filter_map(Kind::parse).collect(),
            state: State { source: text(&spec["source"]), checksum: text(&spec["checksum"]), ledger },
        })
    }

    pub(crate) async fn find(api: &Api, name: &str) -> Result<Option<Self>, Refusal> {
        let object = api.get(&path(name), JSON).await?;
        (!object.is_null()).then(|| Self::from(&object)).transpose()
    }

    /// Makes it if need be, and the CRD with the first one: a cluster without manifests does not pay for either.
    pub(crate) async fn ensure(api: &Api, name: &str, source: &str) -> Result<Self, Refusal> {
        if let Some(addon) = Self::find(api, name).await? {
            return Ok(addon);
        }
        // An apply, since the API holds back a create for 2 s while the CRD is new.
        let new = json!({
            "apiVersion": API_VERSION, "kind": "Addon", "metadata": {"name": name}, "spec": {"source": source},
        });
        let (deadline, mut backoff, mut is_defined) = (Instant::now() + CRD_PATIENCE, Backoff::LOCAL, false);
        loop {
            match api.apply(&path(name), new.to_string()).await {
                Err(Refusal { code: 404, .. }) if !is_defined => {
                    define(api).await?;
                    is_defined = true;
                }
                Err(Refusal { code: 404, .. }) if Instant::now() < deadline => backoff.sleep().await,
                answer => return Self::from(&parsed(&answer?)?),
            }
        }
    }

    /// Writes only if `change` changes something, and starts over if another server wrote first.
    pub(crate) async fn update(&mut self, api: &Api, change: &(dyn Fn(&mut State) + Sync)) -> Result<(), Refusal> {
        const TRIES: usize = 10;
        for _ in 0..TRIES {
            let mut state = self.state.clone();
            change(&mut state);
            if state == self.state {
                return Ok(());
            }
            let kinds = Vec::from_iter(state.ledger.kinds()).join(";");
            let annotations = json!({KINDS: kinds, LEDGER: state.ledger.text()});
            let patch = json!({
                "metadata": {"resourceVersion": self.version, "annotations": annotations},
                "spec": {"source": state.source, "checksum": state.checksum},
            });
            let target = format!("{}?fieldManager={MANAGER}", path(&self.name));
            match api.send(Method::PATCH, &target, "application/merge-patch+json", patch.to_string()).await {
                Err(Refusal { code: 409, .. }) => {
                    *self = Self::find(api, &self.name).await?.ok_or("its Addon was deleted".to_owned())?;
                }
                answer => {
                    *self = Self::from(&parsed(&answer?)?)?;
                    return Ok(());
                }
            }
        }
        Err("something else keeps changing its Addon".to_owned().into())
    }

    pub(crate) async fn delete(&self, api: &Api) -> Result<(), Refusal> {
        api.delete(&path(&self.name), &self.uid, &self.version).await
    }
}

async fn define(api: &Api) -> Result<(), Refusal> {
    const CRD: &str = r#"{
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "addons.k3s.cattle.io"},
        "spec": {
            "group": "k3s.cattle.io", "scope": "Namespaced",
            "names": {"kind": "Addon", "listKind": "AddonList", "plural": "addons", "singular": "addon"},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "additionalPrinterColumns": [
                    {"name": "Source", "type": "string", "jsonPath": ".spec.source"},
                    {"name": "Checksum", "type": "string", "jsonPath": ".spec.checksum"}
                ],
                "schema": {"openAPIV3Schema": {
                    "type": "object", "description": "A file in a server's manifests directory.",
                    "properties": {"spec": {"type": "object", "properties": {
                        "source": {"type": "string", "description": "The file's path."},
                        "checksum": {"type": "string", "description": "The SHA-256 of what was last applied."}
                    }}}
                }}
            }]
        }
    }"#;
    match api.send(Method::POST, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", JSON, CRD.into()).await {
        Ok(_) | Err(Refusal { code: 409, .. }) => Ok(()),
        Err(refusal) => Err(refusal),
    }
}
