//! Starts each store, and the database under it.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::client::Client;
use crate::process::{Process, Scratch};
use crate::settings::Settings;

const CONNECTIONS_PER_SERVER: usize = 4;
const NAME: &str = "bench";
/// kine's default options, without the shared cache.
const KINE_SQLITE: &str = "_journal=WAL&_busy_timeout=30000&_txlock=immediate&_stmt_cache_size=20";

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Coracle,
    Etcd,
    Kine,
}

impl Peer {
    pub const ALL: [Self; 3] = [Self::Coracle, Self::Etcd, Self::Kine];

    pub fn name(self) -> &'static str {
        match self {
            Self::Coracle => "coracle",
            Self::Etcd => "etcd",
            Self::Kine => "kine",
        }
    }
}

/// Stopped when dropped, in the order of the fields.
pub struct Running {
    /// Connections to each server in turn.
    pub clients: Vec<Client>,
    pub servers: Vec<Process>,
    pub database: Option<DatabaseServer>,
    pub peer: Peer,
    pub dir: PathBuf,
    /// From launch to the first answer.
    pub start_up: Duration,
}

impl Running {
    /// On the file in `dir`, syncing every commit.
    pub async fn on_file(settings: &Settings, peer: Peer, dir: &Scratch) -> Result<Self> {
        Self::start(settings, peer, dir, &file_endpoint(peer, dir, "FULL"), 1).await
    }

    /// Only for loading: kine does not sync, since it would take minutes.
    pub async fn for_loading(settings: &Settings, peer: Peer, dir: &Scratch) -> Result<Self> {
        Self::start(settings, peer, dir, &file_endpoint(peer, dir, "OFF"), 1).await
    }

    /// On a new server of `database`.
    pub async fn on_database(
        settings: &Settings,
        peer: Peer,
        dir: &Scratch,
        database: &Database,
        servers: usize,
    ) -> Result<Self> {
        let (server, endpoint) = database.start_copy(dir).await?;
        let mut running = Self::start(settings, peer, dir, &endpoint, servers).await?;
        running.database = Some(server);
        Ok(running)
    }

    async fn start(settings: &Settings, peer: Peer, dir: &Scratch, endpoint: &str, count: usize) -> Result<Self> {
        let (dir, began) = (dir.path().to_owned(), Instant::now());
        let (mut servers, mut sockets) = (Vec::new(), Vec::new());
        for number in 0..count {
            // etcd takes only a socket whose name looks like a host and port, in its working directory.
            let name = format!("store:{number}");
            let socket = dir.join(&name);
            let mut command = command(settings.program(peer)?, peer, endpoint, &name, &socket);
            let mut server = Process::spawn(command.current_dir(&dir), dir.join(format!("{number}.log")))?;
            let answers = async || Client::connect(&socket).await?.revision().await;
            server.wait_for(Duration::from_millis(5), answers).await.context(peer.name())?;
            if peer != Peer::Coracle {
                // They wait for their clients to leave. Nothing acknowledged is lost while the machine stays up.
                server.stop_with = Signal::KILL;
            }
            servers.push(server);
            sockets.push(socket);
        }
        let (start_up, mut clients) = (began.elapsed(), Vec::new());
        for socket in sockets.iter().cycle().take(count * CONNECTIONS_PER_SERVER) {
            clients.push(Client::connect(socket).await?);
        }
        Ok(Self { clients, servers, database: None, peer, dir, start_up })
    }

    pub fn server_ids(&self) -> Vec<u32> {
        self.servers.iter().map(Process::id).collect()
    }

