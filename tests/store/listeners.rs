//! How `coracle store serve` starts, listens and reports.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use coracle_etcd_api::PutRequest;
use coracle_etcd_api::client::Access;
use coracle_etcd_api::kv_client::KvClient;
use coracle_pki::{Authority, Key, Lifetime, Pair, Subject, clock};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::etcdctl::Etcdctl;
use crate::rig::{Database, Engine, PATIENCE, Port, Process, Served, channel, eventually, program, scratch};

const CORACLE: &str = env!("CARGO_BIN_EXE_coracle");

/// An authority in `ca.crt`, with the pairs `server` and `client`.
struct Pki(TempDir);

impl Pki {
    fn new() -> Self {
        let pki = Self(scratch());
        let ca = Authority::create("store", Key::generate().unwrap(), clock::now()).unwrap();
        std::fs::write(pki.file("ca.crt"), ca.bundle()).unwrap();
        for subject in [Subject::server("server", ["localhost", "127.0.0.1"]), Subject::client("client", None)] {
            let (key, pair) = (Key::generate().unwrap(), Pair::new(pki.0.path(), &subject.common_name));
            let certificate = ca.sign(&subject, &key.public(), Lifetime::DEFAULT, clock::now()).unwrap();
            std::fs::write(pair.certificate, certificate).unwrap();
            std::fs::write(pair.key, key.pem()).unwrap();
        }
        pki
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn flags(&self, flags: &[(&str, &str)]) -> Vec<String> {
        flags.iter().map(|(flag, file)| format!("--{flag}={}", self.file(file).display())).collect()
    }

    fn serve(&self, port: &Port) -> Result<Served, String> {
        let mut flags =
            self.flags(&[("cert-file", "server.crt"), ("key-file", "server.key"), ("trusted-ca-file", "ca.crt")]);
        flags.push(format!("--listen={}", port.address()));
        Served::try_start(&Engine::Sqlite.endpoint(), &flags.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Whether a client that trusts this authority, and has the certificate of `client`, can write.
    async fn admits(&self, port: &Port, client: Option<&Self>) -> bool {
        let identity = client.map(|pki| Pair::new(pki.0.path(), "client"));
        let access =
            Access { members: vec![format!("https://{}", port.address())], ca: Some(self.file("ca.crt")), identity };
        writes(access.channel()).await
    }
}

async fn writes(channel: tonic::transport::Channel) -> bool {
    KvClient::new(channel).put(PutRequest { key: "a".into(), ..Default::default() }).await.is_ok()
}

fn get(port: &Port, path: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(port.address()) {
        write!(stream, "GET {path} HTTP/1.1\r\nHost: store\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
    }
    answer
}

#[tokio::test]
async fn only_clients_of_the_trusted_authority_get_in_and_new_files_need_no_restart() {
    let (live, old, new, port) = (Pki(scratch()), Pki::new(), Pki::new(), Port::reserve());
    // As an editor on Windows would save it.
    let install = |from: &Pki, name| {
        let text = std::fs::read_to_string(from.file(name)).unwrap().replace('\n', "\r\n");
        std::fs::write(live.file(name), format!("\u{feff}{text}")).unwrap();
    };
    ["server.crt", "server.key", "ca.crt"].into_iter().for_each(|name| install(&old, name));
    let store = live.serve(&port).unwrap();
    assert!(old.admits(&port, Some(&old)).await);
    assert!(!old.admits(&port, None).await);
    assert!(!old.admits(&port, Some(&new)).await);
    assert!(!writes(channel(&format!("http://{}", port.address()))).await);
    assert!(writes(store.channel()).await, "the unix socket needs no certificate");
    eventually("the reason in the log", || store.log().contains("TLS handshake with 127.0.0.1").then_some(()));

    install(&new, "server.crt");
    assert!(old.admits(&port, Some(&old)).await, "half a renewal stops nothing");
    assert!(store.log().contains("it is not the key of"));
    install(&new, "server.key");
    assert!(new.admits(&port, Some(&old)).await);
    install(&new, "ca.crt");
    assert!(new.admits(&port, Some(&new)).await);
    assert!(!new.admits(&port, Some(&old)).await);
}

#[test]
fn unusable_tls_files_are_named_at_the_start() {
    let (pki, port) = (Pki::new(), Port::reserve());
    let refused = |words: &str| {
        let log = pki.serve(&port).err().unwrap();
        assert!(log.contains(words), "{log}");
    };
    std::fs::copy(pki.file("client.key"), pki.file("server.key")).unwrap();
    refused("server.key for TLS: it is not the key of");
    std::fs::write(pki.file("ca.crt"), "").unwrap();
    refused("ca.crt for TLS: it holds no PEM certificate");
    std::fs::remove_file(pki.file("server.crt")).unwrap();
    refused("server.crt for TLS: No such file");
}

#[tokio::test]
async fn silent_peers_are_limited_in_number_and_time_and_keep_nobody_out() {
    let (pki, port) = (Pki::new(), Port::reserve());
    let store = pki.serve(&port).unwrap();
    let descriptors = || Path::new(&format!("/proc/{}/fd", store.pid())).read_dir().unwrap().count();
    let before = descriptors();
    let mut silent: Vec<_> = (0..400).map(|_| TcpStream::connect(port.address()).unwrap()).collect();
    assert!(pki.admits(&port, Some(&pki)).await);
    assert!(descriptors() < before + 300);
    let newest = silent.last_mut().unwrap();
    newest.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(newest.read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_member_list_names_the_way_each_client_came_unless_told_otherwise() {
    let urls = |etcdctl: &Etcdctl| etcdctl.json("member list")["members"][0]["clientURLs"].clone();
    let (pki, port) = (Pki::new(), Port::reserve());
    let store = pki.serve(&port).unwrap();
    let flags = pki.flags(&[("cacert", "ca.crt"), ("cert", "client.crt"), ("key", "client.key")]);
    for host in ["localhost", "127.0.0.1"] {
        let url = format!("https://{host}:{}", port.number());
        assert_eq!(urls(&Etcdctl::new(&url, &flags)), json!([url]));
    }
    drop(store);

    let url = format!("http://{}", port.address());
    let store = Served::start(&Engine::Sqlite.endpoint(), &[&format!("--listen={}", port.address())]);
    assert_eq!(urls(&Etcdctl::new(&url, &[])), json!([url]));
    drop(store);

    let store = Served::start(&Engine::Sqlite.endpoint(), &[&format!("--advertise-client-urls={url},{url}/")]);
    assert_eq!(urls(&Etcdctl::new(&store.address(), &[])), json!([url, format!("{url}/")]));
}

#[test]
fn kube_apiserver_keeps_its_objects_over_mutual_tls() {
    let (pki, port, secure) = (Pki::new(), Port::reserve(), Port::reserve());
    let store = pki.serve(&port).unwrap();
    let mut apiserver = Command::new(program("kube-apiserver"));
    apiserver
        .args([format!("--etcd-servers=https://{}", port.address()), format!("--secure-port={}", secure.number())])
        .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"])
        .args(["--service-account-issuer=test", "--service-cluster-ip-range=10.43.0.0/24"])
        .args(pki.flags(&[
            ("etcd-cafile", "ca.crt"),
            ("etcd-certfile", "client.crt"),
            ("etcd-keyfile", "client.key"),
            ("tls-cert-file", "server.crt"),
            ("tls-private-key-file", "server.key"),
            ("service-account-key-file", "server.key"),
            ("service-account-signing-key-file", "server.key"),
        ]));
    let mut apiserver = Process::spawn(&mut apiserver);
    // It makes this namespace only once its caches have listed and watched the store.
    let mut watch = Command::new(program("etcdctl"));
    watch.args(["--endpoints", &store.address(), "watch", "--rev=1", "/registry/namespaces/kube-system"]);
    let watch = Process::spawn(&mut watch);
    apiserver.wait_until(|_| watch.log().contains("Namespace")).unwrap();
}

#[tokio::test]
async fn a_store_waits_for_its_database_and_reports_its_health() {
    let (mut database, metrics, dir) = (Database::start(Engine::Postgres, &[]), Port::reserve(), scratch());
    database.kill();
    let socket = dir.path().join("store.sock");
    let start = || {
        let mut command = Command::new(CORACLE);
        command.args(["store", "serve", &format!("--listen=unix://{}", socket.display())]);
        command.arg(format!("--metrics-listen={}", metrics.address()));
        let mut store = Process::spawn(command.env("K3S_DATASTORE_ENDPOINT", database.endpoint("waited_for")));
        store.wait_until(|log| log.contains("waiting for the database") && log.contains("refused")).unwrap();
        store
    };
    let mut interrupted = start();
    interrupted.signal(Signal::INT);
    assert!(interrupted.wait().success());
    assert!(!socket.exists());

    let store = start();
    let health = |status: &str| eventually(status, || Some(get(&metrics, "/health")).filter(|it| it.contains(status)));
    assert!(health("503 Service").contains(r#""health":"false""#));
    database.start_again();
    assert!(health("200 OK").contains(r#""health":"true""#));
    assert!(writes(channel(&format!("unix://{}", socket.display()))).await);
    let page = get(&metrics, "/metrics");
    assert!(page.contains("\ncoracle_") && page.ends_with("# EOF\n"), "{page}");
    assert!(get(&metrics, "/").contains("404"));
    database.kill();
    assert!(!(health("503 Service") + &store.log()).contains("secret"));
}

#[test]
fn what_waiting_cannot_mend_ends_the_start() {
    for engine in Engine::SHARED {
        let log = Served::try_start(&engine.endpoint().replace("secret", "mistaken"), &[]).err().unwrap();
        assert!(log.contains("error: ") && !log.contains("mistaken"), "{log}");
    }
    let endpoint = Engine::Postgres.endpoint().replace("sslmode=disable", "sslmode=verify-full");
    let log = Served::try_start(&endpoint, &["--datastore-cafile=/missing/ca.crt"]).err().unwrap();
    assert!(log.contains("/missing/ca.crt"), "{log}");
}
