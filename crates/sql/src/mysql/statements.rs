//! MySQL's SQL.
//!
//! It is all text, since only text statements can share a round trip. Keys and values are written as binary literals,
//! in a session whose character set is binary; everything else is a number.

use std::io::Write;

use crate::patience::SILENT_HOLDER;
use crate::{Error, Head, LeaseRow, Row, Since, tables};

pub const IDLE_SECONDS: usize = 8 * 3600;
/// From a thousand on, MariaDB turns a list into a join.
pub const IDS_AT_ONCE: usize = 900;
/// A packet must arrive before its sender counts as silent.
const USUAL_PACKET: usize = 6 << 20;
/// For a packet's header and a statement's end.
const MARGIN: usize = 256;

pub fn make(table: &str) -> &'static str {
    match table {
        tables::LOG => {
            "CREATE TABLE IF NOT EXISTS coracle_log (
               id BIGINT NOT NULL PRIMARY KEY, created BIGINT NOT NULL, version BIGINT NOT NULL, lease BIGINT NOT NULL,
               mark BIGINT NOT NULL, name LONGBLOB NOT NULL, value LONGBLOB NOT NULL
             ) ENGINE = InnoDB ROW_FORMAT = DYNAMIC"
        }
        tables::LEASE => {
            "CREATE TABLE IF NOT EXISTS coracle_lease (
               id BIGINT NOT NULL PRIMARY KEY, ttl BIGINT NOT NULL, commits BIGINT NOT NULL, revision BIGINT NOT NULL,
               INDEX by_commits (commits)
             ) ENGINE = InnoDB"
        }
        _ => {
            "CREATE TABLE IF NOT EXISTS coracle_head (
               id INT NOT NULL PRIMARY KEY, format BIGINT NOT NULL, identity BIGINT NOT NULL, commits BIGINT NOT NULL,
               revision BIGINT NOT NULL, compacted BIGINT NOT NULL, sum BIGINT NOT NULL
             ) ENGINE = InnoDB"
        }
    }
}

/// It also tells whether the server has become a standby since the connection was made.
pub const HEAD: &str =
    "SELECT 0, identity, commits, revision, compacted, sum, '', @@read_only FROM coracle_head WHERE id = 1";
pub const HEAD_AND_LAST_ID: &str = "SELECT 0, identity, commits, revision, compacted, sum, '', @@read_only,
    (SELECT MAX(id) FROM coracle_log) FROM coracle_head WHERE id = 1";
pub const LOG: &str = "SELECT 1, id, created, version, lease, mark, name FROM coracle_log FORCE INDEX (PRIMARY)";
pub const LEASES: &str = "SELECT 2, id, ttl, commits, revision, 0, '' FROM coracle_lease";
pub const TABLES: &str = "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()";
pub const SIZE: &str = "SELECT COALESCE(SUM(data_length + index_length + IF(@@innodb_file_per_table, data_free, 0)), 0)
    FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name IN ('coracle_log', 'coracle_lease', 'coracle_head')";
pub const OTHERS: &str = "SELECT host FROM information_schema.processlist
    WHERE CAST(db AS BINARY) = CAST(DATABASE() AS BINARY) AND id <> CONNECTION_ID()
      AND IS_USED_LOCK(CONCAT('coracle-connection-', id)) IS NOT NULL";
/// Takes no locks on the gaps between rows, where the writer inserts.
pub const BEGIN_DELETING: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION";

/// From here on the server ends the session if it falls silent.
pub fn tighten() -> String {
    let seconds = SILENT_HOLDER.as_secs();
    format!("SET wait_timeout = {seconds}, net_read_timeout = {seconds}, net_write_timeout = {seconds}")
}

pub fn relax() -> String {
    format!("SET wait_timeout = {IDLE_SECONDS}, net_read_timeout = 30, net_write_timeout = 600")
}

pub fn news(Since { id, commits, limit }: Since) -> String {
    format!(
        "{HEAD}; {LOG} WHERE id >= {id} ORDER BY id LIMIT {limit}; \
         {LEASES} FORCE INDEX (by_commits) WHERE commits > {commits}"
    )
}

/// Fails if the head has moved, and so keeps the statements behind it from running.
pub fn advance(after: i64, Head { identity, commits, revision, compacted, sum }: Head) -> String {
    format!(
        "UPDATE coracle_head SET commits = IF(commits = {after}, {commits}, NULL), identity = {identity}, \
         revision = {revision}, compacted = {compacted}, sum = {sum} WHERE id = 1"
    )
}

