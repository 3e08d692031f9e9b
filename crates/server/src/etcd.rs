//! Managed etcd: whether this server has a part in it, and the steps from a token to a seat.

use std::net::IpAddr;

use anyhow::{Context, Result};
use coracle_components::{Components, Program};
use coracle_config::{DatastoreEndpoint, NodeName, Problems, ServerSettings};
use coracle_control_plane::{Bootstrapper, Disagreement, SharedSettings};
use coracle_etcd::{Config, Home, LocalMember, RESERVED_ARGUMENTS};
use coracle_etcd_api::client::Access;
use coracle_join::{ClusterConfig, JoinError, NodeIdentity, Peer};
use coracle_pki::Token;
use coracle_pki::server::Files;
use coracle_supervise::{Backoff, Supervisor, Tier};

use crate::Server;

/// A member restarts as a member whatever the flags say: anything else would hide the cluster's data, or cost the
/// other servers a vote. Returns a warning for each flag that is overruled.
pub fn follow_etcd_data(settings: &mut ServerSettings) -> Vec<String> {
    let home = Home::new(&settings.layout);
    let is_local = matches!(settings.datastore.endpoint, DatastoreEndpoint::Sqlite(_));
    if !home.is_member() {
        settings.datastore.cluster_init |= is_local && (home.knows_others() || settings.datastore.cluster_reset);
        return Vec::new();
    }
    let usual = DatastoreEndpoint::Sqlite(settings.layout.state_db());
    let overruled = [
        ("--disable-etcd", std::mem::take(&mut settings.disabled.etcd)),
        ("--datastore-endpoint", std::mem::replace(&mut settings.datastore.endpoint, usual.clone()) != usual),
    ];
    settings.datastore.cluster_init = true;
    let data = settings.layout.etcd_data();
    let warning = |(flag, _)| {
        format!(
            "{flag} has no effect, since this server is a member of managed etcd; to change that, delete its Node, \
             stop it, and move {} away",
            data.display()
        )
    };
    overruled.into_iter().filter(|(_, given)| *given).map(warning).collect()
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let (home, given) = (Home::new(&settings.layout), &settings.datastore);
    if let DatastoreEndpoint::Sqlite(database) = &given.endpoint {
        if !settings.join.servers.is_empty() && !home.is_member() && !home.knows_others() && database.exists() {
            problems.push(format!(
                "--server cannot be used, since {} holds a cluster of its own; give --cluster-init alone to move that \
                 to etcd, or join the other from an empty --data-dir",
                database.display()
            ));
        }
        if !settings.uses_managed_etcd() && home.has_data() {
            problems.push(format!(
                "{} holds etcd data that is incomplete; start with --server or --cluster-init, or move it away and \
                 run `coracle snapshot restore`",
                settings.layout.etcd_data().display()
            ));
        }
        if !settings.uses_managed_etcd() && settings.disabled.apiserver {
            problems.push("--disable-apiserver needs managed etcd; add --cluster-init, or --server");
        }
    }
    if let Some(advice) = home.outdated().filter(|_| !given.cluster_reset) {
        problems.push(advice);
    }
    for (flag, set) in
        [("--etcd-arg", !given.etcd_args.is_empty()), ("--etcd-expose-metrics", given.etcd_expose_metrics)]
    {
        if set && !settings.runs_etcd() {
            problems.push(format!("{flag} is for managed etcd, which this server does not run; leave it out"));
        }
    }
    for key in given.etcd_args.keys().filter(|key| RESERVED_ARGUMENTS.contains(key)) {
        problems.push(format!("--etcd-arg {key}: Coracle manages etcd's members through this argument; leave it out"));
    }
}

pub(crate) fn access(settings: &ServerSettings) -> Access {
    coracle_etcd::local_access(&Files::new(&settings.layout.server()), settings.network.loopback())
}

