use std::sync::Arc;

use coracle_pki::Certificate;
use coracle_pki::revocation::{Entry, Revocations, twins};
use tokio::io::AsyncReadExt;

use super::forge::Issued;
use super::rig::{Rig, json_of, soon};

fn entry(who: &Issued) -> Entry {
    Entry::of(&Certificate::from_der(who.chain[0].clone().into()).unwrap())
}

fn revoke(rig: &Rig, entry: Entry) {
    let mut list = Revocations::default();
    list.add(entry).unwrap();
    rig.revoked.send_replace(Arc::new(list));
}

#[tokio::test]
async fn a_revoked_caller_loses_its_connections_and_is_refused_until_that_is_undone() {
    let rig = Rig::start().await;
    let (jane, joe) = (rig.user("jane", &[]), rig.user("joe", &[]));
    let (mut open, mut other) = (rig.raw(Some(&jane), "h2").await, rig.http2(Some(&joe)).await);
    // The server's settings show that the connection has been admitted.
    soon(open.read_u8()).await.unwrap();
    other.seen(&[]).await;

    revoke(&rig, entry(&jane));
    let _ = soon(open.read_to_end(&mut Vec::new())).await;
    other.seen(&[]).await;
    for mut client in [rig.http1(Some(&jane)).await, rig.http2(Some(&jane)).await] {
        let response = client.get("/", &[]).await;
        assert_eq!(response.status(), 401);
        assert!(json_of(response).await["message"].as_str().unwrap().contains("revoked"));
    }

    rig.revoked.send_replace(Arc::default());
    rig.http2(Some(&jane)).await.seen(&[]).await;
}

#[tokio::test]
async fn a_fingerprint_also_stops_the_copy_with_the_other_signature() {
    let rig = Rig::start().await;
    let mut jane = rig.user("jane", &[]);
    let fingerprint = Entry::of_fingerprint(&entry(&jane).fingerprint).unwrap();
    jane.chain[0] = twins(&jane.chain[0]).remove(0);
    assert!(rig.http2(Some(&jane)).await.seen(&[]).await.to_string().contains("jane"));
    revoke(&rig, fingerprint);
    assert_eq!(rig.http2(Some(&jane)).await.get("/", &[]).await.status(), 401);
}
