//! The log in PostgreSQL.
//!
//! The write lock is an advisory lock that lasts as long as a transaction. Each statement sees what was committed
//! before it began, so the one sent right behind the lock's is fresh. PostgreSQL shows only durable commits.

mod connect;
mod errors;
mod statements;

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::try_join;
use futures::stream::BoxStream;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

pub use self::connect::connect;
use self::connect::{Listener, Session};
use self::statements::{Parameter, RowColumns, lease_columns};
use crate::patience::{ANSWER, LOCK, SLOW, WHOLE_TABLE, for_bytes, within};
use crate::rows::{self, Gathered, ROW_WEIGHT, Record};
use crate::tables::{self, Found};
use crate::{Answer, Commit, Connection, Error, FORMAT, Head, LeaseRow, News, Outcome, Row, Since, Wake};

/// The database's own refusal, which says more, comes first.
const LOCK_ANSWER: Duration = LOCK.saturating_add(Duration::from_secs(1));
const IDS_AT_ONCE: usize = 4096;

pub struct Postgres {
    session: Session,
    /// Made at first use: the tables may not exist before.
    prepared: Vec<(&'static str, Statement)>,
    locked: bool,
}

impl Postgres {
    fn new(session: Session) -> Self {
        Self { session, prepared: Vec::new(), locked: false }
    }

    fn client(&self) -> &Client {
        &self.session.client
    }

    async fn prepare(&mut self, sql: &'static str) -> Result<Statement, Error> {
        if let Some((_, statement)) = self.prepared.iter().find(|(known, _)| *known == sql) {
            return Ok(statement.clone());
        }
        let statement = within(ANSWER, self.client().prepare(sql)).await?;
        self.prepared.push((sql, statement.clone()));
        Ok(statement)
    }

    async fn run(&self, limit: Duration, sql: &str) -> Result<(), Error> {
        within(limit, self.client().batch_execute(sql)).await
    }

    async fn execute(&mut self, limit: Duration, sql: &'static str, with: &[Parameter<'_>]) -> Result<(), Error> {
        let statement = self.prepare(sql).await?;
        within(limit, self.client().execute(&statement, with)).await.map(drop)
    }

