//! The log in MySQL or MariaDB.
//!
//! InnoDB shows a commit before its log is flushed, and a crash in between takes the commit back. Two named locks
//! keep anyone from acting on such a commit, both held until COMMIT has returned:
//!
//! - the write lock, for the next writer;
//! - a fence named after the commit's number. A reader passes through the fence of the newest commit that it saw, so
//!   it waits for that one flush and never for a later writer.

mod connect;
mod errors;
mod session;
mod statements;

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;

pub use self::connect::connect;
use self::session::{Cells, Session};
use self::statements::{BEGIN_DELETING, HEAD, IDS_AT_ONCE, LEASES, LOG, Script, list, relax, tighten};
use crate::patience::{self, ANSWER, LOCK, SLOW, for_bytes};
use crate::rows::{self, Gathered, ROW_WEIGHT, Record};
use crate::tables::{self, Found, State};
use crate::{Answer, Commit, Connection, Error, FORMAT, Head, LeaseRow, News, Outcome, Row, Since, Wake, dial};

/// A lock is waited for in turns of so many seconds, so that a lost connection shows as soon as anywhere else.
const TURN: u64 = 3;
const TURNS: u64 = LOCK.as_secs() / TURN;

pub struct Mysql {
    session: Session,
    largest_packet: usize,
    /// The write lock's name.
    lock: String,
    locked: bool,
}

fn record(cells: &mut Cells) -> Result<Record, Error> {
    let mut numbers = [0; 6];
    for (column, number) in numbers.iter_mut().enumerate() {
        *number = cells.number(column)?;
    }
    match Record::new(numbers, cells.take_bytes(6)?)? {
        Record::Head(_) if cells.is_on(7) => Err(dial::read_only()),
        record => Ok(record),
    }
}

fn gather(answer: Vec<Cells>) -> Result<News, Error> {
    let mut gathered = Gathered::default();
    for mut cells in answer {
        gathered.add(record(&mut cells)?);
    }
    gathered.finish()
}

impl Mysql {
    fn script(&self) -> Script {
        Script::new(self.largest_packet)
    }

    /// Returns the last packet's answer.
    async fn send(&mut self, script: Script, at_least: Duration) -> Result<Vec<Cells>, Error> {
        let mut answer = Vec::new();
        for packet in script.packets() {
            answer = self.session.all(for_bytes(packet.len()).max(at_least), packet).await?;
        }
        Ok(answer)
    }

    /// Repeats `sql` until the GET_LOCK in its first row succeeds, and returns the other rows.
    async fn wait_for(&mut self, sql: String) -> Result<Vec<Cells>, Error> {
        for _ in 0..TURNS {
            let mut answer = self.session.all(ANSWER, &sql).await?;
            if answer.first().is_some_and(|cells| cells.maybe_number(0) == Some(1)) {
                answer.remove(0);
                return Ok(answer);
            }
        }
        Err(patience::lock_is_busy())
    }

    fn take_lock(&self) -> String {
        format!("{}; SELECT GET_LOCK('{}', {TURN})", tighten(), self.lock)
    }

    fn fence(&self, head: Head) -> String {
        format!("'{}-{}'", self.lock, head.commits)
    }

    async fn wait_until_durable(&mut self, head: Head) -> Result<(), Error> {
        let fence = self.fence(head);
        self.wait_for(format!("SELECT GET_LOCK({fence}, {TURN}), RELEASE_LOCK({fence})")).await.map(drop)
    }

    /// Sends the script, commits, and gives up the write lock.
    async fn finish(&mut self, mut script: Script, head: Head, at_least: Duration) -> Result<(), Error> {
        let (fence, lock, relax) = (self.fence(head), &self.lock, relax());
        // Nobody asks for this fence before the commit shows.
        script.add(&format!(
            "DO GET_LOCK({fence}, {TURN}); COMMIT; SELECT RELEASE_LOCK({fence}), RELEASE_LOCK('{lock}'); {relax}"
        ));
        // That row is there only if every statement before it has succeeded.
        match self.send(script, at_least).await?.as_slice() {
            [released] if released.len() == 2 => Ok(()),
            _ => Err(rows::unexpected()),
        }
    }

    async fn release(&mut self) -> Result<(), Error> {
        self.locked = false;
        self.session.all(ANSWER, format!("ROLLBACK; DO RELEASE_LOCK('{}'); {}", self.lock, relax())).await.map(drop)
    }

    pub(crate) async fn ask_plainly(&mut self, sql: &str, numbers: usize) -> Result<Vec<Answer>, Error> {
        let answer = |mut cells: Cells| {
            let bytes = cells.take_bytes(numbers).unwrap_or_default();
            Ok(Answer { numbers: (0..numbers).map(|column| cells.number(column)).collect::<Result<_, _>>()?, bytes })
        };
        self.session.all(patience::WHOLE_TABLE, sql).await?.into_iter().map(answer).collect()
    }

