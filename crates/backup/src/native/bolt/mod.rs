//! bbolt, the file that etcd keeps its keys in: a B+ tree of buckets, each a B+ tree of its own. Only whole files are
//! read and written here.
//!
//! ```text
//! page    id 64  kind 16  elements 16  further pages 32, then the elements, then their keys and values
//! branch  offset of the key 32  its length 32  child page 64          offsets count from the element
//! leaf    is a bucket 32  offset of the key 32  its length 32  length of the value 32
//! bucket  root page 64  sequence 64, and with a root of zero its only page
//! meta    pages 0 and 1: magic 32  version 32  page size 32  flags 32  the root bucket
//!         free list's page 64  pages in use 64  transaction 64  FNV-1a of all that 64
//! ```

mod read;
mod write;

pub(super) use read::Reader;
pub(super) use write::Writer;

pub(super) const MAGIC: [u8; 4] = 0xED0C_DAED_u32.to_le_bytes();
const VERSION: u64 = 2;
/// Of a page's header, of an element, and of a bucket's.
const HEAD: usize = 16;
const META_BYTES: usize = 56;

const BRANCH: u64 = 1;
const LEAF: u64 = 2;
const META: u64 = 4;
const FREE_LIST: u64 = 16;

fn checksum(meta: &[u8]) -> u64 {
    meta.iter().fold(0xCBF2_9CE4_8422_2325, |sum, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01B3))
}
