//! Opens a session with a primary, and sets it up.

use std::future::poll_fn;
use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Postgres;
use crate::address::{PostgresOptions, TlsMode};
use crate::dial::{self, Target};
use crate::patience::{ANSWER, LOCK, SILENT_HOLDER, SLOW, within};
use crate::tls::Tls;
use crate::{Address, Error, Wake};

/// Both ends give up on a peer that acknowledges nothing for so long.
const UNACKNOWLEDGED: Duration = Duration::from_secs(6);
const PROBE_AFTER: Duration = Duration::from_secs(3);

pub struct Listener {
    pub own_process: i32,
    pub wake: Wake,
}

pub struct Session {
    pub client: Client,
    pub listener: Arc<OnceLock<Listener>>,
    socket: Socket,
    task: AbortHandle,
}

impl Drop for Session {
    fn drop(&mut self) {
        // The task may not run again soon, and the lock must not wait for it.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.task.abort();
    }
}

enum Failure {
    NoSuchDatabase,
    Other(Error),
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.code() {
            Some(&SqlState::INVALID_CATALOG_NAME) => Self::NoSuchDatabase,
            _ => Self::Other(error.into()),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Other(dial::broken(&error))
    }
}

pub async fn connect(address: &Address, options: &PostgresOptions, creates: bool) -> Result<Postgres, Error> {
    let tls = Tls::read(address).await?.map(|tls| tls.client_config()).transpose()?.map(MakeRustlsConnect::new);
    let login = &Login { address, options, tls };
    dial::first_that_works(address, |target| async move {
        let session = match login.open(&target, &address.database).await? {
            Some(session) => session,
            None if creates => login.create_database(&target).await?,
            None => return Err(address.no_such_database()),
        };
        set_up(&session.client, options).await?;
        Ok(Postgres::new(session))
    })
    .await
}

struct Login<'a> {
    address: &'a Address,
    options: &'a PostgresOptions,
    tls: Option<MakeRustlsConnect>,
}

impl Login<'_> {
    /// `None` if there is no such database.
    async fn open(&self, target: &Target, database: &str) -> Result<Option<Session>, Error> {
        let (first, second) = match (target, self.address.tls_mode()) {
            (Target::Unix(_), _) | (_, TlsMode::Disable) => (SslMode::Disable, None),
            (_, TlsMode::Allow) => (SslMode::Disable, Some(SslMode::Require)),
            (_, TlsMode::Prefer) => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        };
        let attempt = |mode| {
            within(self.address.connect_timeout, async move {
                match self.log_in(target, self.config(database, mode)).await {
                    Ok(session) => Ok(Some(session)),
                    Err(Failure::NoSuchDatabase) => Ok(None),
                    Err(Failure::Other(error)) => Err(error),
                }
            })
        };
        match (attempt(first).await, second) {
            (Err(refusal @ Error::Refused(_)), Some(mode)) => attempt(mode).await.map_err(|_| refusal),
            (outcome, _) => outcome,
        }
    }

    fn config(&self, database: &str, mode: SslMode) -> Config {
        let mut config = Config::new();
        config.dbname(database).ssl_mode(mode).application_name(match &self.options.application_name {
            Some(name) => format!("coracle {name}"),
            None => "coracle".into(),
        });
        if let Some(user) = &self.address.user {
            config.user(user);
        }
        if let Some(password) = self.address.password.clone().or_else(|| std::env::var("PGPASSWORD").ok()) {
            config.password(password);
        }
        if let Some(options) = &self.options.options {
            config.options(options);
        }
        if let Some(binding) = self.options.channel_binding {
            config.channel_binding(binding);
        }
        config
    }

    async fn log_in(&self, target: &Target, config: Config) -> Result<Session, Failure> {
        let (name, at) = match target {
            Target::Unix(path) => return start(UnixStream::connect(path).await?, NoTls, config).await,
            Target::Tcp { name, at } => (name, at),
        };
        let stream = TcpStream::connect(at).await?;
        stream.set_nodelay(true)?;
        let probes = TcpKeepalive::new().with_time(PROBE_AFTER).with_interval(Duration::from_secs(1));
        SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        SockRef::from(&stream).set_tcp_user_timeout(Some(UNACKNOWLEDGED))?;
        match self.tls.clone() {
            Some(mut tls) => {
                let Ok(tls) = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls, name);
                start(stream, tls, config).await
            }
            None => start(stream, NoTls, config).await,
        }
    }

    async fn create_database(&self, target: &Target) -> Result<Session, Error> {
        let name = &self.address.database;
        let cannot = |why: &str| {
            Error::Refused(format!(
                "the database {name} does not exist and cannot be created ({why}); create it, owned by the endpoint's \
                 user"
            ))
        };
        let session = match self.open(target, "postgres").await {
            Ok(Some(session)) => session,
            Ok(None) => return Err(cannot("there is no database postgres to do it from")),
            Err(Error::Refused(why)) => return Err(cannot(&why)),
            Err(error) => return Err(error),
        };
        let statement = format!("CREATE DATABASE \"{}\"", name.replace('"', "\"\""));
        within(SLOW, async {
            let Err(error) = session.client.batch_execute(&statement).await else { return Ok(()) };
            match error.code() {
                // Another server was quicker.
                Some(&SqlState::DUPLICATE_DATABASE | &SqlState::UNIQUE_VIOLATION) => Ok(()),
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Err(cannot("permission denied")),
                _ => Err(error.into()),
            }
        })
        .await?;
        self.open(target, name).await?.ok_or_else(|| Error::Unavailable(format!("the database {name} was dropped")))
    }
}

