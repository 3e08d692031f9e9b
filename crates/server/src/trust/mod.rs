//! Whom the cluster trusts, as that changes: revoked certificates, and new authorities.
//!
//! Both are in the bootstrap data. So they are in force before the gateway opens, snapshots hold them, and nobody
//! can change them through the Kubernetes API.

mod rollout;
mod routes;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use coracle_control_plane::Keyring;
use coracle_etcd_api::client::Access;
use coracle_host::fs;
use coracle_join::{NodeFiles, NodeLeaf};
use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::revocation::{Entry, Revocations};
use coracle_pki::server::{Files, Issuer, Leaf};
use coracle_pki::{Chain, clock};
use coracle_supervise::Supervisor;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Server;
use crate::certificates::Certificates;

pub(crate) fn authorities_on_disk(files: &Files) -> Result<String> {
    Ok(Bootstrap::read(files)?.authorities_digest())
}

/// Digests of the authorities that this server's programs have read.
pub(crate) struct StartedOn {
    /// etcd starts before the datastore can say that they have changed.
    pub(crate) etcd: Option<String>,
    pub(crate) rest: String,
}

pub(crate) struct Trust {
    pub(crate) revoked: watch::Sender<Arc<Revocations>>,
    name: String,
    started_on: StartedOn,
    keyring: Arc<Keyring>,
    issuer: Arc<Issuer>,
    certificates: Certificates,
    node: NodeFiles,
    nodes: coracle_watch::View<coracle_watch::Node>,
    etcd: Option<Access>,
    ready: watch::Receiver<bool>,
    supervisor: Supervisor,
    applying: Mutex<()>,
}

impl Trust {
    pub(crate) async fn start(
        server: &Server,
        issuer: &Arc<Issuer>,
        keyring: &Arc<Keyring>,
        started_on: StartedOn,
    ) -> Result<Arc<Self>> {
        let (settings, copy) = (&server.settings, issuer.files().revoked());
        let remembered = fs::read_optional(&copy)?.map(|json| Revocations::from_json(&json)).transpose();
        let remembered = remembered.with_context(|| format!("delete {}, which is only a copy", copy.display()))?;
        let trust = Arc::new(Self {
            revoked: watch::Sender::new(Arc::new(remembered.unwrap_or_default())),
            name: server.name.clone(),
            started_on,
            keyring: Arc::clone(keyring),
            issuer: Arc::clone(issuer),
            certificates: server.certificates.clone(),
            node: NodeFiles::new(&settings.layout),
            etcd: settings.uses_managed_etcd().then(|| crate::etcd::access(settings)),
            nodes: server.nodes.clone(),
            ready: server.api.ready.clone(),
            supervisor: server.supervisor.clone(),
            applying: Mutex::default(),
        });
        keyring.current().await?;
        trust.apply()?;
        let (for_list, for_authorities) = (Arc::clone(&trust), Arc::clone(&trust));
        server.supervisor.task("following revoked certificates", move || Arc::clone(&for_list).follow_revocations());
        server.supervisor.task("following the authorities", move || Arc::clone(&for_authorities).follow_authorities());
        Ok(trust)
    }

    fn data(&self) -> Arc<Bootstrap> {
        Arc::clone(&self.keyring.data().borrow())
    }

    fn list(&self) -> Arc<Revocations> {
        Arc::clone(&self.revoked.borrow())
    }

    async fn follow_revocations(self: Arc<Self>) -> Result<()> {
        let mut data = self.keyring.data();
        loop {
            if self.apply()? {
                tracing::info!("The datastore lacks revocations that this server knows of; adding them");
                self.change_list(|_| Ok(())).await.map_err(|error| anyhow!(error))?;
            }
            data.changed().await?;
        }
    }

    /// Puts the list in force, and replaces this server's own leaves on it. Says whether the datastore's is behind.
    fn apply(&self) -> Result<bool> {
        let _turn = self.applying.lock();
        let (stored, known, files) = (self.data().revocations()?, self.list(), self.issuer.files());
        let mut list = stored.clone();
        list.catch_up(&known);
        if list == Revocations::default() {
            return Ok(false);
        }
        if list != *known {
            self.revoked.send_replace(Arc::new(list.clone()));
        }
        fs::write_if_changed(&files.revoked(), list.to_json(), 0o600)?;
        for leaf in Leaf::ALL {
            let pair = files.leaf(leaf);
            if Chain::load(&pair.certificate).is_ok_and(|chain| list.covers(&chain.first().der)) {
                tracing::info!("This server's {} is revoked, and gets a new key", leaf.stem());
                pair.order_new_key()?;
                self.certificates.renew()?;
            }
        }
        Ok(list != stored)
    }

    async fn change_list(
        &self,
        change: impl Fn(&mut Revocations) -> Result<(), coracle_pki::Error>,
    ) -> Result<(), String> {
        let update = |data: &mut Bootstrap| -> Result<(), coracle_pki::Error> {
            let mut list = data.revocations()?;
            list.catch_up(&self.list());
            change(&mut list)?;
            data.set_revocations(&list);
            Ok(())
        };
        self.keyring.update(|data| update(data).map_err(|error| error.to_string())).await?;
        self.apply().map(drop).map_err(|error| format!("{error:#}"))
    }

    /// Where the certificate is one of this machine's, its key is known, and goes on the list too.
    async fn revoke(&self, asked: Entry) -> Result<(), String> {
        let own = Leaf::ALL.map(|leaf| self.issuer.files().leaf(leaf)).into_iter();
        let own = own.chain(NodeLeaf::ALL.map(|leaf| self.node.leaf(leaf)));
        let mut own = own.filter_map(|pair| Some(Entry::of(Chain::load(&pair.certificate).ok()?.first())));
        let known = own.find(|own| asked.key.is_empty() && own.is_about(&asked)).unwrap_or_else(|| asked.clone());
        let entry = Entry { reason: asked.reason, revoked_at: clock::format(clock::now()), ..known };
        self.change_list(|list| list.add(entry.clone())).await?;
        tracing::info!("Revoked a client certificate; `coracle certificate revoked` lists it");
        Ok(())
    }

    async fn unrevoke(&self, entry: Entry) -> Result<(), String> {
        self.keyring.current().await.map_err(|error| error.to_string())?;
        self.apply().map_err(|error| format!("{error:#}"))?;
        // Apart from the change, which may run again on its own result.
        Revocations::clone(&self.list()).remove(&entry).map_err(|error| error.to_string())?;
        self.change_list(|list| list.remove(&entry).or(Ok(()))).await?;
        tracing::info!("Took a client certificate off the list of revoked ones");
        Ok(())
    }
}