/// Puts the cluster's authorities on disk. On a server that is new to the cluster, also returns the voters' URLs.
pub(crate) async fn obtain_keys(
    settings: &ServerSettings,
    bootstrapper: &Bootstrapper,
    identity: &NodeIdentity,
) -> Result<Vec<String>> {
    let (home, supervisor) = (Home::new(&settings.layout), &bootstrapper.supervisor);
    let is_in = home.is_member() || (settings.disabled.etcd && home.knows_others());
    if is_in || settings.join.servers.is_empty() {
        bootstrapper.prepare(None).await?;
        return Ok(Vec::new());
    }
    let token = token(settings)?;
    let (wait, mut pace) = (supervisor.board().wait("the cluster's keys"), Backoff::REMOTE);
    let (peer, (keys, config, members, ())) = loop {
        let peer = Peer::find(&settings.join.servers, &token, supervisor).await?;
        let name = async { if settings.disabled.agent { Ok(()) } else { peer.check_name(identity).await } };
        match tokio::try_join!(peer.bootstrap(), peer.config(), peer.etcd_members(), name) {
            Ok(answers) => break (peer, answers),
            Err(taken @ JoinError::NameTaken { .. }) => supervisor.board().warn("name", taken.to_string()),
            Err(error) => _ = wait.because(error.to_string()),
        }
        pace.sleep().await;
    };
    supervisor.board().clear("name");
    let theirs = config.shared_settings();
    let theirs = if keys.encrypts_secrets() { crate::encryption::without_its_flags(theirs) } else { theirs };
    agree(settings, &theirs, peer.server().to_string())?;
    let voters = members.into_iter().filter(|member| !member.is_learner);
    let introduced: Vec<String> = voters.flat_map(|member| member.client_urls).collect();
    anyhow::ensure!(!introduced.is_empty(), "{} lists no member of etcd; name another --server", peer.server());
    bootstrapper.prepare(Some(&keys)).await?;
    Ok(introduced)
}

pub(crate) fn token(settings: &ServerSettings) -> Result<Token> {
    let text = match &settings.join.token {
        Some(given) => given.expose().to_owned(),
        None => coracle_config::read_text(&settings.layout.server_token()).context("give the cluster's --token")?,
    };
    Ok(text.parse()?)
}

fn agree(settings: &ServerSettings, theirs: &SharedSettings, other: String) -> Result<(), Disagreement> {
    let differences = ClusterConfig::differences(&crate::shared_settings(settings), theirs);
    if differences.is_empty() { Ok(()) } else { Err(Disagreement { other, differences }) }
}

/// Returns when etcd can be asked on loopback: this server's member, or with `--disable-etcd` a balancer.
pub(crate) async fn start(
    settings: &ServerSettings,
    components: &Components,
    node: &NodeName,
    addresses: &[IpAddr],
    introduced: Vec<String>,
    supervisor: &Supervisor,
) -> Result<Option<LocalMember>> {
    let (home, files) = (Home::new(&settings.layout), Files::new(&settings.layout.server()));
    let loopback = settings.network.loopback();
    coracle_host::fs::create_private_dir(&settings.layout.server_db())?;
    if !introduced.is_empty() {
        // A peer's settings do not tell this one, and a server that is refused must not have a vote by then.
        let voters = coracle_etcd::access(&files, introduced.clone());
        let listed = supervisor.retry("etcd", Backoff::REMOTE, || coracle_etcd::api_addresses(&voters)).await;
        if let Some(other) = listed.first() {
            agree(settings, &[crate::advertised_port(other.port())].into(), other.to_string())?;
        }
    }
    if settings.disabled.etcd {
        let named = settings.join.servers.iter().map(|url| url.with_port(coracle_config::ETCD_CLIENT_PORT).authority());
        coracle_etcd::start_balancer_via(named.collect(), home, &files, loopback, introduced, supervisor)?;
        return Ok(None);
    }
    let config = Config {
        home,
        files,
        etcd: components.path(Program::Etcd),
        etcdctl: components.path(Program::Etcdctl),
        node: node.to_string(),
        // Not the advertised address, which may be a public one that this machine cannot listen on.
        address: addresses.first().copied().unwrap_or(loopback),
        leads: settings.join.servers.iter().map(coracle_config::ServerUrl::host).collect(),
        loopback,
        expose_metrics: settings.datastore.etcd_expose_metrics,
        extra: settings.datastore.etcd_args.clone(),
    };
    Ok(Some(LocalMember::start(config, &introduced, supervisor).await?))
}

pub(crate) fn keep(member: &LocalMember, server: &Server) {
    member.keep(server.api.client.clone(), !server.settings.disabled.agent);
    if let Some(apiserver) = server.api.apiserver.clone() {
        let removed = member.clone().removed();
        // Without its etcd it would only make its clients hang.
        server.supervisor.background(Tier::Client, async move {
            removed.await;
            apiserver.stop().await;
        });
    }
}
