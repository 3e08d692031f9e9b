use std::io::{self, Write};

use aws_lc_rs::digest::{Context, SHA256};
use coracle_etcd_api::KeyValue;
use prost::Message;

use super::*;
use crate::Error;

struct Hashed<W>(W, Context);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Refuses what the reader would refuse for its size, so that no snapshot turns out useless when it is needed.
pub(crate) struct Writer<W: Write> {
    records: zstd::Encoder<'static, Hashed<W>>,
    keys: u64,
    bytes: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(file: W, header: &Header, level: i32) -> io::Result<Self> {
        let (mut file, json) = (Hashed(file, Context::new(&SHA256)), serde_json::to_vec(header)?);
        let length = (MAGIC.len() + 4 + json.len()) as u32;
        file.write_all(&[&SKIPPABLE[..], &length.to_le_bytes(), MAGIC, &FORMAT.to_le_bytes(), &json].concat())?;
        Ok(Self { records: zstd::Encoder::new(file, level)?, keys: 0, bytes: 0 })
    }

    pub fn key(&mut self, key: &KeyValue) -> Result<(), Error> {
        let message = key.encode_to_vec();
        self.keys += 1;
        self.bytes += message.len() as u64;
        if self.keys > MAX_KEYS || self.bytes > MAX_BYTES || message.len() > RECORD_BYTES {
            return Err(Error::TooLarge("16,000,000 keys of 16 MiB each and 256 GiB in all"));
        }
        self.records.write_all(&[&[KEY][..], &(message.len() as u32).to_le_bytes()].concat())?;
        Ok(self.records.write_all(&message)?)
    }

    pub fn finish(mut self, leases: &[Lease]) -> Result<(), Error> {
        if leases.len() as u64 > MAX_LEASES {
            return Err(Error::TooLarge("4,000,000 leases"));
        }
        let end = (END, self.keys as i64, leases.len() as i64);
        for (tag, first, second) in leases.iter().map(|lease| (LEASE, lease.id, lease.ttl)).chain([end]) {
            self.records.write_all(&[&[tag][..], &first.to_le_bytes(), &second.to_le_bytes()].concat())?;
        }
        let Hashed(mut file, digest) = self.records.finish()?;
        Ok(file.write_all(&[CLOSING, digest.finish().as_ref()].concat())?)
    }
}
