//! Takes a member to a new address.
//!
//! Two members can talk if either can dial the other. So one that moved alone has its quorum as before, and only
//! has to list its new URL. When most have moved, nobody can dial anybody and nothing can be listed; a
//! [`Detour`] then leads the old URLs to the new addresses until there is a quorum again.

mod detour;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_balancer::Calls;
use coracle_config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use coracle_etcd_api::MemberUpdateRequest;
use coracle_etcd_api::client::describe;
use coracle_etcd_api::cluster_client::ClusterClient;
use coracle_supervise::{Process, Supervisor, Tier};
use futures::StreamExt;
use futures::future::{join_all, select_ok};
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use self::detour::Detour;
use crate::arguments::access;
use crate::cluster::Cluster;
use crate::home::Known;
use crate::{Config, Member};

const TOPIC: &str = "etcd address";
const PACE: Duration = Duration::from_millis(500);
const ANSWER: Duration = Duration::from_millis(1500);
/// An election and a few tries fit in this.
const QUIET: Duration = Duration::from_secs(20);
/// The other members of the first quorum list their URLs within this.
const LINGER: Duration = Duration::from_secs(10);
/// Far more than a cluster has members. The oldest is forgotten.
const MOST_CALLERS: usize = 32;

/// To be called with each start of etcd. Does nothing to a member that is listed where it is.
pub(crate) async fn follow(config: &Config, mut process: Process, supervisor: &Supervisor) -> io::Result<Process> {
    let known = config.home.known();
    if !config.home.is_member() || is_same(&known.listed_at, &config.peer_urls()) {
        return Ok(process);
    }
    let mut member = Moved { config: config.clone(), known, callers: Mutex::default(), detour: None };
    if member.needs_detour().await {
        tracing::info!("This etcd member has a new address, and looks for the others at new ones too");
        let (former, others) = (addresses_in(&member.known.listed_at), addresses_in(&member.known.others));
        let detour = Detour::open(config, &former, others, supervisor)?;
        process = detour.lead(process);
        member.detour = Some(detour);
    }
    supervisor.background(Tier::Client, member.settle(supervisor.clone()));
    Ok(process)
}

struct Moved {
    config: Config,
    /// As of before the move.
    known: Known,
    callers: Mutex<Vec<IpAddr>>,
    detour: Option<Arc<Detour>>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Done,
    List(Vec<String>),
    /// Another member is still listed here, and this one is reached under another spelling meanwhile.
    Queue,
}

fn next_step(members: &[Member], id: u64, wanted: &[String]) -> Step {
    // A learner that is not where it said is dropped, and joins again.
    let Some(own) = members.iter().find(|member| member.id == id && !member.is_learner) else { return Step::Done };
    let is_here = |member: &Member| member.peer_ur_ls.iter().any(|url| wanted.contains(url));
    if is_same(&own.peer_ur_ls, wanted) {
        return Step::Done;
    }
    if !members.iter().any(|other| other.id != id && is_here(other)) {
        return Step::List(wanted.to_vec());
    }
    // etcd refuses a URL that another member has, so two that swapped addresses would wait for each other.
    let respell = |url: &String| url.rsplit_once(':').map_or(url.clone(), |(host, port)| format!("{host}:0{port}"));
    let respelled: Vec<String> = wanted.iter().map(respell).collect();
    if is_same(&own.peer_ur_ls, &respelled) { Step::Queue } else { Step::List(respelled) }
}

fn is_same(some: &[String], others: &[String]) -> bool {
    BTreeSet::from_iter(some) == BTreeSet::from_iter(others)
}

fn addresses_in(urls: &[String]) -> Vec<IpAddr> {
    urls.iter().filter_map(|url| Some(url.strip_prefix("https://")?.parse::<SocketAddr>().ok()?.ip())).collect()
}

impl Moved {
    /// False for a member whose last run kept no URL: it most likely has not moved at all.
    fn has_left_others(&self) -> bool {
        !self.known.listed_at.is_empty() && !self.known.others.is_empty()
    }

    /// Whether too few members answer where they were to make a quorum with this one.
    async fn needs_detour(&self) -> bool {
        let usual = format!("https://{}", SocketAddr::new(self.config.address, ETCD_PEER_PORT));
        let is_ours = self.config.peer_urls() == [usual] && self.config.extra.keys().all(|key| key != "peer-cert-file");
        if !self.has_left_others() || !is_ours {
            return false;
        }
        let answers = self.known.others.iter().map(|url| async move {
            let status = timeout(ANSWER, self.cluster_at(url.clone()).status()).await.ok()?.ok()?;
            (status.header?.cluster_id == self.known.cluster_id).then_some(())
        });
        let needed = self.known.others.len().div_ceil(2);
        let answered = answers.collect::<FuturesUnordered<_>>().filter_map(std::future::ready);
        answered.take(needed).count().await < needed
    }

    async fn settle(self, supervisor: Supervisor) {
        let listed = async {
            let began = Instant::now();
            let step = loop {
                match self.advance().await {
                    Ok(step) => break step,
                    Err(cause) if began.elapsed() > QUIET && !self.known.listed_at.is_empty() => {
                        tracing::debug!("{cause}");
                        supervisor.board().warn(TOPIC, self.advice());
                    }
                    Err(_) => {}
                }
                sleep(PACE).await;
            };
            supervisor.board().clear(TOPIC);
            step
        };
        let in_place = async {
            let mut step = listed.await;
            let claim = async {
                while step != Step::Done {
                    sleep(PACE).await;
                    step = self.advance().await.unwrap_or(Step::Queue);
                }
            };
            let _ = timeout(LINGER, claim).await;
            if self.detour.is_some() {
                sleep(LINGER).await;
            }
            step
        };
        let mut step = tokio::select! {
            step = in_place => step,
            _ = async { tokio::join!(self.hear(), self.seek()) }, if self.has_left_others() => Step::Queue,
        };
        if let Some(Err(error)) = self.detour.as_ref().map(|detour| detour.close()) {
            supervisor.board().warn(TOPIC, format!("{error}; restart Coracle, or etcd's certificate is not renewed"));
        }
        while step != Step::Done {
            sleep(LINGER).await;
            step = self.advance().await.unwrap_or(Step::Queue);
        }
    }

