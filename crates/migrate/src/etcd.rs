//! k3s's managed etcd. In both directions one server takes the data and founds a cluster of one, and the others join it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::StoppedEtcd;
use coracle_components::{Program, Quiet, Request, Source};
use coracle_config::{ComponentsSource, Layout};
use coracle_etcd::{Home, Logged, Survivor};
use coracle_etcd_api::client::socket_channel;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::{DeleteRangeRequest, KeyValue, PutRequest, RangeRequest};
use coracle_host::fs;
use coracle_pki::server::Files;
use coracle_supervise::Supervisor;
use serde::Deserialize;

use crate::Site;
use crate::packaged::{CONCERNED, Withdrawal};

/// For a server that is off.
const PATIENCE: Duration = Duration::from_secs(3);
/// In our `db`, on a server that took no data.
const JOINS: &str = "etcd-joins";

#[derive(Deserialize)]
struct Member {
    id: u64,
    #[serde(default, rename = "peerURLs")]
    peer_urls: Option<Vec<String>>,
}

/// The peer URLs of each, by its id. etcd 3.5 may leave names and client URLs out of its database.
#[derive(Default)]
struct Members(BTreeMap<u64, Vec<String>>);

impl Members {
    fn note(&mut self, json: &[u8]) -> Result<()> {
        let member: Member = serde_json::from_slice(json).context("etcd's list of members is damaged")?;
        // A promotion names none.
        member.peer_urls.into_iter().for_each(|urls| _ = self.0.insert(member.id, urls));
        Ok(())
    }

    /// k3s and Coracle both have etcd's usual ports.
    fn client_urls(&self) -> impl Iterator<Item = String> {
        self.0.values().flatten().filter_map(|url| Some(format!("{}:2379", url.strip_suffix(":2380")?)))
    }
}

#[derive(PartialEq)]
enum Part {
    Founds,
    Joins,
}

fn open(k3s: &Layout) -> Result<(StoppedEtcd, Members)> {
    let (database, log) = (k3s.etcd_data().join("member/snap/db"), k3s.etcd_data().join("member/wal"));
    if let Some(pid) = crate::kine::holder(&database)? {
        bail!("process {pid} has {} open; stop k3s first", database.display());
    }
    let (mut etcd, mut members) = (StoppedEtcd::open(&database)?, Members::default());
    etcd.members.iter().try_for_each(|member| members.note(member))?;
    for entry in coracle_etcd::entries_after(&log, etcd.applied)? {
        match entry {
            Logged::Request(request) => etcd.apply(&request)?,
            Logged::Member(member) => members.note(&member)?,
            Logged::Removed(id) => _ = members.0.remove(&id),
        }
    }
    Ok((etcd, members))
}

/// The live keys. Changes nothing.
pub async fn read(k3s: &Layout, prefix: &str) -> Result<Vec<KeyValue>> {
    Ok(open(k3s)?.0.keys(prefix).collect::<Result<_, _>>()?)
}

/// Fails unless it is this server's turn. Says whether its data replaces that of other members. Changes nothing.
pub async fn check(site: &Site<'_>) -> Result<bool> {
    let members = open(site.k3s)?.1;
    Ok(part(site, &members).await? == Part::Founds && members.0.len() > 1)
}

/// Asks the members' addresses, where k3s or Coracle may run by now. Nothing runs at this one's.
async fn part(site: &Site<'_>, members: &Members) -> Result<Part> {
    if members.0.len() <= 1 {
        return Ok(Part::Founds);
    }
    let (files, mut founded) = (Files::new(&site.k3s.server()), None);
    for url in members.client_urls() {
        let access = coracle_etcd::access(&files, vec![url.clone()]);
        let Ok(Ok(theirs)) = tokio::time::timeout(PATIENCE, coracle_etcd::members(&access)).await else { continue };
        let is_k3s = theirs.iter().any(|theirs| members.0.contains_key(&theirs.id));
        ensure!(!is_k3s, "k3s's etcd still runs at {url}; stop k3s on every server, the one without --server last");
        founded = Some(url);
    }
    match (founded, site.settings.join.servers.is_empty()) {
        (None, true) => Ok(Part::Founds),
        (Some(_), false) => Ok(Part::Joins),
        (Some(url), true) => bail!("the cluster runs again at {url}; add `server:` to k3s's settings here, to join it"),
        (None, false) => bail!(
            "etcd has {} members, and none runs Coracle yet; migrate and start the server without --server first. If \
             all have it, take it out of the settings of the one that stopped last",
            members.0.len()
        ),
    }
}

pub async fn carry(site: &Site<'_>) -> Result<()> {
    let ((etcd, members), ours) = (open(site.k3s)?, &site.settings.layout);
    let (home, joins) = (Home::new(ours), ours.server_db().join(JOINS));
    if part(site, &members).await? == Part::Joins {
        fs::create_private_dir(&ours.server_db())?;
        return Ok(fs::write_atomic(&joins, "", 0o600)?);
    }
    // Another member may have been further, and have told its clients so.
    let revision = coracle_store::restore::next_revision(etcd.revision, Some(Duration::ZERO), 0)?;
    let workshop = home.workshop()?;
    let path = workshop.path().join("db");
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|it| {
        coracle_backup::write_etcd_database(&it, workshop.path(), revision, &etcd.leases(), etcd.keys(""))
    })
    .with_context(|| format!("cannot write {}", path.display()))?;
    home.plant(&path)?;
    Ok(fs::remove(&joins)?)
}