    /// Closes the connections first, so that a server has nobody to wait for.
    pub async fn stop(mut self) {
        self.clients.clear();
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn sqlite_file(dir: &Scratch) -> PathBuf {
    dir.path().join("state.db")
}

fn file_endpoint(peer: Peer, dir: &Scratch, kine_sync: &str) -> String {
    let file = sqlite_file(dir);
    match peer {
        Peer::Coracle => format!("sqlite://{}", file.display()),
        Peer::Etcd => "data".to_owned(),
        Peer::Kine => format!("sqlite://{}?{KINE_SQLITE}&_synchronous={kine_sync}", file.display()),
    }
}

fn command(program: PathBuf, peer: Peer, endpoint: &str, name: &str, socket: &Path) -> Command {
    let (listen, relative) = (format!("unix://{}", socket.display()), format!("unix://{name}"));
    let mut command = Command::new(program);
    match peer {
        Peer::Coracle => command.args(["store", "serve", "--endpoint", endpoint, "--listen", &listen]),
        Peer::Kine => command
            .args(["--endpoint", endpoint, "--listen-address", &listen, "--metrics-bind-address=0"])
            // With its default of 20, the database spends most of its time opening connections for 64 clients.
            .arg("--datastore-max-idle-connections=80"),
        Peer::Etcd => command
            .args(["--data-dir", endpoint, "--quota-backend-bytes=8589934592"])
            .args(["--listen-client-urls", &relative, "--advertise-client-urls", &relative])
            .args(["--listen-peer-urls=unix://peer:0", "--initial-advertise-peer-urls=unix://peer:0"])
            .arg("--initial-cluster=default=unix://peer:0"),
    };
    command
}

#[derive(Clone, Copy)]
pub enum Engine {
    Postgres,
    Mariadb,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Mariadb => "mariadb",
        }
    }

    /// The makers' own sizes in place of the tests' small ones, and room for a connection for each of kine's clients.
    fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Postgres => &["shared_buffers=128MB", "max_wal_size=1GB", "min_wal_size=80MB", "max_connections=300"],
            Self::Mariadb => &[
                "innodb_buffer_pool_size=128M",
                "innodb_log_file_size=96M",
                "innodb_log_buffer_size=16M",
                "max_connections=300",
            ],
        }
    }
}

/// A database server's empty files, which every run copies.
pub struct Database {
    engine: Engine,
    empty: Scratch,
}

impl Database {
    pub async fn prepare(settings: &Settings, engine: Engine) -> Result<Self> {
        let database = Self { engine, empty: settings.scratch("empty")? };
        database.start(&database.empty).await?;
        Ok(database)
    }

    async fn start_copy(&self, dir: &Scratch) -> Result<(DatabaseServer, String)> {
        succeed(Command::new("cp").arg("-a").arg(self.empty.path().join("database")).arg(dir.path()))?;
        let mut server = self.start(dir).await?;
        let address = format!("127.0.0.1:{}", server.port);
        // These signals skip the last checkpoint, of data that is about to be removed.
        let (signal, endpoint) = match self.engine {
            Engine::Postgres => (Signal::QUIT, format!("postgres://coracle:secret@{address}/{NAME}?sslmode=disable")),
            Engine::Mariadb => (Signal::KILL, format!("mysql://coracle:secret@tcp({address})/{NAME}")),
        };
        server.process.stop_with = signal;
        Ok((server, endpoint))
    }

    async fn start(&self, dir: &Scratch) -> Result<DatabaseServer> {
        let (engine, port) = (self.engine, TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
        let mut command = Command::new("tests/databases/run");
        command.arg(engine.name()).arg(dir.path().join("database")).arg(port.to_string()).args(engine.settings());
        let mut process = Process::spawn(command.env_remove("LISTEN"), dir.path().join("database.log"))?;
        let answers = async || ask(engine, port, "", "SELECT 1");
        process.wait_for(Duration::from_millis(100), answers).await.context(engine.name())?;
        Ok(DatabaseServer { process, engine, port })
    }
}

pub struct DatabaseServer {
    pub process: Process,
    engine: Engine,
    port: u16,
}

impl DatabaseServer {
    /// PostgreSQL keeps the plans that it made for empty tables until it analyses them, which it would within a minute.
    pub fn refresh_plans(&self) -> Result<()> {
        match self.engine {
            Engine::Postgres => ask(self.engine, self.port, NAME, "ANALYZE"),
            Engine::Mariadb => Ok(()),
        }
    }
}

fn ask(engine: Engine, port: u16, name: &str, sql: &str) -> Result<()> {
    succeed(Command::new("tests/databases/ask").args([engine.name(), &port.to_string(), name, sql]))
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