async fn start<S, T>(stream: S, tls: T, config: Config) -> Result<Session, Failure>
where
    S: AsyncRead + AsyncWrite + std::os::fd::AsFd + Unpin + Send + 'static,
    T: TlsConnect<S>,
    T::Stream: Send + 'static,
{
    let socket = SockRef::from(&stream).try_clone()?;
    let (client, mut connection) = config.connect_raw(stream, tls).await?;
    let listener = Arc::new(OnceLock::<Listener>::new());
    let told = listener.clone();
    let task = tokio::spawn(async move {
        while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
            if let (AsyncMessage::Notification(note), Some(listener)) = (message, told.get())
                && note.process_id() != listener.own_process
            {
                (listener.wake)();
            }
        }
        drop(connection);
        if let Some(listener) = told.get() {
            (listener.wake)();
        }
    });
    Ok(Session { client, listener, socket, task: task.abort_handle() })
}

async fn set_up(client: &Client, options: &PostgresOptions) -> Result<(), Error> {
    // Plans are made once, perhaps while the tables are empty, so the planner is left no way but the indexes.
    let settings = format!(
        "SET default_transaction_isolation = 'read committed';
         SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
         SET jit = off; SET max_parallel_workers_per_gather = 0;
         SET statement_timeout = 0; SET lock_timeout = {}; SET idle_in_transaction_session_timeout = {};
         SET tcp_keepalives_idle = {}; SET tcp_keepalives_interval = 1; SET tcp_user_timeout = {};
         SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
         SELECT set_config('idle_session_timeout', '0', false)
           WHERE current_setting('idle_session_timeout', true) <> '0'",
        LOCK.as_millis(),
        SILENT_HOLDER.as_millis(),
        PROBE_AFTER.as_secs(),
        UNACKNOWLEDGED.as_millis(),
    );
    let read_only = client.query_typed_one("SELECT current_setting('transaction_read_only') = 'on'", &[]);
    let ((), read_only) = within(ANSWER, futures::future::try_join(client.batch_execute(&settings), read_only)).await?;
    if read_only.try_get(0)? {
        return Err(dial::read_only());
    }
    if let Some(path) = &options.search_path {
        within(ANSWER, client.query_typed("SELECT set_config('search_path', $1, false)", &[(path, Type::TEXT)]))
            .await?;
    }
    Ok(())
}
