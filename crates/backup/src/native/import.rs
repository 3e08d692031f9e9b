//! Turns a snapshot of k3s or etcdctl into one of ours.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA256};
use coracle_etcd_api::KeyValue;
use jiff::Timestamp;
use prost::Message;

use super::{STAMP_BYTES, StoredLease, bolt, compacted, revision_of};
use crate::directory::check_room;
use crate::format::{MAX_BYTES, Writer};
use crate::save::SHORTEST_TTL;
use crate::{Error, Fault, Header, Lease, Snapshot};

const ZIP: &[u8] = b"PK\x03\x04";
/// Of a zip entry's header, before its name.
const ZIP_HEADER: usize = 30;
const CHUNK: u64 = 4 << 20;
/// etcd's API is from 2016, so a smaller number in a name is no time.
const EARLIEST_SECOND: i64 = 1_450_000_000;

impl Snapshot {
    /// As [`verify`](Self::verify), but also takes etcd's own format, zipped or not. That needs room in `scratch`.
    pub fn import(file: File, name: &str, scratch: &Path, visit: impl FnMut(&KeyValue)) -> Result<Self, Error> {
        let start = opening(&file);
        let file = match start.starts_with(ZIP) {
            true => unzip(file, &start, name, scratch)?,
            false => file,
        };
        if opening(&file)[16..20] != bolt::MAGIC {
            return Self::verify(file, name, visit);
        }
        check_digest(&file).map_err(|fault| fault.of(name))?;
        check_room(scratch, file.metadata()?.len())?;
        let (ours, time) = (scratch_file(scratch)?, time_in(name));
        convert(&file, &ours, name, time)?;
        let mut snapshot = Self::verify(ours, name, visit)?;
        snapshot.is_dated = time.is_some();
        Ok(snapshot)
    }
}

/// Zeros if the file is too short to be either kind.
fn opening(file: &File) -> [u8; ZIP_HEADER] {
    let mut start = [0; ZIP_HEADER];
    file.read_exact_at(&mut start, 0).map_or([0; ZIP_HEADER], |()| start)
}

fn scratch_file(scratch: &Path) -> io::Result<File> {
    tempfile::tempfile_in(scratch).map_err(|error| coracle_host::fs::context("write in", scratch, error))
}

/// k3s ends a snapshot's name with its time. The file's own times change with every copy.
pub(super) fn time_in(name: &str) -> Option<Timestamp> {
    let (_, second) = name.strip_suffix(".zip").unwrap_or(name).rsplit_once('-')?;
    let time = Timestamp::from_second(second.parse().ok().filter(|second| *second > EARLIEST_SECOND)?).ok()?;
    (time <= Timestamp::now()).then_some(time)
}

/// The first entry, which is k3s's only one. The snapshot in it has a checksum of its own.
fn unzip(mut file: File, header: &[u8; ZIP_HEADER], name: &str, scratch: &Path) -> Result<File, Error> {
    let short = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
    file.seek(SeekFrom::Start(ZIP_HEADER as u64 + short(26) + short(28)))?;
    let is_encrypted = short(6) & 1 == 1;
    let mut entry: Box<dyn Read> = match (short(8), short(18) | (short(20) << 16)) {
        (8, _) if !is_encrypted => Box::new(flate2::bufread::DeflateDecoder::new(BufReader::new(file))),
        (0, size @ 1..) if !is_encrypted => Box::new(file.take(size)),
        _ => return Err(Fault::Other("a zip file of another kind than k3s writes (unpack it first)").of(name)),
    };
    let (mut unpacked, mut chunk) = (scratch_file(scratch)?, Vec::new());
    for _ in 0..MAX_BYTES / CHUNK {
        chunk.clear();
        if entry.by_ref().take(CHUNK).read_to_end(&mut chunk).map_err(|error| Fault::damaged(error).of(name))? == 0 {
            return Ok(unpacked);
        }
        check_room(scratch, CHUNK)?;
        unpacked.write_all(&chunk)?;
    }
    Err(Error::TooLarge("256 GiB"))
}

/// A snapshot is whole pages and their SHA-256.
fn check_digest(file: &File) -> Result<(), Fault> {
    let (size, mut stated, mut digest) = (file.metadata()?.len(), [0; 32], Context::new(&SHA256));
    if size % 512 != 32 {
        return Err(Fault::Truncated);
    }
    let end = size - 32;
    for from in (0..end).step_by(CHUNK as usize) {
        let mut chunk = vec![0; CHUNK.min(end - from) as usize];
        file.read_exact_at(&mut chunk, from)?;
        digest.update(&chunk);
    }
    file.read_exact_at(&mut stated, end)?;
    if digest.finish().as_ref() == stated { Ok(()) } else { Err(Fault::damaged("its SHA-256 checksum does not match")) }
}

#[derive(Default)]
pub(super) struct Survey {
    pub revision: i64,
    /// Where the last change of each live key lies, and its length.
    pub live: BTreeMap<Vec<u8>, (u64, usize)>,
    pub ttls: BTreeMap<i64, i64>,
}

pub(super) fn survey(file: &File) -> Result<Survey, Fault> {
    let database = bolt::Reader::open(file)?;
    let mut survey = Survey { revision: compacted(&database)?, ..Survey::default() };
    database.each("key", &mut |stamp, change, at| {
        survey.revision = survey.revision.max(revision_of(stamp)?);
        let key = KeyValue::decode(change).map_err(Fault::damaged)?.key.to_vec();
        match stamp.len() > STAMP_BYTES {
            true => survey.live.remove(&key),
            false => survey.live.insert(key, (at, change.len())),
        };
        Ok(())
    })?;
    database.each("lease", &mut |_, lease, _| {
        let StoredLease { id, ttl } = StoredLease::decode(lease).map_err(Fault::damaged)?;
        survey.ttls.insert(id, ttl.max(SHORTEST_TTL));
        Ok(())
    })?;
    Ok(survey)
}

fn convert(file: &File, ours: &File, name: &str, time: Option<Timestamp>) -> Result<(), Error> {
    let Survey { revision, live, mut ttls } = survey(file).map_err(|fault| fault.of(name))?;
    let (time, (coracle, kubernetes)) = (time.unwrap_or_default(), Default::default());
    let header = Header { name: "imported".into(), node: "etcd".into(), time, revision, coracle, kubernetes };
    let mut buffered = BufWriter::new(ours);
    let mut writer = Writer::new(&mut buffered, &header, 1)?;
    for (at, length) in live.into_values() {
        let mut change = vec![0; length];
        file.read_exact_at(&mut change, at)?;
        let key = KeyValue::decode(&change[..]).map_err(|error| Fault::damaged(error).of(name))?;
        if key.lease != 0 {
            ttls.entry(key.lease).or_insert(SHORTEST_TTL);
        }
        writer.key(&key)?;
    }
    writer.finish(&ttls.into_iter().map(|(id, ttl)| Lease { id, ttl }).collect::<Vec<_>>())?;
    Ok(buffered.flush()?)
}
