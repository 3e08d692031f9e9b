//! The gateway's trust boundary, held against the real kube-apiserver behind it.
#![cfg(test)]

#[path = "../../crates/gateway/src/tests/forge.rs"]
mod forge;

use std::sync::Arc;
use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::harness::{self, PATIENCE, Sandbox, eventually};
use forge::{BMP, CN, Draft, Issued, O, SERVER_AUTH, T61, UID, UTF8, attribute, now, usage};

const TLS: &str = "/var/lib/coracle/server/tls";
const GATEWAY: u16 = 6443;
const DIRECT: u16 = 6444;
const FORGED: &[(&str, &str)] = &[
    ("X-Remote-User", "system:admin"),
    ("X-Remote-Group", "system:masters"),
    ("X-Remote-Uid", "0"),
    ("X-Remote-Extra-Scope", "all"),
    ("X-Forwarded-For", "192.0.2.1"),
    ("X-Real-Ip", "192.0.2.1"),
];

fn authority(sandbox: &Sandbox, name: &str) -> Issued {
    let read = |suffix| sandbox.host("server-1").read(&format!("{TLS}/{name}.{suffix}"));
    Issued::root_from_pem(&read("crt"), &read("key"))
}

/// Who `kubectl auth whoami` on the server says that a certificate is, or `None` for 401.
fn whoami(sandbox: &Sandbox, port: u16, who: &Issued, more: &[&str]) -> Option<Value> {
    let directory = tempfile::tempdir_in(sandbox.scratch()).unwrap();
    let file = |name: &str, content: &str| {
        std::fs::write(directory.path().join(name), content).unwrap();
        format!("--{name}={}", directory.path().join(name).display())
    };
    let flags = [
        file("kubeconfig", ""),
        file("client-certificate", &who.pem()),
        file("client-key", &who.key.serialize_pem()),
        format!("--certificate-authority={TLS}/server-ca.crt"),
        format!("--server=https://127.0.0.1:{port}"),
    ];
    let mut words = vec!["coracle", "kubectl", "auth", "whoami", "-o", "json"];
    words.extend(flags.iter().map(String::as_str).chain(more.iter().copied()));
    match sandbox.host("server-1").try_run(&words) {
        Ok(review) => Some(serde_json::from_str::<Value>(&review).unwrap()["status"]["userInfo"].take()),
        Err(complaint) if complaint.contains("You must be logged in") => None,
        Err(complaint) => panic!("{complaint}"),
    }
}

/// Reaches the gateway from the machine, with full control over connections and headers.
struct Door {
    address: std::net::Ipv4Addr,
    roots: Arc<rustls::RootCertStore>,
}

struct Connection {
    sender: http2::SendRequest<Full<bytes::Bytes>>,
    own_address: std::net::IpAddr,
}

impl Door {
    fn of(sandbox: &Sandbox) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(authority(sandbox, "server-ca").chain.remove(0).into()).unwrap();
        Self { address: sandbox.host("server-1").address(), roots: Arc::new(roots) }
    }

    async fn connect(&self, who: Option<&Issued>) -> Connection {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(self.roots.clone());
        let mut config = match who {
            None => builder.with_no_client_auth(),
            Some(who) => {
                let chain = who.chain.iter().map(|der| der.clone().into()).collect();
                builder.with_client_auth_cert(chain, PrivateKeyDer::Pkcs8(who.key.serialize_der().into())).unwrap()
            }
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        let tcp = TcpStream::connect((self.address, GATEWAY)).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let own_address = tcp.local_addr().unwrap().ip();
        let tls = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(self.address.into(), tcp).await.unwrap();
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(tls)).await.unwrap();
        tokio::spawn(connection);
        Connection { sender, own_address }
    }
}

impl Connection {
    /// `None` for 401, and an error if the connection takes no more requests.
    async fn whoami(&self, headers: &[(&str, &str)]) -> hyper::Result<Option<Value>> {
        let head = Request::post("https://kubernetes/apis/authentication.k8s.io/v1/selfsubjectreviews");
        let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let request = head.header("content-type", "application/json").body(review.to_string().into()).unwrap();
        let response = tokio::time::timeout(PATIENCE, self.sender.clone().send_request(request)).await.unwrap()?;
        let status = response.status();
        let mut answer: Value = serde_json::from_slice(&response.collect().await?.to_bytes()).unwrap();
        match status {
            StatusCode::CREATED => Ok(Some(answer["status"]["userInfo"].take())),
            StatusCode::UNAUTHORIZED => Ok(None),
            _ => panic!("{answer}"),
        }
    }
}

