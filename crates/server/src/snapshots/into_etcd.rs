//! Puts a snapshot where managed etcd will found a cluster from it. The caller holds the data directory's lock.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coracle_backup::{Directory, Snapshot};
use coracle_config::{DatastoreEndpoint, Layout, ServerSettings};
use coracle_etcd::{API_ADDRESSES_KEY, EPOCH_KEY, Home, Workshop};
use coracle_etcd_api::KeyValue;
use coracle_host::fs;
use coracle_pki::server::Files;
use coracle_store::Endpoint;
use coracle_store::restore::{Holds, Target, next_revision};
use coracle_supervise::Supervisor;

use super::{Sealed, Source, Unsealed, label};

/// Keys that speak for servers which are gone, and would have the new one wait for them or send clients there.
const OF_FORMER_SERVERS: [&str; 3] = [
    API_ADDRESSES_KEY,
    "/registry/leases/kube-system/kube-controller-manager",
    "/registry/leases/kube-system/kube-scheduler",
];
const SERVER_LEASES: &str = "/registry/leases/kube-system/coracle-server-";

pub struct Planted {
    /// Everything before it is compacted.
    pub revision: i64,
    /// Where the data that was there is now.
    pub kept: Vec<PathBuf>,
}

fn sqlite_file(settings: &ServerSettings) -> Option<&Path> {
    match &settings.datastore.endpoint {
        DatastoreEndpoint::Sqlite(path) if path.exists() => Some(path),
        _ => None,
    }
}

pub fn has_etcd_data(layout: &Layout) -> bool {
    let home = Home::new(layout);
    home.is_member() || home.has_data()
}

/// Whether a restore into etcd would replace anything.
pub fn has_local_data(settings: &ServerSettings) -> bool {
    has_etcd_data(&settings.layout) || sqlite_file(settings).is_some()
}

/// After a restore into another kind of datastore. Returns where etcd's data is now.
pub fn leave_etcd(layout: &Layout) -> io::Result<Option<PathBuf>> {
    Home::new(layout).abandon()
}

/// Going on without members that still work would make two clusters.
pub async fn ensure_others_are_down(layout: &Layout) -> Result<()> {
    let working = coracle_etcd::working_without(&Home::new(layout), &Files::new(&layout.server())).await;
    ensure!(
        working.is_empty(),
        "the cluster still works without this server, at {}; stop every server first. If only this one's data is bad, \
         move {} away and start it as usual. Nothing was changed",
        working.join(", "),
        layout.etcd_data().display()
    );
    Ok(())
}

pub async fn restore_into_etcd(settings: &ServerSettings, snapshot: &Snapshot, keys: &Unsealed) -> Result<Planted> {
    let workshop = Home::new(&settings.layout).workshop()?;
    replace(settings, &workshop, snapshot, Some(keys)).await
}

pub(super) async fn replace(
    settings: &ServerSettings,
    workshop: &Workshop,
    snapshot: &Snapshot,
    unsealed: Option<&Unsealed>,
) -> Result<Planted> {
    let home = Home::new(&settings.layout);
    let mut reached = coracle_backup::etcd_revision(&home.database());
    if let Some(file) = sqlite_file(settings) {
        reached = reached.max(Target::claim(&Endpoint::sqlite(file)).await?.file_revision());
    }
    let revision = next_revision(snapshot.header.revision, snapshot.age(), reached.unwrap_or(0))?;
    let epoch = coracle_etcd::epoch_key(revision, former_servers(snapshot)?);
    let is_left_out = |KeyValue { key, .. }: &KeyValue| {
        *key == EPOCH_KEY
            || OF_FORMER_SERVERS.iter().any(|name| key == name)
            || key.starts_with(SERVER_LEASES.as_bytes())
    };
    let keys = snapshot.read_keys()?.filter(|key| !key.as_ref().is_ok_and(is_left_out)).chain([Ok(epoch)]);
    let database = match unsealed {
        Some(unsealed) => write(workshop, snapshot, revision, unsealed.among(keys)),
        None => write(workshop, snapshot, revision, keys),
    };
    let mut kept = Vec::from_iter(home.plant(&database?)?);
    kept.extend(retire_sqlite(settings, "before-restore")?);
    Ok(Planted { revision, kept })
}

