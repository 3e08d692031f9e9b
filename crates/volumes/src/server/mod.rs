//! The half on a server.

mod config;
mod controller;
mod defaults;
mod desk;
mod objects;
mod order;
mod plan;
#[cfg(test)]
mod tests;
mod write;

use std::path::PathBuf;
use std::sync::Arc;

use coracle_addon::{Cluster, Desk, Part};
use coracle_watch::{Items, Node, View, describe};
use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Api;
use kube::runtime::watcher;
use serde_json::json;
use tokio::sync::watch;

use self::config::Config;
use self::objects::{ConfigObject, Volume, VolumeObject};
use crate::PART;

/// A policy that forbids the class must not keep a server from becoming ready.
const AWAITED_TRIES: u32 = 3;

#[derive(Clone, Debug)]
pub struct Settings {
    /// `--default-local-storage-path`
    pub root: PathBuf,
    /// Whether that differs from its default.
    pub is_root_chosen: bool,
}

impl Settings {
    fn config(&self, configs: &Items<Config>) -> Config {
        let within = |namespace| configs.get(&format!("{namespace}/{}", config::NAME));
        let mut config = within(config::NAMESPACE).cloned().unwrap_or_else(|| Config::only(&self.root));
        config.ranchers = within(config::RANCHERS_NAMESPACE).and_then(|theirs| theirs.meta.clone());
        config
    }
}

/// What the desk and the controller both read.
#[derive(Clone)]
struct Shared {
    part: Part,
    settings: Settings,
    volumes: View<Volume>,
    configs: View<Config>,
}

pub struct Running {
    pub desk: Arc<dyn Desk>,
    /// Returns when the default class exists.
    pub installed: BoxFuture<'static, ()>,
}

fn part(cluster: &Cluster) -> Part {
    let rules = json!([
        {"apiGroups": [""], "resources": ["persistentvolumes"], "verbs": ["get", "list", "watch", "create", "patch", "delete"]},
        {"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["get", "list", "watch", "patch"]},
        {"apiGroups": ["storage.k8s.io"], "resources": ["storageclasses"], "verbs": ["list", "watch", "create"]},
        {"apiGroups": ["storage.k8s.io"], "resources": ["storageclasses"], "resourceNames": [defaults::CLASS], "verbs": ["patch", "delete"]},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [config::NAME], "verbs": ["get", "list", "watch", "create", "patch", "delete"]},
    ]);
    cluster.part(PART, rules)
}

pub fn start(cluster: &Cluster, nodes: &View<Node>, settings: Settings) -> Running {
    let part = part(cluster);
    let installed = install(&part, settings.root.clone());
    let shared = watch_cluster(part.clone(), settings).boxed().shared();
    let desk = desk::VolumeDesk::start(&part, shared.clone());
    let nodes = nodes.clone();
    part.lead(move || {
        let (shared, nodes) = (shared.clone(), nodes.clone());
        async move { controller::run(shared.await, nodes).await }
    });
    Running { desk, installed }
}

/// For `--disable local-storage`. It touches no directory.
pub fn step_aside(cluster: &Cluster) {
    let part = part(cluster);
    cluster.supervisor.task("removing the local-path class", move || {
        let part = part.clone();
        async move {
            part.granted().await;
            defaults::withdraw(&part.client).await.map_err(describe)
        }
    });
}

fn install(part: &Part, root: PathBuf) -> BoxFuture<'static, ()> {
    let ((settle, mut settled), own, mut tries) = (watch::channel(false), part.clone(), 0);
    part.supervisor.task("making the local-path class", move || {
        tries += 1;
        let (part, root, settle, is_last_awaited) = (own.clone(), root.clone(), settle.clone(), tries >= AWAITED_TRIES);
        async move {
            part.granted().await;
            let outcome = defaults::install(&part.client, &root).await.map_err(describe);
            settle.send_replace(outcome.is_ok() || is_last_awaited);
            outcome
        }
    });
    Box::pin(async move { _ = settled.wait_for(|settled| *settled).await })
}

async fn watch_cluster(part: Part, settings: Settings) -> Shared {
    part.granted().await;
    let (supervisor, client, all) = (&part.supervisor, &part.client, watcher::Config::default);
    let volumes = View::start(supervisor, Api::all(client.clone()), all(), |VolumeObject(it)| Volume::of(it));
    let only = all().fields(&format!("metadata.name={}", config::NAME));
    let configs = View::start(supervisor, Api::all(client.clone()), only, |ConfigObject(it)| Config::slim(it));
    Shared { part, settings, volumes, configs }
}
