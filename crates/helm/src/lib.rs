//! k3s's HelmChart and HelmChartConfig objects, carried out by real helm with no pod.

mod access;
mod api;
mod chart;
mod controller;
mod crds;
mod inputs;
mod jail;
mod redact;
mod release;
mod runner;
mod source;
mod spec;
mod strays;
mod values;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::Cluster;
use coracle_supervise::{Backoff, Tier};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::api::{Api, GROUP};
use crate::runner::Runner;
use crate::worker::Shared;

pub struct Options {
    /// Where helm is looked for, and fetched from.
    pub components: coracle_components::Request,
    /// Where helm reaches the API.
    pub api: SocketAddr,
    /// Where `/static/` is served.
    pub files: SocketAddr,
    /// Vouches for both, in PEM.
    pub ca: Vec<u8>,
    pub domain: String,
    pub dns: Vec<IpAddr>,
    /// Addresses and ranges that no proxy is used for.
    pub direct: Vec<String>,
}

/// The future ends when both kinds are served.
pub fn start(cluster: &Cluster, options: Options) -> impl Future<Output = ()> + Send + use<> {
    let (done, served) = watch::channel(false);
    let (admin, supervisor, mut ready) =
        (Api(cluster.admin.clone()), cluster.supervisor.clone(), cluster.ready.clone());
    cluster.supervisor.background(Tier::Client, async move {
        let _ = ready.wait_for(|ready| *ready).await;
        let backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
        supervisor.retry("the HelmChart kinds", backoff, || crds::establish(&admin)).await;
        done.send_replace(true);
    });
    let until_served = move || {
        let mut served = served.clone();
        async move { _ = served.wait_for(|served| *served).await }
    };

    let part = cluster.part("helm", rules());
    let runner = Arc::new(Runner::new(options, Api(part.client.clone()), part.supervisor.clone()));
    let (own, awaited) = (part.clone(), until_served());
    part.lead(move || {
        let (part, runner, served) = (own.clone(), runner.clone(), until_served());
        async move {
            served.await;
            let (api, troubles) = (Api(part.client.clone()), part.troubles());
            controller::run(Arc::new(Shared { part, api, runner, troubles })).await
        }
    });
    awaited
}

/// For a server on which this part is disabled.
pub fn step_aside(cluster: &Cluster) {
    let (admin, ready) = (Api(cluster.admin.clone()), cluster.ready.clone());
    cluster.supervisor.task("helm", move || {
        let (admin, mut ready) = (admin.clone(), ready.clone());
        async move {
            let _ = ready.wait_for(|ready| *ready).await;
            controller::let_go(&admin).await
        }
    });
}

fn rules() -> Value {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let mut bind = rule(RBAC, &["clusterroles"], &["bind"]);
    bind["resourceNames"] = json!(["cluster-admin"]);
    Value::Array(vec![
        rule(GROUP, &["helmcharts", "helmcharts/status"], &["get", "list", "watch", "patch"]),
        rule(GROUP, &["helmchartconfigs"], &["get", "list", "watch"]),
        rule("", &["secrets"], &["get", "list", "watch", "delete"]),
        rule("", &["configmaps", "namespaces"], &["get"]),
        rule("", &["serviceaccounts"], &["list", "create", "delete"]),
        rule("", &["serviceaccounts/token"], &["create"]),
        rule(RBAC, &["clusterrolebindings"], &["list", "create", "delete"]),
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        bind,
    ])
}
