//! Removes the members whose Node was deleted, and learners that died. Only the leader does, so no two
//! servers decide at once.
//!
//! A member without a Node may be a server that runs none, or has yet to register. So etcd itself records
//! which members have had one; that also catches a deletion which happened while nobody watched.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use coracle_watch::Items;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::Member;
use crate::cluster::Cluster;
use crate::home::node_of;
use crate::member::POLL;
use crate::nodes::{self, Marks};
use crate::space::Space;

/// A learner keeps all other servers from joining. It may be this long without listening,
const LEARNER_SILENCE: Duration = Duration::from_secs(20);
/// and take this long to catch up.
const LEARNER_LIFE: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq)]
enum Chore<'a> {
    Record(&'a str),
    Forget(&'a str),
    Remove(&'a Member),
}

/// At most one removal, since the next must be judged on the list that this one leaves.
fn chores<'a>(members: &'a [Member], nodes: &Items<Option<String>>, had_nodes: &'a BTreeSet<String>) -> Vec<Chore<'a>> {
    let voters = members.iter().filter(|member| !member.is_learner).count();
    let gone = had_nodes.iter().filter(|name| members.iter().all(|member| member.name != **name));
    let (mut chores, mut removal): (Vec<_>, _) = (gone.map(|name| Chore::Forget(name)).collect(), None);
    for member in members {
        // A kubelet can annotate its Node as it likes, so only the Node that the member is named after counts.
        let node = node_of(&member.name).and_then(|node| nodes.get(node));
        let marked = node.is_some_and(|mark| mark.as_ref() == Some(&member.name));
        match (had_nodes.contains(&member.name), marked) {
            (false, true) => chores.push(Chore::Record(&member.name)),
            (true, false) if node.is_none() && (member.is_learner || voters > 1) => removal = Some(member),
            (true, false) => chores.push(Chore::Forget(&member.name)),
            _ => {}
        }
    }
    chores.extend(removal.map(Chore::Remove));
    chores
}

#[derive(Clone)]
pub(crate) struct Chores {
    pub(crate) cluster: Cluster,
    pub(crate) id: u64,
    pub(crate) client: kube::Client,
    pub(crate) nodes: Marks,
    pub(crate) space: Arc<Mutex<Space>>,
}

struct Learner {
    id: u64,
    added: Instant,
    heard: Instant,
}

impl Chores {
    pub(crate) async fn run(mut self) -> Result<(), String> {
        let mut learner = None;
        loop {
            // A member that does not answer leads nobody, and `status` shows why.
            let status = self.cluster.status().await.ok();
            if let Some(status) = &status {
                self.space.lock().await.tend(&self.cluster, status).await;
            }
            if status.is_some_and(|status| status.leader == self.id) {
                let members = self.cluster.roll().await?.members;
                learner = self.watch_learner(&members, learner).await?;
                self.follow_nodes(&members).await?;
            } else {
                learner = None;
            }
            let _ = timeout(POLL, self.nodes.changed()).await;
        }
    }

    async fn follow_nodes(&self, members: &[Member]) -> Result<(), String> {
        let had_nodes = self.cluster.had_nodes().await?;
        for chore in self.nodes.read(|nodes| chores(members, nodes, &had_nodes)).unwrap_or_default() {
            match chore {
                Chore::Record(name) => self.cluster.set_had_node(name, true).await?,
                Chore::Forget(name) => self.cluster.set_had_node(name, false).await?,
                Chore::Remove(member) => self.remove(member, members).await?,
            }
        }
        Ok(())
    }

    async fn remove(&self, member: &Member, members: &[Member]) -> Result<(), String> {
        let lookup = timeout(POLL * 5, nodes::exists(&self.client, node_of(&member.name).unwrap_or_default()));
        if lookup.await.map_err(|_| "the API does not answer")?? {
            return Ok(());
        }
        if member.id == self.id {
            return self.step_down(members).await;
        }
        let refused = |cause| format!("cannot remove {}, whose Node was deleted: {cause}", member.name);
        self.cluster.remove(member.id).await.map_err(refused)?;
        tracing::info!("Removed {} from etcd, since its Node was deleted", member.name);
        Ok(())
    }

    /// The next leader then removes this member, and the cluster is never without one.
    async fn step_down(&self, members: &[Member]) -> Result<(), String> {
        let mut outcome = Err("no other voter is up".to_owned());
        for heir in members.iter().filter(|member| !member.is_learner && member.id != self.id) {
            if outcome.is_err() && listens(heir).await {
                outcome = self.cluster.move_leader(heir.id).await;
            }
        }
        outcome.map_err(|cause| format!("this server's Node was deleted, but it cannot hand etcd over: {cause}"))
    }

    async fn watch_learner(&self, members: &[Member], last: Option<Learner>) -> Result<Option<Learner>, String> {
        let Some(member) = members.iter().find(|member| member.is_learner) else { return Ok(None) };
        let now = Instant::now();
        let mut learner =
            last.filter(|last| last.id == member.id).unwrap_or(Learner { id: member.id, added: now, heard: now });
        if listens(member).await {
            learner.heard = now;
        }
        if now - learner.heard < LEARNER_SILENCE && now - learner.added < LEARNER_LIFE {
            return Ok(Some(learner));
        }
        // It may have been promoted during the probe.
        if self.cluster.roll().await?.members.iter().any(|now| now.id == member.id && now.is_learner) {
            self.cluster.remove(member.id).await?;
            tracing::warn!("Dropped the server at {} from etcd: it never caught up", member.peer_ur_ls.join(", "));
        }
        Ok(None)
    }
}

async fn listens(member: &Member) -> bool {
    for address in member.peer_ur_ls.iter().filter_map(|url| Some(url.split_once("://")?.1)) {
        if matches!(timeout(POLL, TcpStream::connect(address)).await, Ok(Ok(_))) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::member;

    const A: &str = "a-0000000a";
    const B: &str = "b-0000000b";

    fn nodes(marks: &[(&str, &str)]) -> Items<Option<String>> {
        marks.iter().map(|(node, mark)| (node.to_string(), (!mark.is_empty()).then(|| mark.to_string()))).collect()
    }

    #[test]
    fn only_a_member_that_had_a_node_goes_with_it() {
        let members = [member(1, A, false), member(2, B, false)];
        let (none, both) = (BTreeSet::new(), BTreeSet::from([A.to_owned(), B.to_owned()]));
        assert_eq!(chores(&members, &nodes(&[("a", A), ("agent", B)]), &none), [Chore::Record(A)]);
        assert_eq!(chores(&members, &nodes(&[("a", A)]), &both), [Chore::Remove(&members[1])]);
        assert_eq!(chores(&members, &nodes(&[("a", A), ("b", "")]), &both), [Chore::Forget(B)]);
        assert_eq!(chores(&members[..1], &nodes(&[]), &both), [Chore::Forget(B), Chore::Forget(A)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn chores_end_and_leave_a_voter_and_every_member_with_a_node(
            servers in prop::collection::vec(any::<(bool, bool, bool, bool)>(), 1..6),
        ) {
            let (mut members, mut nodes, mut had_nodes) = (Vec::new(), Items::new(), BTreeSet::new());
            for (id, (is_learner, has_node, marked, recorded)) in (0..).zip(servers) {
                let name = format!("n{id}-00000000");
                members.push(member(id, &name, is_learner && id > 0));
                nodes.extend(has_node.then(|| (format!("n{id}"), marked.then(|| name.clone()))));
                had_nodes.extend(recorded.then_some(name));
            }
            for _ in 0..8 {
                for chore in chores(&members.clone(), &nodes, &had_nodes.clone()) {
                    match chore {
                        Chore::Record(name) => _ = had_nodes.insert(name.to_owned()),
                        Chore::Forget(name) => _ = had_nodes.remove(name),
                        Chore::Remove(gone) => members.retain(|member| member != gone),
                    }
                }
            }
            prop_assert_eq!(chores(&members, &nodes, &had_nodes), []);
            prop_assert!(members.iter().any(|member| !member.is_learner));
            prop_assert!(nodes.keys().all(|node| members.iter().any(|member| node_of(&member.name) == Some(node))));
        }
    }
}
