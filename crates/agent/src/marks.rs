//! `--node-label` and `--node-taint` on a Node that exists: a kubelet applies them only when it registers.
//!
//! An annotation holds the settings as they were last applied, and only what has changed since is touched.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_join::TaintChange;
use coracle_supervise::{Backoff, Board};
use coracle_watch::{MARKS_ANNOTATION, describe};
use http::{Method, StatusCode};
use k8s_openapi::api::core::v1 as core;
use kube::api::{ObjectMeta, Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Joined;
use crate::servers::Api;

const FORMAT: u32 = 1;
const TOPIC: &str = "taints";
/// A node that has run before very likely has its Node, and must start its pods with or without an API.
const PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 5;

type Labels = BTreeMap<String, String>;
/// Why, by the taint that was not set or not removed.
type Undone = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Marks {
    format: u32,
    labels: Labels,
    taints: Vec<String>,
}

impl Marks {
    pub(crate) fn of(node: &coracle_config::Node) -> Self {
        Self {
            format: FORMAT,
            labels: node.labels.iter().map(|label| (label.key.clone(), label.value.clone())).collect(),
            taints: node.taints.iter().map(ToString::to_string).collect(),
        }
    }

    /// What counts as applied on a Node with no record. It may be new, or k3s's, or an earlier release's. To set a
    /// label again is harmless, but a taint that someone has lifted must not come back.
    pub(crate) fn presumed(&self) -> Self {
        Self { labels: Labels::new(), ..self.clone() }
    }

    pub(crate) fn text(&self) -> String {
        json!(self).to_string()
    }

    fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<Self>(text).ok().filter(|marks| marks.format == FORMAT)
    }
}

#[derive(Clone)]
pub(crate) struct Marker {
    pub(crate) now: Marks,
    pub(crate) nodes: kube::Api<core::Node>,
    pub(crate) supervisor: kube::Client,
    pub(crate) board: Board,
}

impl Marker {
    pub(crate) async fn apply(&self, name: &str, node: ObjectMeta) -> Result<(), String> {
        let text = node.annotations.unwrap_or_default().remove(MARKS_ANNOTATION).unwrap_or_default();
        if text == self.now.text() {
            return Ok(());
        }
        let (before, mut applied) = (Marks::parse(&text).unwrap_or_else(|| self.now.presumed()), self.now.clone());
        if before.taints != applied.taints {
            // What is undone stays as it was in the annotation, so that the next start tries again.
            match self.change_taints(&before).await? {
                Some(undone) if undone.is_empty() => {}
                Some(undone) => {
                    applied.taints = taints_in_force(&before.taints, &self.now.taints, &undone);
                    self.board.warn(TOPIC, undone.into_values().collect::<Vec<_>>().join("\n"));
                }
                None => {
                    applied.taints.clone_from(&before.taints);
                    let advice = "upgrade Coracle there, or use `kubectl taint node`";
                    self.board
                        .warn(TOPIC, format!("--node-taint has changed, but the server cannot apply it; {advice}"));
                }
            }
        }
        let labels = label_changes(&node.labels.unwrap_or_default(), &before.labels, &applied.labels);
        let patch = json!({"metadata": {"labels": labels, "annotations": {MARKS_ANNOTATION: applied.text()}}});
        self.nodes.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop).map_err(describe)
    }

    /// Returns what was left undone.
    async fn change_taints(&self, before: &Marks) -> Result<Option<Undone>, String> {
        let change = json!(TaintChange { before: before.taints.clone(), now: self.now.taints.clone() }).to_string();
        let (mut pace, mut attempts) = (Backoff::LOCAL, 1);
        loop {
            match ask(&self.supervisor, Method::PUT, change.clone()).await {
                // A kubelet that starts changes its Node often, which makes the server's change conflict.
                Err(_) if attempts < ATTEMPTS => attempts += 1,
                outcome => return outcome,
            }
            pace.sleep().await;
        }
    }
}

/// A label that the settings no longer have goes only if it still has the value that they gave it.
fn label_changes<'a>(live: &Labels, before: &'a Labels, now: &'a Labels) -> BTreeMap<&'a str, Option<&'a str>> {
    let gone = before.iter().filter(|(key, value)| !now.contains_key(*key) && live.get(*key) == Some(value));
    let changed = now.iter().filter(|(key, value)| before.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| (key.as_str(), Some(value.as_str())));
    gone.map(|(key, _)| (key.as_str(), None)).chain(changed).collect()
}

fn taints_in_force(before: &[String], now: &[String], undone: &Undone) -> Vec<String> {
    let (set, left) = (now.iter(), before.iter());
    set.filter(|it| !undone.contains_key(*it)).chain(left.filter(|it| undone.contains_key(*it))).cloned().collect()
}

/// `None` if the server has no such route.
async fn ask(supervisor: &kube::Client, method: Method, body: String) -> Result<Option<Undone>, String> {
    let request = http::Request::builder().method(method).uri("/v1-k3s/taints").body(body.into_bytes());
    match supervisor.request(request.map_err(|error| error.to_string())?).await {
        Err(error)
            if [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED]
                .iter()
                .any(|code| coracle_watch::has_code(&error, code.as_u16())) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some).map_err(describe),
    }
}

impl Joined<'_> {
    /// Before the kubelet starts, so that a server sees which taints the Node is created with.
    pub(crate) async fn announce_taints(&self, api: &Api) {
        if self.settings.node.taints.is_empty() || self.is_plain || self.is_alone {
            return;
        }
        let announce = || ask(&api.supervisor, Method::POST, String::new());
        let announced = self.supervisor.retry("a server to note this node's taints", Backoff::REMOTE, announce);
        if crate::minor::has_run_kubelet(&self.settings.layout) {
            let _ = tokio::time::timeout(PATIENCE, announced).await;
        } else {
            announced.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(text: &str) -> Labels {
        text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn only_labels_that_changed_in_the_settings_are_touched() {
        let live = labels("changed=1 gone=1 taken=theirs overruled=theirs theirs=1");
        let (before, now) =
            (labels("changed=1 gone=1 taken=1 overruled=1 lifted=1"), labels("changed=2 new=1 overruled=1 lifted=1"));
        let expected = [("changed", Some("2")), ("gone", None), ("new", Some("1"))];
        assert_eq!(label_changes(&live, &before, &now), expected.into());
    }

    #[test]
    fn format_1_opens() {
        let marks = Marks::parse(r#"{"format":1,"labels":{"a":"1"},"taints":["b:NoSchedule"]}"#).unwrap();
        assert_eq!((marks.labels, marks.taints), (labels("a=1"), vec!["b:NoSchedule".to_owned()]));
    }
}
