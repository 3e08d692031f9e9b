//! Runs this server's member, from founding or joining to a vote, and notices when it has been removed.

use std::io;
use std::time::Duration;

use coracle_supervise::{Backoff, Child, Supervisor, Tier};
use tokio::sync::watch;

use crate::arguments::{Origin, access, local_access};
use crate::cluster::Cluster;
use crate::space::Space;
use crate::{Config, admission, epoch, nodes, upkeep};

const STARTING: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));
/// etcd tells nobody when its members change.
pub(crate) const POLL: Duration = Duration::from_secs(2);
/// One poll in so many also asks whether the cluster has been replaced.
const POLLS_PER_LOOK: u32 = 15;
const PAIR: &str = "etcd majority";

/// A voter that has had a quorum.
#[derive(Clone)]
pub struct LocalMember {
    config: Config,
    name: String,
    id: u64,
    local: Cluster,
    removed: watch::Receiver<bool>,
    supervisor: Supervisor,
}

impl LocalMember {
    /// `introduced` are the client URLs of voters. With none, and none remembered, a server without data founds
    /// a cluster.
    pub async fn start(config: Config, introduced: &[String], supervisor: &Supervisor) -> io::Result<Self> {
        let local = Cluster::at(&local_access(&config.files, config.loopback));
        let home = &config.home;
        loop {
            let is_new = !home.is_member();
            if is_new && home.has_data() {
                tracing::warn!("etcd's data is incomplete, and was moved to {}", home.set_aside()?.display());
            }
            if home.is_seeded() {
                found_from_seed(&config, &local, supervisor).await?;
            }
            epoch::ensure_current(&config, Some(epoch::GLANCE)).await?;
            let origin = match is_new {
                false => Origin::Among(Vec::new()),
                true if introduced.is_empty() && !home.knows_others() => Origin::Founding,
                true => admission::enter(&config, introduced, supervisor).await,
            };
            let name = home.name(&config.node)?;
            let child =
                supervisor.spawn(crate::address::follow(&config, config.process(&name, origin), supervisor).await?);
            tokio::select! {
                id = supervisor.retry("etcd", STARTING, || have_a_vote(&config, &local)) => {
                    let (removal, removed) = watch::channel(false);
                    let member = Self { config, name, id, local, removed, supervisor: supervisor.clone() };
                    supervisor.background(Tier::Client, member.clone().follow(child, removal));
                    return Ok(member);
                }
                outcome = until_removed(&config) => {
                    child.stop().await;
                    outcome?;
                }
            }
            let aside = home.set_aside()?;
            if is_new {
                tracing::warn!(
                    "etcd dropped this server before it had caught up, so it joins again. Check that the servers \
                     reach one another's ports 2379 and 2380"
                );
                std::fs::remove_dir_all(aside)?;
            } else {
                tracing::warn!(
                    "This server was removed from etcd, and joins again as a new member. Its old data is kept in {}",
                    aside.display()
                );
            }
        }
    }

    /// Returns when the cluster has dropped this member or has been replaced, and its etcd is stopped.
    pub async fn removed(mut self) {
        if self.removed.wait_for(|removed| *removed).await.is_err() {
            std::future::pending().await
        }
    }

    /// Ties this member to its Node, if the server runs one, and does the leader's chores while it leads.
    pub fn keep(&self, client: kube::Client, has_node: bool) {
        let view = nodes::watch(&self.supervisor, client.clone());
        let own = nodes::Own { node: self.config.node.clone(), member: has_node.then(|| self.name.clone()) };
        let (api, seen) = (client.clone(), view.clone());
        self.supervisor.task("marking this server's Node", move || own.clone().mark(api.clone(), seen.clone()));
        let space = Space::shared(&self.config, self.supervisor.board());
        let chores = upkeep::Chores { cluster: self.local.clone(), id: self.id, client, nodes: view, space };
        self.supervisor.task("keeping etcd's members", move || chores.clone().run());
    }

