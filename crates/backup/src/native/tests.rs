//! A real etcd's view of these files is tested with the commands.

use aws_lc_rs::digest::{SHA256, digest};
use proptest::prelude::*;

use super::*;
use crate::{Error, Snapshot};

fn key(number: usize, size: usize) -> KeyValue {
    let (key, value) = (format!("/{number:06}").into(), vec![number as u8; size].into());
    KeyValue { key, value, create_revision: 1, mod_revision: 1 + (number as i64 * 7) % 90, version: 3, lease: -5 }
}

fn database(keys: &[KeyValue]) -> Vec<u8> {
    let (file, leases) = (tempfile::NamedTempFile::new().unwrap(), [Lease { id: -5, ttl: 60 }]);
    write_etcd_database(file.as_file(), &std::env::temp_dir(), 100, &leases, keys.iter().cloned().map(Ok)).unwrap();
    assert_eq!(etcd_revision(file.path()), Some(100));
    std::fs::read(file.path()).unwrap()
}

fn sealed(database: &[u8]) -> Vec<u8> {
    [database, digest(&SHA256, database).as_ref()].concat()
}

fn import(bytes: &[u8]) -> Result<Snapshot, Error> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Snapshot::import(file, "it", &std::env::temp_dir(), |_| {})
}

fn assert_comes_back(keys: &[KeyValue]) {
    let snapshot = import(&sealed(&database(keys))).unwrap();
    assert_eq!((snapshot.header.revision, snapshot.age()), (100, None));
    assert_eq!(snapshot.leases, [Lease { id: -5, ttl: 60 }]);
    assert!(snapshot.read_keys().unwrap().map(Result::unwrap).eq(keys.iter().cloned()));
}

#[test]
fn a_tree_of_three_levels_comes_back() {
    assert_comes_back(&(0..500).map(|number| key(number, 3000)).collect::<Vec<_>>());
}

#[test]
fn a_cut_or_changed_snapshot_is_refused() {
    let mut bytes = sealed(&database(&[key(1, 10)]));
    let refusal = |bytes: &[u8]| import(bytes).err().unwrap().to_string();
    assert!(refusal(&bytes[..8192]).contains("truncated"));
    assert!(refusal(&sealed(&bytes[..8192])).contains("truncated"));
    bytes[3 * 4096 + 60] ^= 1;
    assert!(refusal(&bytes).contains("checksum"));
}

#[test]
fn noise_in_a_damaged_database_is_not_taken_for_a_revision() {
    let (file, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), database(&[key(1, 10)]));
    // The first key's stamp, after the page's header and its one element.
    bytes[3 * 4096 + 32..][..STAMP_BYTES].fill(0x7F);
    std::fs::write(file.path(), bytes).unwrap();
    assert_eq!(etcd_revision(file.path()), Some(100));
}

#[test]
fn elements_that_share_their_bytes_are_refused() {
    let mut bytes = database(&[key(1, 3000), key(14, 10)]);
    // The second element becomes the first, whose offset counts from 16 bytes earlier.
    let elements = 3 * 4096 + 16;
    bytes.copy_within(elements..elements + 16, elements + 16);
    bytes[elements + 20] -= 16;
    assert!(import(&sealed(&bytes)).err().unwrap().to_string().contains("do not fit together"));
}

#[test]
fn only_a_past_time_at_the_end_of_a_name_dates_a_snapshot() {
    let second = |name| import::time_in(name).map(|time| time.as_second());
    assert_eq!(second("/a/on-demand-node-1-1700000000.zip"), Some(1_700_000_000));
    assert_eq!([second("backup-1"), second("a-99999999999"), second("snapshot.db")], [None; 3]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: prop::test_runner::RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn keys_of_any_size_come_back(sizes in prop::collection::vec(prop_oneof![0..200usize, 3900..9000usize], 0..40)) {
        assert_comes_back(&sizes.into_iter().enumerate().map(|(number, size)| key(number, size)).collect::<Vec<_>>());
    }

    #[test]
    fn damage_behind_a_true_checksum_invents_no_keys(
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..80usize, any::<u8>()), 1..6),
    ) {
        let mut bytes = database(&(0..12).map(|number| key(number, 1500)).collect::<Vec<_>>());
        for (page, offset, byte) in damage {
            let at = page.index(bytes.len() / 4096) * 4096 + offset;
            bytes[at] = byte;
        }
        prop_assert!(import(&sealed(&bytes)).map_or(0, |snapshot| snapshot.keys) <= 12);
    }
}
