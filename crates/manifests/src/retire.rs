//! Removes what k3s ran for the parts that are built in here. A migration leaves the order, for the first start.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_addon::Cluster;
use coracle_supervise::{Backoff, Tier};
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::addon::Addon;
use crate::api::{Api, Discovery, JSON, ONLY_METADATA, Refusal, each, text};
use crate::object::Address;

const VERSION: u32 = 1;
/// The rights of k3s's own agents.
const AGENTS_RIGHTS: &str = "rolebindings";
const FOR_AGENTS: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(600));
/// Only k3s's load balancer would take these off, so they would keep a Service for ever.
const FINALIZERS: [&str; 2] = ["service.kubernetes.io/load-balancer-cleanup", "svccontroller.k3s.cattle.io/daemonset"];

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retirement {
    /// Those whose objects go.
    pub addons: Vec<String>,
    pub load_balancer: bool,
}

impl Retirement {
    /// `server` is that directory of the data directory.
    pub fn file(server: &Path) -> PathBuf {
        server.join("retire.json")
    }

    pub fn order(&self, server: &Path) -> io::Result<()> {
        let mut stored = serde_json::to_value(self)?;
        stored["version"] = VERSION.into();
        coracle_host::fs::write_atomic(&Self::file(server), stored.to_string(), 0o600)
    }

    fn parse(stored: &[u8]) -> Option<Self> {
        let stored: Value = serde_json::from_slice(stored).ok()?;
        Self::deserialize(&stored).ok().filter(|_| stored["version"] == VERSION)
    }

    /// Carries out the order, if there is one. The future ends when only the rights of k3s's agents are left.
    pub fn start(cluster: &Cluster, server: &Path) -> io::Result<Option<impl Future<Output = ()> + Send + use<>>> {
        let file = Self::file(server);
        let Some(stored) = coracle_host::fs::read_optional(&file)? else { return Ok(None) };
        let unreadable = || io::Error::other(format!("{} is damaged; remove it", file.display()));
        let order = Self::parse(&stored).ok_or_else(unreadable)?;
        let (done, finished) = tokio::sync::oneshot::channel();
        let (api, supervisor, mut ready) =
            (Api(cluster.admin.clone()), cluster.supervisor.clone(), cluster.ready.clone());
        cluster.supervisor.background(Tier::Client, async move {
            let _ = ready.wait_for(|ready| *ready).await;
            let attempt = || async { order.carry_out(&api).await.map_err(|refusal| refusal.message) };
            supervisor.retry("k3s's packaged components to be removed", Backoff::REMOTE, attempt).await;
            let _ = done.send(());
            let (mut pace, has_rights) = (FOR_AGENTS, order.addons.iter().any(|addon| addon == AGENTS_RIGHTS));
            while has_rights && !matches!(retire_agents_rights(&api).await, Ok(true)) {
                pace.sleep().await;
            }
            if let Err(error) = coracle_host::fs::remove(&file) {
                tracing::warn!("{error}");
            }
        });
        Ok(Some(async move { _ = finished.await }))
    }

    async fn carry_out(&self, api: &Api) -> Result<(), Refusal> {
        if self.load_balancer {
            retire_load_balancer(api).await?;
        }
        for addon in self.addons.iter().filter(|addon| *addon != AGENTS_RIGHTS) {
            retire(api, addon).await?;
        }
        Ok(())
    }
}

/// What volumes, pods and the built-in parts go on using.
fn stays(Address { kind, name, .. }: &Address) -> bool {
    matches!(kind.name.as_str(), "StorageClass" | "RuntimeClass")
        || matches!(name.as_str(), "local-path-config" | "system:aggregated-metrics-reader")
}

/// An object that another file or the user has taken over has lost the Addon's label, and is not found.
async fn retire(api: &Api, name: &str) -> Result<(), Refusal> {
    // With a ledger, it is that of a user's file here.
    let Some(addon) = Addon::find(api, name).await?.filter(|addon| addon.state.ledger.is_empty()) else {
        return Ok(());
    };
    let mut discovery = Discovery::new(api);
    for live in discovery.labelled(name, addon.kinds.clone()).await? {
        if !live.is_protected && !stays(&live.address) {
            api.delete(&discovery.path(&live.address).await?, &live.uid, &live.version).await?;
            tracing::info!("Deleted k3s's {}, which Coracle has no need of", live.address);
        }
    }
    addon.delete(api).await
}

/// False while a node runs k3s.
async fn retire_agents_rights(api: &Api) -> Result<bool, Refusal> {
    let nodes = api.get("/api/v1/nodes", JSON).await?;
    if each(&nodes["items"]).any(|node| text(&node["status"]["nodeInfo"]["kubeletVersion"]).contains("k3s")) {
        return Ok(false);
    }
    retire(api, AGENTS_RIGHTS).await.map(|()| true)
}

async fn retire_load_balancer(api: &Api) -> Result<(), Refusal> {
    let path = |group: &str, plural: &str, about: &Value| {
        format!("{group}/namespaces/{}/{plural}/{}", text(&about["namespace"]), text(&about["name"]))
    };
    let sets = "/apis/apps/v1/daemonsets?labelSelector=svccontroller.k3s.cattle.io/svcname";
    let sets = api.get(sets, ONLY_METADATA).await?;
    for about in each(&sets["items"]).map(|set| &set["metadata"]) {
        let (uid, version) = (text(&about["uid"]), text(&about["resourceVersion"]));
        api.delete(&path("/apis/apps/v1", "daemonsets", about), &uid, &version).await?;
    }
    let services = api.get("/api/v1/services", JSON).await?;
    for service in each(&services["items"]).filter(|service| service["spec"]["loadBalancerClass"].is_null()) {
        let about = &service["metadata"];
        let (theirs, others): (Vec<_>, Vec<_>) =
            each(&about["finalizers"]).map(text).partition(|name| FINALIZERS.contains(&name.as_str()));
        if !theirs.is_empty() {
            let patch = json!({"metadata": {"resourceVersion": about["resourceVersion"], "finalizers": others}});
            let target = path("/api/v1", "services", about);
            api.send(Method::PATCH, &target, "application/merge-patch+json", patch.to_string()).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_version_of_the_order_is_read() {
        let order = Retirement::parse(br#"{"version":1,"addons":["coredns"],"loadBalancer":true}"#);
        assert_eq!(order, Some(Retirement { addons: vec!["coredns".into()], load_balancer: true }));
    }
}
