//! Joins the cluster, or starts from what the last join left; and joins again whenever a certificate is due.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_components::Components;
use coracle_config::AgentSettings;
use coracle_host::fs;
use coracle_host::net::Topology;
use coracle_join::{ClusterConfig, Enrolment, Found, JoinError, Membership, NodeFiles, NodeIdentity, NodeLeaf};
use coracle_pki::{Chain, Token, clock};
use coracle_supervise::{Supervisor, Tier};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Notify;

use crate::servers::Known;
use crate::{Joined, LocalServer};

/// How long a node that has joined before waits for a server, before it starts its pods without one.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn token(settings: &AgentSettings) -> Result<Option<Token>> {
    settings.join.token.as_ref().map(|token| token.expose().parse().context("--token")).transpose()
}

pub(crate) fn given_roots(settings: &AgentSettings) -> Result<Option<Vec<u8>>> {
    let read = |path| -> Result<Vec<u8>> { Ok(Chain::parse(&fs::read(path)?)?.pem().into_bytes()) };
    settings.join.server_ca_file.as_deref().map(|path| read(path).context("--server-ca-file")).transpose()
}

pub(crate) fn enrolment(settings: &AgentSettings) -> Result<Enrolment> {
    fs::create_private_dir(&settings.layout.agent())?;
    Ok(Enrolment {
        identity: NodeIdentity::load(&settings.node, &settings.layout)?,
        token: token(settings)?,
        given_roots: given_roots(settings)?,
        files: NodeFiles::new(&settings.layout),
        timeout: settings.join.timeout,
    })
}

pub(crate) async fn join<'a>(
    settings: &'a AgentSettings,
    local: Option<LocalServer>,
    may_start_alone: bool,
    components: &'a Components,
    supervisor: &'a Supervisor,
) -> Result<Joined<'a>> {
    let enrolment = enrolment(settings)?;
    let (identity, files) = (enrolment.identity.clone(), enrolment.files.clone());
    NodeLeaf::ALL.into_iter().try_for_each(|leaf| files.leaf(leaf).finish_replacement())?;
    if enrolment.token.as_ref().is_some_and(|token| token.ca_hash.is_none())
        && enrolment.given_roots.is_none()
        && !files.server_ca().exists()
    {
        tracing::warn!(
            "The token has no CA hash, so whoever answers at --server is trusted; use the whole token, which starts with K10"
        );
    }
    let known = Known::load(settings, &files, local.is_some());
    let joiner = Joiner { enrolment, settings: settings.clone(), known: known.clone(), supervisor: supervisor.clone() };
    let mut first = joiner.clone().join().boxed();
    let mut is_alone = false;
    let (membership, first) = match joiner.enrolment.remembered().filter(|_| may_start_alone) {
        None => settled(first.await?),
        Some(remembered) => match tokio::time::timeout(PATIENCE, &mut first).await {
            Ok(found) => settled(found?),
            Err(_) => {
                tracing::info!("No server has admitted this node yet, so it starts from what it knew last");
                is_alone = true;
                (remembered, first)
            }
        },
    };
    let heard = membership.config.as_ref().filter(|_| !is_alone && local.is_none());
    crate::minor::settle(&settings.layout, components.minor(), heard)?;
    let addresses = node_addresses(settings, &membership).await?;
    let rejoin = Arc::new(Notify::new());
    supervisor.background(Tier::Client, joiner.keep(first, membership.clone(), Arc::clone(&rejoin)));
    Ok(Joined {
        settings,
        local,
        components,
        supervisor,
        server: membership.server,
        is_plain: membership.config.is_none(),
        is_alone,
        has_old_nft: crate::has_old_nft(components),
        cluster: membership.config.unwrap_or_else(ClusterConfig::of_plain_cluster),
        identity,
        addresses,
        files,
        known,
        rejoin,
    })
}

type Joining = BoxFuture<'static, Result<Found, JoinError>>;

/// A join that ended before anything started, so that nothing runs on what it replaced.
fn settled(mut found: Found) -> (Membership, Joining) {
    found.certified.replaced = false;
    (found.membership.clone(), std::future::ready(Ok(found)).boxed())
}

async fn node_addresses(settings: &AgentSettings, membership: &Membership) -> std::io::Result<Vec<IpAddr>> {
    let ranges = membership.config.as_ref().map(ClusterConfig::service_ranges).unwrap_or_default();
    let topology = Topology::read().await?;
    let chosen = coracle_network::chosen_addresses(&settings.node, &ranges, &topology);
    let claimed = coracle_network::claim_node_addresses(&chosen, &ranges, &topology).await;
    claimed.map_err(std::io::Error::other)
}

#[derive(Clone)]
struct Joiner {
    enrolment: Enrolment,
    settings: AgentSettings,
    known: Known,
    supervisor: Supervisor,
}

impl Joiner {
    async fn join(self) -> Result<Found, JoinError> {
        let settings = &self.settings;
        let certified = |membership: Membership| async move {
            Ok([node_addresses(settings, &membership).await?, settings.node.external_ips.clone()].concat())
        };
        let (enrolment, board) = (&self.enrolment, self.supervisor.board());
        let found =
            self.known.racing(|servers| async move { enrolment.join(board, &servers, certified).await }).await?;
        if let Some(config) = &found.membership.config {
            self.known.learn_from_join(config, found.api_servers.iter().copied().collect());
        }
        Ok(found)
    }

    /// `started_from` is what the node's programs were given.
    async fn keep(self, first: Joining, started_from: Membership, rejoin: Arc<Notify>) {
        let mut outcome = first.await;
        // Programs that started on expired certificates hold connections that will never work.
        let mut stale = outcome.as_ref().is_ok_and(|found| found.certified.replaced);
        loop {
            let mut was_asked = false;
            match outcome {
                Ok(found) if !stale && found.membership.config == started_from.config => {
                    while !was_asked && clock::now() < found.certified.due {
                        let nap = clock::nap_until(found.certified.due);
                        was_asked = tokio::time::timeout(nap, rejoin.notified()).await.is_ok();
                    }
                }
                Ok(_) => {
                    tracing::info!(
                        "This node's certificates or the cluster's settings have changed; starting again with them"
                    );
                    return self.supervisor.start_over();
                }
                Err(error) => {
                    tracing::warn!("{error}");
                    tokio::time::sleep(PATIENCE).await;
                }
            }
            outcome = self.clone().join().await;
            stale = was_asked && outcome.as_ref().is_ok_and(|found| found.certified.replaced);
        }
    }
}
