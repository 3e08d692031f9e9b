//! PostgreSQL's SQL, and the columns that go into it.

use std::fmt;

use bytes::BytesMut;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::{LeaseRow, Row, tables};

/// The lock's number spells "coracle". It needs no table, writes nothing, and is handed on in order of arrival.
pub const TAKE_LOCK: &str = "BEGIN; SELECT pg_advisory_xact_lock(27988559745215589)";

pub fn make(table: &str) -> &'static str {
    match table {
        // A row stays whole in its page if it fits, and is never compressed.
        tables::LOG => {
            "CREATE TABLE coracle_log (
               id bigint PRIMARY KEY, created bigint NOT NULL, version bigint NOT NULL, lease bigint NOT NULL,
               mark bigint NOT NULL, name bytea NOT NULL, value bytea NOT NULL
             ) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05,
               autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0,
               toast.autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_cost_delay = 0);
             ALTER TABLE coracle_log ALTER name SET STORAGE EXTERNAL, ALTER value SET STORAGE EXTERNAL"
        }
        tables::LEASE => {
            "CREATE TABLE coracle_lease (
               id bigint PRIMARY KEY, ttl bigint NOT NULL, commits bigint NOT NULL, revision bigint NOT NULL
             ) WITH (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0);
             CREATE INDEX ON coracle_lease (commits)"
        }
        _ => {
            "CREATE TABLE coracle_head (
               id integer PRIMARY KEY CHECK (id = 1), format bigint NOT NULL, identity bigint NOT NULL,
               commits bigint NOT NULL, revision bigint NOT NULL, compacted bigint NOT NULL, sum bigint NOT NULL
             ) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_cost_delay = 0)"
        }
    }
}

macro_rules! head {
    () => {
        "SELECT 0::int8, identity, commits, revision, compacted, sum, ''::bytea FROM coracle_head WHERE id = 1"
    };
}
macro_rules! log {
    () => {
        "SELECT 1::int8, id, created, version, lease, mark, name FROM coracle_log"
    };
}
macro_rules! leases {
    () => {
        "SELECT 2::int8, id, ttl, commits, revision, 0, '' FROM coracle_lease"
    };
}
// In the select list, arrays are unpacked in step and nothing is set aside on disk.
macro_rules! insert_rows {
    () => {
        "INSERT INTO coracle_log (id, created, version, lease, mark, name, value)
         SELECT unnest($1::int8[]), unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[]), unnest($5::int8[]),
                unnest($6::bytea[]), unnest($7::bytea[])"
    };
}

pub const NEWS: &str = concat!(
    head!(),
    " UNION ALL (",
    log!(),
    " WHERE id >= $1 ORDER BY id LIMIT $3) UNION ALL ",
    leases!(),
    " WHERE commits > $2"
);
pub const HISTORY: &str = concat!(head!(), " UNION ALL (", log!(), " WHERE id >= $1 AND id < $2 ORDER BY id LIMIT $3)");
pub const HEAD_AND_LEASES: &str = concat!(head!(), " UNION ALL ", leases!());
pub const WHOLE_LOG: &str = concat!(log!(), " ORDER BY id");
pub const VALUES: &str = "SELECT id, value FROM coracle_log WHERE id = ANY($1)";
pub const DELETE: &str = "DELETE FROM coracle_log WHERE id = ANY($1)";
pub const INSERT_ROWS: &str = insert_rows!();
pub const INSERT_LEASES: &str = "INSERT INTO coracle_lease (id, ttl, commits, revision)
    SELECT unnest($1::int8[]), unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[])";
pub const INSERT_HEAD: &str = "INSERT INTO coracle_head (id, format, identity, commits, revision, compacted, sum)
    VALUES (1, $1, $2, $3, $4, $5, $6)";

/// Every part hangs on the head's update. It answers with one row if it stored everything, and else stores nothing.
pub const COMMIT: &str = concat!(
    "WITH head AS (
       UPDATE coracle_head SET identity = $12, commits = $13, revision = $14, compacted = $15, sum = $16
       WHERE id = 1 AND commits = $17 RETURNING 1
     ), log AS (",
    insert_rows!(),
    " FROM head
     ), lease AS (
       INSERT INTO coracle_lease (id, ttl, commits, revision)
       SELECT unnest($8::int8[]), unnest($9::int8[]), unnest($10::int8[]), unnest($11::int8[]) FROM head
       ON CONFLICT (id) DO UPDATE SET ttl = excluded.ttl, commits = excluded.commits, revision = excluded.revision
     ), forgotten AS (
       DELETE FROM coracle_lease
       WHERE $18 AND EXISTS (SELECT FROM head) AND ttl = 0 AND revision < $15 AND id <> ALL($8)
     )
     SELECT pg_notify('coracle', '') FROM head"
);

pub const SIZE: &str = "SELECT pg_total_relation_size('coracle_log') + pg_total_relation_size('coracle_lease')
    + pg_total_relation_size('coracle_head')";
pub const OTHERS: &str = "SELECT DISTINCT
      coalesce(host(client_addr), CASE WHEN client_port = -1 THEN 'localhost' ELSE 'user ' || usename END)
    FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND application_name ~ '^coracle( |$)' ORDER BY 1";

pub type Parameter<'a> = &'a (dyn ToSql + Sync);

pub struct RowColumns<'a> {
    numbers: [Vec<i64>; 5],
    keys: Unlogged<'a>,
    values: Unlogged<'a>,
}

impl<'a> RowColumns<'a> {
    pub fn new(rows: &'a [Row]) -> Self {
        let numbers: [fn(&Row) -> i64; 5] =
            [|row| row.id, |row| row.created, |row| row.version, |row| row.lease, |row| row.mark];
        Self {
            numbers: numbers.map(|number| rows.iter().map(number).collect()),
            keys: Unlogged(rows.iter().map(|row| &row.key[..]).collect()),
            values: Unlogged(rows.iter().map(|row| &row.value[..]).collect()),
        }
    }

    pub fn parameters(&self) -> Vec<Parameter<'_>> {
        let [id, created, version, lease, mark] = &self.numbers;
        vec![id, created, version, lease, mark, &self.keys, &self.values]
    }
}

/// Of several rows for one lease the last counts: one statement may not change a row twice.
pub fn lease_columns(leases: &[LeaseRow]) -> [Vec<i64>; 4] {
    let last: std::collections::BTreeMap<_, _> = leases.iter().map(|lease| (lease.id, lease)).collect();
    let numbers: [fn(&LeaseRow) -> i64; 4] = [|row| row.id, |row| row.ttl, |row| row.commits, |row| row.revision];
    numbers.map(|number| last.values().copied().map(number).collect())
}

/// The driver logs parameters at its debug level, and these hold Secrets.
struct Unlogged<'a>(Vec<&'a [u8]>);

impl fmt::Debug for Unlogged<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} strings", self.0.len())
    }
}

impl ToSql for Unlogged<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.reserve(self.0.iter().map(|bytes| bytes.len() + 4).sum());
        self.0.to_sql(kind, out)
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::BYTEA_ARRAY
    }

    to_sql_checked!();
}
