//! Tells a cluster from the one that it replaced.
//!
//! A reset or a restore founds a new etcd cluster with the same certificates, and the servers that were left out could
//! go on among themselves. So the new one starts with a key whose revision, its epoch, is above that of any before it.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use coracle_config::ETCD_CLIENT_PORT;
use coracle_etcd_api::KeyValue;
use coracle_host::fs;
use coracle_supervise::Board;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::arguments::access;
use crate::cluster::{Cluster, Roll};
use crate::home::Known;
use crate::{Config, Home};

pub const EPOCH_KEY: &str = "coracle/etcd-reset";
/// In the member's directory: its epoch, since etcd tells nothing without a quorum.
pub(crate) const FILE: &str = "epoch";
/// There too, once a newer cluster has been seen: that one's address.
pub(crate) const OUTDATED: &str = "outdated";

const VERSION: u32 = 1;
const TOPIC: &str = "second cluster";
/// A dead machine must not hold up a start.
pub(crate) const GLANCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(6);
/// For so long after a reset the former servers are looked for.
const VIGIL_SECONDS: i64 = 30 * 24 * 3600;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Reset {
    version: u32,
    time: i64,
    former: BTreeSet<IpAddr>,
}

/// The key for a cluster that starts at `revision`, in place of one whose servers were at `former`.
pub fn epoch_key(revision: i64, former: BTreeSet<IpAddr>) -> KeyValue {
    let reset = Reset { version: VERSION, time: coracle_pki::clock::now().unix_timestamp(), former };
    let (key, value) = (EPOCH_KEY.into(), serde_json::to_vec(&reset).unwrap_or_default().into());
    KeyValue { key, value, create_revision: revision, mod_revision: revision, version: 1, lease: 0 }
}

async fn read(cluster: &Cluster) -> Result<(i64, Reset), String> {
    let Some(key) = cluster.range(EPOCH_KEY, "").await?.kvs.pop() else { return Ok(Default::default()) };
    Ok((key.mod_revision, serde_json::from_slice(&key.value).unwrap_or_default()))
}

struct Sighting {
    url: String,
    roll: Roll,
    epoch: i64,
}

/// The working clusters, other than `own`, that answer at these URLs.
async fn others(config: &Config, urls: BTreeSet<String>, own: u64, patience: Duration) -> Vec<Sighting> {
    let look = |url: String| async move {
        let cluster = Cluster::at(&access(&config.files, vec![url.clone()]));
        let roll = cluster.local_roll().await.ok().filter(|roll| roll.cluster_id != own)?;
        Some(Sighting { url, roll, epoch: read(&cluster).await.ok()?.0 })
    };
    join_all(urls.into_iter().map(|url| timeout(patience, look(url)))).await.into_iter().flatten().flatten().collect()
}

fn client_url(address: IpAddr) -> String {
    format!("https://{}", SocketAddr::new(address, ETCD_CLIENT_PORT))
}

impl Home {
    fn epoch(&self) -> i64 {
        std::fs::read_to_string(self.data.join(FILE)).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }

    fn give_way_to(&self, url: &str, newer: Known) -> io::Result<()> {
        // One whose data has been moved away only remembers the old cluster, and may join the new one at once.
        if self.is_member() {
            fs::write_atomic(&self.data.join(OUTDATED), url, 0o600)?;
        }
        // So that it finds the new cluster once its data is out of the way, whatever its flags.
        self.remember(newer)
    }

    /// What to tell the operator, if this member's cluster is known to have been replaced.
    pub fn outdated(&self) -> Option<String> {
        let newer = std::fs::read_to_string(self.data.join(OUTDATED)).ok().filter(|_| !self.is_seeded())?;
        let data = self.data.display();
        Some(format!(
            "the cluster was reset or restored at {}, and this server's etcd data is from before that, so it would \
             form a second cluster. To join the new one, stop this server, run `mv -T '{data}' '{}'`, and start it again",
            newer.trim(),
            self.free_place().display()
        ))
    }
}

