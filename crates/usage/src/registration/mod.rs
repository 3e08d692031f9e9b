//! Keeps the APIService, its Service, this server's EndpointSlice and the roles.
//!
//! Every server does this, since each speaks for its own endpoint. They decide alike, and write only what differs.

mod objects;
mod plan;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use coracle_addon::{Cluster, send};
use coracle_supervise::{Backoff, Tier};
use coracle_watch::{Items, MANAGED_BY, MANAGER, View, describe, has_code};
use futures::future::BoxFuture;
use http::Method;
use kube::api::ObjectMeta;
use kube::runtime::watcher::Config;
use serde_json::{Map, Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use objects::{AGGREGATED_ROLE, API_SERVICE, BINDINGS, NAMESPACE, READER_ROLE, ROLES, SERVICE};
pub(crate) use objects::{HOST, Own, SERVICE_LIST, SERVICE_PORT, SLICE_LIST, destination};
use plan::{Seen, Step};

use crate::{GROUP_VERSION, PART};

const TOPIC: &str = "metrics API";
/// Between writes, so that whoever undoes them cannot keep us busy.
const PACE: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
/// A new cluster refuses Services for a moment.
const QUIET_FAILURE: Duration = Duration::from_secs(10);
const FAREWELL: Duration = Duration::from_secs(1);

/// Any object. One type for the three kinds keeps the code of one watcher in memory.
#[derive(Clone, Debug, serde::Deserialize)]
struct Object {
    metadata: ObjectMeta,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl kube::Resource for Object {
    type DynamicType = ();
    type Scope = kube::core::NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Object".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "the objects of the metrics API".into()
    }

    /// The collection's whole path stands in for the namespace.
    fn url_path((): &(), path: Option<&str>) -> String {
        path.unwrap_or_default().to_owned()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl Object {
    fn slim(self) -> Value {
        let ObjectMeta { name, uid, resource_version, labels, annotations, .. } = self.metadata;
        let mut object = Value::Object(self.rest);
        object["metadata"] = json!({
            "name": name, "uid": uid, "resourceVersion": resource_version, "labels": labels, "annotations": annotations,
        });
        object
    }
}

#[derive(Clone)]
pub(crate) struct Views {
    api_service: View<Value>,
    pub(crate) service: View<Value>,
    pub(crate) slices: View<Value>,
}

impl Views {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let watch = |path, config| {
            View::start(&cluster.supervisor, kube::Api::namespaced(cluster.admin.clone(), path), config, Object::slim)
        };
        let named = |name| Config::default().fields(&format!("metadata.name={name}"));
        Self {
            api_service: watch(objects::API_SERVICES, named(API_SERVICE)),
            service: watch(objects::SERVICES, named(SERVICE)),
            slices: watch(objects::SLICES, Config::default().labels(objects::SLICE_LABEL)),
        }
    }
}

pub(crate) struct Keeper {
    pub(crate) cluster: Cluster,
    pub(crate) own: Own,
    pub(crate) views: Views,
    pub(crate) servers: watch::Receiver<BTreeSet<SocketAddr>>,
}

impl Keeper {
    /// What it returns waits until the API is available, or is not this server's to serve.
    pub(crate) fn start(mut self, is_enabled: bool) -> BoxFuture<'static, ()> {
        let (settled, mut seen) = watch::channel(false);
        self.cluster.supervisor.clone().service(Tier::Client, |stop| async move {
            let is_stopped = stop.run_until_cancelled(self.run(is_enabled, &settled)).await.is_none();
            if is_stopped && *settled.borrow() {
                let farewell = async {
                    let seen = self.look().await;
                    self.take(plan::leave(&self.own, &seen)).await
                };
                let _ = timeout(FAREWELL, farewell).await;
            }
        });
        Box::pin(async move { _ = seen.wait_for(|settled| *settled).await })
    }

    /// Returns once a disabled server has nothing left to remove.
    async fn run(&mut self, is_enabled: bool, settled: &watch::Sender<bool>) {
        let board = self.cluster.supervisor.board().clone();
        let (mut pace, mut failing_since, mut has_roles) = (PACE, None, false);
        let _ = self.servers.wait_for(|servers| !servers.is_empty()).await;
        loop {
            let seen = self.look().await;
            let steps = if is_enabled { plan::serve(&self.own, &seen) } else { plan::step_aside(&self.own, &seen) };
            let (is_done, is_ours) = (steps.is_empty(), is_enabled && !seen.is_users() && !seen.name_is_taken());
            let work = async {
                // Kubelets remember a refusal, so the reader has its rights before anybody can ask.
                if is_ours && (!has_roles || seen.api_service.is_none()) {
                    self.grant().await?;
                    has_roles = true;
                }
                self.take(steps).await?;
                if is_done && !is_enabled && !seen.others_serve(&self.own) {
                    self.revoke().await?;
                }
                kube::Result::Ok(())
            };
            match work.await {
                Ok(()) if is_done => {}
                Err(error) if failing_since.get_or_insert_with(Instant::now).elapsed() > QUIET_FAILURE => {
                    board.warn(TOPIC, format!("cannot keep the objects of the metrics API: {}", describe(error)));
                    pace.sleep().await;
                    continue;
                }
                _ => {
                    pace.sleep().await;
                    continue;
                }
            }
            (pace, failing_since) = (PACE, None);
            if is_enabled && seen.name_is_taken() {
                let fix = "delete it, or start the servers with --disable metrics-server";
                board.warn(TOPIC, format!("the Service {NAMESPACE}/{SERVICE} is not Coracle's; {fix}"));
            } else {
                board.clear(TOPIC);
            }
            if !*settled.borrow() && (!is_ours || seen.is_available()) {
                if is_ours {
                    let _ = timeout(QUIET_FAILURE, self.answers()).await;
                }
                settled.send_replace(true);
            }
            if !is_enabled {
                return;
            }
            tokio::select! {
                () = self.views.api_service.changed() => {}
                () = self.views.service.changed() => {}
                () = self.views.slices.changed() => {}
                Ok(()) = self.servers.changed() => {}
            }
        }
    }

    async fn look(&mut self) -> Seen {
        let only = |found: &Items<Value>| found.values().next().cloned();
        let api_service = self.views.api_service.current(only).await;
        let service = self.views.service.current(only).await;
        let slices = self.views.slices.current(|found| found.values().cloned().collect()).await;
        let servers = self.servers.borrow_and_update().iter().map(SocketAddr::ip).collect();
        Seen { api_service, service, slices, servers }
    }

    /// Stops where another was quicker; the watches will show what it did.
    async fn take(&self, steps: Vec<Step>) -> kube::Result<()> {
        for step in steps {
            let named = |path, object: &Value| format!("{path}/{}", object["metadata"]["name"].as_str().unwrap_or("-"));
            let (method, path, body) = match step {
                Step::Create(path, object) => (Method::POST, path.to_owned(), object),
                Step::Replace(path, object) => (Method::PUT, named(path, &object), object),
                Step::Delete(path, object) => {
                    let unchanged = json!({"resourceVersion": object["metadata"]["resourceVersion"]});
                    (Method::DELETE, named(path, &object), json!({"preconditions": unchanged}))
                }
            };
            let path = if method == Method::DELETE { path } else { format!("{path}?fieldManager={MANAGER}") };
            match send(&self.cluster.admin, method, &path, Some(&body)).await {
                Err(error) if has_code(&error, 404) || has_code(&error, 409) => break,
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }

    async fn grant(&self) -> kube::Result<()> {
        let apply = |path: &'static str, object: Value| async move {
            let path = format!("{path}/{READER_ROLE}?fieldManager={MANAGER}&force=true");
            send(&self.cluster.admin, Method::PATCH, &path, Some(&object)).await
        };
        // One of this name that exists may be the user's.
        let aggregated = self.take(vec![Step::Create(ROLES, objects::aggregated_role())]);
        tokio::try_join!(apply(ROLES, objects::reader_role()), apply(BINDINGS, objects::reader_binding()), aggregated)
            .map(drop)
    }

    async fn revoke(&self) -> kube::Result<()> {
        // metrics-server's manifest, applied over ours, adds `k8s-app`.
        let ours = format!("labelSelector={MANAGED_BY}%3D{MANAGER},!k8s-app");
        let mut paths = vec![format!("{ROLES}?fieldSelector=metadata.name%3D{AGGREGATED_ROLE}&{ours}")];
        for kind in [BINDINGS, ROLES] {
            paths.extend([format!("{kind}/{READER_ROLE}"), format!("{kind}/coracle:{PART}")]);
        }
        for path in paths {
            match send(&self.cluster.admin, Method::DELETE, &path, None).await {
                Err(error) if has_code(&error, 404) => {}
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }

    /// kube-apiserver acts on the APIService's status a moment after it has written it.
    async fn answers(&self) {
        let (mut pace, path) = (PACE, format!("/apis/{GROUP_VERSION}"));
        while send(&self.cluster.admin, Method::GET, &path, None).await.is_err() {
            pace.sleep().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use coracle_supervise::Supervisor;
    use kube::client::Body;

    use super::*;

    #[tokio::test]
    async fn a_server_that_cannot_serve_removes_the_apiservice_that_it_left() {
        let left = json!({
            "metadata": {"name": API_SERVICE}, "spec": {"service": {"namespace": NAMESPACE, "name": SERVICE}},
        });
        let (tell, mut deleted) = tokio::sync::mpsc::unbounded_channel();
        let api = tower::service_fn(move |request: http::Request<Body>| {
            let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
            if request.method() == Method::DELETE {
                let _ = tell.send(path.to_owned());
            }
            let items = Vec::from_iter((path == objects::API_SERVICES).then_some(&left));
            let list = json!({"metadata": {"resourceVersion": "1"}, "items": items});
            let is_watch = query.contains("watch=true");
            async move {
                if is_watch {
                    std::future::pending::<()>().await;
                }
                Ok::<_, std::convert::Infallible>(http::Response::new(Body::from(list.to_string().into_bytes())))
            }
        });
        let (directory, endpoint) = (tempfile::tempdir().unwrap(), SocketAddr::from(([192, 0, 2, 1], 6443)));
        let cluster = Cluster {
            supervisor: Supervisor::new(directory.path().join("logs"), directory.path().join("run"), false),
            admin: kube::Client::new(api, "default"),
            ready: watch::channel(true).1,
            server: "server-1".into(),
            is_shared: false,
        };
        crate::step_aside(cluster.clone(), endpoint, watch::channel([endpoint].into()).1);
        let first = timeout(Duration::from_secs(60), deleted.recv()).await.unwrap();
        assert_eq!(first, Some(format!("{}/{API_SERVICE}", objects::API_SERVICES)));
    }
}
