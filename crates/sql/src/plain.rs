//! A session for one-time work on whole tables, such as taking over from kine.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::mysql::Mysql;
use crate::postgres::Postgres;
use crate::{Connection, Error, tables};

/// A database takes a moment to notice that a stopped server has gone.
const LINGERING: Duration = Duration::from_secs(3);

/// A row of some numbers, and perhaps one column of bytes or text after them. A null there is empty.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub numbers: Vec<i64>,
    pub bytes: Bytes,
}

pub struct Plain(pub(crate) Session);

pub(crate) enum Session {
    Postgres(Postgres),
    Mysql(Mysql),
}

impl Plain {
    pub fn is_postgres(&self) -> bool {
        matches!(self.0, Session::Postgres(_))
    }

    /// Each answer has exactly that many `numbers`.
    pub async fn ask(&mut self, sql: &str, numbers: usize) -> Result<Vec<Answer>, Error> {
        match &mut self.0 {
            Session::Postgres(postgres) => postgres.ask_plainly(sql, numbers).await,
            Session::Mysql(mysql) => mysql.ask_plainly(sql, numbers).await,
        }
    }

    /// One statement.
    pub async fn run(&mut self, sql: &str) -> Result<(), Error> {
        self.ask(sql, 0).await.map(drop)
    }

    /// Where the sessions in this database come from that are not Coracle's.
    pub async fn strangers(&mut self) -> Result<Vec<String>, Error> {
        let sql = if self.is_postgres() {
            "SELECT DISTINCT coalesce(host(client_addr), 'user ' || usename) FROM pg_stat_activity
             WHERE datname = current_database() AND usename IS NOT NULL AND application_name !~ '^coracle'"
        } else {
            "SELECT DISTINCT SUBSTRING_INDEX(host, ':', 1) FROM information_schema.processlist
             WHERE CAST(db AS BINARY) = CAST(DATABASE() AS BINARY)
               AND id <> CONNECTION_ID() AND IS_USED_LOCK(CONCAT('coracle-connection-', id)) IS NULL"
        };
        Ok(self.ask(sql, 0).await?.iter().map(|answer| String::from_utf8_lossy(&answer.bytes).into_owned()).collect())
    }

    /// Fails while Coracle has another session here.
    pub async fn await_no_store(&mut self) -> Result<(), Error> {
        let deadline = Instant::now() + LINGERING;
        loop {
            let others = match &mut self.0 {
                Session::Postgres(postgres) => postgres.others().await?,
                Session::Mysql(mysql) => mysql.others().await?,
            };
            match others.first() {
                None => return Ok(()),
                Some(other) if Instant::now() >= deadline => {
                    return Err(Error::Refused(format!(
                        "Coracle uses the database from {other}; stop every server first"
                    )));
                }
                Some(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// `None` if the store has no tables here, or has never filled them.
    pub async fn store_revision(&mut self) -> Result<Option<i64>, Error> {
        let exists = if self.is_postgres() {
            "SELECT count(to_regclass('coracle_head'))"
        } else {
            "SELECT count(*) FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = 'coracle_head'"
        };
        if self.ask(exists, 1).await?.iter().all(|answer| answer.numbers == [0]) {
            return Ok(None);
        }
        Ok(self.ask("SELECT revision FROM coracle_head", 1).await?.pop().and_then(|mut head| head.numbers.pop()))
    }

    /// The last value that the store's log has for a key. It reads the whole log.
    pub async fn stored(&mut self, key: &[u8]) -> Result<Option<Bytes>, Error> {
        let digits: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        let key = if self.is_postgres() { format!("decode('{digits}', 'hex')") } else { format!("x'{digits}'") };
        let sql = format!("SELECT value FROM coracle_log WHERE name = {key} ORDER BY id DESC LIMIT 1");
        Ok(self.ask(&sql, 0).await?.pop().map(|answer| answer.bytes))
    }

    pub async fn drop_store(&mut self) -> Result<(), Error> {
        self.run(&format!("DROP TABLE IF EXISTS {}", tables::OURS.join(", "))).await
    }
}