    /// `silence` limits the wait for each row, not for all of them.
    async fn each(
        &self,
        silence: Duration,
        statement: &Statement,
        with: &[Parameter<'_>],
        mut visit: impl FnMut(tokio_postgres::Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut answer = pin!(within(silence, self.client().query_raw(statement, with.iter().copied())).await?);
        while let Some(row) = within(silence, answer.try_next()).await? {
            visit(row)?;
        }
        Ok(())
    }

    async fn gather(&self, silence: Duration, statement: &Statement, with: &[Parameter<'_>]) -> Result<News, Error> {
        let mut gathered = Gathered::default();
        self.each(silence, statement, with, |row| record(&row).map(|record| gathered.add(record))).await?;
        gathered.finish()
    }

    /// Also takes the session out of `others`, since it serves nobody.
    pub(crate) async fn suit_whole_tables(&self) -> Result<(), Error> {
        self.run(ANSWER, "SET application_name = 'coracle-migrate'; RESET enable_seqscan; RESET enable_bitmapscan; SET idle_in_transaction_session_timeout = 0").await
    }

    pub(crate) async fn ask_plainly(&self, sql: &str, numbers: usize) -> Result<Vec<Answer>, Error> {
        let answer = |row: &tokio_postgres::Row| {
            let number = |column: usize| row.try_get(column).or_else(|_| row.try_get::<_, i32>(column).map(i64::from));
            let text = || row.try_get::<_, Option<&str>>(numbers).map(|text| text.map(str::as_bytes));
            let bytes = if row.len() > numbers { row.try_get(numbers).or_else(|_| text())? } else { None };
            let numbers = (0..numbers).map(number).collect::<Result<_, _>>()?;
            Ok(Answer { numbers, bytes: Bytes::copy_from_slice(bytes.unwrap_or_default()) })
        };
        within(WHOLE_TABLE, self.client().query_typed(sql, &[])).await?.iter().map(answer).collect()
    }

    async fn survey(&self) -> Result<Found, Error> {
        let mut found = Found::default();
        for table in tables::OURS.into_iter().chain([tables::KINE]) {
            let with: [(Parameter, _); 1] = [(&table, Type::TEXT)];
            let exists = self.client().query_typed_one("SELECT to_regclass($1) IS NOT NULL", &with);
            // Once the store is there, kine's table is none of its business, and may be closed to it.
            if !within(ANSWER, exists).await?.try_get::<_, bool>(0)? || table == tables::KINE && found.format.is_some()
            {
                continue;
            }
            found.tables.push(table);
            let column = if table == tables::HEAD { "format" } else { "0::int8" };
            let first = format!("SELECT {column} FROM {table} LIMIT 1");
            if let Some(row) = within(SLOW, self.client().query_typed_opt(&first, &[])).await? {
                found.filled.push(table);
                if table == tables::HEAD {
                    found.format = Some(row.try_get(0)?);
                }
            }
        }
        Ok(found)
    }

    async fn make_missing(&self, found: &Found) -> Result<(), Error> {
        for table in found.missing() {
            self.run(SLOW, statements::make(table)).await?;
        }
        Ok(())
    }

    async fn insert_head(&mut self, head: Head) -> Result<(), Error> {
        let Head { identity, commits, revision, compacted, sum } = &head;
        self.execute(ANSWER, statements::INSERT_HEAD, &[&FORMAT, identity, commits, revision, compacted, sum]).await
    }

    async fn insert_rows(&mut self, batch: &[Row]) -> Result<(), Error> {
        let columns = RowColumns::new(batch);
        self.execute(for_bytes(rows::weight(batch)), statements::INSERT_ROWS, &columns.parameters()).await
    }
}

fn record(row: &tokio_postgres::Row) -> Result<Record, Error> {
    let mut numbers = [0; 6];
    for (column, number) in numbers.iter_mut().enumerate() {
        *number = row.try_get(column).map_err(|_| rows::unexpected())?;
    }
    Record::new(numbers, bytes(row, 6)?)
}

fn bytes(row: &tokio_postgres::Row, column: usize) -> Result<Bytes, Error> {
    row.try_get(column).map(Bytes::copy_from_slice).map_err(|_| rows::unexpected())
}

impl Connection for Postgres {
    fn create(&mut self, head: Head) -> Outcome<'_, ()> {
        Box::pin(async move {
            self.run(LOCK_ANSWER, statements::TAKE_LOCK).await?;
            let found = self.survey().await?;
            if found.needs_making()? {
                self.make_missing(&found).await?;
                self.insert_head(head).await?;
            }
            self.run(SLOW, "COMMIT").await
        })
    }

    fn durability_warnings(&mut self) -> Outcome<'_, Vec<String>> {
        Box::pin(async move {
            // Each session turns synchronous_commit on for itself.
            let off = "SELECT name FROM unnest(ARRAY['fsync', 'full_page_writes']) name
                       WHERE current_setting(name) = 'off'";
            let warn = |row: &tokio_postgres::Row| {
                let name: &str = row.try_get(0)?;
                Ok(format!(
                    "PostgreSQL has {name} off, so a power cut can lose or damage acknowledged writes; turn it on"
                ))
            };
            within(ANSWER, self.client().query_typed(off, &[])).await?.iter().map(warn).collect()
        })
    }

    fn listen(&mut self, wake: Wake) -> Outcome<'_, bool> {
        Box::pin(async move {
            let own = within(ANSWER, self.client().query_typed_one("SELECT pg_backend_pid()", &[])).await?;
            if self.session.listener.set(Listener { own_process: own.try_get(0)?, wake }).is_err() {
                return Ok(false);
            }
            self.run(ANSWER, "LISTEN coracle").await.map(|()| true)
        })
    }

    fn load<'a>(&'a mut self, visit: &'a mut (dyn FnMut(Row) + Send)) -> Outcome<'a, (Head, Vec<LeaseRow>)> {
        Box::pin(async move {
            let rest = self.prepare(statements::HEAD_AND_LEASES).await?;
            let log = self.prepare(statements::WHOLE_LOG).await?;
            // It holds no lock, so it may be slow to take what it is sent.
            let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
                SET LOCAL idle_in_transaction_session_timeout = '10min'; SET LOCAL tcp_user_timeout = '10min'";
            self.run(ANSWER, begin).await?;
            let News { head, leases, .. } = self.gather(SLOW, &rest, &[]).await?;
            self.each(SLOW, &log, &[], |row| {
                let Record::Log(row) = record(&row)? else { return Err(rows::unexpected()) };
                visit(row);
                Ok(())
            })
            .await?;
            self.run(ANSWER, "COMMIT").await?;
            Ok((head, leases))
        })
    }

