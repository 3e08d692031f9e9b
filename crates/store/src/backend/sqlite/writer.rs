//! The one connection that writes.

use std::ops::ControlFlow;

use bytes::Bytes;
use rusqlite::config::DbConfig;

use super::checkpoint::{self, Checkpoints};
use super::room::Room;
use super::session::Session;
use super::shrink::Shrinker;
use crate::backend::{Batch, News, Values, Writer};
use crate::change::Position;
use crate::error::Error;

pub struct FileWriter {
    session: Session,
    checkpoints: Checkpoints,
    room: Room,
    shrinker: Shrinker,
}

impl FileWriter {
    pub fn new(session: Session) -> Self {
        checkpoint::count_frames(&session);
        Self { session, checkpoints: Checkpoints::default(), room: Room::default(), shrinker: Shrinker::default() }
    }

    /// Everything that changes the file goes through here.
    fn guarded<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        if let Some(damage) = self.session.common.damage.get() {
            return Err(damage.clone());
        }
        write(self).inspect_err(|error| {
            self.room.is_tight |= *error == Error::NoSpace;
            self.session.common.note(error);
        })
    }

    /// For what begins a transaction.
    fn afresh<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.guarded(|writer| {
            writer.checkpoints.keep_up(&writer.session, writer.room.is_tight)?;
            write(writer)
        })
    }

    fn store(&mut self, batch: &Batch) -> Result<(), Error> {
        self.room.admit(&self.session, batch)?;
        let connection = &self.session.connection;
        let mut insert = self.session.common.format.insert(connection)?;
        for change in &batch.changes {
            insert.change(&change.key, change.record, &change.value)?;
        }
        for (&id, &ttl) in &batch.leases {
            match ttl {
                Some(ttl) => {
                    connection.prepare_cached("INSERT OR REPLACE INTO lease VALUES (?, ?)")?.execute([id, ttl])?
                }
                None => connection.prepare_cached("DELETE FROM lease WHERE id = ?")?.execute([id])?,
            };
        }
        if let Some(compacted) = batch.compacted {
            connection.execute("UPDATE meta SET compacted = ?", [compacted])?;
        }
        self.session.run("COMMIT")
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        // The last connection to close folds the write-ahead log into the file, if it is allowed to.
        let is_damaged = self.session.common.damage.get().is_some();
        let _ = self.session.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, is_damaged);
    }
}

impl Values for FileWriter {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        self.session.values(positions)
    }
}

impl Writer for FileWriter {
    fn begin(&mut self) -> Result<News, Error> {
        self.afresh(|writer| writer.session.run("BEGIN IMMEDIATE")).map(|()| News::default())
    }

    fn commit(&mut self, batch: &Batch) -> Result<(), Error> {
        self.guarded(|writer| writer.store(batch))
    }

    fn rollback(&mut self) {
        self.session.rollback();
    }

    fn delete(&mut self, positions: &[Position]) -> Result<(), Error> {
        self.afresh(|writer| writer.shrinker.delete(&writer.session, positions))
    }

    fn reclaim(&mut self) -> Result<ControlFlow<()>, Error> {
        self.afresh(|writer| writer.shrinker.step(&writer.session))
    }

    fn size_bytes(&mut self) -> Result<u64, Error> {
        self.session.size_bytes()
    }
}