/// Once this member has a quorum.
pub(crate) async fn record(home: &Home, local: &Cluster) -> Result<(), String> {
    match read(local).await?.0 {
        0 => Ok(()),
        epoch => fs::write_if_changed(&home.data.join(FILE), epoch.to_string(), 0o600)
            .map(drop)
            .map_err(|error| error.to_string()),
    }
}

/// Fails, now and at every later start, if a server that this one knows has gone on to a newer cluster.
pub(crate) async fn ensure_current(config: &Config, patience: Option<Duration>) -> io::Result<()> {
    let (home, patience) = (&config.home, patience.unwrap_or(PATIENCE));
    let Known { cluster_id, others: members, .. } = home.known();
    if home.outdated().is_none() && cluster_id != 0 {
        // etcd's certificates name addresses, not what --server may be called.
        let lookups = config.leads.iter().map(|host| timeout(patience, tokio::net::lookup_host((host.as_str(), 0))));
        let leads = join_all(lookups).await.into_iter().flatten().flatten().flatten();
        let urls = leads.map(|lead| client_url(lead.ip())).chain(members).collect();
        let newest = others(config, urls, cluster_id, patience).await.into_iter().max_by_key(|other| other.epoch);
        if let Some(Sighting { url, roll, .. }) = newest.filter(|other| other.epoch > home.epoch()) {
            home.give_way_to(&url, roll.known_to(0))?;
        }
    }
    home.outdated().map_or(Ok(()), |advice| Err(io::Error::other(advice)))
}

/// Warns while former servers run the old cluster; they may know of no address of this one. It only warns, since this
/// may be a trial restore beside a cluster that is in use. False once there is nobody left to look for.
pub(crate) async fn look_for_former(config: &Config, local: &Cluster, board: &Board) -> bool {
    let (Ok((epoch, reset)), Ok(roll)) = (read(local).await, local.local_roll().await) else { return true };
    let is_recent = coracle_pki::clock::now().unix_timestamp().saturating_sub(reset.time) < VIGIL_SECONDS;
    let is_member = |url: &String| roll.members.iter().any(|member| member.client_ur_ls.contains(url));
    let urls: BTreeSet<_> = reset.former.into_iter().map(client_url).filter(|url| !is_member(url)).collect();
    let goes_on = is_recent && !urls.is_empty();
    let found = if goes_on { others(config, urls, roll.cluster_id, PATIENCE).await } else { Vec::new() };
    let older: Vec<_> = found.into_iter().filter(|other| other.epoch < epoch).map(|other| other.url).collect();
    if older.is_empty() {
        board.clear(TOPIC);
    } else {
        let advice = "stop those servers, move their server/db/etcd away, and start them with --server naming this one";
        board.warn(TOPIC, format!("the cluster from before the restore still runs at {}; {advice}", older.join(", ")));
    }
    goes_on
}

/// The other members that work without this one.
pub async fn working_without(home: &Home, files: &coracle_pki::server::Files) -> Vec<String> {
    let ask = |url: String| async move {
        let cluster = Cluster::at(&access(files, vec![url.clone()]));
        matches!(timeout(PATIENCE / 2, cluster.roll()).await, Ok(Ok(_))).then_some(url)
    };
    join_all(home.known().others.into_iter().map(ask)).await.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_that_still_has_its_old_data_is_kept_out() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(&coracle_config::Layout::new(dir.path()).unwrap());
        let url = "https://192.0.2.1:2379";
        let newer = Known { cluster_id: 2, others: vec![url.into()], ..Known::default() };
        home.give_way_to(url, newer.clone()).unwrap();
        assert_eq!((home.outdated(), home.known()), (None, newer.clone()));

        fs::write_atomic(&home.data.join("member/wal/0"), "", 0o600).unwrap();
        home.give_way_to(url, newer).unwrap();
        assert!(home.outdated().unwrap().contains(url));
    }

    #[test]
    fn the_first_version_of_the_key_is_read() {
        let reset: Reset = serde_json::from_str(r#"{"version":1,"time":5,"former":["192.0.2.1"]}"#).unwrap();
        assert_eq!(reset, Reset { version: 1, time: 5, former: [IpAddr::from([192, 0, 2, 1])].into() });
    }
}
