//! Targets for binary files. A fuzzer cannot guess a checksum, so these put true ones around its input.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use aws_lc_rs::digest::{SHA256, digest};
use coracle_backup::{Snapshot, StoppedEtcd};
use coracle_components::bundle::Bundle;

/// The path is good while the file is open.
fn in_memory(content: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).expect("a file"));
    file.write_all(content).and_then(|()| file.rewind()).expect("room in memory");
    let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
    (file, path)
}

fn sha256(bytes: &[u8]) -> Vec<u8> {
    digest(&SHA256, bytes).as_ref().to_vec()
}

fn first_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    let end = bytes.iter().position(|byte| *byte == b'\n');
    end.map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + 1..]))
}

fn import(content: &[u8]) {
    if let Ok(snapshot) = Snapshot::import(in_memory(content).0, "it", &std::env::temp_dir(), |_| {}) {
        let keys = snapshot.read_keys().expect("a second reading").map_while(Result::ok);
        assert_eq!(keys.count() as u64, snapshot.keys);
    }
}

/// A whole file, or a line of JSON for the header and then the records.
pub fn snapshot(bytes: &[u8]) {
    if !bytes.starts_with(b"{") {
        return import(bytes);
    }
    let (header, records) = first_line(bytes);
    let (length, records) = ((20 + header.len() as u32).to_le_bytes(), zstd::bulk::compress(records, 1).expect("zstd"));
    let covered = [b"\x5c\x2a\x4d\x18", &length[..], b"CORACLE-SNAPSHOT\x01\0\0\0", header, &records].concat();
    import(&[&covered[..], b"\x5c\x2a\x4d\x18\x28\0\0\0SHA-256:", &sha256(&covered)].concat());
}

/// The first 256 bytes of each of six pages, and then requests from the log, each after a byte for its length.
pub fn etcd_database(bytes: &[u8]) {
    const PAGES: usize = 6;
    let (starts, mut log) = bytes.split_at(bytes.len().min(PAGES * 256));
    let mut database = vec![0; PAGES * 4096];
    for (page, start) in database.chunks_mut(4096).zip(starts.chunks(256)) {
        page[..start.len()].copy_from_slice(start);
    }
    let fnv = |sum: u64, byte: &u8| (sum ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01B3);
    let checksum = database[16..72].iter().fold(0xCBF2_9CE4_8422_2325, fnv);
    database[72..80].copy_from_slice(&checksum.to_le_bytes());

    let (_file, path) = in_memory(&database);
    coracle_backup::etcd_revision(&path);
    let Ok(mut etcd) = StoppedEtcd::open(&path) else { return };
    while let Some(request) = log.split_off_first().and_then(|length| log.split_off(..usize::from(*length))) {
        let _ = etcd.apply(request);
    }
    etcd.keys("").for_each(drop);
    import(&[&database[..], &sha256(&database)].concat());
}

/// A whole file, or a line of JSON for the index and then the blobs, which start at byte 128.
pub fn bundle(bytes: &[u8]) {
    let content = if bytes.starts_with(b"{") { with_index(first_line(bytes)) } else { bytes.to_vec() };
    let (_file, path) = in_memory(&content);
    if let Ok(Some(bundle)) = Bundle::open(&path) {
        let _ = (bundle.verify(), bundle.licences(), bundle.index.minors());
    }
}

fn with_index((index, blobs): (&[u8], &[u8])) -> Vec<u8> {
    const MARK: &[u8] = b"\0coracle bundle\0";
    // An ELF header without tables, which states its own size.
    let mut executable = [0; 64];
    executable[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    executable[52] = 64;
    let (length, offset) = ((index.len() as u32).to_le_bytes(), (128 + blobs.len() as u64).to_le_bytes());
    [&executable[..], MARK, &1u32.to_le_bytes(), &length, &offset, &sha256(index), blobs, index, MARK].concat()
}
