//! Moves the cluster's objects, whichever datastore has them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::{Directory, Snapshot};
use coracle_components::Minor;
use coracle_config::{DatastoreEndpoint, Layout, ServerSettings};
use coracle_etcd_api::KeyValue;
use coracle_server::snapshots::{self, Source};
use coracle_store::Endpoint;
use serde::{Deserialize, Serialize};

use crate::kine::{Kine, Standing};
use crate::{Site, etcd};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    /// kine's file.
    Sqlite(PathBuf),
    /// PostgreSQL or MySQL.
    Shared,
    ManagedEtcd,
    /// An external etcd, or the managed one of other servers.
    Elsewhere,
}

impl Kind {
    pub fn of(k3s: &Layout, settings: &ServerSettings) -> Self {
        match &settings.datastore.endpoint {
            DatastoreEndpoint::Etcd(_) => Self::Elsewhere,
            DatastoreEndpoint::Postgres(_) | DatastoreEndpoint::Mysql(_) => Self::Shared,
            _ if k3s.etcd_data().join("member").exists() => Self::ManagedEtcd,
            _ if !settings.join.servers.is_empty() => Self::Elsewhere,
            DatastoreEndpoint::Sqlite(file) => Self::Sqlite(file.clone()),
        }
    }

    /// Whether a server with these settings is still on the datastore that this one became.
    pub fn became(&self, settings: &ServerSettings) -> bool {
        let has_etcd = settings.layout.etcd_data().join("member").exists();
        match (self, &settings.datastore.endpoint) {
            (Self::Sqlite(_), DatastoreEndpoint::Sqlite(_)) => !has_etcd,
            (Self::Shared, DatastoreEndpoint::Postgres(_) | DatastoreEndpoint::Mysql(_)) => true,
            (Self::ManagedEtcd, DatastoreEndpoint::Sqlite(file)) => has_etcd || !file.exists(),
            (Self::Elsewhere, _) => !has_etcd && matches!(snapshots::own_endpoint(settings), Ok(None)),
            _ => false,
        }
    }

    fn kine(&self, settings: &ServerSettings) -> Result<Option<Endpoint>> {
        match self {
            Self::Sqlite(file) => Ok(Some(Endpoint::sqlite(file))),
            Self::Shared => snapshots::own_endpoint(settings),
            Self::ManagedEtcd | Self::Elsewhere => Ok(None),
        }
    }

    pub async fn open(&self, settings: &ServerSettings) -> Result<Option<Kine>> {
        let Some(endpoint) = self.kine(settings)? else { return Ok(None) };
        Kine::open(&endpoint).await.map(Some)
    }

    /// Changes nothing. `settings` are k3s's.
    pub async fn inspect(&self, k3s: &Layout, settings: &ServerSettings) -> Result<Contents> {
        const NODES: &str = "/registry/minions/";
        const BOOTSTRAP: &str = coracle_pki::bootstrap::KEY_PREFIX;
        if let Some(mut kine) = self.open(settings).await? {
            let line = match kine.standing().await? {
                Standing::Diverged => bail!(DIVERGED),
                Standing::Moved => "the database, which has been moved already".to_owned(),
                Standing::NotMoved => {
                    kine.ensure_unused().await?;
                    let survey = kine.survey().await?;
                    ensure!(survey.keys > 0, "k3s's datastore holds no cluster; check --datastore-endpoint");
                    format!("the datastore: {} keys, at revision {}", survey.keys, survey.revision)
                }
            };
            return Ok(Contents { line, nodes: kine.read(NODES).await?, bootstrap: kine.read(BOOTSTRAP).await? });
        }
        if *self == Self::Elsewhere {
            return Ok(Contents { line: "the datastore, which stays where it is".into(), ..Contents::default() });
        }
        let (nodes, bootstrap) = (etcd::read(k3s, NODES).await?, etcd::read(k3s, BOOTSTRAP).await?);
        Ok(Contents { line: "this server's member of managed etcd".into(), nodes, bootstrap })
    }

    /// Returns kine's revision, if its data was moved.
    pub async fn carry(&self, site: &Site<'_>) -> Result<Option<i64>> {
        if *self == Self::ManagedEtcd {
            etcd::carry(site).await?;
        }
        let Some(mut kine) = self.open(site.settings).await? else { return Ok(None) };
        match kine.standing().await? {
            Standing::Diverged => bail!(DIVERGED),
            Standing::Moved => Ok(None),
            Standing::NotMoved => {
                coracle_host::fs::create_private_dir(&site.settings.layout.server_db())?;
                let target = if *self == Self::Shared { self.kine(site.settings)? } else { None };
                let target = target.unwrap_or_else(|| Endpoint::sqlite(site.settings.layout.state_db()));
                Ok(Some(kine.move_into(&target).await?.from.revision))
            }
        }
    }

    /// Says what it did.
    pub async fn give_back(&self, site: &Site<'_>) -> Result<Option<String>> {
        if *self == Self::ManagedEtcd {
            etcd::give_back(site).await?;
        }
        let Some(endpoint) = self.kine(site.settings)? else { return Ok(None) };
        // Not by their standing: a run that was cut short may have written the tables back, and not dropped them.
        if *self == Self::Shared && !Kine::open(&endpoint).await?.has_store_beside().await? {
            return Ok(Some("The database is k3s's already".into()));
        }
        // It stays, as a way to the objects whatever becomes of kine's table.
        let (snapshot, _) = snapshot(site.settings, &site.settings.layout.server_db().join("snapshots")).await?;
        let written = Kine::write_back(&endpoint, &snapshot).await?;
        Ok(written.map(|it| format!("Keys: {} new, {} changed, {} deleted", it.created, it.updated, it.deleted)))
    }
}

const DIVERGED: &str = "k3s has written to this database since it was moved, so Coracle's tables and kine's each have \
                        changes that the other lacks. To go on from k3s's, stop every Coracle server and drop the \
                        tables named coracle_*";

#[derive(Default)]
pub struct Contents {
    pub line: String,
    pub nodes: Vec<KeyValue>,
    pub bootstrap: Vec<KeyValue>,
}

/// Of Coracle's store, with the newest minor that any server has run on it.
pub async fn snapshot(settings: &ServerSettings, dir: &std::path::Path) -> Result<(Snapshot, Option<Minor>)> {
    let label = snapshots::label_in(&settings.layout, "before-undo", settings.node.name.as_ref());
    let entry = Source::of(settings, true)?.save(&Directory::new(dir), &label, false).await;
    let (path, mut minor) = (dir.join(entry.context("cannot read Coracle's datastore")?.file_name), None);
    let snapshot = Snapshot::open(&path, |key| minor = minor.or(coracle_server::upgrade::minor_in(key)))?;
    Ok((snapshot, minor))
}
