//! Node passwords: the first machine to use a name owns it for as long as its Node exists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::NodeName;
use coracle_supervise::Supervisor;
use coracle_watch::{Node, View, has_code};
use http::StatusCode;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{self as core, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta, Preconditions};
use kube::{Api, Client};
use tokio::sync::watch;

use super::Refusal;
use super::hashing::Hashing;
use crate::NodeIdentity;

/// How long a name stays taken between a machine's first contact and its first sign of life.
const CLAIM: Duration = Duration::from_secs(6);

pub struct NodePasswords {
    client: Client,
    api_ready: watch::Receiver<bool>,
    /// This server's own node joins before the API is up, and is checked against its file.
    own: Option<NodeIdentity>,
    is_connected: Box<dyn Fn(&str) -> bool + Send + Sync>,
    hashing: Hashing,
}

impl NodePasswords {
    /// `is_connected` says whether a node's tunnel was heard within the last 7 s or so. Such a machine is alive,
    /// and keeps its name though it has no Node yet.
    pub fn new(
        client: Client,
        api_ready: watch::Receiver<bool>,
        own: Option<NodeIdentity>,
        is_connected: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { client, api_ready, own, is_connected: Box::new(is_connected), hashing: Hashing::new() })
    }

    /// Records this server's own password once its Node is up, and deletes each password with its Node.
    pub fn keep(self: &Arc<Self>, supervisor: &Supervisor, nodes: &View<Node>) {
        let (passwords, view) = (Arc::clone(self), nodes.clone());
        supervisor.task("recording this node's password", move || {
            let (passwords, view) = (Arc::clone(&passwords), view.clone());
            async move { passwords.record_own(view).await.map_err(|Refusal(_, message)| message) }
        });
        let (passwords, view) = (Arc::clone(self), nodes.clone());
        supervisor.task("deleting the passwords of deleted nodes", move || {
            let (passwords, view) = (Arc::clone(&passwords), view.clone());
            async move { passwords.follow_deletions(view).await.map_err(coracle_watch::describe) }
        });
    }

    pub(super) fn is_own(&self, name: &NodeName) -> bool {
        self.own.as_ref().is_some_and(|own| own.name == *name)
    }

    /// `certified` says that the caller also holds this node's kubelet certificate.
    pub(super) async fn admit(&self, claim: &NodeIdentity, certified: bool) -> Result<(), Refusal> {
        let name = claim.name.as_str();
        let taken = || Refusal::new(StatusCode::FORBIDDEN, format!("the cluster knows another machine as {name}"));
        if let Some(own) = self.own.as_ref().filter(|own| own.name == claim.name) {
            return coracle_pki::same_secret(&own.password, &claim.password).then_some(()).ok_or_else(taken);
        }
        if !*self.api_ready.borrow() {
            return Err(Refusal::api_not_ready());
        }
        let (nodes, secrets, secret_name) =
            (Api::<core::Node>::all(self.client.clone()), self.secrets(), secret_name(name));
        let (node, secret) = tokio::try_join!(nodes.get_opt(name), secrets.get_opt(&secret_name))?;
        if certified && node.is_none() {
            return Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                format!("the Node {name} was deleted; join again with a token"),
            ));
        }
        match secret {
            Some(secret) if self.matches(&secret, claim).await? => return Ok(()),
            Some(secret) if node.is_some() || is_fresh(&secret) || (self.is_connected)(name) => return Err(taken()),
            // Its machine never got as far as a Node, so there is nothing that a person could delete.
            Some(secret) => delete(&self.secrets(), &secret).await?,
            // A kubelet that joined some other way has no password, and its name is no less its own.
            None if !certified && node.is_some_and(|node| has_run(&node)) => return Err(taken()),
            None => {}
        }
        match self.create(claim).await? {
            Err(error) if has_code(&error, 409) => {
                Err(Refusal::unavailable(format!("two machines are joining as {name}; try again")))
            }
            // A webhook that guards Secrets may be waiting for this very node. The next start records it.
            Err(error) if matches!(&error, kube::Error::Api(status) if status.message.contains("webhook")) => {
                tracing::warn!(
                    "Letting {name} in, though its password cannot be stored: {}",
                    coracle_watch::describe(error)
                );
                Ok(())
            }
            other => Ok(other.map(drop)?),
        }
    }

    async fn record_own(&self, mut nodes: View<Node>) -> Result<(), Refusal> {
        let Some(own) = &self.own else { return Ok(()) };
        // Hashing can wait until the start no longer needs the processor.
        nodes.wait_for(|nodes| nodes.get(own.name.as_str()).filter(|node| node.not_ready.is_none()).map(drop)).await;
        if let Some(secret) = self.secrets().get_opt(&secret_name(own.name.as_str())).await? {
            if self.matches(&secret, own).await? {
                return Ok(());
            }
            if (self.is_connected)(own.name.as_str()) {
                return Err(Refusal::unavailable(format!(
                    "another machine is connected as {}; give one of the two another --node-name",
                    own.name
                )));
            }
            // A server restored onto a new machine has a new password, and every right to its name.
            delete(&self.secrets(), &secret).await?;
        }
        self.create(own).await??;
        Ok(())
    }

    async fn follow_deletions(&self, mut nodes: View<Node>) -> kube::Result<()> {
        let mut known: Vec<String> = Vec::new();
        loop {
            let (names, gone) = nodes
                .current(|nodes| {
                    let gone: Vec<String> = known.iter().filter(|name| !nodes.contains_key(*name)).cloned().collect();
                    (nodes.keys().cloned().collect(), gone)
                })
                .await;
            known = names;
            for name in gone {
                // A fresh one already belongs to the name's next owner.
                if let Some(secret) =
                    self.secrets().get_opt(&secret_name(&name)).await?.filter(|secret| !is_fresh(secret))
                {
                    delete(&self.secrets(), &secret).await?;
                }
            }
            nodes.changed().await;
        }
    }

    async fn matches(&self, secret: &Secret, claim: &NodeIdentity) -> Result<bool, Refusal> {
        self.hashing.verify(claim.name.as_str(), &stored_hash(secret), &claim.password).await
    }

    async fn create(&self, claim: &NodeIdentity) -> Result<kube::Result<Secret>, Refusal> {
        let hash = self.hashing.hash(claim.name.as_str(), &claim.password).await?;
        Ok(self.secrets().create(&Default::default(), &new_secret(claim.name.as_str(), hash)).await)
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), "kube-system")
    }
}

