//! Opens a session with a primary, and sets it up.

use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, OptsBuilder, SslOpts};

use super::errors::{self, DATABASE_DENIED, NO_SUCH_DATABASE, UNKNOWN_VARIABLE};
use super::session::Session;
use super::{Mysql, statements};
use crate::address::{MysqlOptions, TlsMode};
use crate::dial::{self, Target};
use crate::patience::{ANSWER, LOCK, SLOW, within};
use crate::tls::Tls;
use crate::{Address, Error};

pub async fn connect(address: &Address, options: &MysqlOptions, creates: bool) -> Result<Mysql, Error> {
    let login = &Login { address, options, tls: Tls::read(address).await?.map(tls_options) };
    dial::first_that_works(address, |target| async move {
        let session = match login.open(&target, Some(&address.database)).await? {
            Some(session) => session,
            None if creates => login.create_database(&target).await?,
            None => return Err(address.no_such_database()),
        };
        set_up(session, options).await
    })
    .await
}

fn tls_options(tls: Tls) -> SslOpts {
    // The driver takes the process's provider, and panics without one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let identity = tls.identity.map(|own| ClientIdentity::new(own.certificate_pem.into(), own.key_pem.into()));
    let options = SslOpts::default().with_client_identity(identity);
    match tls.trusted {
        None => options.with_danger_accept_invalid_certs(true),
        Some(trusted) => options
            .with_disable_built_in_roots(true)
            .with_root_certs(trusted.iter().map(|certificate| certificate.to_vec().into()).collect()),
    }
}

struct Login<'a> {
    address: &'a Address,
    options: &'a MysqlOptions,
    tls: Option<SslOpts>,
}

impl Login<'_> {
    /// `None` if there is no such database.
    async fn open(&self, target: &Target, database: Option<&str>) -> Result<Option<Session>, Error> {
        let common = OptsBuilder::default()
            .user(self.address.user.as_deref())
            .pass(self.address.password.as_deref())
            .db_name(database)
            .prefer_socket(false)
            .enable_cleartext_plugin(self.options.cleartext_passwords)
            // Given these, the driver does not ask the server for them.
            .max_allowed_packet(Some(1 << 30))
            .wait_timeout(Some(statements::IDLE_SECONDS));
        let (plain, tls) = match target {
            Target::Unix(path) => (common.socket(Some(path.to_string_lossy())), None),
            Target::Tcp { name, at } => {
                let tcp = common.ip_or_hostname(name).tcp_port(at.port()).resolved_ips(Some([at.ip()]));
                // Keeps an idle connection alive in firewalls.
                (tcp.tcp_keepalive(Some(SLOW)), self.tls.clone())
            }
        };
        within(self.address.connect_timeout, async {
            let mut outcome = Conn::new(plain.clone().ssl_opts(tls)).await;
            if self.address.tls_mode() == TlsMode::Prefer
                && matches!(outcome, Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)))
            {
                outcome = Conn::new(plain).await;
            }
            match outcome {
                Err(error) if errors::code(&error) == Some(NO_SUCH_DATABASE) => Ok(None),
                outcome => outcome.map(|connection| Some(Session::new(connection))),
            }
        })
        .await
    }

    async fn create_database(&self, target: &Target) -> Result<Session, Error> {
        let name = &self.address.database;
        let gone = || Error::Unavailable(format!("the database {name} was dropped"));
        let mut session = self.open(target, None).await?.ok_or_else(gone)?;
        // An administrator's account could write to a replica.
        if session.one("SET NAMES utf8mb4; SELECT @@read_only").await?.is_on(0) {
            return Err(dial::read_only());
        }
        let create =
            session.driver()?.query_drop(format!("CREATE DATABASE IF NOT EXISTS `{}`", name.replace('`', "``")));
        within(SLOW, async {
            create.await.map_err(|error| match errors::code(&error) {
                Some(DATABASE_DENIED) => Error::Refused(format!(
                    "the database {name} does not exist and cannot be created (permission denied); create it, and \
                     grant it to the endpoint's user"
                )),
                _ => error.into(),
            })
        })
        .await?;
        self.open(target, Some(name)).await?.ok_or_else(gone)
    }
}

async fn set_up(mut session: Session, options: &MysqlOptions) -> Result<Mysql, Error> {
    // The lock named after the connection is how `others` tells Coracle's connections from the rest.
    let settings = format!(
        "SET NAMES binary;
         SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, completion_type = 0,
             sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615,
             innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}
             /*!80003 , information_schema_stats_expiry = 0 */;
         SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ;
         {relax};
         SELECT @@read_only, @@innodb_read_only, @@max_allowed_packet, DATABASE(),
                GET_LOCK(CONCAT('coracle-connection-', CONNECTION_ID()), 0)",
        wait = LOCK.as_secs(),
        relax = statements::relax(),
    );
    let mut facts = session.one(settings).await?;
    if facts.is_on(0) || facts.is_on(1) {
        return Err(dial::read_only());
    }
    // In a Galera cluster, a read then waits for what other members have committed.
    let causal = session.driver()?.query_drop("SET wsrep_sync_wait = 1");
    within(ANSWER, async {
        causal.await.or_else(|error| if errors::code(&error) == Some(UNKNOWN_VARIABLE) { Ok(()) } else { Err(error) })
    })
    .await?;

    let allowed = usize::try_from(facts.number(2)?).unwrap_or(usize::MAX);
    // Locks are named for the whole server, in at most 64 characters.
    let digest = coracle_pki::sha256_hex(&facts.take_bytes(3)?);
    Ok(Mysql {
        session,
        largest_packet: options.largest_packet.map_or(allowed, |asked| asked.min(allowed)),
        lock: format!("coracle-{}", &digest[..32]),
        locked: false,
    })
}
