//! One HelmChart object: who manages it, its finalizer and its status.

use coracle_addon::Subject;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Mark, VERSION, Watched};
use crate::spec;

/// k3s's, so that a chart can move between the two. The second is from its early releases.
const FINALIZERS: [&str; 2] = ["wrangler.cattle.io/on-helm-chart-remove", "wrangler.cattle.io/helm-controller"];
pub(crate) const UNMANAGED: &str = "helmcharts.helm.cattle.io/unmanaged";
const CONTROLLER: &str = "helmcharts.cattle.io/managed-by";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub conditions: Vec<Condition>,
    /// Where helm last ran.
    pub release_namespace: Option<String>,
    pub revision: Option<u64>,
    /// Of the inputs that are deployed.
    pub digest: Option<String>,
    /// Of the inputs that `failures` counts for.
    pub failed_digest: Option<String>,
    pub failures: Option<u64>,
    /// Set while helm runs, and left set if it never came to its own end.
    pub unfinished: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
    observed_generation: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum State {
    Deployed,
    Failed,
    Open,
}

pub(crate) struct Chart {
    path: String,
    pub namespace: String,
    pub name: String,
    pub metadata: ObjectMeta,
    pub spec: Value,
    pub status: Status,
    stored: Status,
}

impl Chart {
    pub async fn get(api: &Api, namespace: &str, name: &str) -> Result<Option<Self>, String> {
        let path = format!("/apis/{VERSION}/namespaces/{namespace}/helmcharts/{name}");
        let Some(mut object) = api.get(&path).await? else { return Ok(None) };
        let metadata = serde_json::from_str(&object["metadata"].to_string()).map_err(|error| error.to_string())?;
        let status: Status = serde_json::from_value(object["status"].take()).unwrap_or_default();
        let (namespace, name, spec) = (namespace.to_owned(), name.to_owned(), object["spec"].take());
        Ok(Some(Self { path, namespace, name, metadata, spec, stored: status.clone(), status }))
    }

    /// The spec of its HelmChartConfig, or null.
    pub async fn config(&self, api: &Api) -> Result<Value, String> {
        let path = format!("/apis/{VERSION}/namespaces/{}/helmchartconfigs/{}", self.namespace, self.name);
        Ok(api.get(&path).await?.unwrap_or_default()["spec"].take())
    }

    /// The namespace of another HelmChart that has this one's release, which is in `target`.
    pub async fn heir(&self, api: &Api, target: &str) -> Result<Option<String>, String> {
        let path = format!("/apis/{VERSION}/helmcharts?fieldSelector=metadata.name%3D{}", self.name);
        Ok(heir_among(&api.get(&path).await?.unwrap_or_default(), &self.namespace, target))
    }

    pub fn subject(&self) -> Subject {
        let (namespace, uid) = (Some(self.namespace.clone()), self.metadata.uid.clone().unwrap_or_default());
        Subject { api_version: VERSION, kind: "HelmChart", namespace, name: self.name.clone(), uid }
    }

    /// Why it is, or is not, deployed.
    pub fn reason(&self) -> &str {
        self.status.conditions.first().map_or("", |condition| &condition.reason)
    }

    pub fn message(&self) -> &str {
        self.status.conditions.first().map_or("", |condition| &condition.message)
    }

    /// Stores the status with these conditions, if anything in it has changed.
    pub async fn report(&mut self, api: &Api, state: State, reason: &str, message: &str) -> Result<(), String> {
        let condition = |name: &str, holds: bool| Condition {
            r#type: name.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: self.metadata.generation,
        };
        self.status.conditions =
            vec![condition("Deployed", state == State::Deployed), condition("Failed", state == State::Failed)];
        if self.status != self.stored {
            let patch = json!({"metadata": {"uid": self.metadata.uid}, "status": self.status});
            api.merge(&format!("{}/status", self.path), &patch).await?;
            self.stored = self.status.clone();
        }
        Ok(())
    }

    pub fn is_held(&self) -> bool {
        self.metadata.finalizers.iter().flatten().any(|name| FINALIZERS.contains(&name.as_str()))
    }

    /// Adds or removes the finalizer, and keeps those of others.
    pub async fn hold(&mut self, api: &Api, wanted: bool) -> Result<(), String> {
        if self.is_held() == wanted {
            return Ok(());
        }
        let Some(now) = Self::get(api, &self.namespace, &self.name).await? else {
            return if wanted { Err("it was deleted".into()) } else { Ok(()) };
        };
        let mut finalizers = now.metadata.finalizers.unwrap_or_default();
        finalizers.retain(|name| !FINALIZERS.contains(&name.as_str()));
        finalizers.extend(wanted.then(|| FINALIZERS[0].to_owned()));
        let (uid, version) = (&self.metadata.uid, now.metadata.resource_version);
        let patch = json!({"metadata": {"uid": uid, "resourceVersion": version, "finalizers": finalizers}});
        api.merge(&self.path, &patch).await?;
        self.metadata.finalizers = Some(finalizers);
        Ok(())
    }
}

/// `namesakes` is a list of HelmCharts of one name. One that has yet to be deployed counts too.
fn heir_among(namesakes: &Value, own: &str, target: &str) -> Option<String> {
    namesakes["items"].as_array()?.iter().find_map(|other| {
        let namespace = other["metadata"]["namespace"].as_str()?;
        let wanted = spec::target(namespace, other["spec"]["targetNamespace"].as_str().unwrap_or_default());
        let has_it = wanted.as_deref() == Ok(target) || other["status"]["releaseNamespace"] == target;
        (has_it && namespace != own && other["metadata"]["deletionTimestamp"].is_null()).then(|| namespace.to_owned())
    })
}

fn annotation<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    Some(metadata.annotations.as_ref()?.get(name)?)
}

/// Another controller for the same kind has claimed it.
pub(crate) fn is_foreign(metadata: &ObjectMeta) -> bool {
    annotation(metadata, CONTROLLER).is_some_and(|controller| controller != "helm-controller")
}

pub(crate) fn is_managed(metadata: &ObjectMeta) -> bool {
    !is_foreign(metadata) && annotation(metadata, UNMANAGED).is_none()
}

/// A change of status leaves it the same.
pub(crate) fn mark(Watched { metadata }: Watched) -> Mark {
    Mark {
        version: format!("{:?} {:?}", metadata.generation, metadata.finalizers),
        is_deleted: metadata.deletion_timestamp.is_some(),
        is_managed: is_managed(&metadata),
        uid: metadata.uid.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_left_to_a_live_chart_that_has_it_too() {
        let heir = |other: Value| {
            let own = json!({"metadata": {"namespace": "old"}, "spec": {"targetNamespace": "shop"}});
            heir_among(&json!({"items": [own, other]}), "old", "shop")
        };
        let (new, spec) = (json!({"namespace": "new"}), json!({"targetNamespace": "shop"}));
        assert_eq!(heir(json!({"metadata": new, "spec": spec})).as_deref(), Some("new"));
        assert_eq!(heir(json!({"metadata": new, "status": {"releaseNamespace": "shop"}})).as_deref(), Some("new"));
        assert_eq!(heir(json!({"metadata": {"namespace": "shop"}})).as_deref(), Some("shop"));
        assert_eq!(heir(json!({"metadata": new})), None);
        let deleted = json!({"namespace": "new", "deletionTimestamp": "2025-01-01T00:00:00Z"});
        assert_eq!(heir(json!({"metadata": deleted, "spec": spec})), None);
    }
}
