//! Silence, standbys and lax settings.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::rig::*;

on_both!(a_silent_holder_loses_the_lock_and_an_idle_connection_lives, a_database_that_stops_answering_is_given_up);

async fn a_silent_holder_loses_the_lock_and_an_idle_connection_lives(database: Database) {
    let (mut silent, mut waiting) = (database.open().await, database.connect().await);
    let (mut wrote, mut gave_up) = (database.connect().await, database.connect().await);
    write(&mut *wrote, &[], &[]).await;
    wrote.delete(&[1]).await.unwrap();
    gave_up.lock(EVERYTHING).await.unwrap();
    gave_up.unlock().await.unwrap();

    let seen = silent.lock(EVERYTHING).await.unwrap().head;
    let head = write(&mut *waiting, &[row(1, "")], &[]).await;
    unavailable(silent.commit(next(seen, &[row(2, "")], &[])).await, "");
    assert_eq!(load(&mut *wrote).await, (head, vec![row(1, "")], vec![]));
    gave_up.peek(EVERYTHING).await.unwrap();
}

async fn a_database_that_stops_answering_is_given_up(database: Database) {
    database.open().await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut address = database.plain("coracle:secret", &relay.local_addr().unwrap().to_string());
    let (host, (freeze, frozen)) = (database.host(), oneshot::channel());
    let relaying = tokio::spawn(async move {
        let (mut near, mut far) = (relay.accept().await.unwrap().0, TcpStream::connect(host).await.unwrap());
        tokio::select! { _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}, _ = frozen => {} }
        (relay, near, far)
    });
    let mut connection = address.connect().await.unwrap();
    freeze.send(()).unwrap();
    let (_relay, mut near, _far) = relaying.await.unwrap();

    address.connect_timeout = crate::patience::CONNECT;
    let (peek, connect) = tokio::join!(connection.peek(EVERYTHING), address.connect());
    unavailable(peek, "no answer in 7 s");
    unavailable(connect, "no answer in 3 s");
    drop(connection);
    let mut nowhere = tokio::io::sink();
    let closed = tokio::time::timeout(crate::patience::SLOW, tokio::io::copy(&mut near, &mut nowhere));
    closed.await.expect("dropping the connection closes it").unwrap();
}

#[tokio::test]
async fn postgres_passes_over_hosts_that_take_no_writes_and_warns_of_lax_settings() {
    let database = Database::new(Engine::Postgres).await;
    // Bound, so that nobody else has the port, and not listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = database.plain("coracle:secret", &format!("{},{}", closed.local_addr().unwrap(), database.host()));
    let mut connection = address.connect().await.unwrap();
    let warnings = connection.durability_warnings().await.unwrap();
    assert!(matches!(&warnings[..], [only] if only.contains("fsync")), "{warnings:?}");

    connection.create(FIRST).await.unwrap();
    database.ask("ALTER TABLE coracle_log ADD synced text DEFAULT current_setting('synchronous_commit')");
    write(&mut *connection, &[row(1, "")], &[]).await;
    assert_eq!(database.ask("SELECT synced, current_setting('synchronous_commit') FROM coracle_log"), "on\toff");

    database.ask(&format!("ALTER DATABASE {} SET default_transaction_read_only = on", database.name));
    unavailable(address.connect().await, "read-only");
    unavailable(address.connect().await, "refused");
}

#[tokio::test]
async fn mysql_leaves_a_demoted_primary_and_warns_of_lax_settings() {
    let mut database = Database::new(Engine::Mysql).await;
    let mut connection = database.open().await;
    assert_eq!(connection.durability_warnings().await.unwrap(), [""; 0]);
    let _alone = database.alone().await;
    let since = crate::Since { commits: FIRST.commits, ..EVERYTHING };
    connection.peek(since).await.unwrap();

    database.ask("SET GLOBAL read_only = 1, GLOBAL innodb_flush_log_at_trx_commit = 2");
    let warnings = connection.durability_warnings().await;
    let peek = connection.peek(since).await;
    let connect = database.plain("coracle:secret", &database.host()).connect().await;
    database.ask("SET GLOBAL read_only = 0, GLOBAL innodb_flush_log_at_trx_commit = 1");
    assert!(matches!(&warnings.unwrap()[..], [only] if only.contains("innodb_flush_log_at_trx_commit = 2")));
    unavailable(peek, "read-only");
    unavailable(connect, "read-only");
}
