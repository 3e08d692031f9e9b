//! How a server without data gets a place in the cluster, as a learner.
//!
//! A learner has no vote, so whatever happens to a join, the cluster keeps its quorum.

use std::time::Duration;

use coracle_pki::server::{Ca, Leaf};
use coracle_supervise::{Backoff, Supervisor};

use crate::arguments::{Origin, access};
use crate::cluster::{Cluster, Roll};
use crate::home::node_of;
use crate::{Config, Member};

const PACE: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(1));
const TOPIC: &str = "etcd admission";

#[derive(Debug, PartialEq)]
enum Step<'a> {
    Add,
    /// An earlier try of ours. The leader may remember progress that the disk no longer has, so it cannot be resumed.
    Clear(&'a Member),
    /// etcd takes one learner at a time.
    Queue(&'a Member),
    /// Only a person knows whether that machine is gone.
    Taken(&'a Member),
}

fn next_step<'a>(members: &'a [Member], node: &str, peer_urls: &[String]) -> Step<'a> {
    let here = |member: &Member| member.peer_ur_ls.iter().any(|url| peer_urls.contains(url));
    let mut voters = members.iter().filter(|member| !member.is_learner);
    if let Some(voter) = voters.find(|voter| here(voter) || node_of(&voter.name) == Some(node)) {
        return Step::Taken(voter);
    }
    match members.iter().find(|member| member.is_learner) {
        Some(learner) if here(learner) => Step::Clear(learner),
        Some(learner) => Step::Queue(learner),
        None => Step::Add,
    }
}

/// Returns once this server is listed as a learner, and that is on disk.
pub(crate) async fn enter(config: &Config, introduced: &[String], supervisor: &Supervisor) -> Origin {
    let attempt = || attempt(config, introduced, supervisor);
    let origin = supervisor.retry("a place in etcd", PACE, attempt).await;
    supervisor.board().clear(TOPIC);
    origin
}

async fn attempt(config: &Config, introduced: &[String], supervisor: &Supervisor) -> Result<Origin, String> {
    let mut voters = config.home.known().others;
    voters.extend(introduced.iter().cloned());
    voters.sort();
    voters.dedup();
    let cluster = Cluster::at(&access(&config.files, voters));
    let (roll, peer_urls) = (cluster.roll().await?, config.peer_urls());
    match next_step(&roll.members, &config.node, &peer_urls) {
        Step::Add => {}
        Step::Clear(earlier) => cluster.remove(earlier.id).await?,
        Step::Queue(other) => return Err(format!("the server at {} is joining first", other.peer_ur_ls.join(", "))),
        Step::Taken(voter) => {
            let advice = advice(config, &roll, voter, cluster.had_nodes().await?.contains(&voter.name));
            supervisor.board().warn(TOPIC, advice.clone());
            return Err(advice);
        }
    }
    let added = cluster.add_learner(peer_urls).await.map_err(|cause| match cause.contains("unhealthy cluster") {
        true => "it takes a new member only when all its members have been in touch for 5 s; if a server is gone \
                 for good, delete its Node"
            .to_owned(),
        false => cause,
    })?;
    let id = added.member.unwrap_or_default().id;
    let roll = Roll { members: added.members, ..roll };
    config.home.remember(roll.known_to(id)).map_err(|error| error.to_string())?;
    Ok(Origin::Among(roll.members.iter().filter(|member| member.id != id).flat_map(initial_entries).collect()))
}

fn initial_entries(member: &Member) -> impl Iterator<Item = String> {
    // A member has no name until it first starts.
    let name = if member.name.is_empty() { format!("{:x}", member.id) } else { member.name.clone() };
    member.peer_ur_ls.iter().map(move |url| format!("{name}={url}"))
}

fn advice(config: &Config, roll: &Roll, voter: &Member, has_node: bool) -> String {
    let client = config.files.leaf(Leaf::EtcdClient);
    let command = match node_of(&voter.name).filter(|_| has_node) {
        Some(node) => format!("`kubectl delete node {node}`"),
        None => format!(
            "`'{}' --endpoints '{}' --cacert '{}' --cert '{}' --key '{}' member remove {:x}` here",
            config.etcdctl.display(),
            roll.known_to(voter.id).others.join(","),
            config.files.authority(Ca::EtcdServer).certificate.display(),
            client.certificate.display(),
            client.key.display(),
            voter.id
        ),
    };
    format!(
        "etcd already has a member with this server's name or address, {} at {}, and this server lacks its data. If \
         this machine was reinstalled, run {command} and it joins by itself; if two machines share the name, start \
         this one with a different --node-name",
        voter.name,
        voter.peer_ur_ls.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::member;

    #[test]
    fn a_joining_server_clears_only_its_own_learner() {
        let members = [member(1, "first-0123abcd", false), member(2, "", true)];
        let step = |members, node, id| next_step(members, node, &member(id, "", false).peer_ur_ls);
        assert_eq!(step(&members[..1], "second", 2), Step::Add);
        assert_eq!(step(&members, "second", 2), Step::Clear(&members[1]));
        assert_eq!(step(&members, "third", 3), Step::Queue(&members[1]));
        assert_eq!(step(&members, "first", 3), Step::Taken(&members[0]));
        assert_eq!(step(&members, "third", 1), Step::Taken(&members[0]));
    }
}