    async fn survey(&mut self) -> Result<Found, Error> {
        let mut names = self.session.all(ANSWER, statements::TABLES).await?;
        let names = names.iter_mut().map(|cells| cells.take_text(0)).collect::<Result<Vec<_>, _>>()?;
        let mut found = Found::default();
        for table in tables::OURS.into_iter().chain([tables::KINE]) {
            // Once the store is there, kine's table is none of its business.
            if !names.iter().any(|name| name == table) || table == tables::KINE && found.format.is_some() {
                continue;
            }
            found.tables.push(table);
            let column = if table == tables::HEAD { "format" } else { "0" };
            if let Some(first) = self.session.all(SLOW, format!("SELECT {column} FROM {table} LIMIT 1")).await?.pop() {
                found.filled.push(table);
                if table == tables::HEAD {
                    found.format = Some(first.number(0)?);
                }
            }
        }
        Ok(found)
    }

    async fn make_missing(&mut self, found: &Found) -> Result<(), Error> {
        for table in found.missing() {
            self.session.all(SLOW, statements::make(table)).await?;
        }
        Ok(())
    }

    /// In steps, each short enough to be told from a lost connection.
    async fn empty_log(&mut self) -> Result<(), Error> {
        let mut from = i64::MIN;
        loop {
            let next = format!("SELECT id FROM coracle_log WHERE id >= {from} ORDER BY id LIMIT 1 OFFSET 5000");
            let to = self.session.all(SLOW, next).await?.pop().map(|cells| cells.number(0)).transpose()?;
            let below = to.map(|to| format!("AND id < {to}")).unwrap_or_default();
            self.session.all(SLOW, format!("DELETE FROM coracle_log WHERE id >= {from} {below}")).await?;
            let Some(to) = to else { return Ok(()) };
            from = to;
        }
    }
}

