//! `coracle snapshot`, on stores that run alone.

mod etcd;
mod minio;
mod s3;
mod tokens;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::*;
use futures::StreamExt;
use serde_json::Value;
use tempfile::TempDir;

use crate::rig::{Engine, Served, scale, scratch};

/// A directory in which commands run, with no setting of this machine's.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(scratch())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_coracle"));
        command.env_clear().env("CORACLE_CONFIG_FILE", "/dev/null").current_dir(self.0.path());
        command.arg("snapshot").args(words.split_whitespace());
        command
    }

    fn try_run(&self, words: &str) -> Result<String, String> {
        let output = self.command(words).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    fn run(&self, words: &str) -> String {
        self.try_run(words).unwrap()
    }

    #[track_caller]
    fn refuse(&self, words: &str, cause: &str) -> String {
        let complaint = self.try_run(words).unwrap_err();
        assert!(complaint.contains(cause), "no {cause:?} in: {complaint}");
        complaint
    }

    /// Returns the file's name.
    #[track_caller]
    fn save(&self, endpoint: &str, more: &str) -> String {
        let said = self.run(&format!("save --endpoint {endpoint} {more}"));
        said.lines().next().unwrap().rsplit('/').next().unwrap().to_owned()
    }

    fn list(&self, more: &str) -> Vec<Value> {
        serde_json::from_str(&self.run(&format!("list -o json --endpoint unix://none {more}"))).unwrap()
    }

    fn sqlite(&self, name: &str) -> String {
        format!("sqlite://{}", self.path(name).display())
    }
}

