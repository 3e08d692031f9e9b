use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{Address, Commit, Connection, Error, Head, LeaseRow, Row, Since};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/databases");
pub const FIRST: Head = Head { identity: 7, commits: 0, revision: 1, compacted: -1, sum: 0 };
pub const EVERYTHING: Since = Since { id: 0, commits: -1, limit: i64::MAX };

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    Mysql,
}

pub struct Server {
    kind: &'static str,
    pub port: u16,
    pub dir: PathBuf,
    /// Stops the server and removes its files when its input closes, which is when the tests end.
    _keeper: Child,
    settings: RwLock<()>,
}

impl Server {
    fn start(engine: Engine) -> Self {
        let dir = tempfile::tempdir().unwrap().keep();
        write_certificates(&dir);
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (kind, settings) = match engine {
            Engine::Postgres => {
                let rules = "local all all md5\nhostssl all certified all cert\nhostnossl all certified all reject\n\
                             hostnossl all encrypted all reject\nhost all all all md5\n";
                fs::write(dir.join("hba"), rules).unwrap();
                let settings = "ssl=on ssl_ca_file=@/ca.pem ssl_cert_file=@/server.pem ssl_key_file=@/server.key \
                                hba_file=@/hba unix_socket_directories=@ fsync=off synchronous_commit=off";
                ("postgres", settings)
            }
            Engine::Mysql => (
                if std::env::var_os("MYSQL_HOME").is_some() { "mysql" } else { "mariadb" },
                "ssl-ca=@/ca.pem ssl-cert=@/server.pem ssl-key=@/server.key max-allowed-packet=4M \
                 sql-mode=NO_BACKSLASH_ESCAPES,ANSI_QUOTES transaction-isolation=SERIALIZABLE",
            ),
        };
        let log = fs::File::create(dir.join("log")).unwrap();
        let keeper = Command::new("bash")
            .args(["-c", r#""$@" & read -r; kill $!; wait; rm -rf "$3""#, "keeper", &format!("{SCRIPTS}/run"), kind])
            .arg(&dir)
            .arg(port.to_string())
            .args(settings.split(' ').map(|setting| setting.replace('@', dir.to_str().unwrap())))
            .stdin(Stdio::piped())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let server = Self { kind, port, dir, _keeper: keeper, settings: RwLock::new(()) };
        let deadline = Instant::now() + Duration::from_secs(120);
        while server.try_ask("", "SELECT 1").is_err() {
            assert!(Instant::now() < deadline, "{}", fs::read_to_string(server.dir.join("log")).unwrap());
            std::thread::sleep(Duration::from_millis(200));
        }
        server
    }

    fn try_ask(&self, name: &str, sql: &str) -> Result<String, String> {
        let arguments = [self.kind, &self.port.to_string(), name, sql];
        let output = Command::new(format!("{SCRIPTS}/ask")).args(arguments).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub fn ask(&self, name: &str, sql: &str) -> String {
        self.try_ask(name, sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }
}

fn write_certificates(dir: &Path) {
    let named = |name: &str, hosts: &[&str]| {
        let mut params = CertificateParams::new(hosts.iter().map(|host| host.to_string()).collect::<Vec<_>>()).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let authority = |name: &str| {
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(dir.join(format!("{name}.pem")), issuer.pem()).unwrap();
        issuer
    };
    let ca = authority("ca");
    authority("other-ca");
    for (name, hosts) in [("server", &["127.0.0.1"][..]), ("certified", &[])] {
        let (key, key_file) = (KeyPair::generate().unwrap(), dir.join(format!("{name}.key")));
        fs::write(dir.join(format!("{name}.pem")), named(name, hosts).signed_by(&key, &ca).unwrap().pem()).unwrap();
        fs::write(&key_file, key.serialize_pem()).unwrap();
        fs::set_permissions(key_file, fs::Permissions::from_mode(0o600)).unwrap();
    }
}

/// A name of its own on the shared server.
pub struct Database {
    pub engine: Engine,
    pub server: &'static Server,
    pub name: String,
    sharing: Option<RwLockReadGuard<'static, ()>>,
}

impl Database {
    pub async fn new(engine: Engine) -> Self {
        static SERVERS: [OnceLock<Server>; 2] = [const { OnceLock::new() }; 2];
        static NAMES: AtomicUsize = AtomicUsize::new(0);
        let server = SERVERS[engine as usize].get_or_init(|| Server::start(engine));
        let name = format!("test{}", NAMES.fetch_add(1, Ordering::Relaxed));
        Self { engine, server, name, sharing: Some(server.settings.read().await) }
    }

    /// For changing the whole server's settings.
    pub async fn alone(&mut self) -> RwLockWriteGuard<'static, ()> {
        self.sharing = None;
        self.server.settings.write().await
    }

    pub fn pick<T>(&self, postgres: T, mysql: T) -> T {
        if self.engine == Engine::Postgres { postgres } else { mysql }
    }

    /// A loaded machine may need longer to log in than a user would wait.
    pub fn endpoint(&self, account: &str, host: &str, options: &str) -> Address {
        let name = percent_encoding::utf8_percent_encode(&self.name, percent_encoding::NON_ALPHANUMERIC);
        let postgres = format!("postgres://{account}@{host}/{name}?connect_timeout=60&{options}");
        self.pick(postgres, format!("mysql://{account}@tcp({host})/{name}?timeout=60s&{options}")).parse().unwrap()
    }

    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.server.port)
    }

    pub fn plain(&self, account: &str, host: &str) -> Address {
        self.endpoint(account, host, self.pick("sslmode=disable", ""))
    }

    pub async fn connect(&self) -> Box<dyn Connection> {
        self.plain("coracle:secret", &self.host()).connect().await.unwrap()
    }

    pub async fn open(&self) -> Box<dyn Connection> {
        let mut connection = self.connect().await;
        connection.create(FIRST).await.unwrap();
        connection
    }

    /// As the account that owns the tables.
    pub fn ask(&self, sql: &str) -> String {
        self.server.ask(&self.name, &format!("{}{sql}", self.pick("SET ROLE coracle; ", "")))
    }
}

pub fn row(id: i64, value: impl Into<bytes::Bytes>) -> Row {
    Row { id, key: format!("/key/{id}").into(), created: id + 1, version: 2, lease: 3, mark: -id, value: value.into() }
}

pub fn bare(rows: &[Row]) -> Vec<Row> {
    rows.iter().map(|row| Row { value: bytes::Bytes::new(), ..row.clone() }).collect()
}

pub fn next<'a>(head: Head, rows: &'a [Row], leases: &'a [LeaseRow]) -> Commit<'a> {
    let after = head.commits;
    let head = Head { commits: after + 1, revision: head.revision + 1, sum: i64::MIN + after, ..head };
    Commit { after, head, rows, leases, forget_revoked: false }
}

pub async fn write(connection: &mut dyn Connection, rows: &[Row], leases: &[LeaseRow]) -> Head {
    let commit = next(connection.lock(Since { limit: 0, ..EVERYTHING }).await.unwrap().head, rows, leases);
    let head = commit.head;
    connection.commit(commit).await.unwrap();
    head
}

pub async fn load(connection: &mut dyn Connection) -> (Head, Vec<Row>, Vec<LeaseRow>) {
    let mut rows = Vec::new();
    let (head, leases) = connection.load(&mut |row| rows.push(row)).await.unwrap();
    (head, rows, leases)
}

#[track_caller]
pub fn refused<T>(outcome: Result<T, Error>, naming: &str) {
    let error = outcome.err();
    let needs_a_person = matches!(error, Some(Error::Refused(_) | Error::Damaged(_)));
    assert!(
        needs_a_person && error.as_ref().is_some_and(|error| error.to_string().contains(naming)),
        "{error:?} should name {naming}"
    );
}

#[track_caller]
pub fn unavailable<T>(outcome: Result<T, Error>, naming: &str) {
    let error = outcome.err();
    assert!(matches!(&error, Some(Error::Unavailable(why)) if why.contains(naming)), "{error:?} should name {naming}");
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds().await {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
