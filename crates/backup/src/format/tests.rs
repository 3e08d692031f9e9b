use std::io::Write;
use std::os::unix::fs::FileExt;

use aws_lc_rs::digest::{SHA256, digest};
use coracle_etcd_api::KeyValue;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Error;

const FIXTURE: &[u8] = include_bytes!("../../fixtures/format-1.snapshot");

fn example() -> (Header, Vec<KeyValue>, Vec<Lease>) {
    let header = Header {
        name: "fixture".into(),
        node: "one".into(),
        time: "2026-01-02T03:04:05Z".parse().unwrap(),
        revision: 9,
        coracle: "0.1.0".into(),
        kubernetes: "1.34.0".into(),
    };
    let key = |key: &'static [u8], value: &'static [u8], lease| KeyValue {
        key: key.into(),
        value: value.into(),
        create_revision: 2,
        mod_revision: 7,
        version: 3,
        lease,
    };
    (header, vec![key(b"/a", b"", 0), key(b"/b\xff", b"\0value", -5)], vec![Lease { id: -5, ttl: 60 }])
}

fn write(header: &Header, keys: &[KeyValue], leases: &[Lease]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes, header, 1).unwrap();
    keys.iter().for_each(|key| writer.key(key).unwrap());
    writer.finish(leases).unwrap();
    bytes
}

fn read(bytes: &[u8]) -> Result<(Header, Vec<KeyValue>, Vec<Lease>), Error> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let snapshot = Snapshot::verify(file, "it", |_| {})?;
    let keys = snapshot.read_keys()?.collect::<Result<_, _>>()?;
    Ok((snapshot.header, keys, snapshot.leases))
}

fn refusal(bytes: &[u8]) -> String {
    read(bytes).unwrap_err().to_string()
}

fn sealed(covered: &[u8]) -> Vec<u8> {
    [covered, CLOSING, digest(&SHA256, covered).as_ref()].concat()
}

/// A file with a true checksum around any records.
fn with_records(records: &[u8]) -> Vec<u8> {
    let opening = 8 + u32::from_le_bytes(*FIXTURE[4..].first_chunk().unwrap()) as usize;
    sealed(&[&FIXTURE[..opening], &zstd::encode_all(records, 1).unwrap()].concat())
}

#[test]
fn format_1_stays_readable() {
    assert_eq!(read(FIXTURE).unwrap(), example());
}

#[test]
fn every_truncation_and_every_flipped_byte_is_refused() {
    for at in 0..FIXTURE.len() {
        assert!(refusal(&FIXTURE[..at]).contains("is truncated"), "cut at {at}");
        let mut flipped = FIXTURE.to_vec();
        flipped[at] ^= 0x10;
        let in_closing = (33..=48).contains(&(FIXTURE.len() - at));
        assert!(refusal(&flipped).contains(if in_closing { "its end" } else { "checksum" }), "flipped at {at}");
    }
}

#[test]
fn other_files_are_refused_by_name() {
    let mut newer = FIXTURE[..FIXTURE.len() - 48].to_vec();
    newer[24] = 2;
    assert!(refusal(&newer).contains("format 2, which is newer"));
    assert!(refusal(&sealed(&newer)).contains("format 2, which is newer"));
    assert!(refusal(b"SQLite format 3\0\x20\0").contains("a SQLite database"));
    assert!(refusal(&[&[0; 16][..], &0xED0C_DAED_u32.to_le_bytes(), &[0; 4096]].concat()).contains("etcd's own"));
    assert!(refusal(b"PK\x03\x04\x14\0").contains("zip"));
    assert!(refusal(b"hello").contains("not a Coracle snapshot"));
}

#[test]
fn a_true_checksum_does_not_excuse_impossible_contents() {
    let (header, keys, leases) = example();
    let future = KeyValue { mod_revision: 10, ..keys[0].clone() };
    assert!(refusal(&write(&header, &[future], &[])).contains("impossible revisions"));
    assert!(refusal(&write(&header, &[keys[0].clone(), keys[0].clone()], &[])).contains("out of order"));
    assert!(refusal(&write(&header, &keys, &[])).contains("lease is missing"));
    assert!(refusal(&write(&header, &keys, &[leases[0], leases[0]])).contains("lease is impossible"));
    assert!(refusal(&with_records(b"\x01\xff\xff\xff\xff")).contains("over the limit"));
    assert!(refusal(&with_records(&[0; 18])).contains("follows its end"));
}

#[test]
fn a_file_that_changes_after_it_was_verified_ends_in_an_error() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(FIXTURE).unwrap();
    let snapshot = Snapshot::verify(file.try_clone().unwrap(), "it", |_| {}).unwrap();
    file.write_all_at(b"?", 40).unwrap();
    assert!(snapshot.read_keys().unwrap().last().unwrap().is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn what_is_written_is_read(
        keys in btree_map(vec(any::<u8>(), 1..20), (vec(any::<u8>(), 0..300), 1..10_i64, 0..4_i64), 0..40),
        ttl in 1..=MAX_TTL,
    ) {
        let key = |(key, (value, revision, lease)): (Vec<u8>, (Vec<u8>, _, _))| KeyValue {
            key: key.into(), value: value.into(), create_revision: 1, mod_revision: revision, version: revision, lease,
        };
        let (header, keys) = (example().0, keys.into_iter().map(key).collect::<Vec<_>>());
        let leases: Vec<_> = (1..5).map(|id| Lease { id, ttl }).collect();
        prop_assert_eq!(read(&write(&header, &keys, &leases)).unwrap(), (header, keys, leases));
    }

    #[test]
    fn arbitrary_records_are_refused_without_a_panic(tag in 1..3_u8, length in 0..40_u32, rest in vec(any::<u8>(), 0..80)) {
        prop_assert!(read(&with_records(&[&[tag][..], &length.to_le_bytes(), &rest].concat())).is_err());
    }
}