/// Every file below a directory.
fn files(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let below =
        |path: PathBuf| if path.is_dir() { files(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() };
    fs::read_dir(dir).unwrap().flat_map(|entry| below(entry.unwrap().path())).collect()
}

fn put_request(key: &str, value: impl Into<Vec<u8>>) -> PutRequest {
    PutRequest { key: key.to_owned().into(), value: value.into().into(), ..Default::default() }
}

fn together(puts: impl Iterator<Item = PutRequest>) -> TxnRequest {
    let success = puts.map(|put| RequestOp { request: Some(request_op::Request::RequestPut(put)) }).collect();
    TxnRequest { success, ..Default::default() }
}

async fn put(store: &Served, key: &str, value: impl Into<Vec<u8>>) -> i64 {
    store.kv().put(put_request(key, value)).await.unwrap().into_inner().header.unwrap().revision
}

/// The current revision, and all keys as of `revision`.
async fn everything(store: &Served, revision: i64) -> (i64, Vec<KeyValue>) {
    let all = RangeRequest { key: "\0".into(), range_end: "\0".into(), revision, ..Default::default() };
    let answer = store.kv().range(all).await.unwrap().into_inner();
    (answer.header.unwrap().revision, answer.kvs)
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    aws_lc_rs::rand::fill(&mut noise).unwrap();
    noise
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_snapshot_taken_under_writes_is_one_revision_and_moves_through_every_database() {
    let desk = Desk::new();
    let first = Served::start(&Engine::Sqlite.endpoint(), &[]);
    for batch in 0..8 * scale() {
        let puts = (0..125).map(|key| put_request(&format!("/many/{key}/{batch}"), noise(100)));
        first.kv().txn(together(puts)).await.unwrap();
    }
    let lease = LeaseGrantRequest { id: 77, ttl: 3600 };
    LeaseClient::new(first.channel()).lease_grant(lease).await.unwrap();
    first.kv().put(PutRequest { lease: 77, ..put_request("/leased", "") }).await.unwrap();
    first.kv().put(PutRequest { key: b"\0\xff'"[..].into(), ..put_request("", noise(1_400_000)) }).await.unwrap();
    let mut kv = first.kv();
    let writer = tokio::spawn(async move {
        for round in 0_u64.. {
            let puts = ["/a", "/z"].into_iter().map(|key| put_request(key, round.to_string()));
            kv.txn(together(puts)).await.unwrap();
        }
    });
    let mut name = desk.save(&first.address(), "");
    writer.abort();
    assert_eq!(desk.path(&name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let taken_at = desk.list("")[0]["revision"].as_i64().unwrap();
    let (mut seen, expected) = everything(&first, taken_at).await;
    assert!(seen > taken_at, "nothing was written during the snapshot");

    for engine in [Engine::Postgres, Engine::Mariadb, Engine::Sqlite] {
        let endpoint = engine.endpoint();
        assert!(!desk.run(&format!("restore {name} --endpoint {endpoint}")).contains("secret"));
        let store = Served::start(&endpoint, &[]);
        let (revision, keys) = everything(&store, 0).await;
        assert!(keys == expected, "the keys differ on {}", engine.name());
        assert!(revision > seen + 1_000_000);
        let ask = LeaseTimeToLiveRequest { id: 77, keys: true };
        let lease = LeaseClient::new(store.channel()).lease_time_to_live(ask).await.unwrap().into_inner();
        assert_eq!((lease.granted_ttl, lease.keys), (3600, vec!["/leased".into()]));

        let stale = WatchCreateRequest { key: "/a".into(), start_revision: seen + 1, ..Default::default() };
        let request = WatchRequest { request_union: Some(watch_request::RequestUnion::CreateRequest(stale)) };
        let requests = futures::stream::iter([request]).chain(futures::stream::pending());
        let mut answers = WatchClient::new(store.channel()).watch(requests).await.unwrap().into_inner();
        assert!(answers.message().await.unwrap().unwrap().created);
        assert_eq!(answers.message().await.unwrap().unwrap().compact_revision, revision);

        name = desk.save(&store.address(), "");
        seen = put(&store, "/a", "goes on").await;
        assert_eq!(seen, revision + 1);
    }
}

#[tokio::test]
async fn data_is_replaced_only_when_unused_and_forced_and_is_kept() {
    for engine in Engine::ALL {
        let (desk, endpoint) = (Desk::new(), engine.endpoint());
        let mut store = Served::start(&endpoint, &[]);
        put(&store, "/key", "old").await;
        let restore = format!("restore {} --endpoint {endpoint}", desk.save(&store.address(), ""));
        put(&store, "/key", "new").await;
        desk.refuse(&format!("{restore} --force"), "a server is using");
        store.kill();
        desk.refuse(&restore, "add --force");

        let said = desk.run(&format!("{restore} --force"));
        let value = async |endpoint: &str| everything(&Served::start(endpoint, &[]), 0).await.1.remove(0).value;
        assert_eq!(value(&endpoint).await, "old");
        let kept = said.lines().find(|line| line.contains("is kept")).unwrap().rsplit(' ').next().unwrap();
        let kept = if kept.ends_with(".snapshot") { kept.into() } else { desk.save(&format!("sqlite://{kept}"), "") };
        desk.run(&format!("restore {kept} --endpoint sqlite://undone.db"));
        assert_eq!(value(&desk.sqlite("undone.db")).await, "new");
    }
}

#[tokio::test]
async fn a_bad_snapshot_changes_nothing_and_a_damaged_datastore_is_kept() {
    let desk = Desk::new();
    let mut store = Served::start(&desk.sqlite("state.db"), &[]);
    put(&store, "/key", noise(1000)).await;
    let name = desk.save(&store.address(), "");
    desk.refuse("save --endpoint sqlite://state.db", "give its address");
    store.kill();
    let mut bytes = fs::read(desk.path(&name)).unwrap();
    fs::write(desk.path("cut"), &bytes[..900]).unwrap();
    bytes[900] ^= 1;
    fs::write(desk.path("flipped"), bytes).unwrap();

    let before = files(desk.0.path());
    for (file, cause) in [("cut", "truncated"), ("flipped", "checksum"), ("state.db", "SQLite"), ("gone", "is no gone")]
    {
        desk.refuse(&format!("restore {file} --force --endpoint sqlite://state.db"), cause);
        desk.refuse(&format!("restore {file} --data-dir blank"), cause);
    }
    desk.refuse(&format!("restore {name} --endpoint http://127.0.0.1:1"), "an etcd that Coracle does not run");
    desk.refuse("save --endpoint sqlite://mistyped.db", "there is no datastore");
    desk.refuse(&format!("restore {name} --data-dir blank"), "holds no keys");
    assert!(files(desk.0.path()) == before && !desk.path("blank").exists());

    fs::write(desk.path("state.db"), "ruined").unwrap();
    let log = fs::read(desk.path("state.db-wal")).unwrap();
    desk.run(&format!("restore {name} --endpoint sqlite://state.db"));
    let kept = files(desk.0.path()).into_iter().filter(|(path, _)| path.to_str().unwrap().contains("before-restore"));
    assert!(kept.map(|(_, bytes)| bytes).eq([b"ruined".to_vec(), log]));
    assert_eq!(everything(&Served::start(&desk.sqlite("state.db"), &[]), 0).await.1.len(), 1);
}

#[tokio::test]
async fn pruning_takes_only_our_old_snapshots_and_only_while_the_newest_is_good() {
    let desk = Desk::new();
    let store = Served::start(&Engine::Sqlite.endpoint(), &[]);
    put(&store, "/key", "value").await;
    let save = |more: &str| desk.save(&store.address(), more);
    let others = [save("--node-name two"), save("--node-name one --etcd-snapshot-name nightly")];
    let ours = [(); 3].map(|()| save("--node-name one"));
    let foreign = ["on-demand-one-1", "on-demand-one-2.snapshot"].map(String::from);
    foreign.iter().for_each(|name| fs::write(desk.path(name), "not ours").unwrap());

    let prune = format!("prune --endpoint {} --node-name one --snapshot-retention 2", store.address());
    let newest = fs::read(desk.path(&ours[2])).unwrap();
    fs::write(desk.path(&ours[2]), &newest[..newest.len() - 1]).unwrap();
    desk.refuse(&prune, "truncated");
    fs::write(desk.path(&ours[2]), newest).unwrap();
    assert_eq!(desk.run(&prune), format!("Deleted {}\n", desk.path(&ours[0]).display()));
    assert!(others.iter().chain(&foreign).chain(&ours[1..]).all(|name| desk.path(name).exists()));
    assert_eq!(desk.list("").len(), 4);
}

#[tokio::test]
async fn a_snapshot_leaves_room_on_the_disk() {
    let desk = Desk::new();
    let store = Served::start(&Engine::Sqlite.endpoint(), &[]);
    for key in 0..30 {
        put(&store, &key.to_string(), noise(100_000)).await;
    }
    let script = "mount -t tmpfs -o size=3m small \"$1\" && { \"$2\" snapshot save --endpoint \"$3\" --dir \"$1\"; ls -A \"$1\"; }";
    let mut small = Command::new("unshare");
    small.args(["--mount", "sh", "-c", script, "sh"]).arg(desk.0.path());
    let output = small.args([env!("CARGO_BIN_EXE_coracle"), &store.address()]).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(complaint.contains("free some space") && output.stdout.is_empty(), "{complaint}");
}

#[tokio::test]
async fn etcd_itself_is_saved_and_a_compaction_on_the_way_makes_it_start_over() {
    use crate::rig::{Port, Process, channel, eventually, program};
    let (desk, client, peer) = (Desk::new(), Port::reserve(), Port::reserve());
    let url = format!("http://{}", client.address());
    let mut command = Command::new(program("etcd"));
    command.arg("--data-dir").arg(desk.path("etcd")).args([
        "--listen-client-urls",
        &url,
        "--advertise-client-urls",
        &url,
    ]);
    let mut etcd = Process::spawn(command.args(["--listen-peer-urls", &format!("http://{}", peer.address())]));
    etcd.wait_until(|log| log.contains("serving client traffic")).unwrap();
    let mut kv = kv_client::KvClient::new(channel(&url));
    for batch in 0..40 {
        kv.txn(together((0..100).map(|key| put_request(&format!("/{key}/{batch}"), "value")))).await.unwrap();
    }

    // Stopped while its draft exists, it is most likely between two pages.
    let is_draft = |file: std::io::Result<fs::DirEntry>| file.unwrap().file_name().to_string_lossy().contains("draft");
    let mut count = 4000;
    loop {
        assert!(count < 4050, "no snapshot was overtaken");
        let _ = fs::remove_dir_all(desk.path("saved"));
        let mut saving = Process::spawn(&mut desk.command(&format!("save --dir saved --endpoint {url}")));
        let has_begun = || fs::read_dir(desk.path("saved")).is_ok_and(|mut found| found.any(is_draft));
        eventually("a draft", || (has_begun() || saving.exited().is_some()).then_some(()));
        saving.signal(rustix::process::Signal::STOP);
        count += 1;
        let revision = kv.put(put_request(&count.to_string(), "")).await.unwrap().into_inner().header.unwrap().revision;
        kv.compact(CompactionRequest { revision, physical: false }).await.unwrap();
        saving.signal(rustix::process::Signal::CONT);
        assert!(saving.wait().success());
        if saving.log().contains("starts over") {
            break;
        }
    }
    let saved = desk.list("--dir saved");
    let said = desk.run(&format!("restore {} --endpoint sqlite://state.db", saved[0]["location"].as_str().unwrap()));
    assert!(said.contains(&format!("Restored {count} keys")), "{said}");
    assert_eq!(files(&desk.path("saved")).len(), 1);
}
