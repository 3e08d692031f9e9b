//! The rows of each file format.
//!
//! SQLite checks the structure of its pages and not what they hold, so since format 2 each row of the log and each
//! value ends with a checksum. A file keeps its format, so the release that made it can still open it.

use crc32fast::Hasher;
use rusqlite::{CachedStatement, Connection, Row, params};

use crate::change::{Position, Record};
use crate::error::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Plain = 1,
    Checked = 2,
}

fn change_sum(key: &[u8], record: Record) -> i32 {
    let mut sum = Hasher::new();
    sum.update([record.position.0, record.created, record.version, record.lease].map(i64::to_le_bytes).as_flattened());
    sum.update(key);
    sum.finalize().cast_signed()
}

fn value_sum(position: Position, value: &[u8]) -> i32 {
    let mut sum = Hasher::new();
    sum.update(&position.0.to_le_bytes());
    sum.update(value);
    sum.finalize().cast_signed()
}

fn blob<'a>(row: &'a Row<'_>, column: usize) -> Result<&'a [u8], Error> {
    row.get_ref(column)?.as_blob().map_err(|error| Error::Damaged(error.to_string()))
}

fn mismatch(what: &str, position: Position) -> Error {
    Error::Damaged(format!("{what} of revision {} does not match its checksum", position.revision()))
}

impl Format {
    pub const NEWEST: Self = Self::Checked;

    pub fn numbered(number: i64) -> Option<Self> {
        [Self::Plain, Self::Checked].into_iter().find(|&format| format as i64 == number)
    }

    /// From a row of `SELECT * FROM log`.
    pub fn change<'a>(self, row: &'a Row<'_>) -> Result<(&'a [u8], Record), Error> {
        let (position, key) = (Position(row.get(0)?), blob(row, 1)?);
        let record = Record { position, created: row.get(2)?, version: row.get(3)?, lease: row.get(4)? };
        if self == Self::Checked && row.get::<_, i32>(5)? != change_sum(key, record) {
            return Err(mismatch("a key", position));
        }
        Ok((key, record))
    }

    /// From a row of `SELECT * FROM payload`.
    pub fn value<'a>(self, row: &'a Row<'_>) -> Result<&'a [u8], Error> {
        let (position, value) = (Position(row.get(0)?), blob(row, 1)?);
        if self == Self::Checked && row.get::<_, i32>(2)? != value_sum(position, value) {
            return Err(mismatch("a value", position));
        }
        Ok(value)
    }

    pub fn insert(self, connection: &Connection) -> Result<Insert<'_>, Error> {
        let (log, payload) = match self {
            Self::Plain => ("INSERT INTO log VALUES (?, ?, ?, ?, ?)", "INSERT INTO payload VALUES (?, ?)"),
            Self::Checked => ("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?)", "INSERT INTO payload VALUES (?, ?, ?)"),
        };
        Ok(Insert { format: self, log: connection.prepare_cached(log)?, payload: connection.prepare_cached(payload)? })
    }
}

pub struct Insert<'a> {
    format: Format,
    log: CachedStatement<'a>,
    payload: CachedStatement<'a>,
}

impl Insert<'_> {
    pub fn change(&mut self, key: &[u8], record: Record, value: &[u8]) -> Result<(), Error> {
        let Record { position, created, version, lease } = record;
        match self.format {
            Format::Plain => self.log.execute(params![position.0, key, created, version, lease])?,
            Format::Checked => {
                self.log.execute(params![position.0, key, created, version, lease, change_sum(key, record)])?
            }
        };
        if record.is_live() {
            match self.format {
                Format::Plain => self.payload.execute(params![position.0, value])?,
                Format::Checked => self.payload.execute(params![position.0, value, value_sum(position, value)])?,
            };
        }
        Ok(())
    }
}