impl Connection for Mysql {
    fn create(&mut self, head: Head) -> Outcome<'_, ()> {
        Box::pin(async move {
            self.wait_for(self.take_lock()).await?;
            let found = self.survey().await?;
            if !found.needs_making()? {
                return self.release().await;
            }
            self.make_missing(&found).await?;
            let mut script = self.script();
            script.add("START TRANSACTION");
            // Where members of a cluster each have their own locks, the second to come must fail, not overwrite.
            script.add(&statements::set_head("INSERT", FORMAT, head));
            self.finish(script, head, ANSWER).await
        })
    }

    fn durability_warnings(&mut self) -> Outcome<'_, Vec<String>> {
        Box::pin(async move {
            let set = self.session.one("SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog").await?;
            let (flush, sync) = (set.number(0)?, set.number(2)?);
            // MariaDB's 3 flushes more often than 1.
            let lax = [
                ("innodb_flush_log_at_trx_commit", flush, !matches!(flush, 1 | 3)),
                ("sync_binlog", sync, set.is_on(1) && sync != 1),
            ];
            let warn = |(name, value, _)| {
                format!("MySQL has {name} = {value}, so a power cut can lose acknowledged writes; set it to 1")
            };
            Ok(lax.into_iter().filter(|(_, _, lax)| *lax).map(warn).collect())
        })
    }

    fn listen(&mut self, _wake: Wake) -> Outcome<'_, bool> {
        Box::pin(async { Ok(false) })
    }

    fn load<'a>(&'a mut self, visit: &'a mut (dyn FnMut(Row) + Send)) -> Outcome<'a, (Head, Vec<LeaseRow>)> {
        Box::pin(async move {
            let begin = format!("START TRANSACTION READ ONLY; {HEAD}; {LEASES}");
            let News { head, leases, .. } = gather(self.session.all(ANSWER, begin).await?)?;
            self.wait_until_durable(head).await?;
            let log = format!("{LOG} ORDER BY id; COMMIT");
            let each = |mut cells| {
                let Record::Log(row) = record(&mut cells)? else { return Err(rows::unexpected()) };
                visit(row);
                Ok(())
            };
            self.session.each(SLOW, log.as_bytes(), each).await?;
            Ok((head, leases))
        })
    }

    fn peek(&mut self, since: Since) -> Outcome<'_, News> {
        Box::pin(async move {
            if let Some(mut cells) = self.session.prepared(statements::HEAD_AND_LAST_ID).await?
                && let Record::Head(head) = record(&mut cells)?
                && head.commits == since.commits
                && cells.maybe_number(8).is_none_or(|last| last < since.id)
            {
                return Ok(News { head, ..News::default() });
            }
            let news = statements::news(since);
            if self.locked {
                return gather(self.session.all(ANSWER, news).await?);
            }
            let news = gather(self.session.all(ANSWER, format!("START TRANSACTION READ ONLY; {news}; COMMIT")).await?)?;
            self.wait_until_durable(news.head).await?;
            Ok(news)
        })
    }

    fn lock(&mut self, since: Since) -> Outcome<'_, News> {
        Box::pin(async move {
            // A second GET_LOCK would count up, and need a second release.
            if self.locked {
                return self.peek(since).await;
            }
            let sql = format!("{}; START TRANSACTION; {}", self.take_lock(), statements::news(since));
            let news = gather(self.wait_for(sql).await?)?;
            self.locked = true;
            Ok(news)
        })
    }

    fn commit<'a>(&'a mut self, commit: Commit<'a>) -> Outcome<'a, ()> {
        Box::pin(async move {
            if !std::mem::take(&mut self.locked) {
                return Err(rows::unlocked());
            }
            let mut script = self.script();
            script.add(&statements::advance(commit.after, commit.head));
            script.insert_rows(commit.rows)?;
            if commit.forget_revoked {
                script
                    .add(&format!("DELETE FROM coracle_lease WHERE ttl = 0 AND revision < {}", commit.head.compacted));
            }
            script.set_leases(commit.leases)?;
            let limit = for_bytes((commit.rows.len() + commit.leases.len()) * ROW_WEIGHT).min(SLOW);
            self.finish(script, commit.head, limit).await
        })
    }

    fn unlock(&mut self) -> Outcome<'_, ()> {
        Box::pin(self.release())
    }

    fn values<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, Vec<Option<Bytes>>> {
        Box::pin(async move {
            let mut script = self.script();
            for some in ids.chunks(IDS_AT_ONCE) {
                script.add(&format!(
                    "SELECT id, value FROM coracle_log FORCE INDEX (PRIMARY) WHERE id IN ({})",
                    list(some)
                ));
            }
            let mut found = HashMap::with_capacity(ids.len());
            for packet in script.packets() {
                let keep = |mut cells: Cells| {
                    found.insert(cells.number(0)?, cells.take_bytes(1)?);
                    Ok(())
                };
                self.session.each(ANSWER, &packet, keep).await?;
            }
            Ok(rows::in_order(ids, &found))
        })
    }

    fn history(&mut self, from: i64, to: i64, limit: i64) -> Outcome<'_, (Vec<Row>, i64)> {
        Box::pin(async move {
            let sql = format!("{LOG} WHERE id >= {from} AND id < {to} ORDER BY id LIMIT {limit}; {HEAD}");
            let news = gather(self.session.all(ANSWER, sql).await?)?;
            Ok((news.rows, news.head.compacted))
        })
    }

    fn delete<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, ()> {
        Box::pin(async move {
            let mut script = self.script();
            script.add(&format!("{}; {BEGIN_DELETING}", tighten()));
            for some in rows::sorted(ids).chunks(IDS_AT_ONCE) {
                let ids = list(some);
                script.add(&format!("DELETE coracle_log FROM coracle_log FORCE INDEX (PRIMARY) WHERE id IN ({ids})"));
            }
            script.add(&format!("COMMIT; {}", relax()));
            self.send(script, for_bytes(ids.len() * ROW_WEIGHT)).await.map(drop)
        })
    }

    fn vacuum(&mut self) -> Outcome<'_, ()> {
        // InnoDB purges by itself.
        Box::pin(async { Ok(()) })
    }

    fn size_bytes(&mut self) -> Outcome<'_, u64> {
        Box::pin(async move { Ok(self.session.one(statements::SIZE).await?.number(0)?.unsigned_abs()) })
    }

    fn others(&mut self) -> Outcome<'_, Vec<String>> {
        Box::pin(async move {
            let mut hosts = std::collections::BTreeSet::new();
            for mut cells in self.session.all(ANSWER, statements::OTHERS).await? {
                let peer = cells.take_text(0)?;
                hosts.insert(peer.rsplit_once(':').map_or(&*peer, |(host, _port)| host).to_owned());
            }
            Ok(hosts.into_iter().collect())
        })
    }

    fn replace<'a>(
        &'a mut self,
        head: Head,
        leases: &'a [LeaseRow],
        mut source: BoxStream<'a, Result<Row, Error>>,
    ) -> Outcome<'a, ()> {
        Box::pin(async move {
            if std::mem::take(&mut self.locked) {
                self.session.all(ANSWER, "ROLLBACK").await?;
            } else {
                self.wait_for(self.take_lock()).await?;
            }
            let found = self.survey().await?;
            if matches!(found.state()?, State::Damaged(_)) && !found.missing().is_empty() {
                // Making a table cannot be rolled back. If this restore fails, an empty one must not pass for whole.
                let mark = statements::set_head("REPLACE", tables::UNRESTORED, Head::default());
                self.session.all(SLOW, format!("{}; {mark}", statements::make(tables::HEAD))).await?;
            }
            self.make_missing(&found).await?;

            self.session.all(SLOW, format!("{BEGIN_DELETING}; DELETE FROM coracle_lease")).await?;
            self.empty_log().await?;
            loop {
                let (batch, last) = rows::next_batch(&mut source).await?;
                let mut script = self.script();
                // Breaks the silence even if the batch is empty.
                script.add("DO 0");
                script.insert_rows(&batch)?;
                self.send(script, SLOW).await?;
                if last {
                    break;
                }
            }
            let mut script = self.script();
            script.set_leases(leases)?;
            script.add(&statements::set_head("REPLACE", FORMAT, head));
            // With a binary log, this commit copies everything once more.
            self.finish(script, head, SLOW * 10).await
        })
    }
}
