//! What kube-apiserver is told about a caller.

use serde_json::{Value, json};

use super::forge::{self, Draft, now};
use super::rig::{Client, Rig, fed, json_of, next_chunk, soon};

const FORGED: &[(&str, &str)] = &[
    ("X-Remote-User", "root"),
    ("X-Remote-Group", "system:masters"),
    ("X-Remote-Uid", "0"),
    ("X-Remote-Extra-Scope", "all"),
    ("X-Forwarded-For", "192.0.2.1"),
    ("X-Real-Ip", "192.0.2.1"),
    ("Forwarded", "for=192.0.2.1"),
];

fn assert_nobody(seen: &Value) {
    assert_eq!(seen["headers"], json!({"x-forwarded-for": ["127.0.0.1"]}));
    assert_eq!(seen["link"]["certificate"], Value::Null);
}

#[tokio::test]
async fn a_certificate_is_passed_on_in_headers_under_the_front_proxys_own() {
    let rig = Rig::start().await;
    let zoe = rig.user("zoë", &["a, b", "開発"]);
    let digest = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &zoe.chain[0]));
    let sent = [FORGED, &[("Impersonate-User", "bob"), ("Authorization", "Bearer other")]].concat();
    for mut client in [rig.http1(Some(&zoe)).await, rig.http2(Some(&zoe)).await] {
        let seen = client.seen(&sent).await;
        let expected = json!({
            "x-remote-user": ["zoë"],
            "x-remote-group": ["a, b", "開発"],
            "x-remote-extra-authentication.kubernetes.io%2fcredential-id": [format!("X509SHA256={digest}")],
            "x-forwarded-for": ["127.0.0.1"],
            "impersonate-user": ["bob"],
        });
        assert_eq!(seen["headers"], expected);
        assert_eq!(seen["link"]["certificate"], hex::encode(&rig.pki.proxy.chain[0]));
    }
}

#[tokio::test]
async fn callers_without_a_good_certificate_arrive_as_nobody() {
    let rig = Rig::start().await;
    // First, so that there is a certified connection and session to be wrongly reused.
    rig.http2(Some(&rig.user("alice", &[]))).await.seen(&[]).await;
    let other_ca = Draft::user("root", &["system:masters"]).signed_by(&Draft::ca("client").self_signed());
    let expired = Draft::user("root", &[]).valid(now() - 100..now() - 1).signed_by(&rig.pki.client_ca);
    for who in [None, Some(&other_ca), Some(&expired), Some(&rig.pki.proxy)] {
        assert_nobody(&rig.http1(who).await.seen(FORGED).await);
        assert_nobody(&rig.http2(who).await.seen(FORGED).await);
    }
    let seen = rig.http2(Some(&other_ca)).await.seen(&[("Authorization", "Bearer mine")]).await;
    assert_eq!(seen["headers"]["authorization"], json!(["Bearer mine"]));
}

#[tokio::test]
async fn a_certificate_counts_only_with_its_key_in_either_tls_version() {
    let rig = Rig::start().await;
    let version_1 = Draft::user("old", &[]).only(&[]).signed_by(&rig.pki.client_ca);
    let mut copied = rig.user("root", &[]);
    copied.key = rig.user("thief", &[]).key;
    for version in rustls::ALL_VERSIONS {
        let mut client = Client::http2(rig.handshake(Some(&version_1), "h2", version).await.unwrap()).await;
        assert_eq!(client.seen(&[]).await["headers"]["x-remote-user"], json!(["old"]));

        // In TLS 1.3 the client hears of the refusal only when it reads.
        let outcome =
            async { tokio::io::AsyncReadExt::read_u8(&mut rig.handshake(Some(&copied), "h2", version).await?).await };
        assert!(soon(outcome).await.unwrap_err().to_string().contains("DecryptError"));
    }
}

#[tokio::test]
async fn a_name_that_http_would_change_gets_401() {
    let rig = Rig::start().await;
    for (user, group) in [("", "a"), ("eve", "system:masters "), (" admin", "a"), ("eve\r\nX: y", "a"), ("eve", "")] {
        let response = rig.http2(Some(&rig.user(user, &[group]))).await.get("/", &[]).await;
        assert_eq!(response.status(), 401, "{user:?} {group:?}");
        assert_eq!(json_of(response).await["reason"], "Unauthorized");
    }
}

#[tokio::test]
async fn interleaved_callers_never_get_one_anothers_identity() {
    let rig = Rig::start().await;
    let callers = (0..12).map(async |number| {
        let name = (number % 3 != 0).then(|| format!("user-{number}"));
        let mut client = rig.http2(name.as_ref().map(|name| rig.user(name, &[name])).as_ref()).await;
        for _ in 0..20 {
            let seen = client.seen(FORGED).await;
            let expected = json!(name.as_ref().map(|name| [name]));
            assert_eq!((&seen["headers"]["x-remote-user"], &seen["headers"]["x-remote-group"]), (&expected, &expected));
            assert_eq!(seen["link"]["certificate"].is_string(), name.is_some());
        }
    });
    futures::future::join_all(callers).await;
}

