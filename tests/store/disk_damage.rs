//! A damaged file is kept as it is, and the error says how to get the data back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use coracle_etcd_api::RangeRequest;
use tonic::Code;

use crate::disk_rig::*;
use crate::rig::{Served, scratch};

const PAGE: usize = 8192;
const FILES: [&str; 2] = ["state.db", "state.db-wal"];
const REMEDY: &str = "coracle snapshot restore";

fn read(directory: &Path) -> [Vec<u8>; 2] {
    FILES.map(|name| fs::read(directory.join(name)).unwrap_or_default())
}

/// In every copy, as a page that has split keeps stale ones.
fn flip(content: &mut [u8], needle: &[u8]) {
    let is_copy = |&at: &usize| content[at] == needle[0] && content[at..].starts_with(needle);
    let copies: Vec<_> = (0..content.len()).filter(is_copy).collect();
    assert!(!copies.is_empty());
    copies.into_iter().for_each(|at| content[at + needle.len() / 2] ^= 1);
}

fn start_on(files: &[Vec<u8>; 2], check: impl FnOnce(Result<Served, String>, &Path)) {
    let directory = scratch();
    for (name, content) in FILES.iter().zip(files) {
        fs::write(directory.path().join(name), content).unwrap();
    }
    check(Served::try_start(&endpoint(directory.path()), &[]), directory.path());
}

#[tokio::test]
async fn a_damaged_file_is_refused_and_unchanged() {
    let directory = scratch();
    let mut store = Served::start(&endpoint(directory.path()), &[]);
    write(&store.kv(), (0..60).map(|n| put(format!("/registry/key-{n}"), noise(n, 2048)))).await.unwrap();
    write(&store.kv(), [put("long", noise(99, 40_000))]).await.unwrap();
    store.stop();
    let stopped = read(directory.path());
    store = Served::start(&endpoint(directory.path()), &[]);
    for n in 100..110 {
        write(&store.kv(), [put("late", noise(n, 100))]).await.unwrap();
    }
    store.kill();
    let crashed = read(directory.path());

    type Damage = fn(&mut Vec<u8>);
    let to_the_file: [(&str, Damage); 10] = [
        ("header", |file| file[..100].fill(0xa5)),
        ("application id", |file| file[68] ^= 1),
        ("middle page", |file| file[12 * PAGE..13 * PAGE].copy_from_slice(&noise(1, PAGE))),
        ("half", |file| file.truncate(file.len() / 2)),
        ("last bytes", |file| file.truncate(file.len() - 3000)),
        ("emptied", Vec::clear),
        ("zeroed", |file| file.fill(0)),
        ("a bit of a value", |file| flip(file, &noise(30, 64))),
        ("a bit of a long value", |file| flip(file, &noise(99, 40_000)[30_000..30_016])),
        ("a bit of a key", |file| flip(file, b"/registry/key-30")),
    ];
    let to_the_log: [(&str, Damage); 4] = [
        ("garbage", |log| *log = noise(1, log.len()).into()),
        ("zeroed", |log| log.fill(0)),
        ("header", |log| log[17] ^= 1),
        ("an early commit", |log| flip(log, &noise(102, 100))),
    ];
    let refused = |files: &[Vec<u8>; 2], which: usize, (name, damage): (&str, Damage)| {
        let mut files = files.clone();
        damage(&mut files[which]);
        start_on(&files, |outcome, directory| {
            let log = outcome.err().unwrap_or_else(|| panic!("{}, {name}: the store started", FILES[which]));
            assert!(log.contains("is damaged") && log.contains(REMEDY), "{name}: {log}");
            assert!(read(directory) == files, "{name}: a file changed");
        });
    };
    to_the_file.into_iter().for_each(|damage| refused(&stopped, 0, damage));
    // The write-ahead log holds sound copies of the last pages. It must not be folded into a damaged file.
    let elsewhere = to_the_file.into_iter().filter(|(name, _)| !["last bytes", "a bit of a key"].contains(name));
    elsewhere.for_each(|damage| refused(&crashed, 0, damage));
    to_the_log.into_iter().for_each(|damage| refused(&crashed, 1, damage));

    // A torn last commit is what a power cut leaves, and no damage.
    let mut torn = crashed;
    flip(&mut torn[1], &noise(109, 100));
    start_on(&torn, |outcome, _| assert!(outcome.unwrap().log().contains("revision=12")));
}

#[tokio::test]
async fn in_a_file_too_large_to_check_at_start_the_first_damaged_read_stops_writes() {
    let directory = scratch();
    let path = directory.path().join(FILES[0]);
    let mut store = Served::start(&endpoint(directory.path()), &[]);
    let (kv, value) = (store.kv(), noise(1, MIB as usize));
    write(&kv, [put("hurt", noise(2, 2048))]).await.unwrap();
    for n in 0..257 {
        write(&kv, [put(format!("sound{n}"), value.clone())]).await.unwrap();
    }
    drop(kv);
    store.stop();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    let mut start = vec![0; 1200 * PAGE];
    file.read_exact_at(&mut start, 0).unwrap();
    flip(&mut start, &noise(2, 64));
    file.write_all_at(&start, 0).unwrap();
    let modified = || file.metadata().unwrap().modified().unwrap();
    let before = modified();

    store = Served::start(&endpoint(directory.path()), &[]);
    let get = async |key: &'static str| store.kv().range(RangeRequest { key: key.into(), ..Default::default() }).await;
    write(&store.kv(), [put("early", "")]).await.unwrap();
    for status in [get("hurt").await.unwrap_err(), write(&store.kv(), [put("late", "")]).await.unwrap_err()] {
        assert!(status.code() == Code::DataLoss && status.message().contains(REMEDY), "{status}");
    }
    assert_eq!(get("sound7").await.unwrap().into_inner().kvs[0].value, value);
    assert!(store.log().contains(REMEDY));
    store.stop();
    assert_eq!(modified(), before);

    file.set_len(257 * MIB).unwrap();
    fs::remove_file(directory.path().join(FILES[1])).unwrap();
    assert!(Served::try_start(&endpoint(directory.path()), &[]).err().unwrap().contains(REMEDY));
}
