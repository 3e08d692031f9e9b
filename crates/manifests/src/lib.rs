//! Applies the files of `server/manifests`, and serves those of `server/static`.
//!
//! Every server applies its own directory; `ledger` says how they keep out of each other's way. `watcher` finds the
//! files, `controller` says when each gets a `pass`, and `plan` decides what that applies and deletes.

mod addon;
mod api;
mod controller;
mod file;
#[doc(hidden)]
pub mod fuzz;
mod ledger;
mod limits;
mod metrics;
mod object;
mod parse;
mod pass;
mod plan;
mod prune;
mod retire;
mod scalar;
mod static_files;
#[cfg(test)]
mod tests;
mod tree;
mod watcher;
mod yaml;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use coracle_addon::{Cluster, Part};
pub use retire::Retirement;
use serde_json::json;
pub use static_files::StaticFiles;
use tokio::sync::watch;

use crate::api::Api;
use crate::controller::Controller;
use crate::metrics::Metrics;
use crate::pass::Shared;
use crate::tree::Tree;

const NAME: &str = "manifests";

pub struct Settings {
    /// Absolute.
    pub directory: PathBuf,
    /// The files and directories whose objects are deleted. No built-in part's name is among them.
    pub disabled: BTreeSet<String>,
}

/// Until there is a manifest, this holds an inotify descriptor and asks nothing of the API.
pub fn start(cluster: &Cluster, settings: Settings) {
    let metrics = Metrics::register(&mut cluster.supervisor.metrics().lock());
    let manifests =
        Arc::new(Manifests { cluster: cluster.clone(), settings: settings.into(), metrics, part: OnceLock::new() });
    cluster.supervisor.task(NAME, move || {
        let manifests = manifests.clone();
        async move {
            let (sender, trees) = watch::channel(Arc::default());
            tokio::select! {
                outcome = watcher::follow(manifests.settings.clone(), sender) => outcome,
                outcome = manifests.apply(trees.clone()) => outcome,
                () = manifests.describe(trees) => Ok(()),
            }
        }
    });
}

struct Manifests {
    cluster: Cluster,
    settings: Arc<Settings>,
    metrics: Metrics,
    part: OnceLock<Part>,
}

impl Manifests {
    async fn apply(&self, mut trees: watch::Receiver<Arc<Tree>>) -> io::Result<()> {
        trees.wait_for(|tree| !tree.files.is_empty()).await.map(drop).map_err(io::Error::other)?;
        // A file may hold anything, roles included.
        let rules = json!([
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]},
            {"nonResourceURLs": ["*"], "verbs": ["*"]},
        ]);
        let part = self.part.get_or_init(|| self.cluster.part(NAME, rules)).clone();
        let (settings, server, metrics) = (self.settings.clone(), self.cluster.server.clone(), self.metrics.clone());
        let shared = Shared { settings, server, api: Api(part.client.clone()), part, metrics };
        Ok(Controller::new(Arc::new(shared)).run(trees).await?)
    }

    /// Shows in `status` what is wrong with the directory itself.
    async fn describe(&self, mut trees: watch::Receiver<Arc<Tree>>) {
        const TOPIC: &str = "manifests directory";
        const LISTED: usize = 3;
        let (board, directory) = (self.cluster.supervisor.board(), self.settings.directory.display());
        let mut unchecked = self.settings.disabled.clone();
        while trees.changed().await.is_ok() {
            let tree = trees.borrow_and_update().clone();
            self.metrics.files.set(tree.files.len() as i64);
            match &tree.problems[..tree.problems.len().min(LISTED)] {
                [] => board.clear(TOPIC),
                problems => board.warn(TOPIC, format!("{directory}: {}", problems.join("; "))),
            }
            for name in std::mem::take(&mut unchecked) {
                if !tree.files.keys().any(|path| tree::is_named(path, &name)) {
                    tracing::warn!("--disable {name} names no built-in part, and so far nothing in {directory}");
                }
            }
        }
    }
}
