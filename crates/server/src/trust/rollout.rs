//! Stores new authorities, and restarts the servers for them, one at a time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use coracle_pki::bootstrap::{Bootstrap, Rollout, Terms};
use coracle_pki::clock;

use super::Trust;

/// A server that is not back by then is passed over.
const TURN: Duration = Duration::from_secs(120);
/// Lets the answer to `rotate-ca` get out.
const PARTING: Duration = Duration::from_millis(500);

pub(super) enum Source {
    Given(Bootstrap),
    Generated,
    /// The present ones, alone.
    Retired,
}

fn restarting(data: &Bootstrap) -> Option<String> {
    data.rollout()?.restarting
}

/// A member is named after its node, with a random suffix.
fn is_done(rollout: &Rollout, member: &str) -> bool {
    rollout.done.contains(member.rsplit_once('-').map_or(member, |(node, _)| node))
}

impl Trust {
    /// Whether this server still signs with authorities that the cluster has replaced.
    pub(super) fn is_outdated(&self) -> bool {
        self.data().authorities_digest() != self.started_on.rest
    }

    fn must_restart(&self, data: &Bootstrap) -> bool {
        let wanted = data.authorities_digest();
        self.started_on.rest != wanted || self.started_on.etcd.as_ref().is_some_and(|read| *read != wanted)
    }

    pub(super) async fn rotate(&self, source: Source, force: bool) -> Result<()> {
        let old = self.keyring.current().await?;
        let terms = Terms { force: force || matches!(source, Source::Retired), has_etcd: self.etcd.is_some() };
        if terms.force {
            self.check_that_all_follow(&old).await?;
        }
        if matches!(source, Source::Retired) && !force {
            self.check_that_nodes_follow(&old).await?;
        }
        let (before, mut new) = (old.authorities_digest(), old);
        let new = tokio::task::spawn_blocking(move || {
            let offered = match source {
                Source::Given(offered) => offered,
                Source::Generated => new.successors(!force, clock::now())?,
                Source::Retired => new.without_predecessors()?,
            };
            new.rotate(&offered, terms, clock::now()).map(|()| new)
        });
        let new = new.await??;
        let after = new.authorities_digest();
        let change = |data: &mut Bootstrap| match data.authorities_digest() {
            present if present == after => Ok(()),
            present if present == before => {
                data.rotate(&new, terms, clock::now()).map_err(|error| error.to_string())?;
                data.set_rollout(&Rollout { restarting: restarting(data), ..Rollout::default() });
                Ok(())
            }
            _ => Err("another rotation came first; see `coracle certificate check`".to_owned()),
        };
        self.keyring.update(change).await.map_err(|error| anyhow!(error))
    }

    /// A member of etcd that is left a whole generation behind could never learn so.
    async fn check_that_all_follow(&self, data: &Bootstrap) -> Result<()> {
        let Some(rollout) = data.rollout() else { return Ok(()) };
        ensure!(
            !self.must_restart(data),
            "this server has yet to restart for the last rotation; try again in a minute"
        );
        let Some(etcd) = &self.etcd else { return Ok(()) };
        let members = coracle_etcd::members(etcd).await.map_err(|error| anyhow!(error))?;
        if let Some(late) = members.iter().find(|member| !is_done(&rollout, &member.name)) {
            bail!(
                "the etcd member {} does not run on the present authorities yet, and would be cut off; start its \
                 server and try again in a minute, or delete its Node",
                late.name
            );
        }
        Ok(())
    }

    async fn check_that_nodes_follow(&self, data: &Bootstrap) -> Result<()> {
        let Some(rollout) = data.rollout() else { return Ok(()) };
        ensure!(*self.ready.borrow(), "this server's API is not ready, so it cannot tell which nodes would be cut off");
        let mut nodes = self.nodes.clone();
        let late =
            nodes.current(|all| all.keys().map(ToString::to_string).find(|it| !rollout.nodes.contains(it))).await;
        let Some(late) = late else { return Ok(()) };
        bail!(
            "the node {late} has not fetched the present authorities, and would be cut off; start it and try again in \
             a minute, or delete its Node, or add --force"
        )
    }

    /// `node` has the authorities that this server runs on.
    pub(super) async fn note_node(&self, node: &str) -> Result<(), String> {
        if self.data().rollout().is_none_or(|rollout| rollout.nodes.contains(node)) {
            return Ok(());
        }
        let note = |data: &mut Bootstrap| {
            if let Some(mut rollout) = data.rollout().filter(|_| data.authorities_digest() == self.started_on.rest) {
                rollout.nodes.insert(node.to_owned());
                data.set_rollout(&rollout);
            }
            Ok(())
        };
        self.keyring.update(note).await
    }

    pub(super) async fn follow_authorities(self: Arc<Self>) -> Result<()> {
        let (mut changes, mut ready) = (self.keyring.data(), self.ready.clone());
        loop {
            let data = Arc::clone(&changes.borrow_and_update());
            if self.must_restart(&data) {
                return self.restart_in_turn().await;
            }
            let is_awaited = |it: Rollout| !it.done.contains(&self.name) || it.restarting.as_ref() == Some(&self.name);
            let is_back = async { ready.wait_for(|ready| *ready).await.is_ok() };
            tokio::select! {
                changed = changes.changed() => changed?,
                true = is_back, if data.rollout().is_some_and(is_awaited) => self.report_back().await?,
            }
        }
    }

    async fn report_back(&self) -> Result<()> {
        let report = |data: &mut Bootstrap| {
            if let Some(mut rollout) = data.rollout().filter(|_| !self.must_restart(data)) {
                rollout.restarting.take_if(|name| *name == self.name);
                rollout.done.insert(self.name.clone());
                data.set_rollout(&rollout);
            }
            Ok(())
        };
        self.keyring.update(report).await.map_err(|error| anyhow!(error))
    }

    async fn restart_in_turn(&self) -> Result<()> {
        let wait = self.supervisor.board().wait("this server's turn to restart with the new authorities");
        let mut changes = self.keyring.data();
        while restarting(&self.data()).as_ref() != Some(&self.name) {
            let holder = restarting(&self.data());
            if let Some(name) = &holder {
                wait.because(format!("{name} is restarting"));
                let is_over = async { changes.wait_for(|data| restarting(data) != holder).await.is_ok() };
                if tokio::time::timeout(TURN, is_over).await == Ok(true) {
                    continue;
                }
            }
            let take = |data: &mut Bootstrap| {
                if restarting(data) == holder {
                    let rollout = data.rollout().unwrap_or_default();
                    data.set_rollout(&Rollout { restarting: Some(self.name.clone()), ..rollout });
                }
                Ok(())
            };
            self.keyring.update(take).await.map_err(|error| anyhow!(error))?;
        }
        tracing::info!("The cluster has new certificate authorities; starting again with them");
        tokio::time::sleep(PARTING).await;
        self.supervisor.start_over();
        // The server must not look ready meanwhile.
        std::future::pending().await
    }
}
