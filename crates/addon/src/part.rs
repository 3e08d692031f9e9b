//! One add-on on one server.

use std::fmt::Display;
use std::sync::Arc;

use coracle_supervise::{Backoff, Supervisor, Tier};
use coracle_watch::{MANAGER, describe};
use http::{HeaderValue, Method, Request};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::election;
use crate::events::{Events, Subject};
use crate::json::send;
use crate::troubles::Troubles;

const RBAC: &str = "rbac.authorization.k8s.io";

/// The cluster as a server's add-ons find it.
#[derive(Clone)]
pub struct Cluster {
    pub supervisor: Supervisor,
    /// The supervisor's own client. It grants each part its rights, and lends it its connection.
    pub admin: kube::Client,
    pub ready: watch::Receiver<bool>,
    /// Tells this server from the others, also across its restarts.
    pub server: String,
    /// Whether other servers can exist.
    pub is_shared: bool,
}

#[derive(Clone)]
pub struct Part {
    pub name: &'static str,
    pub supervisor: Supervisor,
    /// Has this part's rights and no others, once [`Part::granted`] has returned.
    pub client: kube::Client,
    cluster: Cluster,
    granted: watch::Receiver<bool>,
    events: Arc<Events>,
}

impl Cluster {
    /// A part that acts as the user `system:coracle:NAME`. `rules` are those of its ClusterRole; it may also
    /// write Events.
    pub fn part(&self, name: &'static str, rules: Value) -> Part {
        let user = format!("system:coracle:{name}");
        self.part_as(name, &user, acting_as(&self.admin, &user), rules)
    }

    /// For a part with a credential of its own, which makes `client` the user `user`.
    pub fn part_as(&self, name: &'static str, user: &str, client: kube::Client, rules: Value) -> Part {
        let (done, granted) = watch::channel(false);
        let (cluster, user, own) = (self.clone(), user.to_owned(), client.clone());
        self.supervisor.background(Tier::Client, async move {
            let _ = cluster.ready.clone().wait_for(|ready| *ready).await;
            let (supervisor, what) = (&cluster.supervisor, format!("the rights of {user}"));
            supervisor.retry(&what, Backoff::REMOTE, || grant(&cluster.admin, name, &user, &rules)).await;
            supervisor.retry(&what, Backoff::LOCAL, || review(&own, &rules)).await;
            done.send_replace(true);
        });
        let events = Events::start(&self.supervisor, client.clone(), name, self.server.clone());
        Part { name, supervisor: self.supervisor.clone(), client, cluster: self.clone(), granted, events }
    }
}

impl Part {
    /// Returns when the API is ready and an access review has confirmed the part's rights.
    pub async fn granted(&self) {
        if self.granted.clone().wait_for(|granted| *granted).await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs `work` on one server at a time, from when the rights are granted. It is dropped when this server loses
    /// the lead. A failure is a warning, and it runs again.
    pub fn lead<Work, Run, Error>(&self, work: Work)
    where
        Work: FnMut() -> Run + Send + 'static,
        Run: Future<Output = Result<(), Error>> + Send + 'static,
        Error: Display + Send + 'static,
    {
        let (part, leads) = (self.clone(), election::stand(&self.cluster, self.name));
        let work = Arc::new(Mutex::new(work));
        self.supervisor.task(self.name, move || {
            let (part, mut leads, work) = (part.clone(), leads.clone(), work.clone());
            async move {
                part.granted().await;
                // The election ends only when the server stops.
                while leads.wait_for(|leads| *leads).await.is_ok() {
                    let run = work.lock()();
                    tokio::select! {
                        outcome = run => return outcome.map_err(|error| format!("{error:#}")),
                        lost = leads.wait_for(|leads| !*leads) => if lost.is_err() { break },
                    }
                }
                Ok(())
            }
        });
    }

    /// Records a Normal Event, without waiting.
    pub fn event(&self, subject: Subject, reason: &'static str, message: impl Into<String>) {
        self.events.record(subject, "Normal", reason, message.into());
    }

    /// A list of standing troubles, which shows in `status` until it is dropped.
    pub fn troubles(&self) -> Troubles {
        Troubles::new(self.name, self.supervisor.board().clone(), self.events.clone())
    }
}

fn acting_as(admin: &kube::Client, user: &str) -> kube::Client {
    // No name is an unprivileged one, should this ever be no header.
    let user = HeaderValue::from_str(user).unwrap_or(HeaderValue::from_static("system:anonymous"));
    let admin = admin.clone();
    let send = move |mut request: Request<Body>| {
        request.headers_mut().insert("impersonate-user", user.clone());
        let admin = admin.clone();
        async move { admin.send(request).await }
    };
    kube::Client::new(tower::service_fn(send), "default")
}

async fn grant(admin: &kube::Client, part: &str, user: &str, rules: &Value) -> Result<(), String> {
    let mut rules = rules.as_array().cloned().unwrap_or_default();
    rules.push(json!({"apiGroups": [""], "resources": ["events"], "verbs": ["create", "patch"]}));
    let (name, version) = (format!("coracle:{part}"), format!("{RBAC}/v1"));
    let role = json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules});
    let binding = json!({
        "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
    });
    for (plural, object) in [("clusterroles", role), ("clusterrolebindings", binding)] {
        let path = format!("/apis/{version}/{plural}/{name}?fieldManager={MANAGER}&force=true");
        send(admin, Method::PATCH, &path, Some(&object)).await.map_err(describe)?;
    }
    Ok(())
}

/// The role is one object, so one of its rights stands for all.
async fn review(client: &kube::Client, rules: &Value) -> Result<(), String> {
    let first = |list: &str| rules[0][list][0].as_str().unwrap_or_default();
    let (resource, subresource) = first("resources").split_once('/').unwrap_or((first("resources"), ""));
    let review = json!({"spec": {"resourceAttributes": {
        "group": first("apiGroups"), "resource": resource, "subresource": subresource,
        "name": first("resourceNames"), "verb": first("verbs"),
    }}});
    let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    let answer = send(client, Method::POST, path, Some(&review)).await.map_err(describe)?;
    if answer["status"]["allowed"] == true { Ok(()) } else { Err(format!("it may not {} {resource}", first("verbs"))) }
}
