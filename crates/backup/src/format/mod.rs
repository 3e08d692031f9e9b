//! The snapshot file. It is three zstd frames, of which `zstd -d` skips the first and the last.
//!
//! ```text
//! opening   skippable frame: "CORACLE-SNAPSHOT", the format, and the header as JSON
//! records   one compressed frame: keys in ascending order, leases in ascending order, an end
//!             1  length  etcd's KeyValue message
//!             2  id  time to live
//!             0  number of keys  number of leases
//! closing   skippable frame: "SHA-256:", and the digest of all that came before this frame
//! ```
//!
//! Numbers are little-endian. The format and lengths have 32 bits, the rest 64.

mod read;
#[cfg(test)]
mod tests;
mod write;

use jiff::Timestamp;
pub(crate) use read::header;
pub use read::{Keys, Snapshot};
use serde::{Deserialize, Serialize};
pub(crate) use write::Writer;

const FORMAT: u32 = 1;
const SKIPPABLE: &[u8; 4] = b"\x5c\x2a\x4d\x18";
const MAGIC: &[u8; 16] = b"CORACLE-SNAPSHOT";
const CLOSING: &[u8; 16] = b"\x5c\x2a\x4d\x18\x28\0\0\0SHA-256:";
const CLOSING_BYTES: u64 = 48;

const END: u8 = 0;
const KEY: u8 = 1;
const LEASE: u8 = 2;

/// The whole opening frame lies within this many bytes.
pub(crate) const OPENING_BYTES: u64 = 4096;
/// etcd takes 1.5 MiB by default, and advises against more than 10.
pub(crate) const RECORD_BYTES: usize = 16 << 20;
const MAX_KEYS: u64 = 16_000_000;
const MAX_LEASES: u64 = 4_000_000;
/// Of all records, uncompressed.
pub(crate) const MAX_BYTES: u64 = 256 << 30;
/// The decompressor gets at most 8 MiB.
const WINDOW_LOG: u32 = 23;
/// As in etcd.
const MAX_TTL: i64 = 9_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    pub node: String,
    #[serde(with = "rfc3339")]
    pub time: Timestamp,
    pub revision: i64,
    pub coracle: String,
    pub kubernetes: String,
}

impl Header {
    /// `None` if the clock is behind it.
    pub fn age(&self) -> Option<std::time::Duration> {
        Timestamp::now().duration_since(self.time).try_into().ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: i64,
    /// Seconds, as granted.
    pub ttl: i64,
}

mod rfc3339 {
    use jiff::Timestamp;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(time)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
