//! Which files and endpoints open, and that a refused file stays as it was.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;

use super::*;
use crate::{EndpointError, OpenError};

const FORMAT_1: &[u8] = include_bytes!("../../fixtures/format-1.db");
const FORMAT_2: &[u8] = include_bytes!("../../fixtures/format-2.db");

async fn refusal(content: &[u8], sql: &str) -> OpenError {
    let directory = directory();
    let path = database(&directory);
    fs::write(&path, content).unwrap();
    if !sql.is_empty() {
        rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    }
    let before = fs::read(&path).unwrap();
    let error = Store::open(&Endpoint::sqlite(&path)).await.err().expect("the file opened");
    assert!(fs::read(&path).unwrap() == before, "the file changed");
    error
}

/// Each fixture's history: a=1, a=2, b=leased (lease 7, 600 s), c=gone, delete c, then a compaction at 3.
#[tokio::test]
async fn a_file_of_each_format_opens_and_keeps_its_format() {
    opens(FORMAT_1).await;
    opens(FORMAT_2).await;
}

async fn opens(fixture: &[u8]) {
    let directory = directory();
    fs::write(database(&directory), fixture).unwrap();
    let server = Server::open(directory, Options::default()).await;
    let a = KeyValue { key: bytes("a"), value: bytes("2"), create_revision: 2, mod_revision: 3, version: 2, lease: 0 };
    let b =
        KeyValue { key: bytes("b"), value: bytes("leased"), create_revision: 4, mod_revision: 4, version: 1, lease: 7 };
    assert_eq!(server.range(everything()).await.kvs, [a, b]);
    assert_eq!(server.range(RangeRequest { revision: 5, ..get("c") }).await.kvs[0].value, "gone");
    assert_eq!(server.store.stats().compacted, 3);
    server.leases().lease_revoke(LeaseRevokeRequest { id: 7 }).await.unwrap();
    assert_eq!((server.store.stats().revision, server.store.stats().keys), (7, 1));
    server.compact(server.put("a", "3").await).await;
    let server = server.restart().await;
    assert_eq!(server.range(get("a")).await.kvs[0].value, "3");
    let user_version = 60..64;
    assert_eq!(fs::read(database(&server.stop().await)).unwrap()[user_version.clone()], fixture[user_version]);
}

#[tokio::test]
async fn files_of_other_programs_and_newer_releases_are_refused_by_name() {
    let newer = refusal(FORMAT_1, "PRAGMA user_version = 3").await;
    assert!(matches!(newer, OpenError::NewerFormat { found: 3, supported: 2, .. }), "{newer}");
    let kine = refusal(b"", "PRAGMA journal_mode = WAL; CREATE TABLE kine (id INTEGER PRIMARY KEY)").await;
    assert!(matches!(kine, OpenError::Kine { .. }), "{kine}");
    let foreign = refusal(b"", "CREATE TABLE recipes (name)").await;
    assert!(matches!(foreign, OpenError::Foreign { .. }), "{foreign}");
}

#[tokio::test]
async fn a_damaged_file_is_refused_and_kept() {
    let mut cases = vec![
        (Vec::new(), ""),
        (b"not a database at all".repeat(100), ""),
        (FORMAT_1[..FORMAT_1.len() / 2].to_vec(), ""),
        (FORMAT_1.to_vec(), "DELETE FROM log WHERE id >> 24 = 5"),
        (FORMAT_1.to_vec(), "DELETE FROM meta"),
        (FORMAT_1.to_vec(), "DROP TABLE payload"),
    ];
    for page in 0..FORMAT_1.len() / 8192 {
        let mut content = FORMAT_1.to_vec();
        content[page * 8192..][..8192].fill(0xff);
        cases.push((content, ""));
    }
    for (case, (content, sql)) in cases.into_iter().enumerate() {
        let error = refusal(&content, sql).await;
        assert!(matches!(error, OpenError::Damaged { .. }), "case {case}: {error:?}");
    }
}

#[tokio::test]
async fn a_log_without_its_database_is_not_started_over() {
    let directory = directory();
    fs::write(directory.path().join("state.db-wal"), "the last writes").unwrap();
    let outcome = Store::open(&Endpoint::sqlite(database(&directory))).await;
    assert!(matches!(outcome, Err(OpenError::Damaged { .. })));
    assert!(!database(&directory).exists());
}

#[tokio::test]
async fn a_file_is_private_and_has_one_owner_under_any_name() {
    let directory = directory();
    let (path, link) = (directory.path().join("new/db/state.db"), directory.path().join("link"));
    let first = Store::open(&Endpoint::sqlite(&path)).await.unwrap();
    first.request(Request::RequestPut(put("secret", "x"))).await.unwrap();
    for file in fs::read_dir(path.parent().unwrap()).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    std::os::unix::fs::symlink(&path, &link).unwrap();
    for name in [&path, &link] {
        assert!(matches!(Store::open(&Endpoint::sqlite(name)).await, Err(OpenError::InUse { .. })));
    }
    first.close().await;
    assert_eq!(Store::open(&Endpoint::sqlite(link)).await.unwrap().stats().keys, 1);
}

#[test]
fn endpoints_are_read_as_k3s_writes_them() {
    let k3s = "sqlite://./db/state.db?_journal=WAL&cache=shared&_busy_timeout=30000&_txlock=immediate";
    let cases = [
        (k3s, Ok(Endpoint::sqlite("./db/state.db"))),
        ("sqlite:///my data/100%.db", Ok(Endpoint::sqlite("/my data/100%.db"))),
        ("sqlite://file:/my%20data/a.db?mode=rwc", Ok(Endpoint::sqlite("/my data/a.db"))),
        ("sqlite://", Err(EndpointError::NoFile)),
        ("sqlite://:memory:", Err(EndpointError::NoFile)),
        ("sqlite://a?_sync=OFF", Err(EndpointError::WeakerDurability("_sync=OFF".into()))),
        ("sqlite://a?mode=ro", Err(EndpointError::UnknownOption("mode".into()))),
        ("state.db", Err(EndpointError::UnknownScheme)),
    ];
    for (given, expected) in cases {
        assert_eq!(given.parse(), expected, "{given}");
    }
    for given in ["postgres://me:hunter2@db/k", "mysql://me:hunter2@tcp(db)/k"] {
        let endpoint = given.parse::<Endpoint>().unwrap();
        assert!(endpoint.is_shared() && !format!("{endpoint} {endpoint:?}").contains("hunter2"), "{endpoint}");
    }
}

proptest! {
    #![proptest_config(random::config(256))]

    #[test]
    fn an_endpoint_survives_printing(path in "/[^?]{0,20}[^?/]") {
        let endpoint = Endpoint::sqlite(path);
        prop_assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
    }
}
