//! Real PostgreSQL and MariaDB servers, and SQLite files.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Port, Process, scratch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Sqlite,
    Postgres,
    Mariadb,
}

impl Engine {
    pub const ALL: [Self; 3] = [Self::Sqlite, Self::Postgres, Self::Mariadb];
    /// Those that several stores can use at once.
    pub const SHARED: [Self; 2] = [Self::Postgres, Self::Mariadb];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
            Self::Mariadb => "mariadb",
        }
    }

    /// A database that nothing has used.
    pub fn endpoint(self) -> String {
        match self {
            Self::Sqlite => format!("sqlite://{}/state.db", scratch().keep().display()),
            _ => self.server().endpoint(&Database::fresh_name()),
        }
    }

    /// The one server of this kind that all tests use.
    pub fn server(self) -> &'static Database {
        static POSTGRES: LazyLock<Database> = LazyLock::new(|| Database::start(Engine::Postgres, &[]));
        static MARIADB: LazyLock<Database> = LazyLock::new(|| Database::start(Engine::Mariadb, &[]));
        match self {
            Self::Sqlite => panic!("SQLite has no server"),
            Self::Postgres => &POSTGRES,
            Self::Mariadb => &MARIADB,
        }
    }
}

/// A database server on loopback.
pub struct Database {
    engine: Engine,
    settings: Vec<String>,
    process: Option<Process>,
    port: Port,
    dir: TempDir,
}

fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/databases").join(name))
}

impl Database {
    /// Each of `settings` is the server's own `SETTING=VALUE`.
    pub fn start(engine: Engine, settings: &[&str]) -> Self {
        let settings = settings.iter().map(ToString::to_string).collect();
        let mut database = Self { engine, settings, process: None, port: Port::reserve(), dir: scratch() };
        database.start_again();
        database
    }

    pub fn fresh_name() -> String {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        format!("test_{}", TAKEN.fetch_add(1, Relaxed))
    }

    /// On the same data and port. Returns when it answers.
    pub fn start_again(&mut self) {
        self.process = None;
        let mut run = script("run");
        run.arg(self.engine.name()).arg(self.dir.path().join("data")).arg(self.port().to_string()).args(&self.settings);
        // After SIGKILL PostgreSQL leaves its shared memory behind.
        let (ending, own) = match self.engine {
            Engine::Postgres => (Signal::QUIT, "postgres"),
            _ => (Signal::KILL, "information_schema"),
        };
        let mut process = Process::spawn_ended_by(&mut run, ending);
        // The client is dear, so the port is tried first.
        let answers = |_: &str| {
            std::net::TcpStream::connect(self.port.address()).is_ok() && self.try_ask(own, "SELECT 1").is_ok()
        };
        process.wait_until(answers).unwrap_or_else(|log| panic!("{} did not start:\n{log}", self.engine.name()));
        self.process = Some(process);
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn endpoint(&self, name: &str) -> String {
        match self.engine {
            Engine::Postgres => format!("postgres://coracle:secret@127.0.0.1:{}/{name}?sslmode=disable", self.port()),
            _ => format!("mysql://coracle:secret@tcp(127.0.0.1:{})/{name}", self.port()),
        }
    }

    /// The bare rows that `sql` gives in the database `name`.
    #[track_caller]
    pub fn ask(&self, name: &str, sql: &str) -> String {
        self.try_ask(name, sql).unwrap()
    }

    pub fn try_ask(&self, name: &str, sql: &str) -> Result<String, String> {
        let output = script("ask").args([self.engine.name(), &self.port().to_string(), name, sql]).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("a running server")
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.take().expect("a running server").kill();
    }
}
