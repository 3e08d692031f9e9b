use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use coracle_etcd_api::KeyValue;
use prost::Message;

use super::*;
use crate::{Error, Fault};

/// How files that are mistaken for a snapshot begin: an offset, and the bytes there.
const LOOK_ALIKES: &[(usize, &[u8], &str)] = &[
    (0, b"SQLite format 3\0", "a SQLite database (save a snapshot of it with --endpoint sqlite://PATH)"),
    (16, b"\xed\xda\x0c\xed", "a snapshot in etcd's own format, as k3s and etcdctl write"),
    (0, b"PK\x03\x04", "a zip file, such as a compressed etcd snapshot of k3s"),
    (0, b"\x1f\x8b", "a gzip file (unpack it first)"),
];

/// Reads the header from a file's first [`OPENING_BYTES`]. Only [`Snapshot::verify`] shows that it is true.
pub(crate) fn header(start: &[u8]) -> Result<Header, Fault> {
    let number = |at: usize| start.get(at..).and_then(<[u8]>::first_chunk).copied().map(u32::from_le_bytes);
    if !start.starts_with(SKIPPABLE) || start.get(8..24) != Some(MAGIC) {
        let has = |at: usize, mark: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(mark));
        return Err(match LOOK_ALIKES.iter().find(|(at, mark, _)| has(*at, mark)) {
            Some((.., kind)) => Fault::Other(kind),
            None if start.len() < 24 && start.iter().zip(SKIPPABLE).all(|(a, b)| a == b) => Fault::Truncated,
            None => Fault::Other("some other kind of file"),
        });
    }
    let (length, format) = number(4).zip(number(24)).ok_or(Fault::Truncated)?;
    if format > FORMAT {
        return Err(Fault::Newer(format));
    }
    let json = start.get(28..(length as usize).saturating_add(8)).filter(|_| format == FORMAT);
    let header = json.and_then(|json| serde_json::from_slice::<Header>(json).ok());
    // These are printed.
    let is_plain = |header: &Header| {
        let texts = [&header.name, &header.node, &header.coracle, &header.kubernetes];
        header.revision > 0 && texts.iter().all(|text| !text.contains(char::is_control))
    };
    header.filter(is_plain).ok_or_else(|| Fault::damaged("its header cannot be read"))
}

/// The part of a file that the digest covers, hashed as it is read.
struct Covered {
    file: Arc<File>,
    at: u64,
    end: u64,
    digest: Context,
}

impl Read for Covered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (buffer.len() as u64).min(self.end - self.at) as usize;
        let read = self.file.read_at(&mut buffer[..wanted], self.at)?;
        self.digest.update(&buffer[..read]);
        self.at += read as u64;
        Ok(read)
    }
}

#[derive(Clone)]
struct Sealed {
    file: Arc<File>,
    end: u64,
    digest: [u8; 32],
}

impl Sealed {
    /// `None` if the file does not end as a snapshot does.
    fn find(file: File, size: u64) -> io::Result<Option<Self>> {
        let Some(end) = size.checked_sub(CLOSING_BYTES) else { return Ok(None) };
        let (mut closing, mut digest) = ([0; CLOSING.len()], [0; 32]);
        file.read_exact_at(&mut closing, end)?;
        file.read_exact_at(&mut digest, end + CLOSING.len() as u64)?;
        Ok((closing == *CLOSING).then(|| Self { file: Arc::new(file), end, digest }))
    }

    fn covered(&self) -> Covered {
        Covered { file: self.file.clone(), at: 0, end: self.end, digest: Context::new(&SHA256) }
    }

    fn check(&self, rest: &mut Covered) -> Result<(), Fault> {
        io::copy(rest, &mut io::sink())?;
        let matches = rest.digest.clone().finish().as_ref() == self.digest;
        if matches { Ok(()) } else { Err(Fault::damaged("its SHA-256 checksum does not match")) }
    }
}

/// A file of which every byte has been checked.
pub struct Snapshot {
    pub header: Header,
    pub keys: u64,
    pub leases: Vec<Lease>,
    /// False for one of etcd's own that does not tell its time.
    pub is_dated: bool,
    name: String,
    sealed: Sealed,
}

impl Snapshot {
    /// Blocks while it reads the whole file. `visit` sees each key, which means nothing unless this succeeds.
    pub fn open(path: &Path, visit: impl FnMut(&KeyValue)) -> Result<Self, Error> {
        Self::verify(Self::file(path)?, &path.display().to_string(), visit)
    }

    /// For [`verify`](Self::verify) or [`import`](Self::import).
    pub fn file(path: &Path) -> Result<File, Error> {
        // Opening a pipe would wait for a writer.
        let file = path.metadata().map_err(Fault::from).and_then(|found| match found.is_file() {
            true => Ok(File::open(path)?),
            false => Err(Fault::Other("a directory, a pipe or a device")),
        });
        file.map_err(|fault| fault.of(path.display()))
    }

    /// `None` if it is not known, or the clock is behind it.
    pub fn age(&self) -> Option<std::time::Duration> {
        self.header.age().filter(|_| self.is_dated)
    }

