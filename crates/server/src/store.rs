//! Runs our own store, over SQLite or a shared database, and tells `status` how it is.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coracle_config::{DatastoreEndpoint, ServerSettings};
use coracle_store::{Endpoint, OpenError, Options, Stats, Store, TlsFiles};
use coracle_supervise::{Backoff, Board, Fact, Supervisor, Tier};
use serde_json::json;
use tokio::net::UnixListener;
use tokio::sync::watch;

const TOPIC: &str = "datastore";
const OPENING: &str = "the datastore to open";

/// `None` for an etcd that is not ours.
pub(crate) fn endpoint(settings: &ServerSettings) -> Result<Option<Endpoint>> {
    let given = &settings.datastore;
    match &given.endpoint {
        DatastoreEndpoint::Etcd(_) => Ok(None),
        DatastoreEndpoint::Sqlite(path) => Ok(Some(Endpoint::sqlite(path))),
        DatastoreEndpoint::Postgres(url) | DatastoreEndpoint::Mysql(url) => {
            let files = TlsFiles {
                ca: given.ca_file.clone(),
                certificate: given.cert_file.clone(),
                key: given.key_file.clone(),
            };
            let endpoint = url.expose().parse::<Endpoint>().and_then(|endpoint| endpoint.with_tls(files));
            endpoint.map(Some).context("--datastore-endpoint")
        }
    }
}

/// Returns when the store serves, if this server has one. From then on `reachable` is false while a shared
/// database takes no writes.
pub(crate) async fn start(settings: &ServerSettings, supervisor: &Supervisor) -> Result<watch::Receiver<bool>> {
    let (kind, (reachable, seen)) = (kind(settings), watch::channel(true));
    show_kind(kind, supervisor.board());
    let Some(endpoint) = endpoint(settings)?.filter(|_| !settings.uses_managed_etcd()) else { return Ok(seen) };
    coracle_host::fs::create_private_dir(&settings.layout.server_db())?;
    let options = Options::default();
    options.metrics.register(&mut supervisor.metrics().lock());
    let (socket, board) = (settings.layout.store_socket(), supervisor.board().clone());
    let keeper = Keeper { kind, endpoint, options, socket, board, reachable };
    let mut opened = Some(keeper.open_patiently().await?);
    let retrier = supervisor.clone();
    supervisor.service(Tier::Storage, |stop| async move {
        while let Some((store, listener)) = opened {
            let outcome = tokio::select! {
                outcome = store.serve_unix(listener, stop.clone()) => outcome,
                never = keeper.report(&store) => match never {},
            };
            if let Err(error) = outcome {
                tracing::warn!("The datastore failed and is opened again: {error}");
            }
            show_kind(kind, &keeper.board);
            store.close().await;
            opened = stop.run_until_cancelled(retrier.retry(OPENING, Backoff::REMOTE, || keeper.open())).await;
        }
    });
    Ok(seen)
}

struct Keeper {
    kind: Kind,
    endpoint: Endpoint,
    options: Options,
    socket: PathBuf,
    board: Board,
    reachable: watch::Sender<bool>,
}

impl Keeper {
    /// Fails only where waiting would not help.
    async fn open_patiently(&self) -> Result<(Store, UnixListener)> {
        let (wait, mut backoff) = (self.board.wait(OPENING), Backoff::REMOTE);
        loop {
            match self.open().await {
                Err(error) if error.downcast_ref().is_some_and(OpenError::may_pass) => {
                    wait.because(format!("{error:#}"))
                }
                outcome => return outcome,
            };
            backoff.sleep().await;
        }
    }

    async fn open(&self) -> Result<(Store, UnixListener)> {
        let listener = UnixListener::from_std(coracle_host::socket::bind_private(&self.socket)?)?;
        Ok((Store::open_with(&self.endpoint, self.options.clone()).await?, listener))
    }

    async fn report(&self, store: &Store) -> std::convert::Infallible {
        let (kind, measured) = (self.kind, store.clone());
        self.board.show(TOPIC, move || fact(kind, &measured.stats()));
        match store.warnings() {
            [] => self.board.clear(TOPIC),
            warnings => self.board.warn(TOPIC, warnings.join("\n")),
        }
        let (mut trouble, mut wait) = (store.trouble(), None);
        loop {
            match trouble.borrow_and_update().clone() {
                Some(cause) => {
                    _ = wait.get_or_insert_with(|| self.board.wait("the datastore to take writes")).because(cause)
                }
                None => wait = None,
            }
            self.reachable.send_replace(wait.is_none() || !self.endpoint.is_shared());
            if trouble.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

/// For programs, and for people.
type Kind = (&'static str, &'static str);

fn kind(settings: &ServerSettings) -> Kind {
    match settings.datastore.endpoint {
        _ if settings.uses_managed_etcd() => ("managed-etcd", "managed etcd"),
        DatastoreEndpoint::Etcd(_) => ("etcd", "external etcd"),
        DatastoreEndpoint::Sqlite(_) => ("sqlite", "SQLite"),
        DatastoreEndpoint::Postgres(_) => ("postgres", "PostgreSQL"),
        DatastoreEndpoint::Mysql(_) => ("mysql", "MySQL"),
    }
}

fn show_kind((kind, name): Kind, board: &Board) {
    board.show(TOPIC, move || Fact { line: name.to_owned(), fields: json!({"kind": kind}) });
}

fn fact((kind, name): Kind, stats: &Stats) -> Fact {
    let Stats { revision, compacted, size_bytes, keys, uncompacted, unswept, .. } = stats;
    Fact {
        line: format!(
            "{name}, {:.1} MiB, {keys} keys, revision {revision}; compaction lags by {uncompacted} revisions and \
             {unswept} rows",
            *size_bytes as f64 / f64::from(1 << 20)
        ),
        fields: json!({
            "kind": kind,
            "sizeBytes": size_bytes,
            "keys": keys,
            "revision": revision,
            "compactedRevision": compacted,
            "uncompactedRevisions": uncompacted,
            "unsweptRows": unswept,
        }),
    }
}