#[tokio::test]
async fn new_credentials_apply_to_the_next_request_and_cut_no_stream() {
    let mut rig = Rig::start().await;
    let mut client = rig.http2(Some(&rig.user("alice", &[]))).await;
    let (feed, body) = fed();
    let mut stream = client.send(http::Request::post("/echo"), body).await.unwrap();

    rig.pki.proxy = Draft::user(crate::FRONT_PROXY_NAME, &[]).signed_by(&rig.pki.proxy_ca);
    rig.credentials.send_replace(rig.pki.credentials());
    assert_eq!(client.seen(&[]).await["link"]["certificate"], hex::encode(&rig.pki.proxy.chain[0]));

    rig.pki.client_ca = Draft::ca("client").self_signed();
    rig.pki.server_ca = Draft::ca("server").self_signed();
    let upstream_roots = rig.credentials.borrow().upstream_roots.clone();
    rig.pki.serving = Draft::user("new", &[]).only(&[super::rig::loopback()]).signed_by(&rig.pki.server_ca);
    let renewed = std::sync::Arc::into_inner(rig.pki.credentials()).unwrap();
    rig.credentials.send_replace(crate::Credentials { upstream_roots, ..renewed }.into());
    assert_nobody(&client.seen(&[]).await);
    let tls = rig.raw(None, "h2").await;
    assert_eq!(tls.get_ref().1.peer_certificates().unwrap()[0].as_ref(), rig.pki.serving.chain[0]);

    feed.unbounded_send("still here").unwrap();
    assert_eq!(next_chunk(&mut stream).await, "still here");
}

#[tokio::test]
async fn a_connection_is_wound_down_before_its_certificate_expires_but_its_streams_go_on() {
    let rig = Rig::start().await;
    // On a machine too busy to connect in time, try again with more of it.
    for margin in [2, 8, 40] {
        let expires = now() + 10 + margin;
        let brief = Draft::user("brief", &[]).valid(0..expires).signed_by(&rig.pki.client_ca);
        let mut client = rig.http2(Some(&brief)).await;
        let (feed, body) = fed();
        let stream = client.send(http::Request::post("/echo"), body).await;
        if now() >= expires - 10 {
            continue;
        }
        while let Ok(response) = client.send(http::Request::get("/"), crate::body::empty()).await {
            assert_eq!(json_of(response).await["headers"]["x-remote-user"], json!(["brief"]));
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        assert!((expires - 10..expires).contains(&now()));
        feed.unbounded_send("still here").unwrap();
        return assert_eq!(next_chunk(&mut stream.unwrap()).await, "still here");
    }
    panic!("could not connect in time");
}

#[tokio::test]
async fn a_certificate_is_judged_anew_on_an_open_connection_when_its_time_comes() {
    let rig = Rig::start().await;
    let starts = now() + 2;
    let early = Draft::user("early", &[]).valid(starts..starts + 3600).signed_by(&rig.pki.client_ca);
    let mut client = rig.http2(Some(&early)).await;
    while client.seen(&[]).await["headers"]["x-remote-user"].is_null() {
        assert!(now() < starts + 60);
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    assert!(now() >= starts);
}

#[tokio::test]
async fn a_caller_whose_certificate_got_401_is_made_to_connect_again() {
    let rig = Rig::start().await;
    let stale = Draft::user("stale", &[]).valid(0..1).signed_by(&rig.pki.client_ca);
    let mut tls = rig.raw(Some(&stale), "http/1.1").await;
    tokio::io::AsyncWriteExt::write_all(&mut tls, b"GET /denied HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    soon(tokio::io::AsyncReadExt::read_to_string(&mut tls, &mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");
}

#[tokio::test]
async fn local_routes_learn_the_caller_from_the_gateway_alone() {
    let rig = Rig::start().await;
    rig.ready.send_replace(false);
    let uid = forge::attribute(forge::UID, forge::UTF8, b"7");
    let node = Draft::named(&[forge::attribute(forge::CN, forge::UTF8, b"node"), uid]).signed_by(&rig.pki.client_ca);
    for (who, identity) in [(Some(&node), json!(["node", []])), (None, Value::Null)] {
        let seen = json_of(rig.http2(who).await.get("/local", FORGED).await).await;
        assert_eq!(seen, json!({"address": "127.0.0.1", "identity": identity, "headers": []}));
    }
}

#[tokio::test]
async fn only_the_front_proxys_certificate_names_a_user_to_an_aggregated_api() {
    let rig = Rig::start().await;
    let named = async |who| json_of(rig.http2(who).await.get("/aggregated", FORGED).await).await["named"].clone();
    assert_eq!(named(Some(&rig.pki.proxy)).await, "root");
    let others = [
        rig.user(crate::FRONT_PROXY_NAME, &["system:masters"]),
        Draft::user(crate::FRONT_PROXY_NAME, &[]).signed_by(&Draft::ca("proxy").self_signed()),
        Draft::user("another-proxy", &[]).signed_by(&rig.pki.proxy_ca),
    ];
    for who in others.iter().map(Some).chain([None]) {
        assert_eq!(json_of(rig.http2(who).await.get("/aggregated", FORGED).await).await["named"], Value::Null);
    }
}