    /// As [`open`](Self::open). `name` is for messages.
    pub fn verify(file: File, name: &str, visit: impl FnMut(&KeyValue)) -> Result<Self, Error> {
        Self::read(file, name, visit).map_err(|fault| fault.of(name))
    }

    fn read(file: File, name: &str, mut visit: impl FnMut(&KeyValue)) -> Result<Self, Fault> {
        let size = file.metadata()?.len();
        let mut start = vec![0; size.min(OPENING_BYTES) as usize];
        file.read_exact_at(&mut start, 0)?;
        let (header, sealed) = match (header(&start), Sealed::find(file, size)?) {
            (Err(fault @ (Fault::Other(_) | Fault::Newer(_))), None) => return Err(fault),
            (_, None) => return Err(Fault::Truncated),
            (header, Some(sealed)) => {
                // First, so that damage is called damage wherever it lies.
                sealed.check(&mut sealed.covered())?;
                (header?, sealed)
            }
        };
        let mut snapshot = Self { header, keys: 0, leases: Vec::new(), is_dated: true, name: name.into(), sealed };
        let (mut keys, mut wanted) = (snapshot.records()?, HashSet::new());
        while let Some(key) = keys.read()? {
            wanted.extend(Some(key.lease).filter(|id| *id != 0));
            ensure(wanted.len() as u64 <= MAX_LEASES, "it has too many leases")?;
            visit(&key);
        }
        let is_there = |id: &i64| keys.leases.binary_search_by_key(id, |lease| lease.id).is_ok();
        ensure(wanted.iter().all(is_there), "a key's lease is missing")?;
        (snapshot.keys, snapshot.leases) = (keys.count, keys.leases);
        Ok(snapshot)
    }

    /// Reads the keys again. If the file has changed meanwhile, the last item is an error.
    pub fn read_keys(&self) -> Result<Keys, Error> {
        self.records().map_err(|fault| fault.of(&self.name))
    }

    fn records(&self) -> Result<Keys, Fault> {
        let mut records = zstd::Decoder::new(self.sealed.covered())?;
        records.window_log_max(WINDOW_LOG)?;
        Ok(Keys {
            records: BufReader::new(records),
            sealed: self.sealed.clone(),
            name: self.name.clone(),
            revision: self.header.revision,
            last: Bytes::new(),
            count: 0,
            bytes: 0,
            leases: Vec::new(),
            ended: false,
        })
    }
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::damaged(otherwise)) }
}

/// A snapshot's keys, in order.
pub struct Keys {
    records: BufReader<zstd::Decoder<'static, BufReader<Covered>>>,
    sealed: Sealed,
    name: String,
    revision: i64,
    last: Bytes,
    count: u64,
    bytes: u64,
    leases: Vec<Lease>,
    ended: bool,
}

impl Keys {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.records.read_exact(&mut bytes).map_err(Fault::damaged)?;
        Ok(bytes)
    }

    fn read(&mut self) -> Result<Option<KeyValue>, Fault> {
        loop {
            let [tag] = self.take()?;
            if tag == KEY {
                return self.key().map(Some);
            }
            let (first, second) = (i64::from_le_bytes(self.take()?), i64::from_le_bytes(self.take()?));
            if tag != LEASE {
                let counted = (END, self.count as i64, self.leases.len() as i64);
                ensure((tag, first, second) == counted, "its records do not add up")?;
                ensure(self.records.read(&mut [0]).map_err(Fault::damaged)? == 0, "something follows its end")?;
                self.sealed.check(self.records.get_mut().get_mut().get_mut())?;
                return Ok(None);
            }
            let is_next = first != 0 && self.leases.last().is_none_or(|last| last.id < first);
            ensure(is_next && (1..=MAX_TTL).contains(&second), "a lease is impossible")?;
            ensure((self.leases.len() as u64) < MAX_LEASES, "it has too many leases")?;
            self.leases.push(Lease { id: first, ttl: second });
        }
    }

    fn key(&mut self) -> Result<KeyValue, Fault> {
        let length = u32::from_le_bytes(self.take()?) as usize;
        self.count += 1;
        self.bytes += length as u64;
        let fits = length <= RECORD_BYTES && self.count <= MAX_KEYS && self.bytes <= MAX_BYTES;
        ensure(fits, "it is over the limit of 16,000,000 keys of 16 MiB each and 256 GiB in all")?;
        let mut message = vec![0; length];
        self.records.read_exact(&mut message).map_err(Fault::damaged)?;
        let key = KeyValue::decode(Bytes::from(message)).map_err(Fault::damaged)?;
        ensure(key.key > self.last, "its keys are out of order")?;
        let in_time = (1..=key.mod_revision).contains(&key.create_revision) && key.mod_revision <= self.revision;
        ensure(in_time && (1..i64::MAX / 2).contains(&key.version), "a key has impossible revisions")?;
        self.last = key.key.clone();
        Ok(key)
    }
}

impl Iterator for Keys {
    type Item = Result<KeyValue, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let item = self.read().map_err(|fault| fault.of(&self.name)).transpose();
        self.ended = !matches!(item, Some(Ok(_)));
        item
    }
}