fn former_servers(snapshot: &Snapshot) -> Result<BTreeSet<IpAddr>> {
    let listed = snapshot.read_keys()?.flatten().find(|key| key.key == API_ADDRESSES_KEY);
    let addresses: Vec<SocketAddr> = listed.and_then(|key| serde_json::from_slice(&key.value).ok()).unwrap_or_default();
    Ok(addresses.iter().map(SocketAddr::ip).collect())
}

fn write(
    workshop: &Workshop,
    snapshot: &Snapshot,
    revision: i64,
    keys: impl Iterator<Item = Result<KeyValue, coracle_backup::Error>>,
) -> Result<PathBuf> {
    let (path, keys) = (workshop.path().join("db"), keys.map(|key| key.map_err(io::Error::other)));
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|file| coracle_backup::write_etcd_database(&file, workshop.path(), revision, &snapshot.leases, keys))
        .with_context(|| format!("nothing was changed, since {} cannot be written", path.display()))?;
    Ok(path)
}

/// With `--cluster-init`, moves a cluster from SQLite. Also finishes a move that was cut short.
pub(crate) async fn migrate(settings: &ServerSettings, supervisor: &Supervisor) -> Result<()> {
    let (home, Some(file)) = (Home::new(&settings.layout), sqlite_file(settings)) else { return Ok(()) };
    if !home.is_seeded() {
        if home.is_member() || home.knows_others() {
            return Ok(());
        }
        let _wait = supervisor.board().wait("the cluster to be copied from SQLite to etcd");
        let endpoint = Endpoint::sqlite(file);
        if Target::claim(&endpoint).await?.holds() != Holds::Nothing {
            let workshop = home.workshop()?;
            let snapshot = copy_of(settings, &Source::Database(endpoint), &workshop).await?;
            // No change is lost, so clients go on from the very same revision.
            let (revision, count) = (snapshot.header.revision, snapshot.keys);
            home.plant(&write(&workshop, &snapshot, revision, snapshot.read_keys()?)?)?;
            tracing::info!("Moved {count} keys from SQLite to etcd, at revision {revision}");
        }
    }
    if let Some(kept) = retire_sqlite(settings, "migrated")? {
        tracing::info!("The SQLite file is no longer used, and is kept as {}", kept.display());
    }
    Ok(())
}

/// Fails if the server's `--token` is not that of the data.
pub(super) async fn copy_of(settings: &ServerSettings, source: &Source, workshop: &Workshop) -> Result<Snapshot> {
    let (directory, label) = (Directory::new(workshop.path()), label("copy", settings.node.name.as_ref()));
    let (entry, mut sealed) = (source.save(&directory, &label, false).await?, Sealed::default());
    let snapshot = Snapshot::open(Path::new(&entry.location), |key| sealed.notice(key))?;
    let given = settings.join.token.clone();
    ensure!(
        given.is_none() || sealed.open(given, &[]).is_ok(),
        "--token is not this cluster's; give the one in {}, or leave it out. Nothing was changed",
        settings.layout.server_token().display()
    );
    Ok(snapshot)
}

/// So that no later start takes it for the cluster's data.
fn retire_sqlite(settings: &ServerSettings, ending: &str) -> io::Result<Option<PathBuf>> {
    let Some(file) = sqlite_file(settings) else { return Ok(None) };
    let with = |path: &Path, suffix: &str| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        PathBuf::from(name)
    };
    let mut kept = with(file, &format!(".{ending}"));
    if kept.exists() {
        kept =
            with(&kept, &format!("-{}-{}", coracle_pki::clock::now().unix_timestamp(), coracle_pki::random_hex::<2>()));
    }
    for (from, to) in ["-shm", "-wal", ""].map(|suffix| (with(file, suffix), with(&kept, suffix))) {
        if from.exists() {
            std::fs::rename(&from, to).map_err(|error| fs::context("move", &from, error))?;
        }
    }
    File::open(file.parent().unwrap_or(file))?.sync_all()?;
    crate::forget_move(&settings.layout)?;
    Ok(Some(kept))
}