    fn peek(&mut self, since: Since) -> Outcome<'_, News> {
        Box::pin(async move {
            let news = self.prepare(statements::NEWS).await?;
            self.gather(ANSWER, &news, &[&since.id, &since.commits, &since.limit]).await
        })
    }

    fn lock(&mut self, since: Since) -> Outcome<'_, News> {
        Box::pin(async move {
            let news = self.prepare(statements::NEWS).await?;
            let with: [Parameter; 3] = [&since.id, &since.commits, &since.limit];
            // Each is sent when it is first polled, so they travel together and in this order.
            let lock = self.run(LOCK_ANSWER, statements::TAKE_LOCK);
            let ((), news) = try_join(lock, self.gather(LOCK + ANSWER, &news, &with)).await?;
            self.locked = true;
            Ok(news)
        })
    }

    fn commit<'a>(&'a mut self, commit: Commit<'a>) -> Outcome<'a, ()> {
        Box::pin(async move {
            if !std::mem::take(&mut self.locked) {
                return Err(rows::unlocked());
            }
            let statement = self.prepare(statements::COMMIT).await?;
            let (first, mut rest) = rows::split_batch(commit.rows);
            let (columns, leases) = (RowColumns::new(first), lease_columns(commit.leases));
            let Head { identity, commits, revision, compacted, sum } = &commit.head;
            let mut with = columns.parameters();
            with.extend(leases.iter().map(|column| column as Parameter));
            with.extend([identity, commits, revision, compacted, sum, &commit.after].map(|number| number as Parameter));
            with.push(&commit.forget_revoked);

            let limit = for_bytes(rows::weight(first) + commit.leases.len() * ROW_WEIGHT);
            let store = async {
                match within(limit, self.client().execute(&statement, &with)).await? {
                    1 => Ok(()),
                    _ => Err(rows::stale()),
                }
            };
            if rest.is_empty() {
                // After a failed statement COMMIT rolls back and reports no error, so both answers count.
                return try_join(store, self.run(limit, "COMMIT")).await.map(drop);
            }
            store.await?;
            while !rest.is_empty() {
                let batch;
                (batch, rest) = rows::split_batch(rest);
                self.insert_rows(batch).await?;
            }
            self.run(SLOW, "COMMIT").await
        })
    }

    fn unlock(&mut self) -> Outcome<'_, ()> {
        self.locked = false;
        Box::pin(self.run(ANSWER, "ROLLBACK"))
    }

    fn values<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, Vec<Option<Bytes>>> {
        Box::pin(async move {
            let statement = self.prepare(statements::VALUES).await?;
            let mut found = HashMap::with_capacity(ids.len());
            for some in ids.chunks(IDS_AT_ONCE) {
                self.each(ANSWER, &statement, &[&some], |row| {
                    found.insert(row.try_get(0)?, bytes(&row, 1)?);
                    Ok(())
                })
                .await?;
            }
            Ok(rows::in_order(ids, &found))
        })
    }

    fn history(&mut self, from: i64, to: i64, limit: i64) -> Outcome<'_, (Vec<Row>, i64)> {
        Box::pin(async move {
            let statement = self.prepare(statements::HISTORY).await?;
            let news = self.gather(ANSWER, &statement, &[&from, &to, &limit]).await?;
            Ok((news.rows, news.head.compacted))
        })
    }

    fn delete<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, ()> {
        // The index is walked in order, whatever the order of the ids.
        Box::pin(async move { self.execute(for_bytes(ids.len() * ROW_WEIGHT), statements::DELETE, &[&ids]).await })
    }

    fn vacuum(&mut self) -> Outcome<'_, ()> {
        // What is locked, another server or autovacuum is cleaning already.
        Box::pin(self.run(WHOLE_TABLE, "VACUUM (SKIP_LOCKED) coracle_log, coracle_lease, coracle_head"))
    }

    fn size_bytes(&mut self) -> Outcome<'_, u64> {
        Box::pin(async move {
            let size = within(ANSWER, self.client().query_typed_one(statements::SIZE, &[])).await?;
            Ok(size.try_get::<_, i64>(0)?.unsigned_abs())
        })
    }

    fn others(&mut self) -> Outcome<'_, Vec<String>> {
        Box::pin(async move {
            let others = within(ANSWER, self.client().query_typed(statements::OTHERS, &[])).await?;
            others.iter().map(|row| Ok(row.try_get(0)?)).collect()
        })
    }

    fn replace<'a>(
        &'a mut self,
        head: Head,
        leases: &'a [LeaseRow],
        mut source: BoxStream<'a, Result<Row, Error>>,
    ) -> Outcome<'a, ()> {
        Box::pin(async move {
            if !std::mem::take(&mut self.locked) {
                self.run(LOCK_ANSWER, statements::TAKE_LOCK).await?;
            }
            let found = self.survey().await?;
            found.state()?;
            self.make_missing(&found).await?;
            // TRUNCATE would stop readers, and show empty tables to a view that began before it.
            self.run(WHOLE_TABLE, "DELETE FROM coracle_log; DELETE FROM coracle_lease; DELETE FROM coracle_head")
                .await?;
            loop {
                let (batch, last) = rows::next_batch(&mut source).await?;
                self.insert_rows(&batch).await?;
                if last {
                    break;
                }
            }
            let [id, ttl, commits, revision] = &lease_columns(leases);
            let limit = for_bytes(leases.len() * ROW_WEIGHT);
            self.execute(limit, statements::INSERT_LEASES, &[id, ttl, commits, revision]).await?;
            self.insert_head(head).await?;
            self.run(SLOW, "NOTIFY coracle; COMMIT").await
        })
    }
}