fn bearer_token(sandbox: &Sandbox, account: &str) -> String {
    sandbox.kubectl(&["create", "serviceaccount", account]);
    sandbox.kubectl(&["create", "token", account]).trim().to_owned()
}

#[test]
fn odd_certificates_are_to_the_gateway_what_they_are_to_kube_apiserver() {
    let sandbox = harness::shared();
    let ca = authority(sandbox, "client-ca");
    let text = |oid, value: &str| attribute(oid, UTF8, value.as_bytes());
    let alice = || Draft::user("alice", &["a"]);
    let accepted = [
        ("two Os", Draft::user("alice", &["b", "a", "b"])),
        ("one RDN", Draft::named(&[[text(O, "a"), text(O, "b"), text(CN, "alice")].concat()])),
        ("two CNs", Draft::named(&[text(CN, "first"), text(CN, "last")])),
        ("non-ASCII and commas", Draft::user("zoë", &["開発, ops"])),
        ("old string types", Draft::named(&[attribute(CN, BMP, b"\0z\0\xeb"), attribute(O, T61, b"a_b")])),
        ("uid", Draft::named(&[text(CN, "alice"), text(UID, "1234")])),
        ("version 1", alice().only(&[])),
        ("marked as a CA", Draft::ca("alice")),
    ];
    let middle = Draft::ca("middle").signed_by(&ca);
    let accepted = accepted.map(|(what, draft)| (what, draft.signed_by(&ca)));
    for (what, who) in accepted.iter().chain([&("an intermediate", alice().signed_by(&middle))]) {
        let direct = whoami(sandbox, DIRECT, who, &[]);
        assert!(direct.is_some(), "{what}");
        assert_eq!(whoami(sandbox, GATEWAY, who, &[]), direct, "{what}");
    }

    let refused = [
        ("empty CN", Draft::user("", &["system:masters"]).signed_by(&ca)),
        ("two uids", Draft::named(&[text(CN, "alice"), text(UID, "1"), text(UID, "2")]).signed_by(&ca)),
        ("for servers", alice().only(&[usage(SERVER_AUTH)]).signed_by(&ca)),
        ("unknown critical extension", alice().and(forge::extension(99, &[5, 0])).signed_by(&ca)),
        ("under a CA for servers", alice().signed_by(&Draft::ca("web").and(usage(SERVER_AUTH)).signed_by(&ca))),
        ("expired", alice().valid(0..now() - 5).signed_by(&ca)),
        ("expired intermediate", alice().signed_by(&Draft::ca("old").valid(0..now() - 5).signed_by(&ca))),
        ("issued by a user", alice().signed_by(&Draft::user("bob", &[]).only(&[]).signed_by(&ca))),
        ("the server CA's", alice().signed_by(&authority(sandbox, "server-ca"))),
    ];
    for (what, who) in &refused {
        assert_eq!([GATEWAY, DIRECT].map(|port| whoami(sandbox, port, who, &[])), [None, None], "{what}");
    }

    for (user, group) in [("eve", "system:masters "), (" system:admin", "a"), ("eve", "a\nb"), ("eve", "")] {
        let who = Draft::user(user, &[group]).signed_by(&ca);
        assert_eq!(whoami(sandbox, GATEWAY, &who, &[]), None, "{user:?} in {group:?}");
    }
}

#[test]
fn a_good_certificate_wins_over_a_token_and_a_bad_one_leaves_it_to_count() {
    let sandbox = harness::shared();
    let token = format!("--token={}", bearer_token(sandbox, "gateway-both"));
    let (ours, foreign) = (authority(sandbox, "client-ca"), Draft::ca("other").self_signed());
    for (ca, expected) in [(ours, "alice"), (foreign, "system:serviceaccount:default:gateway-both")] {
        let who = Draft::user("alice", &[]).signed_by(&ca);
        let [gateway, direct] = [GATEWAY, DIRECT].map(|port| whoami(sandbox, port, &who, &[&token]).unwrap());
        assert_eq!(gateway["username"], expected);
        assert_eq!(gateway, direct);
    }
}

