//! Removes rows and gives their space back, in steps that each take a moment.
//!
//! SQLite merges a page only once it is under a third full, so scattered survivors can take three times their size.
//! When the tables are that loose they are written again, which packs them.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use rusqlite::types::Value;
use rusqlite::{OptionalExtension, params_from_iter};

use super::checkpoint;
use super::file::PAGE_BYTES;
use super::session::Session;
use crate::change::Position;
use crate::error::Error;

const STEP: Duration = Duration::from_millis(10);
const VACUUM_STEP: &str = "PRAGMA incremental_vacuum(256)";
const PACKED_BYTES_PER_STEP: usize = 1 << 20;
const PACKED_ROWS_PER_STEP: usize = 2000;
/// A file shrinks at a checkpoint, and cutting off gigabytes at once takes long.
const CUT_PAGES: u64 = 4096;
/// The ratio of pages in use to keys and values, above which the tables are packed.
const LOOSE: f64 = 1.7;
const SMALLEST_TO_PACK: u64 = 256 << 10;
const TABLES: [&str; 2] = ["log", "payload"];
/// `length` does not read a long value's pages.
const SIZES: &str = "SELECT log.id, length(key) + ifnull(length(value), 0) FROM log LEFT JOIN payload USING (id)";

#[derive(Default)]
pub struct Shrinker {
    /// The bytes of keys and values in the rows up to `measured_to`. A row is measured once, and not as it is written.
    stored: u64,
    measured_to: i64,
    has_deleted: bool,
    packing: Option<Packing>,
    /// What the last packing reached. Some sizes of value cannot get under `LOOSE`, and must not be packed for ever.
    tightest: f64,
    uncut_pages: u64,
}

#[derive(Clone, Copy)]
struct Packing {
    table: usize,
    after: i64,
}

impl Shrinker {
    pub fn delete(&mut self, session: &Session, positions: &[Position]) -> Result<(), Error> {
        let measured = session.transaction(|| {
            let (mut size, mut bytes) = (session.connection.prepare_cached(&format!("{SIZES} WHERE log.id = ?"))?, 0);
            for position in positions.iter().filter(|position| position.0 <= self.measured_to) {
                bytes += size.query_row([position.0], |row| row.get::<_, i64>(1)).optional()?.unwrap_or(0);
            }
            for table in TABLES {
                let mut delete = session.connection.prepare_cached(&format!("DELETE FROM {table} WHERE id = ?"))?;
                for position in positions {
                    delete.execute([position.0])?;
                }
            }
            Ok(bytes.unsigned_abs())
        })?;
        self.stored = self.stored.saturating_sub(measured);
        self.has_deleted = true;
        Ok(())
    }

    /// Breaks when there is nothing more to give back.
    pub fn step(&mut self, session: &Session) -> Result<ControlFlow<()>, Error> {
        if let Some(packing) = self.packing {
            self.packing = match self.pack(session, packing) {
                // Packing needs room, and the pages that are free already must not wait for it.
                Err(Error::NoSpace) => None,
                outcome => outcome?,
            };
        } else if self.has_deleted {
            if self.measure(session)?.is_break() {
                let looseness = self.looseness(session)?;
                let is_loose = self.stored >= SMALLEST_TO_PACK && looseness > LOOSE.max(self.tightest * 1.1);
                self.packing = is_loose.then_some(Packing { table: 0, after: 0 });
                (self.has_deleted, self.tightest) = (false, self.tightest.min(looseness));
            }
        } else if self.uncut_pages >= CUT_PAGES {
            checkpoint::fold(session)?;
            self.uncut_pages = 0;
        } else if self.vacuum(session)?.is_break() {
            checkpoint::truncate(session)?;
            self.uncut_pages = 0;
            return Ok(Break(()));
        }
        Ok(Continue(()))
    }

    fn measure(&mut self, session: &Session) -> Result<ControlFlow<()>, Error> {
        let mut select = session.connection.prepare_cached(&format!("{SIZES} WHERE log.id > ? ORDER BY log.id"))?;
        let (mut rows, began) = (select.query([self.measured_to])?, Instant::now());
        while let Some(row) = rows.next()? {
            (self.measured_to, self.stored) = (row.get(0)?, self.stored + row.get::<_, i64>(1)?.unsigned_abs());
            if began.elapsed() >= STEP {
                return Ok(Continue(()));
            }
        }
        Ok(Break(()))
    }

    fn looseness(&self, session: &Session) -> Result<f64, Error> {
        let free = session.number("PRAGMA freelist_count")? * PAGE_BYTES as u64;
        Ok(session.size_bytes()?.saturating_sub(free) as f64 / self.stored.max(1) as f64)
    }

    /// Takes some rows out and puts them back as they were. Returns what is left to do.
    fn pack(&mut self, session: &Session, Packing { table, after }: Packing) -> Result<Option<Packing>, Error> {
        let Some(name) = TABLES.get(table) else {
            if self.measure(session)?.is_continue() {
                return Ok(Some(Packing { table, after }));
            }
            self.tightest = self.looseness(session)?;
            return Ok(None);
        };
        let connection = &session.connection;
        session.transaction(|| {
            let mut select =
                connection.prepare(&format!("SELECT * FROM {name} WHERE id > ? AND id <= ? ORDER BY id"))?;
            let columns = select.column_count();
            let (mut rows, mut taken, mut bytes, mut last) =
                (select.query([after, self.measured_to])?, vec![], 0, after);
            while bytes < PACKED_BYTES_PER_STEP
                && taken.len() < PACKED_ROWS_PER_STEP
                && let Some(row) = rows.next()?
            {
                let values = (0..columns).map(|column| row.get(column)).collect::<Result<Vec<Value>, _>>()?;
                bytes += if let Some(Value::Blob(blob)) = values.get(1) { blob.len() } else { 0 };
                last = row.get(0)?;
                taken.push(values);
            }
            drop(rows);
            if taken.is_empty() {
                return Ok(Some(Packing { table: table + 1, after: 0 }));
            }
            connection.execute(&format!("DELETE FROM {name} WHERE id > ? AND id <= ?"), [after, last])?;
            let mut insert =
                connection.prepare(&format!("INSERT INTO {name} VALUES (?{})", ", ?".repeat(columns - 1)))?;
            for values in taken {
                insert.execute(params_from_iter(values))?;
            }
            Ok(Some(Packing { table, after: last }))
        })
    }

    /// Moves pages from the file's end into free ones. Breaks if there was none to free.
    fn vacuum(&mut self, session: &Session) -> Result<ControlFlow<()>, Error> {
        let free = session.number("PRAGMA freelist_count")?;
        if free == 0 {
            return Ok(Break(()));
        }
        session.transaction(|| {
            // It frees a page for each row that is read, and may search the whole list of free pages for each.
            let mut vacuum = session.connection.prepare(VACUUM_STEP)?;
            let (mut pages, began) = (vacuum.query([])?, Instant::now());
            while pages.next()?.is_some() && began.elapsed() < STEP {}
            Ok(())
        })?;
        let freed = free.saturating_sub(session.number("PRAGMA freelist_count")?);
        self.uncut_pages += freed;
        Ok(if freed > 0 { Continue(()) } else { Break(()) })
    }
}
