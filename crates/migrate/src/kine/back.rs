//! Appends to kine's table what has changed since the move, as kine itself would have.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use coracle_backup::Snapshot;
use coracle_store::Endpoint;

use super::table::{COMPACTION, CREATE_REVISION, Last, Table, is_bookkeeping};
use super::{HEALTH, Kine};
use crate::packaged::Withdrawal;

/// They would be out of date by the time of another migration.
const OUR_NOTES: &[u8] = b"/coracle/";
const INSERT: &str =
    "INSERT INTO kine (id, name, created, deleted, create_revision, prev_revision, lease, value, old_value)";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WrittenBack {
    pub created: usize,
    pub updated: usize,
    pub deleted: usize,
    /// kine's, past the snapshot's.
    pub revision: i64,
}

impl Kine {
    /// Makes the table hold what `snapshot` of Coracle's store does. `None` if that was done before: k3s may have gone
    /// on since, so nothing is written. Coracle's tables in a shared database are then dropped, lest they be served.
    pub async fn write_back(endpoint: &Endpoint, snapshot: &Snapshot) -> Result<Option<WrittenBack>> {
        let mut kine = Self::open_as(endpoint, true).await?;
        let mut ours = None;
        if let Some(session) = kine.table.shared() {
            session.await_no_store().await?;
            ours = session.store_revision().await?;
        }
        let revision = snapshot.header.revision;
        ensure!(
            ours.is_none_or(|ours| ours == revision),
            "Coracle has written since; stop it on every server, and try again"
        );
        let mut written = None;
        if kine.table.revision().await? <= revision {
            kine.ensure_unused().await?;
            let failed = || format!("cannot write to {endpoint}, which is unchanged");
            written = Some(append(&mut kine.table, snapshot).await.with_context(failed)?);
        }
        if let Some(session) = kine.table.shared() {
            session.drop_store().await?;
        }
        Ok(written)
    }
}

async fn append(table: &mut Table, snapshot: &Snapshot) -> Result<WrittenBack> {
    let base = snapshot.header.revision;
    let ttls: HashMap<i64, i64> = snapshot.leases.iter().map(|lease| (lease.id, lease.ttl)).collect();
    let begin = if table.shared().is_some() { "BEGIN" } else { "BEGIN IMMEDIATE" };
    table.run(begin).await?;
    let mut rows = table.last_rows().await?;
    let mut log = Log { table, done: WrittenBack { revision: base, ..WrittenBack::default() } };

    // Whatever else has changed, this takes the revision past ours.
    log.put(HEALTH.as_bytes(), br#"{"health":"true"}"#, 0, rows.remove(HEALTH.as_bytes())).await?;
    log.done = WrittenBack { revision: log.done.revision, ..WrittenBack::default() };
    let concerned = snapshot.read_keys()?.filter(|key| key.as_ref().map_or(true, Withdrawal::concerns));
    let withdrawal = Withdrawal::of(&concerned.collect::<Result<Vec<_>, _>>()?);
    for key in snapshot.read_keys()? {
        let Some(key) = withdrawal.applied_to(key?) else { continue };
        if is_bookkeeping(&key.key) || key.key == HEALTH || key.key.starts_with(OUR_NOTES) {
            continue;
        }
        let last = rows.remove(&key.key);
        // A key that Coracle never wrote still has kine's revision.
        if last.is_none_or(|last| last.is_deleted || last.id != key.mod_revision) {
            log.put(&key.key, &key.value, ttls.get(&key.lease).copied().unwrap_or(0), last).await?;
        }
    }
    for last in rows.into_values().filter(|last| !last.is_deleted) {
        log.delete(last).await?;
    }

    // The history between is not there, so clients must list anew, and kine need not compact it.
    let Log { table, done } = log;
    table.run(&format!("UPDATE kine SET prev_revision = {base} WHERE id = (SELECT newest FROM (SELECT max(id) AS newest FROM kine WHERE name = '{COMPACTION}') AS one)")).await?;
    if let Table::Postgres(_) = table {
        table.number(&format!("SELECT setval(pg_get_serial_sequence('kine', 'id'), {})", done.revision)).await?;
    }
    table.run("COMMIT").await?;
    Ok(done)
}

struct Log<'a> {
    table: &'a mut Table,
    done: WrittenBack,
}

impl Log<'_> {
    async fn put(&mut self, name: &[u8], value: &[u8], ttl: i64, last: Option<Last>) -> Result<()> {
        let (id, value, ttl) = (self.next_id(), self.table.blob(value), ttl.min(i32::MAX.into()));
        let row = match last {
            Some(Last { id: old, is_deleted: false, .. }) => {
                self.done.updated += 1;
                format!(
                    "SELECT {id}, name, 0, 0, {CREATE_REVISION}, id, {ttl}, {value}, value FROM kine WHERE id = {old}"
                )
            }
            _ => {
                self.done.created += 1;
                let (name, tombstone) = (self.table.text(name), last.map_or(0, |last| last.id));
                format!("VALUES ({id}, {name}, 1, 0, 0, {tombstone}, {ttl}, {value}, {})", self.table.blob(b""))
            }
        };
        let outcome = self.table.run(&format!("{INSERT} {row}")).await;
        outcome.with_context(|| match id > i32::MAX.into() {
            true => format!("revision {id} needs 64-bit ids; let kine migrate its table, with KINE_SCHEMA_MIGRATION=1"),
            false => format!("at the key {}", String::from_utf8_lossy(name)),
        })
    }

    async fn delete(&mut self, Last { id: old, .. }: Last) -> Result<()> {
        self.done.deleted += 1;
        let row = format!("SELECT {}, name, 0, 1, {CREATE_REVISION}, id, lease, value, value", self.next_id());
        self.table.run(&format!("{INSERT} {row} FROM kine WHERE id = {old}")).await
    }

    fn next_id(&mut self) -> i64 {
        self.done.revision += 1;
        self.done.revision
    }
}
