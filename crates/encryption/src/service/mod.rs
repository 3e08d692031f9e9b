//! The part of a server that answers commands, reports on its kube-apiserver, and takes the plan's steps.

mod api;
mod datastore;
mod drive;
mod follow;

use std::sync::Arc;
use std::time::Duration;

use coracle_pki::bootstrap::Bootstrap;
use coracle_supervise::{Backoff, Supervisor, Tier};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::plan::{State, hash};
use crate::roster::{self, Report, Roster};
use crate::{Cipher, Request, Status};

/// Shorter than the patience of the command that asks.
const PATIENCE: Duration = Duration::from_secs(9);

/// The cluster's bootstrap data. What any of these gives is on this server's disk by then.
pub trait Vault: Send + Sync + 'static {
    fn follow(&self) -> watch::Receiver<Arc<Bootstrap>>;

    fn current(&self) -> BoxFuture<'_, Result<Bootstrap, String>>;

    /// By compare-and-swap, so `change` may run more than once.
    fn update<'a>(
        &'a self,
        change: &'a (dyn Fn(&mut Bootstrap) -> Result<(), String> + Sync),
    ) -> BoxFuture<'a, Result<(), String>>;
}

pub struct Setup {
    pub name: String,
    pub host: String,
    pub has_node: bool,
    /// Whether there can be other servers.
    pub is_shared: bool,
    /// From the flags.
    pub cipher: Option<Cipher>,
    /// Why the keys must not change while this server is set up as it is.
    pub obstacle: Option<String>,
    /// kube-apiserver's `--etcd-prefix`.
    pub prefix: String,
    pub datastore: Channel,
    pub vault: Box<dyn Vault>,
    pub supervisor: Supervisor,
}

/// This server's own kube-apiserver.
pub struct ApiServer {
    pub process: watch::Receiver<Option<u32>>,
    pub ready: watch::Receiver<bool>,
    /// With the keys among its arguments.
    pub restart: Box<dyn Fn() + Send + Sync>,
}

pub struct Encryption {
    setup: Setup,
    client: kube::Client,
    /// What holds up the next step, besides servers that lag.
    waiting: Mutex<String>,
}

impl Setup {
    /// Must come before kube-apiserver starts, and returns the keys that it starts with. Since this server is on the
    /// roster before it reads them, the others can be one step ahead at most.
    pub async fn enrol(&self) -> Result<Arc<Bootstrap>, String> {
        let known = Arc::clone(&self.vault.follow().borrow());
        if !self.is_shared || !known.encrypts_secrets() {
            return Ok(known);
        }
        let report = self.report(None, false);
        let send = || datastore::send_report(&self.datastore, &self.name, &report);
        self.supervisor.retry("the datastore", Backoff::REMOTE, send).await;
        self.vault.current().await.map(Arc::new)
    }

    fn report(&self, loaded: Option<String>, has_node: bool) -> Report {
        let (host, obstacle) = (self.host.clone(), self.obstacle.clone());
        let loaded = loaded.filter(|_| obstacle.is_none());
        Report { version: roster::VERSION, host, loaded, has_node, excused: false, obstacle }
    }
}

impl Encryption {
    /// `enrolled` is from [`Setup::enrol`]. `client` must reach `apiserver` and no other, if there is one.
    pub fn start(
        setup: Setup,
        enrolled: Arc<Bootstrap>,
        client: kube::Client,
        apiserver: Option<ApiServer>,
    ) -> Arc<Self> {
        let this = Arc::new(Self { setup, client, waiting: Mutex::default() });
        let (follower, driver) = (Arc::clone(&this), Arc::clone(&this));
        this.setup.supervisor.background(Tier::Client, async move { follower.follow(enrolled, apiserver).await });
        this.setup.supervisor.background(Tier::Client, async move { driver.drive().await });
        this
    }

    pub async fn status(&self) -> Result<Status, String> {
        promptly(async {
            let data = self.setup.vault.current().await?;
            let lagging = match hash(&data) {
                Some(hash) => self.roster().await?.lagging(&hash),
                None => Default::default(),
            };
            Ok(Status::new(&State::read(&data)?, lagging, self.waiting.lock().clone()))
        })
        .await
    }

    /// Returns once the steps are in the plan.
    pub async fn request(&self, request: &Request) -> Result<(), String> {
        if let Some(name) = &request.excuse {
            return promptly(self.excuse(name)).await;
        }
        if let Some(obstacle) = &self.setup.obstacle {
            return Err(format!("{} cannot take part: {obstacle}", self.setup.name));
        }
        let accept = |data: &mut Bootstrap| State::edit(data, |state| state.accept(request, self.setup.cipher));
        self.setup.vault.update(&accept).await
    }

    async fn excuse(&self, name: &String) -> Result<(), String> {
        // Read first: if the server starts meanwhile, its own report must stand.
        let stored = datastore::reports(&self.setup.datastore).await?.remove(name);
        let roster = self.roster().await?;
        if !roster.names().contains(name) {
            return Err(format!("there is no server {name:?}; `coracle secrets-encrypt status` names those that lag"));
        }
        if roster.live.contains(name) {
            return Err(format!("{name} is running, or was within the last 20 s; stop it first"));
        }
        let (report, revision) = stored.unwrap_or_default();
        let report = Report { version: roster::VERSION, excused: true, loaded: None, ..report };
        if !datastore::swap_report(&self.setup.datastore, name, revision, &report).await? {
            return Err(format!("{name} has just reported, so it is running"));
        }
        tracing::info!("Changes of the encryption keys no longer wait for {name}, until it starts again");
        Ok(())
    }

    async fn roster(&self) -> Result<Roster, String> {
        let Setup { name, datastore, is_shared, .. } = &self.setup;
        let mut roster = if *is_shared { api::traces(&self.client).await? } else { Roster::default() };
        roster.live.insert(name.clone());
        for (other, (mut report, revision)) in datastore::reports(datastore).await? {
            let is_live = roster.live.contains(&other);
            // A server of an earlier build does not take its excuse back itself.
            if is_live && std::mem::take(&mut report.excused) {
                datastore::swap_report(datastore, &other, revision, &report).await?;
            }
            if !is_live && (!is_shared || (report.has_node && !api::has_node(&self.client, &other).await?)) {
                roster.deleted.insert(other.clone());
            }
            roster.reports.insert(other, report);
        }
        Ok(roster)
    }
}

async fn promptly<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let silence = |_| "the datastore or the Kubernetes API does not answer; see `coracle status`".to_owned();
    tokio::time::timeout(PATIENCE, work).await.map_err(silence)?
}
