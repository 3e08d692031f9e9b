//! Sees to it that this server's kube-apiserver gets the keys, and tells the other servers when it has.

use std::sync::Arc;
use std::time::Duration;

use coracle_pki::bootstrap::Bootstrap;
use tokio::time::{Instant, sleep};

use super::{ApiServer, Encryption, api, datastore};
use crate::keys::Keys;
use crate::plan::{State, hash};
use crate::witness::{Knowledge, Witness};

const TOPIC: &str = "encryption report";
const POLL: Duration = Duration::from_secs(2);
/// Twice the time between kube-apiserver's looks at the file, and some.
const RELOAD_PATIENCE: Duration = Duration::from_secs(135);
/// How long a restart waits for that of each server before it.
const TURN: Duration = Duration::from_secs(45);

struct Watched {
    apiserver: ApiServer,
    witness: Witness,
    /// The data last seen, and when its keys first were.
    seen: Arc<Bootstrap>,
    since: Instant,
    /// A kube-apiserver that starts without keys does not look for any.
    is_told_of_keys: bool,
    is_restarting: bool,
}

impl Encryption {
    pub(super) async fn follow(&self, enrolled: Arc<Bootstrap>, apiserver: Option<ApiServer>) {
        let mut changes = self.setup.vault.follow();
        let mut own = apiserver.filter(|_| self.setup.obstacle.is_none()).map(|apiserver| Watched {
            apiserver,
            witness: Witness::new(hash(&enrolled)),
            is_told_of_keys: enrolled.encrypts_secrets(),
            seen: enrolled,
            since: Instant::now(),
            is_restarting: false,
        });
        let (mut annotated, mut failing, board) = (None, None, self.setup.supervisor.board());
        loop {
            // In this order, a process that is new has read a file no older than the one seen before.
            let process = own.as_mut().and_then(|own| *own.apiserver.process.borrow_and_update());
            let data = Arc::clone(&changes.borrow_and_update());
            if let Some(own) = &mut own {
                own.see(process, &data);
            }
            let outcome = self.tend(&data, own.as_mut(), &mut annotated).await;
            failing = outcome.is_err().then(|| failing.unwrap_or_else(Instant::now));
            match &outcome {
                Err(cause) if failing.is_some_and(|since| since.elapsed() > TURN) => {
                    board.warn(TOPIC, format!("cannot report which keys for Secrets this server has: {cause}"));
                }
                _ => board.clear(TOPIC),
            }
            let is_settled = outcome == Ok(true);
            let restarted = async {
                match &mut own {
                    Some(own) => own.apiserver.process.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                changed = changes.changed() => if changed.is_err() { return },
                changed = restarted => if changed.is_err() { return },
                () = sleep(POLL), if !is_settled => {}
            }
        }
    }

    /// True if nothing is left to do until something changes.
    async fn tend(
        &self,
        data: &Bootstrap,
        own: Option<&mut Watched>,
        annotated: &mut Option<String>,
    ) -> Result<bool, String> {
        let (setup, Some(hash)) = (&self.setup, hash(data)) else { return Ok(true) };
        let is_loaded = match own {
            Some(own) => self.bring_up_to_date(own, &hash).await?,
            None => true,
        };
        let report = |has_node| setup.report(is_loaded.then(|| hash.clone()), has_node);
        datastore::send_report(&setup.datastore, &setup.name, &report(annotated.is_some())).await?;
        let Ok(state) = State::read(data) else { return Ok(is_loaded) };
        let annotation = format!("{}-{hash}", state.stage());
        if is_loaded && setup.has_node && annotated.as_ref() != Some(&annotation) {
            if !api::annotate(&self.client, &setup.name, &annotation).await? {
                return Ok(false);
            }
            *annotated = Some(annotation);
            datastore::send_report(&setup.datastore, &setup.name, &report(true)).await?;
        }
        Ok(is_loaded && state.plan.todo.is_empty())
    }

    async fn bring_up_to_date(&self, own: &mut Watched, hash: &str) -> Result<bool, String> {
        let is_ready = *own.apiserver.ready.borrow();
        if is_ready && matches!(own.witness.knows, Knowledge::Awaited(_)) {
            own.witness.count(api::reloads(&self.client).await?);
        }
        let is_due = match own.witness.knows {
            // For a moment after a restart, `is_ready` is still of the process before.
            Knowledge::Loaded if own.is_told_of_keys => return Ok(is_ready && api::answers(&self.client).await?),
            _ if own.is_restarting => false,
            Knowledge::Awaited(_) => {
                let overdue = own.since.elapsed().checked_sub(RELOAD_PATIENCE);
                is_ready && overdue.is_some() && overdue >= Some(self.turn(hash).await?)
            }
            _ if own.is_told_of_keys => true,
            // All servers come here at once when a cluster gets its first key.
            _ => is_ready && own.since.elapsed() >= self.turn(hash).await?,
        };
        // A process that has changed meanwhile has to be seen first, or it would pass for the one started here.
        if is_due && !own.apiserver.process.has_changed().unwrap_or(true) {
            tracing::info!("Restarting kube-apiserver, so that it loads the keys for Secrets");
            own.witness.knows = Knowledge::Doubt;
            (own.is_told_of_keys, own.is_restarting) = (true, true);
            (own.apiserver.restart)();
        }
        Ok(false)
    }

    /// Servers restart their kube-apiservers in the order of their names, but none waits for ever.
    async fn turn(&self, hash: &str) -> Result<Duration, String> {
        let lagging = self.roster().await?.lagging(hash);
        Ok(lagging.keys().filter(|name| **name < self.setup.name).map(|_| TURN).sum())
    }
}

impl Watched {
    fn see(&mut self, process: Option<u32>, data: &Arc<Bootstrap>) {
        let keys = |data: &Bootstrap| Keys::parse(data.encryption_config()?);
        let may_wait = keys(&self.seen).zip(keys(data)).is_some_and(|(old, new)| old.can_serve_beside(&new));
        self.witness.see(process, hash(data), may_wait);
        if hash(data) != hash(&self.seen) {
            (self.since, self.is_restarting) = (Instant::now(), false);
        }
        self.seen = Arc::clone(data);
    }
}
