//! Real `etcdctl` against the store.

use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{Engine, Process, Served, program, scratch};

/// `options` are words before each command line.
pub struct Etcdctl {
    program: std::path::PathBuf,
    options: Vec<String>,
}

impl Etcdctl {
    pub fn new(endpoint: &str, options: &[String]) -> Self {
        let patient = ["--dial-timeout=2m".into(), "--command-timeout=2m".into(), format!("--endpoints={endpoint}")];
        Self { program: program("etcdctl"), options: [&patient, options].concat() }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.options).args(line.split(' '));
        command
    }

    fn feed(&self, line: &str, input: &str) -> Result<String, String> {
        let mut command = self.command(line);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn says(&self, line: &str) -> String {
        self.feed(line, "").unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.says(&format!("{line} --write-out=json"))).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, words: &str) {
        let complaint = self.feed(line, "").unwrap_err();
        assert!(complaint.contains(words), "{line}: {complaint}");
    }

    /// Leaves it running once it has printed `words`.
    fn until(&self, line: &str, words: &str) -> Process {
        let mut process = Process::spawn(&mut self.command(line));
        process.wait_until(|log| log.contains(words)).unwrap();
        process
    }
}

fn keys_and_watches(one: &Etcdctl, other: &Etcdctl) {
    assert_eq!(one.says("put /a first"), "OK");
    let mut watch = other.until("watch / --prefix --prev-kv --rev=2", "PUT\n/a\nfirst\n");
    let txn = "value(\"/a\") = \"first\"\n\nput /b second\nget /a\n\nput /c never\n\n";
    assert_eq!(one.feed("txn", txn).unwrap(), "SUCCESS\n\nOK\n\n/a\nfirst");
    assert_eq!(other.says("get / --prefix --order=DESCEND"), "/b\nsecond\n/a\nfirst");
    assert_eq!(one.says("del /a --prev-kv"), "1\n/a\nfirst");
    watch.wait_until(|log| log.ends_with("PUT\n/b\nsecond\nDELETE\n/a\nfirst\n/a\n\n")).unwrap();
    assert_eq!(other.says("get /a --rev=3 --print-value-only"), "first");
    assert_eq!(one.says("compaction 4 --physical"), "compacted revision 4");
    other.fails("get /a --rev=3", "required revision has been compacted");
}

fn leases(one: &Etcdctl, other: &Etcdctl) {
    let granted = one.says("lease grant 600");
    let id = granted.split(' ').nth(1).unwrap();
    other.says(&format!("put /leased yes --lease={id}"));
    assert_eq!(other.says("lease list"), format!("found 1 leases\n{id}"));
    assert_eq!(other.says(&format!("lease keep-alive {id} --once")), format!("lease {id} keepalived with TTL(600)"));
    assert!(one.says(&format!("lease timetolive {id} --keys")).ends_with("attached keys([/leased])"));
    assert_eq!(one.says(&format!("lease revoke {id}")), format!("lease {id} revoked"));
    assert_eq!(other.says("get /leased"), "");
}

/// `hold` runs until it is interrupted, and prints `held` once it has its turn.
fn one_at_a_time(one: &Etcdctl, other: &Etcdctl, name: &str, hold: &str, held: &str) {
    let mut first = one.until(hold, held);
    let mut second = Process::spawn(&mut other.command(hold));
    second.wait_until(|_| one.json(&format!("get {name}/ --prefix"))["count"] == 2).unwrap();
    assert!(!second.log().contains(held), "both hold {name}");
    first.signal(Signal::INT);
    second.wait_until(|log| log.contains(held)).unwrap();
    first.wait();
}

fn upkeep(etcdctl: &Etcdctl, address: &str) {
    let members = etcdctl.json("member list");
    assert_eq!(members["members"][0]["clientURLs"], serde_json::json!([address]));
    let status = etcdctl.json("endpoint status --cluster");
    assert_eq!(status[0]["Status"]["leader"], members["members"][0]["ID"]);
    assert!(status[0]["Status"]["dbSize"].as_u64().unwrap() > 0);
    assert_eq!(etcdctl.json("endpoint health")[0]["health"], true);
    assert_eq!(etcdctl.says("alarm list"), "");
    assert!(etcdctl.says("defrag").starts_with("Finished defragmenting"));
}

#[test]
fn etcdctl_works_on_every_database() {
    for engine in Engine::ALL {
        let (endpoint, count) = (engine.endpoint(), if engine == Engine::Sqlite { 1 } else { 2 });
        let servers: Vec<_> = (0..count).map(|_| Served::start(&endpoint, &[])).collect();
        let [one, other] = [0, count - 1].map(|at| Etcdctl::new(&servers[at].address(), &[]));
        keys_and_watches(&one, &other);
        leases(&one, &other);
        one_at_a_time(&one, &other, "door", "lock door --ttl=600", "door/");
        one_at_a_time(&one, &other, "chair", "elect chair me", "\nme\n");
        upkeep(&one, &servers[0].address());
    }
}

#[test]
fn what_etcdctl_cannot_do_names_the_alternative() {
    let (store, dir) = (Served::start(&Engine::Sqlite.endpoint(), &[]), scratch());
    let etcdctl = Etcdctl::new(&store.address(), &[]);
    etcdctl.fails(&format!("snapshot save {}/snapshot", dir.path().display()), "coracle snapshot save");
    etcdctl.fails("member remove 1", "one PostgreSQL or MySQL database");
    etcdctl.fails("user list", "--trusted-ca-file");
    etcdctl.fails("endpoint hashkv", "etcdctl endpoint status");
    etcdctl.fails("move-leader 1", "any of its servers may be stopped");
    // As with an etcd that has no users.
    assert_eq!(etcdctl.says("--user=someone:password put a b"), "OK");
}
