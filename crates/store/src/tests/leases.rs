use std::time::Instant;

use super::*;
use crate::lease::Leases;

async fn time_to_live(server: &Server, id: i64) -> LeaseTimeToLiveResponse {
    server.leases().lease_time_to_live(LeaseTimeToLiveRequest { id, keys: true }).await.unwrap().into_inner()
}

#[tokio::test]
async fn expiry_deletes_the_keys_of_a_lease_in_one_revision_also_after_a_restart() {
    let server = Server::start().await;
    let lease = server.grant(600).await;
    server.txn(all_of(["a", "b", "c"].map(|key| Request::RequestPut(PutRequest { lease, ..put(key, "x") })))).await;
    let last = server.put("c", "no longer leased").await;
    // Shortened only now, so that a slow machine cannot lose the lease before it has its keys.
    let directory = server.stop().await;
    rusqlite::Connection::open(database(&directory)).unwrap().execute("UPDATE lease SET ttl = 1", []).unwrap();
    let server = Server::open(directory, Options::default()).await;

    let events = server.watch(watch_all(last + 1)).await.next().await.events;
    let seen: Vec<_> =
        events.iter().map(|event| (event.r#type(), &kv_of(event).key[..], kv_of(event).mod_revision)).collect();
    assert_eq!(seen, [(EventType::Delete, &b"a"[..], last + 1), (EventType::Delete, b"b", last + 1)]);
    assert_eq!(events[0].prev_kv.as_ref().unwrap().lease, lease);
    assert_eq!(time_to_live(&server.restart().await, lease).await.ttl, -1);
}

#[tokio::test]
async fn a_short_lease_is_lengthened_to_the_minimum_and_expires_with_no_other_request() {
    let server = Server::start().await;
    let began = Instant::now();
    let granted = server.leases().lease_grant(LeaseGrantRequest { ttl: -5, id: 0 }).await.unwrap().into_inner();
    assert_eq!(granted.ttl, 2);
    until(|| server.store.shared().leases.lock().get(granted.id).is_none()).await;
    assert!(began.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn a_lease_can_be_inspected_kept_alive_and_revoked() {
    let server = Server::start().await;
    let id = server.grant(600).await;
    server.kv().put(PutRequest { lease: id, ..put("a", "") }).await.unwrap();
    let status = time_to_live(&server, id).await;
    assert_eq!((status.granted_ttl, status.keys), (600, vec![bytes("a")]));
    assert!((1..600).contains(&status.ttl));
    let listed = server.leases().lease_leases(LeaseLeasesRequest {}).await.unwrap().into_inner();
    assert_eq!(listed.leases, [LeaseStatus { id }]);

    let deadline = || server.store.shared().leases.lock().next_deadline();
    let before = deadline();
    let pings = futures::stream::iter([id, id ^ 1].map(|id| LeaseKeepAliveRequest { id }));
    let mut pongs = server.leases().lease_keep_alive(pings).await.unwrap().into_inner();
    assert_eq!(pongs.message().await.unwrap().unwrap().ttl, 600);
    assert_eq!(pongs.message().await.unwrap().unwrap().ttl, 0);
    assert!(deadline() > before);

    let again = server.leases().lease_grant(LeaseGrantRequest { ttl: 5, id }).await;
    assert_refused(again, Code::FailedPrecondition, "etcdserver: lease already exists");
    let endless = server.leases().lease_grant(LeaseGrantRequest { ttl: i64::MAX, id: 0 }).await;
    assert_refused(endless, Code::OutOfRange, "etcdserver: too large lease TTL");
    server.leases().lease_revoke(LeaseRevokeRequest { id }).await.unwrap();
    assert_eq!(server.range(get("a")).await.count, 0);
    let late = server.kv().put(PutRequest { lease: id, ..put("a", "") }).await;
    assert_refused(late, Code::NotFound, "etcdserver: requested lease not found");
}

#[test]
fn renewal_postpones_expiry_but_never_revives_a_lease() {
    let start = Instant::now();
    let after = |seconds| start + Duration::from_secs(seconds);
    let mut leases = Leases::default();
    leases.grant(1, 10, start);
    leases.grant(2, 10, start);
    assert_eq!(leases.renew(1, after(9)), Some(10));
    assert_eq!(leases.renew(2, after(10)), None);
    assert_eq!(leases.expired(after(18)).collect::<Vec<_>>(), [2]);
    assert_eq!(leases.expired(after(19)).collect::<Vec<_>>(), [2, 1]);
}
