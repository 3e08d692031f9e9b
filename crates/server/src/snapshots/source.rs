//! A datastore to take a snapshot of, whether or not something serves it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::{Directory, Entry, Label};
use coracle_config::{DatastoreEndpoint, ServerSettings};
use coracle_control_plane::Datastore;
use coracle_store::{Endpoint, OpenError, Store};
use tokio_util::sync::CancellationToken;

pub enum Source {
    Served(Datastore),
    /// Opened for the occasion.
    Database(Endpoint),
}

/// `None` if the server's data is in etcd.
pub fn own_endpoint(settings: &ServerSettings) -> Result<Option<Endpoint>> {
    Ok(crate::store::endpoint(settings)?.filter(|_| !settings.uses_managed_etcd()))
}

impl Source {
    /// Through the running server, if there is one and `may_ask_server`.
    pub fn of(settings: &ServerSettings, may_ask_server: bool) -> Result<Self> {
        let is_running = may_ask_server && coracle_host::socket::connect(&settings.layout.store_socket()).is_ok();
        match own_endpoint(settings)?.filter(|_| !is_running) {
            None => Ok(Self::Served(crate::storage::datastore(settings))),
            Some(endpoint) => {
                if let DatastoreEndpoint::Sqlite(path) = &settings.datastore.endpoint {
                    path.metadata().with_context(|| {
                        format!("there is no datastore at {}; check --data-dir or --endpoint, and that this machine is a server", path.display())
                    })?;
                }
                Ok(Self::Database(endpoint))
            }
        }
    }

    pub fn socket(socket: PathBuf) -> Self {
        Self::Served(Datastore::Embedded { socket })
    }

    pub async fn save(&self, directory: &Directory, label: &Label, harder: bool) -> Result<Entry> {
        let save = async |served: &Datastore| coracle_backup::save(&served.channel(), directory, label, harder).await;
        let endpoint = match self {
            Self::Served(datastore) => return Ok(save(datastore).await?),
            Self::Database(endpoint) => endpoint,
        };
        let store = match Store::open(endpoint).await {
            Err(OpenError::InUse { .. }) => {
                bail!("a store is serving {endpoint}; give its address instead, as in --endpoint unix://PATH")
            }
            opened => opened?,
        };
        let outcome = async {
            // Such a snapshot would only push good ones out.
            ensure!(
                store.stats().revision > 1,
                "nothing was ever written to {endpoint}; check that it is the right one"
            );
            let private = tempfile::tempdir()?;
            let (socket, stop) = (private.path().join("store.sock"), CancellationToken::new());
            let listener = tokio::net::UnixListener::from_std(coracle_host::socket::bind_private(&socket)?)?;
            let saving = async {
                let _stop = stop.clone().drop_guard();
                save(&Datastore::Embedded { socket }).await
            };
            Ok(tokio::join!(saving, store.serve_unix(listener, stop.clone())).0?)
        }
        .await;
        store.close().await;
        outcome
    }
}
