//! etcd's own database: read from the snapshots of k3s and etcdctl, and written for a new member to start on.
//!
//! Its bucket `key` holds every change by its revision, `lease` the leases by their id, and `meta` how far it is
//! compacted. Everything here blocks.

mod bolt;
mod import;
mod stopped;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use coracle_etcd_api::KeyValue;
use prost::Message;
pub use stopped::StoppedEtcd;

use crate::{Fault, Lease};

const COMPACTED: [&str; 2] = ["finishedCompactRev", "scheduledCompactRev"];
/// Two numbers with a `_` between them. A deletion has a `t` after that.
const STAMP_BYTES: usize = 17;

#[derive(Message)]
struct StoredLease {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(int64, tag = "2")]
    ttl: i64,
}

fn stamp(revision: i64, step: usize) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &(step as u64).to_be_bytes()].concat()
}

fn revision_of(stamp: &[u8]) -> Result<i64, Fault> {
    let is_stamp = stamp.len() >= STAMP_BYTES && stamp[8] == b'_';
    let revision = stamp.first_chunk().filter(|_| is_stamp).copied().map(i64::from_be_bytes);
    // The log's requests count on from it.
    revision.filter(|revision| *revision < i64::MAX / 2).ok_or_else(|| Fault::damaged("a revision cannot be read"))
}

fn compacted(database: &bolt::Reader) -> Result<i64, Fault> {
    let mut latest = 1;
    database.each("meta", &mut |name, value, _| {
        if COMPACTED.iter().any(|known| known.as_bytes() == name) {
            latest = latest.max(revision_of(value)?);
        }
        Ok(())
    })?;
    Ok(latest)
}

/// The last revision in the database of a stopped etcd, if that can be read.
pub fn etcd_revision(database: &Path) -> Option<i64> {
    let file = File::open(database).ok()?;
    let database = bolt::Reader::open(&file).ok()?;
    let mut latest = compacted(&database).ok()?;
    // What comes before any damage still counts.
    let _ = database.each("key", &mut |stamp, _, _| revision_of(stamp).map(|revision| latest = latest.max(revision)));
    Some(latest)
}

/// Writes a database without members, at `revision` and compacted up to it. The keys keep their revisions, and may
/// come in any order: they are sorted through a file in `scratch`.
pub fn write_etcd_database(
    file: &File,
    scratch: &Path,
    revision: i64,
    leases: &[Lease],
    keys: impl Iterator<Item = io::Result<KeyValue>>,
) -> io::Result<()> {
    let spool = tempfile::tempfile_in(scratch)?;
    let (mut spooling, mut places, mut end) = (BufWriter::new(&spool), Vec::new(), 0);
    for key in keys {
        let key = key?;
        if !(1..=revision).contains(&key.mod_revision) {
            return Err(io::Error::other("a key is from after the revision"));
        }
        let message = key.encode_to_vec();
        spooling.write_all(&message)?;
        places.push((key.mod_revision, end, message.len()));
        end += message.len() as u64;
    }
    spooling.flush()?;
    places.sort_unstable();

    let mut database = bolt::Writer::new(file);
    let changes = places.iter().enumerate().map(|(step, &(revision, at, length))| {
        let mut message = vec![0; length];
        spool.read_exact_at(&mut message, at).map(|()| (stamp(revision, step), message))
    });
    database.bucket("key", changes)?;
    let stored = |&Lease { id, ttl }: &Lease| (id.to_be_bytes().to_vec(), StoredLease { id, ttl }.encode_to_vec());
    let mut leases: Vec<_> = leases.iter().map(stored).collect();
    leases.sort();
    database.bucket("lease", leases.into_iter().map(Ok))?;
    database.bucket("meta", COMPACTED.into_iter().map(|name| Ok((name.into(), stamp(revision, 0)))))?;
    database.finish()
}
