//! Reads values and history from a shared database, over a connection of its own.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use coracle_sql::Connection;

use super::{Remote, record_of};
use crate::backend::{Reader, Values, Visit};
use crate::change::Position;
use crate::error::Error;

const ROWS_PER_QUERY: usize = 2000;

pub struct SharedReader {
    remote: Remote,
    connection: Option<Box<dyn Connection>>,
    generation: u64,
}

impl SharedReader {
    pub(super) fn new(remote: Remote) -> Self {
        Self { remote, connection: None, generation: 0 }
    }

    fn ask<T>(&mut self, ask: impl AsyncFn(&mut dyn Connection) -> Result<T, coracle_sql::Error>) -> Result<T, Error> {
        let generation = self.remote.generation.load(SeqCst);
        let is_current = std::mem::replace(&mut self.generation, generation) == generation;
        let outcome = self.remote.runtime.block_on(async {
            // A connection that lay idle may have died unnoticed, which says nothing about the database now.
            if let Some(mut connection) = self.connection.take().filter(|_| is_current)
                && let Ok(answer) = ask(&mut *connection).await
            {
                return Ok((connection, answer));
            }
            let mut connection = self.remote.address.connect().await?;
            ask(&mut *connection).await.map(|answer| (connection, answer))
        });
        let (connection, answer) = outcome.map_err(|error| self.remote.failure(error))?;
        self.connection = Some(connection);
        Ok(answer)
    }
}

impl Values for SharedReader {
    fn values(&mut self, positions: &[Position]) -> Result<Vec<Option<Bytes>>, Error> {
        self.ask(async |connection| super::values(connection, positions).await)
    }
}

impl Reader for SharedReader {
    fn changes(&mut self, revisions: RangeInclusive<i64>, visit: &mut Visit<'_>) -> Result<(), Error> {
        let (mut from, to) = (Position::new(*revisions.start(), 0).0, Position::new(revisions.end() + 1, 0).0);
        loop {
            let (rows, compacted) =
                self.ask(async |connection| connection.history(from, to, ROWS_PER_QUERY as i64).await)?;
            if compacted > *revisions.start() {
                // Another server may have removed some of these rows, and this one has yet to learn of it.
                return Err(Error::missing_value(*revisions.start()));
            }
            if rows.iter().try_for_each(|row| visit(&row.key, record_of(row))).is_break() {
                return Ok(());
            }
            match rows.last().filter(|_| rows.len() == ROWS_PER_QUERY) {
                Some(last) => from = last.id + 1,
                None => return Ok(()),
            }
        }
    }
}

impl Drop for SharedReader {
    fn drop(&mut self) {
        let _drivers_may_spawn = self.remote.runtime.enter();
        self.connection = None;
    }
}
