//! Gives etcd's unused pages back to the disk, and lets it take writes again after it ran into its quota.
//!
//! A member answers nobody while it is defragmented. The leader does one after another, itself last. There is no lock,
//! since a full etcd could not take one.

use std::sync::Arc;
use std::time::Duration;

use coracle_etcd_api::StatusResponse;
use coracle_supervise::Board;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::arguments::access;
use crate::cluster::Cluster;
use crate::member::POLL;
use crate::{Config, Member};

const TOPIC: &str = "etcd space";
const DEFAULT_QUOTA: i64 = 2 << 30;
/// Less is not worth a pause.
const LEAST_GAIN: i64 = 100 << 20;
/// Between two rounds: while etcd is full, while the leader's own file is wasteful, and otherwise.
const WHILE_FULL: Duration = Duration::from_secs(15);
const WHILE_WASTEFUL: Duration = Duration::from_mins(10);
const OTHERWISE: Duration = Duration::from_hours(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

fn is_full(status: &StatusResponse) -> bool {
    status.errors.iter().any(|error| error.contains("NOSPACE"))
}

/// When half of the file is unused, or a tenth of one that nears the quota.
fn pays(size: i64, in_use: i64, quota: i64) -> bool {
    let gain = size - in_use;
    (gain >= LEAST_GAIN && gain >= size / 2) || (size >= quota / 5 * 4 && gain >= size / 10)
}

/// With less, the alarm would be back at once.
fn has_room(size: i64, quota: i64) -> bool {
    size <= quota - quota / 20
}

pub(crate) struct Space {
    config: Config,
    quota: i64,
    board: Board,
    last_round: Instant,
    /// The revision at which making room last did not suffice.
    stuck_at: Option<i64>,
}

impl Space {
    /// Shared, since it outlasts the task that tends it.
    pub(crate) fn shared(config: &Config, board: &Board) -> Arc<Mutex<Self>> {
        let arguments = config.extra.merge(coracle_config::Args::new());
        let quota = match arguments.get("quota-backend-bytes").and_then(|bytes| bytes.parse().ok()) {
            None | Some(0) => DEFAULT_QUOTA,
            Some(..0) => i64::MAX,
            Some(bytes) => bytes,
        };
        let (config, board) = (config.clone(), board.clone());
        Arc::new(Mutex::new(Self { config, quota, board, last_round: Instant::now(), stuck_at: None }))
    }

    /// With each status of this server's own member.
    pub(crate) async fn tend(&mut self, local: &Cluster, own: &StatusResponse) {
        let (full, header) = (is_full(own), own.header.unwrap_or_default());
        if full {
            let (quota, fix) =
                (self.quota >> 20, "delete objects, or raise --etcd-arg quota-backend-bytes on every server");
            self.board
                .warn(TOPIC, format!("etcd is at its quota of {quota} MiB and takes no writes. If that lasts, {fix}"));
        } else {
            self.board.clear(TOPIC);
        }
        let pause = match full {
            true if self.stuck_at != Some(header.revision) => WHILE_FULL,
            _ if pays(own.db_size, own.db_size_in_use, self.quota) => WHILE_WASTEFUL,
            _ => OTHERWISE,
        };
        if own.leader != header.member_id || self.last_round.elapsed() < pause {
            return;
        }
        if let Err(cause) = self.round(local, header.member_id, full.then_some(header.revision)).await {
            tracing::warn!("etcd is defragmented later: {cause}");
        }
        self.last_round = Instant::now();
    }

    async fn round(&mut self, local: &Cluster, id: u64, full_at: Option<i64>) -> Result<(), String> {
        if let Some(revision) = full_at {
            // kube-apiserver writes a key before it compacts, which a full etcd refuses.
            local.compact(revision).await?;
        }
        let mut members = local.roll().await?.members;
        members.retain(|member| !member.is_learner);
        members.sort_by_key(|member| member.id == id);
        let reach = |member: &Member| match member.id == id {
            true => local.clone(),
            false => Cluster::at(&access(&self.config.files, member.client_ur_ls.clone())),
        };
        let mut reached = Vec::new();
        for member in &members {
            let cluster = reach(member);
            match cluster.status().await {
                Ok(status) => reached.push((member, cluster, status)),
                Err(_) if full_at.is_some() => {}
                // The servers that are left are needed, and an absent one is reported elsewhere.
                Err(_) => return Ok(()),
            }
        }
        let mut all_have_room = true;
        for (member, cluster, before) in reached {
            if full_at.is_none() && !pays(before.db_size, before.db_size_in_use, self.quota) {
                continue;
            }
            if local.status().await?.leader != id {
                return Ok(());
            }
            let size = defragment(&cluster).await.map_err(|cause| format!("{}: {cause}", member.name))?;
            tracing::info!(
                "Defragmented etcd's member {} from {} to {} MiB",
                member.name,
                before.db_size >> 20,
                size >> 20
            );
            all_have_room &= has_room(size, self.quota);
        }
        self.stuck_at = full_at.filter(|_| !all_have_room);
        if full_at.is_some() && all_have_room {
            local.clear_space_alarms().await?;
            tracing::info!("etcd has room again, and takes writes");
        }
        Ok(())
    }
}

/// Returns the new size once the member serves reads again. The work goes on after the request has timed out.
async fn defragment(member: &Cluster) -> Result<i64, String> {
    let began = Instant::now();
    if let Err(cause) = member.defragment().await {
        tracing::debug!("etcd has not finished defragmenting: {cause}");
    }
    while let Err(cause) = member.range("\0", "").await {
        if began.elapsed() > LONGEST_PAUSE {
            return Err(cause);
        }
        sleep(POLL).await;
    }
    Ok(member.status().await?.db_size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_paused_only_for_a_large_gain_or_near_its_quota() {
        let pays = |size: i64, in_use: i64| pays(size << 20, in_use << 20, DEFAULT_QUOTA);
        assert!(pays(300, 100) && pays(1800, 1500));
        assert!(!pays(90, 1) && !pays(1000, 600) && !pays(1800, 1700));
        assert!(!super::pays(1 << 30, 1 << 30, i64::MAX) && has_room(1 << 40, i64::MAX));
    }
}