    /// Through whichever member has a quorum: this one may not hear the leader until it is listed.
    async fn advance(&self) -> Result<Step, String> {
        let mut places = vec![self.config.loopback];
        places.extend(if self.has_left_others() { self.places().await } else { BTreeSet::new() });
        let asks = places.into_iter().map(|place| Box::pin(self.ask(place)));
        let ((cluster, members, id), _) = select_ok(asks).await?;
        let step = next_step(&members, id, &self.config.peer_urls());
        if let Step::List(urls) = &step {
            let request = MemberUpdateRequest { id, peer_ur_ls: urls.clone() };
            ClusterClient::new(cluster.0).member_update(request).await.map_err(describe)?;
            tracing::info!("etcd now knows this member at {}", urls.join(", "));
        }
        Ok(step)
    }

    async fn ask(&self, place: IpAddr) -> Result<(Cluster, Vec<Member>, u64), String> {
        let cluster = self.cluster_at(format!("https://{}", SocketAddr::new(place, ETCD_CLIENT_PORT)));
        let roll = cluster.roll().await?;
        let id = match place == self.config.loopback {
            true => cluster.status().await?.header.unwrap_or_default().member_id,
            false if roll.cluster_id == self.known.cluster_id => self.known.member_id,
            false => return Err(format!("{place} is of another cluster")),
        };
        Ok((cluster, roll.members, id))
    }

    /// Wherever another member may be.
    async fn places(&self) -> BTreeSet<IpAddr> {
        let names = self.config.leads.iter().chain(&self.known.other_nodes);
        let found = join_all(names.map(|name| timeout(ANSWER, tokio::net::lookup_host((name.as_str(), 0))))).await;
        let mut places: BTreeSet<_> = found.into_iter().flatten().flatten().flatten().map(|at| at.ip()).collect();
        places.extend([&self.known.others, &self.known.listed_at].into_iter().flat_map(|urls| addresses_in(urls)));
        places.extend(self.callers.lock().iter().copied());
        places.retain(|place| *place != self.config.address && !place.is_loopback());
        places
    }

    async fn hear(&self) {
        // Without the port, names still lead to the others.
        let Ok(calls) = Calls::listen().await else { return };
        loop {
            let caller = calls.next().await;
            let mut callers = self.callers.lock();
            callers.retain(|known| *known != caller);
            callers.insert(0, caller);
            callers.truncate(MOST_CALLERS);
        }
    }

    async fn seek(&self) {
        loop {
            let places = Vec::from_iter(self.places().await);
            // Only from a member that others may be looking for.
            if let Some(detour) = &self.detour {
                if let Err(error) = coracle_balancer::call(self.config.address, &places).await {
                    tracing::debug!("Cannot call the other members: {error}");
                }
                detour.survey(&places).await;
            }
            sleep(PACE).await;
        }
    }

    fn cluster_at(&self, url: String) -> Cluster {
        Cluster::at(&access(&self.config.files, vec![url]))
    }

    fn advice(&self) -> String {
        let moved =
            format!("this etcd member has moved from {} to {}", self.known.listed_at.join(", "), self.config.address);
        match self.known.others.join(", ") {
            others if others.is_empty() => format!("{moved}, and etcd does not answer; see logs/etcd.log"),
            others => format!(
                "{moved}, and finds no quorum among the others, which were at {others}. If they are off, start them. \
                 If they have moved too, restart this server with --server https://NEW-ADDRESS-OF-ANOTHER:6443"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::member;

    fn url(number: u64) -> Vec<String> {
        member(number, "", false).peer_ur_ls
    }

    #[test]
    fn only_a_voter_that_is_listed_elsewhere_changes_its_url() {
        let members = [member(1, "a", false), member(2, "b", true)];
        assert_eq!(next_step(&members, 1, &url(1)), Step::Done);
        assert_eq!(next_step(&members, 1, &url(9)), Step::List(url(9)));
        assert_eq!(next_step(&members, 2, &url(9)), Step::Done);
        assert_eq!(next_step(&members, 3, &url(9)), Step::Done);
        assert_eq!(next_step(&members, 1, &url(2)), Step::List(vec!["https://192.0.2.2:02380".into()]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(5),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn members_that_trade_addresses_all_end_at_their_own(
            numbers in Just(Vec::from_iter(1..=7_u64)).prop_shuffle(),
            turns in prop::collection::vec(0..5_usize, 0..10),
        ) {
            let mut members: Vec<Member> = (1..=5).map(|id| member(id, "", false)).collect();
            for turn in turns.into_iter().chain(0..5).chain(0..5) {
                if let Step::List(urls) = next_step(&members, members[turn].id, &url(numbers[turn])) {
                    prop_assert!(members.iter().all(|member| member.peer_ur_ls != urls), "etcd would refuse it");
                    prop_assert_eq!(addresses_in(&urls), addresses_in(&url(numbers[turn])));
                    members[turn].peer_ur_ls = urls;
                }
            }
            prop_assert!(members.iter().zip(numbers).all(|(member, number)| member.peer_ur_ls == url(number)));
        }
    }
}