/// Whether the cluster's data goes back through another server.
fn only_leaves(ours: &Layout, home: &Home) -> bool {
    ours.server_db().join(JOINS).exists() && (home.knows_others() || !home.is_member())
}

/// Fails unless it is this server's turn to go back. Ask before it stops: the others would write on without it.
pub async fn check_back(ours: &Layout) -> Result<()> {
    let home = Home::new(ours);
    if only_leaves(ours, &home) {
        return Ok(());
    }
    let working = coracle_etcd::working_without(&home, &Files::new(&ours.server())).await;
    ensure!(working.is_empty(), "etcd still runs at {}; undo the other servers first", working.join(", "));
    Ok(())
}

/// k3s gets a data directory of our etcd, which its own opens as after an upgrade. Its former one is kept beside it.
pub async fn give_back(site: &Site<'_>) -> Result<()> {
    let ours = &site.settings.layout;
    let (home, target) = (Home::new(ours), site.k3s.etcd_data());
    if only_leaves(ours, &home) {
        // With its old data it would go on with k3s's cluster as that was before the migration.
        return set_aside(&target);
    }
    check_back(ours).await?;
    if home.is_seeded() || !home.is_member() {
        // A reset or a restore has put earlier data aside. Otherwise etcd has never run, and k3s's data is current.
        let mut beside = std::fs::read_dir(ours.server_db()).into_iter().flatten().flatten();
        let has_run = beside.any(|entry| entry.file_name().to_string_lossy().starts_with("etcd-old-"));
        ensure!(!has_run, "etcd has yet to take in its data; start Coracle once, stop it, and undo then");
        return Ok(());
    }
    let workshop = home.workshop()?;
    withdraw_on_copy(site, &home, workshop.path()).await?;
    let draft = target.with_file_name("etcd-draft");
    if draft.exists() {
        std::fs::remove_dir_all(&draft)?;
    }
    copy_tree(&workshop.path().join("copy"), &draft).with_context(|| format!("cannot write {}", draft.display()))?;
    fs::write_atomic(&draft.join("name"), fs::read(&ours.etcd_data().join("name"))?, 0o600)?;
    set_aside(&target)?;
    rename(&draft, &target)
}

/// Leaves `workshop/copy` as the data of a cluster of one.
async fn withdraw_on_copy(site: &Site<'_>, home: &Home, workshop: &Path) -> Result<()> {
    let given = &site.settings.components;
    let request = Request {
        programs: vec![Program::Etcd],
        components_dir: given.dir.clone(),
        source: match given.source {
            ComponentsSource::Auto => Source::Auto,
            ComponentsSource::Releases => Source::Releases,
            ComponentsSource::Packages => Source::Packages,
        },
        data_dir: Some(site.settings.layout.root().to_owned()),
        ..Request::default()
    };
    let program = coracle_components::resolve(&request, &Quiet).await?.path(Program::Etcd);
    let supervisor = Supervisor::new(site.settings.layout.logs(), site.settings.layout.run(), false);
    let survivor = Survivor::start(home, &program, workshop, &supervisor).await?;
    let outcome = withdraw(survivor.socket.clone()).await;
    survivor.stop().await;
    supervisor.stop().await;
    outcome
}

async fn withdraw(socket: PathBuf) -> Result<()> {
    let (mut kv, mut keys) = (KvClient::new(socket_channel(socket)).max_decoding_message_size(usize::MAX), Vec::new());
    for prefix in CONCERNED {
        let range_end = [prefix.as_bytes(), &[u8::MAX]].concat().into();
        keys.extend(
            kv.range(RangeRequest { key: prefix.into(), range_end, ..Default::default() }).await?.into_inner().kvs,
        );
    }
    // Our notes would be out of date by the time of another migration.
    for (key, range_end) in [("/coracle/", "/coracle0"), ("coracle/", "coracle0")] {
        kv.delete_range(DeleteRangeRequest { key: key.into(), range_end: range_end.into(), prev_kv: false }).await?;
    }
    for (key, value) in Withdrawal::of(&keys).0 {
        match value {
            Some(value) => drop(kv.put(PutRequest { key, value, ..Default::default() }).await?),
            None => drop(kv.delete_range(DeleteRangeRequest { key, ..Default::default() }).await?),
        }
    }
    Ok(())
}

fn set_aside(data: &Path) -> Result<()> {
    let places = (1..).map(|number| data.with_file_name(format!("etcd-before-undo-{number}")));
    match places.take(10_000).find(|place| !place.exists()) {
        _ if !data.exists() => Ok(()),
        place => rename(data, &place.with_context(|| format!("too many copies lie beside {}", data.display()))?),
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    std::fs::rename(from, to).map_err(|error| fs::context("move", from, error))?;
    Ok(File::open(to.parent().unwrap_or(to))?.sync_all()?)
}

/// The two data directories may be on different disks.
fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    if from.is_dir() {
        fs::create_private_dir(to)?;
        for entry in std::fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))?;
        }
    } else {
        std::fs::copy(from, to)?;
    }
    File::open(to)?.sync_all()
}