/// Takes the name for a kubelet that comes with no password at all. False if another machine has it. `mark` stands
/// where a hash would, matches no password, and lets every server recognise the same request.
pub(crate) async fn reserve(client: &Client, name: &str, mark: &str) -> kube::Result<bool> {
    let node = Api::<core::Node>::all(client.clone()).get_opt(name).await?;
    let secrets = Api::<Secret>::namespaced(client.clone(), "kube-system");
    match secrets.get_opt(&secret_name(name)).await? {
        Some(secret) if stored_hash(&secret) == mark => return Ok(true),
        _ if node.as_ref().is_some_and(has_run) => return Ok(false),
        Some(secret) if node.is_some() || is_fresh(&secret) => return Ok(false),
        Some(secret) => delete(&secrets, &secret).await?,
        None => {}
    }
    match secrets.create(&Default::default(), &new_secret(name, mark.to_owned())).await {
        Err(error) if has_code(&error, 409) => Ok(false),
        other => other.map(|_| true),
    }
}

fn new_secret(node: &str, hash: String) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(secret_name(node)), ..Default::default() },
        type_: Some("k3s.cattle.io/node-password".to_owned()),
        immutable: Some(true),
        data: Some(BTreeMap::from([("hash".to_owned(), ByteString(hash.into_bytes()))])),
        ..Default::default()
    }
}

fn stored_hash(secret: &Secret) -> String {
    let hash = secret.data.as_ref().and_then(|data| data.get("hash"));
    hash.map(|hash| String::from_utf8_lossy(&hash.0).into_owned()).unwrap_or_default()
}

async fn delete(secrets: &Api<Secret>, secret: &Secret) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: secret.metadata.uid.clone(), resource_version: None });
    let name = secret.metadata.name.as_deref().unwrap_or_default();
    match secrets.delete(name, &DeleteParams { preconditions, ..Default::default() }).await {
        Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => Err(error),
        _ => Ok(()),
    }
}

fn secret_name(node: &str) -> String {
    format!("{node}.node-password.k3s")
}

fn is_fresh(secret: &Secret) -> bool {
    let made = secret.metadata.creation_timestamp.as_ref();
    made.is_some_and(|made| Timestamp::now().duration_since(made.0).unsigned_abs() < CLAIM)
}

/// An administrator may make a Node ahead of its machine; that one is still free to claim.
fn has_run(node: &core::Node) -> bool {
    node.status
        .as_ref()
        .and_then(|status| status.node_info.as_ref())
        .is_some_and(|info| !info.kubelet_version.is_empty())
}