#[tokio::test]
async fn forged_headers_gain_nothing() {
    let sandbox = harness::shared();
    let door = Door::of(sandbox);
    let foreign = Draft::user("system:admin", &["system:masters"]).signed_by(&Draft::ca("other").self_signed());
    let front_proxy = Draft::user("system:auth-proxy", &[]).signed_by(&authority(sandbox, "request-header-ca"));
    let alice = Draft::user("alice", &["a"]).signed_by(&authority(sandbox, "client-ca"));
    for who in [None, Some(&foreign), Some(&front_proxy)] {
        assert_eq!(door.connect(who).await.whoami(FORGED).await.unwrap(), None);
    }
    let direct = whoami(sandbox, DIRECT, &alice, &[]).unwrap();
    assert_eq!(door.connect(Some(&alice)).await.whoami(FORGED).await.unwrap(), Some(direct));
}

/// kube-apiserver answers each failed login with GOAWAY, so this also holds the retries against the real thing.
#[tokio::test]
async fn interleaved_callers_never_get_one_anothers_identity() {
    let sandbox = harness::shared();
    let (door, ca) = (Door::of(sandbox), authority(sandbox, "client-ca"));
    let token = format!("Bearer {}", bearer_token(sandbox, "gateway-interleaved"));
    let callers = (0..12).map(async |number| {
        let name = format!("user-{number}");
        let (who, authorization, expected) = match number % 4 {
            0 => (None, None, None),
            1 => (None, Some(token.as_str()), Some("system:serviceaccount:default:gateway-interleaved")),
            _ => (Some(Draft::user(&name, &[]).signed_by(&ca)), None, Some(name.as_str())),
        };
        let headers = [FORGED, authorization.map(|token| ("Authorization", token)).as_slice()].concat();
        let connection = door.connect(who.as_ref()).await;
        for _ in 0..8 {
            for seen in futures::future::try_join_all((0..3).map(|_| connection.whoami(&headers))).await.unwrap() {
                assert_eq!(seen.as_ref().map(|user| user["username"].as_str().unwrap()), expected);
                assert!(!json!(seen).to_string().contains("system:masters"));
            }
        }
    });
    futures::future::join_all(callers).await;
}

#[tokio::test]
async fn a_certificate_stops_counting_on_an_open_connection_when_it_expires() {
    let sandbox = harness::shared();
    let (door, ca) = (Door::of(sandbox), authority(sandbox, "client-ca"));
    // On a machine too busy to be answered in time, try again with more of it.
    for lifetime in [3, 9, 60] {
        let expires = now() + lifetime;
        let connection = door.connect(Some(&Draft::user("brief", &[]).valid(0..expires).signed_by(&ca))).await;
        let mut accepted = 0;
        loop {
            let asked = now();
            let Ok(Some(user)) = connection.whoami(&[]).await else { break };
            assert!(user["username"] == "brief" && asked < expires, "{user} at {asked}, expiring at {expires}");
            accepted += 1;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if accepted > 0 {
            return;
        }
    }
    panic!("the certificate never counted");
}

#[tokio::test]
async fn the_audit_log_shows_the_callers_own_name_and_address() {
    const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, users: [alice]}]\n";
    let sandbox = Sandbox::bare("audit", &[]);
    let server = sandbox.host("server-1");
    server.write("/etc/coracle/audit.yaml", POLICY);
    server.start_with(&[
        "--",
        "--kube-apiserver-arg=audit-policy-file=/etc/coracle/audit.yaml",
        "--kube-apiserver-arg=audit-log-path=/var/lib/coracle/audit.log",
    ]);
    let alice = Draft::user("alice", &["a"]).signed_by(&authority(&sandbox, "client-ca"));
    let connection = Door::of(&sandbox).connect(Some(&alice)).await;
    connection.whoami(FORGED).await.unwrap().unwrap();

    let event: Value = eventually("an audit event", PATIENCE, || {
        let line = server.try_run(&["head", "-n1", "/var/lib/coracle/audit.log"])?;
        serde_json::from_str(&line).map_err(|error| error.to_string())
    });
    assert_eq!(event["user"]["username"], "alice");
    assert_eq!(event["user"]["groups"], json!(["a", "system:authenticated"]));
    // The last address is always that of kube-apiserver's own peer.
    assert_eq!(event["sourceIPs"], json!([connection.own_address, "127.0.0.1"]));
}
