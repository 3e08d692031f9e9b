//! Managed etcd: the other members' ports, and whether a quorum answers.

use std::time::Duration;

use coracle_config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use coracle_etcd::Home;
use coracle_etcd_api::MemberListRequest;
use coracle_etcd_api::client::Access;
use coracle_etcd_api::cluster_client::ClusterClient;
use coracle_pki::server::Files;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::servers::unreachable;
use crate::examine::{Case, Notes, block_on};
use crate::{Id, Level, State};

/// Longer than an election.
const QUORUM: Duration = Duration::from_secs(8);
const LOCAL_ANSWER: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(500);

fn host_and_port(url: &str, usual: u16) -> Option<(String, u16)> {
    let uri: http::Uri = url.parse().ok()?;
    Some((uri.host()?.trim_matches(['[', ']']).to_owned(), uri.port_u16().unwrap_or(usual)))
}

/// Where the voters on other servers take clients, as this server last knew.
pub(super) fn other_members(case: &Case) -> Vec<(String, u16)> {
    let others = Home::new(case.subject.layout()).others();
    others.iter().filter_map(|url| host_and_port(url, ETCD_CLIENT_PORT)).collect()
}

pub(super) fn check(case: &Case, notes: &Notes) {
    let Some(server) = case.subject.server().filter(|server| server.uses_managed_etcd()) else { return };
    if !case.is_root && case.subject.state != State::New {
        return notes.needs_root();
    }
    let (files, home) = (Files::new(&server.layout.server()), Home::new(&server.layout));
    let local = coracle_etcd::local_access(&files, server.network.loopback());
    let others = other_members(case);
    let clients = others.iter().map(async |(host, port)| {
        notes.all(unreachable(Level::Problem, host, *port, "etcd's clients").await);
    });
    let peers = async {
        let peers = if home.is_member() { peer_ports(case, &local, &others).await } else { Vec::new() };
        let probes = peers.iter().map(async |(host, port)| {
            notes.all(unreachable(Level::Problem, host, *port, "etcd's peers").await);
        });
        join_all(probes).await
    };
    let quorum = async {
        if !case.is_running() {
            return notes.skipped("only a running server can ask for a quorum");
        }
        // A member that is down or cut off alone has not cost the cluster its quorum.
        let urls = home.others();
        let remote = urls.iter().map(|url| coracle_etcd::access(&files, vec![url.clone()]));
        let members: Vec<_> = [local.clone()].into_iter().chain(remote).collect();
        let answers = members.iter().map(|member| Box::pin(reaches_quorum(member)));
        if home.is_member() && timeout(QUORUM, futures::future::select_all(answers)).await.is_err() {
            let (count, hosts) = (others.len() + 1, others.iter().map(|(host, _)| format!(", {host}")));
            notes.found(Id::QuorumLost.problem(
                format!(
                    "for {} s no member of etcd (this one{}) could reach the {} of {count} that every change needs",
                    QUORUM.as_secs(),
                    hosts.collect::<String>(),
                    count / 2 + 1
                ),
                "start the other servers, or mend the network between them; only if they are gone for good, stop this \
                 one and run `coracle server --cluster-reset`",
            ));
        }
    };
    block_on(async { tokio::join!(join_all(clients), peers, quorum) });
}

/// The running member knows of ports that were moved.
async fn peer_ports(case: &Case, local: &Access, others: &[(String, u16)]) -> Vec<(String, u16)> {
    let members = match case.is_running() {
        true => timeout(LOCAL_ANSWER, coracle_etcd::members(local)).await.ok().and_then(Result::ok),
        false => None,
    };
    let Some(members) = members else { return others.iter().map(|(host, _)| (host.clone(), ETCD_PEER_PORT)).collect() };
    let peers =
        members.iter().flat_map(|member| &member.peer_ur_ls).filter_map(|url| host_and_port(url, ETCD_PEER_PORT));
    peers.filter(|(host, _)| !host.parse().is_ok_and(|address| case.subject.is_own(address))).collect()
}

/// Returns only when it does.
async fn reaches_quorum(member: &Access) {
    let mut cluster = ClusterClient::new(member.channel());
    while cluster.member_list(MemberListRequest { linearizable: true }).await.is_err() {
        sleep(RETRY).await;
    }
}
