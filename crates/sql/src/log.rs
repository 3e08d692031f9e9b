//! What every database offers the store.

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

/// The format of the tables, recorded in them.
pub const FORMAT: i64 = 1;

/// The one row that says how far the log has come. Every commit rewrites it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// Random, and new after a restore.
    pub identity: i64,
    /// Counts commits, also those that change only leases.
    pub commits: i64,
    pub revision: i64,
    /// -1 until the first compaction.
    pub compacted: i64,
    /// The wrapping sum of the marks of all rows ever written. It shows a reader that it has missed none, and that
    /// the database has not gone back in time.
    pub sum: i64,
}

/// One change to one key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// Orders the log.
    pub id: i64,
    pub key: Bytes,
    pub created: i64,
    pub version: i64,
    pub lease: i64,
    /// Random.
    pub mark: i64,
    /// Empty when values were not asked for.
    pub value: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseRow {
    pub id: i64,
    /// Zero once revoked: the row stays for a while, so that other servers learn of it.
    pub ttl: i64,
    /// `Head::commits` of the commit that last granted, renewed or revoked it.
    pub commits: i64,
    /// `Head::revision` of that commit.
    pub revision: i64,
}

/// What a server has seen.
#[derive(Clone, Copy, Debug)]
pub struct Since {
    /// Rows with this id or a greater one are wanted.
    pub id: i64,
    /// Leases with a greater `commits` are wanted.
    pub commits: i64,
    /// At most this many rows, the first by id.
    pub limit: i64,
}

/// One consistent and durable view of what is new. Rows are in order, and have no values.
#[derive(Clone, Debug, Default)]
pub struct News {
    pub head: Head,
    pub rows: Vec<Row>,
    pub leases: Vec<LeaseRow>,
}

pub struct Commit<'a> {
    /// `Head::commits` as `lock` gave it. If the database holds another, nothing is stored.
    pub after: i64,
    pub head: Head,
    pub rows: &'a [Row],
    /// Each replaces the row with its id.
    pub leases: &'a [LeaseRow],
    /// Removes the rows of revoked leases whose `revision` is below `head.compacted`.
    pub forget_revoked: bool,
}

/// Never holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// May pass by itself: no route, no answer, a restart, a standby, a lock that was not had in time.
    #[error("{0}")]
    Unavailable(String),
    /// The database is out of space.
    #[error("{0}")]
    Full(String),
    /// Needs a person: a wrong password, a certificate that does not verify, missing rights, another program's
    /// tables, a newer format. The text names the fix.
    #[error("{0}")]
    Refused(String),
    /// Tables or rows of ours are gone. Only `replace` still works.
    #[error("the datastore is damaged: {0}; bring it back with `coracle snapshot restore`")]
    Damaged(String),
}

pub type Outcome<'a, T> = BoxFuture<'a, Result<T, Error>>;
pub type Wake = std::sync::Arc<dyn Fn() + Send + Sync>;

/// After any error a connection is dropped, which releases its lock. Every call ends in bounded time.
pub trait Connection: Send {
    /// Makes the tables, with this head, unless they exist. Safe when several servers do it at once.
    fn create(&mut self, head: Head) -> Outcome<'_, ()>;
    /// A sentence for each setting under which the database could lose a commit that it has acknowledged.
    fn durability_warnings(&mut self) -> Outcome<'_, Vec<String>>;
    /// Calls `wake` whenever another connection has committed. False if this database cannot tell, and must be polled.
    fn listen(&mut self, wake: Wake) -> Outcome<'_, bool>;
    /// Visits every row in order, without values, in one consistent and durable view. Returns that view's head and
    /// its leases.
    fn load<'a>(&'a mut self, visit: &'a mut (dyn FnMut(Row) + Send)) -> Outcome<'a, (Head, Vec<LeaseRow>)>;
    /// Takes no lock. Sees every commit that was acknowledged before the call.
    fn peek(&mut self, since: Since) -> Outcome<'_, News>;
    /// Takes the write lock, until `commit` or `unlock`. The database takes it away from a holder that falls silent.
    fn lock(&mut self, since: Since) -> Outcome<'_, News>;
    /// Returns once it is durable, and releases the lock.
    fn commit<'a>(&'a mut self, commit: Commit<'a>) -> Outcome<'a, ()>;
    fn unlock(&mut self) -> Outcome<'_, ()>;
    /// In the order asked for; `None` where there is no such row. Also works under the lock.
    fn values<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, Vec<Option<Bytes>>>;
    /// At most `limit` rows with `from <= id < to`, in order and without values, and `Head::compacted` as it was then
    /// or later.
    fn history(&mut self, from: i64, to: i64, limit: i64) -> Outcome<'_, (Vec<Row>, i64)>;
    /// Removes rows, all or none, without the lock. Other servers remove the same ones at the same time.
    fn delete<'a>(&'a mut self, ids: &'a [i64]) -> Outcome<'a, ()>;
    /// Makes the space of deleted rows reusable. May take minutes, and blocks no other connection.
    fn vacuum(&mut self) -> Outcome<'_, ()>;
    /// What the tables take on disk.
    fn size_bytes(&mut self) -> Outcome<'_, u64>;
    /// The addresses of the other connections that Coracle has to this database.
    fn others(&mut self) -> Outcome<'_, Vec<String>>;
    /// Replaces everything, all or nothing, under the write lock. An error in `rows` leaves it as it was.
    fn replace<'a>(
        &'a mut self,
        head: Head,
        leases: &'a [LeaseRow],
        rows: BoxStream<'a, Result<Row, Error>>,
    ) -> Outcome<'a, ()>;
}