pub fn set_head(verb: &str, format: i64, Head { identity, commits, revision, compacted, sum }: Head) -> String {
    format!(
        "{verb} INTO coracle_head (id, format, identity, commits, revision, compacted, sum) \
         VALUES (1, {format}, {identity}, {commits}, {revision}, {compacted}, {sum})"
    )
}

pub fn list(ids: &[i64]) -> String {
    ids.iter().map(i64::to_string).collect::<Vec<_>>().join(",")
}

/// Statements, gathered into as few packets as the server's limit allows.
pub struct Script {
    largest: usize,
    full: Vec<Vec<u8>>,
    open: Vec<u8>,
}

impl Script {
    pub fn new(largest_packet: usize) -> Self {
        Self { largest: largest_packet.saturating_sub(MARGIN), full: Vec::new(), open: Vec::new() }
    }

    fn fits(&self, more: usize) -> bool {
        self.open.len() + more <= self.largest.min(USUAL_PACKET)
    }

    /// Makes room for a new statement of this length.
    fn begin(&mut self, length: usize) {
        if self.open.is_empty() {
            return;
        }
        if self.fits(length) {
            self.open.push(b';');
        } else {
            self.full.push(std::mem::take(&mut self.open));
        }
    }

    pub fn add(&mut self, statement: &str) {
        self.begin(statement.len());
        self.open.extend_from_slice(statement.as_bytes());
    }

    pub fn insert_rows(&mut self, rows: &[Row]) -> Result<(), Error> {
        let start = "INSERT INTO coracle_log (id, created, version, lease, mark, name, value) VALUES ";
        self.insert(start, "", rows, |row, out| {
            let _ = write!(out, "({},{},{},{},{},", row.id, row.created, row.version, row.lease, row.mark);
            literal(&row.key, out);
            out.push(b',');
            literal(&row.value, out);
            out.push(b')');
        })
    }

    pub fn set_leases(&mut self, leases: &[LeaseRow]) -> Result<(), Error> {
        let start = "INSERT INTO coracle_lease (id, ttl, commits, revision) VALUES ";
        let end = " ON DUPLICATE KEY UPDATE ttl = VALUES(ttl), commits = VALUES(commits), revision = VALUES(revision)";
        self.insert(start, end, leases, |lease, out| {
            let _ = write!(out, "({},{},{},{})", lease.id, lease.ttl, lease.commits, lease.revision);
        })
    }

    fn insert<T>(&mut self, start: &str, end: &str, items: &[T], write: fn(&T, &mut Vec<u8>)) -> Result<(), Error> {
        let mut tuple = Vec::new();
        for (index, item) in items.iter().enumerate() {
            tuple.clear();
            write(item, &mut tuple);
            let alone = start.len() + tuple.len();
            if alone > self.largest {
                return Err(Error::Refused(format!(
                    "a row needs a packet of {} bytes; raise the database's max_allowed_packet to 16M or more",
                    alone + MARGIN
                )));
            }
            if index > 0 && self.fits(tuple.len()) {
                self.open.push(b',');
            } else {
                if index > 0 {
                    self.open.extend_from_slice(end.as_bytes());
                }
                self.begin(alone);
                self.open.extend_from_slice(start.as_bytes());
            }
            self.open.extend_from_slice(&tuple);
        }
        if !items.is_empty() {
            self.open.extend_from_slice(end.as_bytes());
        }
        Ok(())
    }

    pub fn packets(mut self) -> Vec<Vec<u8>> {
        if !self.open.is_empty() {
            self.full.push(self.open);
        }
        self.full
    }
}

/// A doubled quote ends no literal in any SQL mode. NUL and CR would not survive a replay of the binary log.
fn literal(mut bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"_binary'");
    while let Some(special) = bytes.iter().position(|byte| matches!(byte, b'\'' | b'\\' | b'\0' | b'\r')) {
        out.extend_from_slice(&bytes[..special]);
        out.extend_from_slice(match bytes[special] {
            b'\'' => b"''",
            b'\\' => br"\\",
            b'\0' => br"\0",
            _ => br"\r",
        });
        bytes = &bytes[special + 1..];
    }
    out.extend_from_slice(bytes);
    out.push(b'\'');
}