    async fn follow(self, child: Child, removal: watch::Sender<bool>) {
        let (board, mut polls, mut has_former) = (self.supervisor.board(), 0, true);
        let advice = loop {
            tokio::time::sleep(POLL).await;
            if polls == 0 {
                let checked = epoch::ensure_current(&self.config, None).await;
                if let Some(advice) = checked.err().and(self.config.home.outdated()) {
                    break advice;
                }
                has_former = has_former && epoch::look_for_former(&self.config, &self.local, board).await;
            }
            polls = (polls + 1) % POLLS_PER_LOOK;
            match self.local.local_roll().await {
                Ok(roll) if roll.members.iter().any(|member| member.id == self.id) => {
                    match roll.members.iter().filter(|member| !member.is_learner).count() {
                        2 => board.warn(PAIR, "etcd has two members, and stops if either does; add a third server"),
                        _ => board.clear(PAIR),
                    }
                    if let Err(error) = self.config.home.remember(roll.known_to(self.id)) {
                        tracing::debug!("{error}");
                    }
                }
                _ if is_removed(&self.config).await => {
                    break "this server was removed from etcd, as happens when its Node is deleted, and no longer \
                           serves the API. Restart it to join again, or stop it for good"
                        .to_owned();
                }
                _ => {}
            }
        };
        child.stop().await;
        board.clear(PAIR);
        board.warn("etcd member", advice);
        removal.send_replace(true);
    }
}

/// The seed's keys are in no entry of the log, and a member that joined by replaying it would lack them. So etcd first
/// runs alone until it has a snapshot: from its next start the log begins there, and others are sent the database.
async fn found_from_seed(config: &Config, local: &Cluster, supervisor: &Supervisor) -> io::Result<()> {
    let home = &config.home;
    home.sprout()?;
    let loopback = local_access(&config.files, config.loopback).members.join(",");
    let alone = ["--snapshot-count=1".to_owned(), format!("--listen-client-urls={loopback}")];
    let child = supervisor.spawn(config.process(&home.name(&config.node)?, Origin::Founding).args(alone));
    let has_snapshot = || async {
        let files = std::fs::read_dir(home.data.join("member/snap")).map_err(|error| error.to_string())?;
        if !files.flatten().any(|file| file.path().extension().is_some_and(|ending| ending == "snap")) {
            return Err("it has not taken its first snapshot".to_owned());
        }
        local.roll().await.map(drop)
    };
    supervisor.retry("etcd to take in the restored data", STARTING, has_snapshot).await;
    child.stop().await;
    home.take_root()
}

/// A learner asks for its own promotion: etcd only checks that it has caught up, and a vote for one that
/// has died since would cost a small cluster its quorum.
async fn have_a_vote(config: &Config, local: &Cluster) -> Result<u64, String> {
    // etcd serves no client until it has had a leader.
    let status = local.status().await.map_err(|cause| match config.home.known().others.join(", ") {
        others if others.is_empty() => cause,
        others => format!("it needs more than half of its members up and in reach; the others are {others} ({cause})"),
    })?;
    let id = status.header.unwrap_or_default().member_id;
    if status.is_learner {
        let voters = Cluster::at(&access(&config.files, config.home.known().others));
        voters.promote(id).await.map_err(|cause| format!("this member is catching up ({cause})"))?;
    }
    epoch::record(&config.home, local).await?;
    config.home.remember(local.roll().await?.known_to(id)).map_err(|error| error.to_string())?;
    Ok(id)
}

/// Fails if the whole cluster has been replaced.
async fn until_removed(config: &Config) -> io::Result<()> {
    while !is_removed(config).await {
        tokio::time::sleep(POLL).await;
        epoch::ensure_current(config, None).await?;
    }
    Ok(())
}

/// Only on the word of a quorum of the very cluster that this member belonged to.
async fn is_removed(config: &Config) -> bool {
    let known = config.home.known();
    if known.member_id == 0 || known.others.is_empty() {
        return false;
    }
    Cluster::at(&access(&config.files, known.others)).roll().await.is_ok_and(|roll| {
        roll.cluster_id == known.cluster_id && roll.members.iter().all(|member| member.id != known.member_id)
    })
}
