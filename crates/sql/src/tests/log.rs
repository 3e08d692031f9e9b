//! Writing and reading.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use mysql_async::prelude::Queryable;

use super::rig::*;
use crate::{Commit, Head, LeaseRow, Row, Since};

on_both!(
    what_is_committed_is_read_back,
    any_bytes_and_any_number_of_rows_fit,
    writers_take_turns_and_miss_nothing,
    a_commit_that_fails_stores_nothing,
    revoked_leases_are_forgotten_once_compacted,
);

fn lease(id: i64, ttl: i64, commits: i64) -> LeaseRow {
    LeaseRow { id, ttl, commits, revision: commits + 1 }
}

async fn what_is_committed_is_read_back(database: Database) {
    let (mut writer, mut reader) = (database.open().await, database.connect().await);
    let rows = [row(10, "ten"), row(20, ""), row(30, "thirty")];
    write(&mut *writer, &rows[..1], &[lease(1, 60, 1), lease(-2, 60, 1)]).await;
    let head = write(&mut *writer, &rows[1..], &[lease(1, 30, 2), lease(1, 0, 2)]).await;
    assert_eq!(load(&mut *reader).await, (head, bare(&rows), vec![lease(-2, 60, 1), lease(1, 0, 2)]));

    writer.lock(EVERYTHING).await.unwrap();
    let news = reader.peek(Since { id: 11, commits: 1, limit: 1 }).await.unwrap();
    assert_eq!((news.head, news.rows, news.leases), (head, bare(&rows[1..2]), vec![lease(1, 0, 2)]));
    assert_eq!(reader.peek(Since { id: 30, commits: 2, limit: 9 }).await.unwrap().rows, bare(&rows[2..]));
    let news = reader.peek(Since { id: 31, commits: 2, limit: 9 }).await.unwrap();
    assert_eq!((news.head, news.rows, news.leases), (head, vec![], vec![]));
    let values = [Some("thirty"), None, Some(""), Some("thirty")].map(|value| value.map(Bytes::from));
    assert_eq!(writer.values(&[30, 15, 20, 30]).await.unwrap(), values);
    assert_eq!(reader.history(10, 30, 9).await.unwrap(), (bare(&rows[..2]), -1));
    assert_eq!(reader.history(11, 99, 1).await.unwrap(), (bare(&rows[1..2]), -1));
    reader.delete(&[30, 10, 5]).await.unwrap();
    reader.delete(&[]).await.unwrap();
    reader.vacuum().await.unwrap();
    writer.unlock().await.unwrap();

    assert_eq!(reader.lock(EVERYTHING).await.unwrap().rows, bare(&rows[1..2]));
    reader.unlock().await.unwrap();
    assert_eq!(reader.values(&[]).await.unwrap(), []);
    assert!(reader.size_bytes().await.unwrap() > 0);
    assert_eq!(reader.others().await.unwrap(), ["127.0.0.1"]);
    drop(writer);
    until(async || reader.others().await.unwrap().is_empty()).await;
}

async fn any_bytes_and_any_number_of_rows_fit(database: Database) {
    let mut connection = database.open().await;
    let every_byte: Vec<u8> = (0..=255).cycle().take(1536 * 1024).collect();
    let mut rows = vec![
        Row { key: every_byte.clone().into(), ..row(1, &b"\xbf'); DROP TABLE coracle_log; -- \\"[..]) },
        Row { mark: i64::MIN, lease: i64::MAX, ..row(2, every_byte) },
        row(3, vec![b'\''; 1536 * 1024]),
    ];
    rows.extend((4..70_000).map(|id| row(id, "")));
    let head = write(&mut *connection, &rows, &[]).await;
    assert!(load(&mut *connection).await == (head, bare(&rows), vec![]));
    let ids: Vec<_> = rows.iter().map(|row| row.id).collect();
    let values = connection.values(&ids[..5000]).await.unwrap();
    assert!(values.into_iter().eq(rows[..5000].iter().map(|row| Some(row.value.clone()))));
    connection.delete(&ids[3..5000]).await.unwrap();
    assert_eq!(connection.history(4, 5002, 9).await.unwrap().0, rows[5000..5001]);

    let source = futures::stream::iter(rows[1..3].iter().cloned().map(Ok));
    connection.replace(FIRST, &[], Box::pin(source)).await.unwrap();
    assert_eq!(load(&mut *connection).await, (FIRST, bare(&rows[1..3]), vec![]));
}

async fn writers_take_turns_and_miss_nothing(database: Database) {
    let writer = async || {
        let mut connection = database.open().await;
        let mut seen = 0;
        for _ in 0..20 {
            let news = connection.lock(Since { id: seen + 1, commits: seen, limit: 100 }).await.unwrap();
            assert!(news.rows.iter().map(|row| row.id).eq(seen + 1..=news.head.commits));
            seen = news.head.commits + 1;
            connection.commit(next(news.head, &[row(seen, "x")], &[])).await.unwrap();
            let news = connection.peek(EVERYTHING).await.unwrap();
            assert!(news.head.commits >= seen && news.rows.len() as i64 == news.head.commits);
        }
    };
    // They also create the database and its tables at once.
    join_all([writer(), writer(), writer(), writer()]).await;
    assert_eq!(load(&mut *database.connect().await).await.1.len(), 80);
}

async fn a_commit_that_fails_stores_nothing(database: Database) {
    let head = write(&mut *database.open().await, &[row(1, "")], &[]).await;
    let large: Vec<_> = (2..10).map(|id| row(id, vec![b'x'; 1 << 20])).collect();
    let ending_in_a_repeat = [&large[..], &[row(1, "")]].concat();
    let (small, leases) = ([row(2, "")], [lease(1, 60, 2)]);
    for (after, rows) in [(0, &small[..]), (0, &large), (1, &[row(2, ""), row(1, "")]), (1, &ending_in_a_repeat)] {
        let mut connection = database.connect().await;
        connection.lock(EVERYTHING).await.unwrap();
        let outcome = connection.commit(Commit { after, ..next(head, rows, &leases) }).await;
        unavailable(outcome, if after == 0 { "another server wrote" } else { "uplicate" });
    }
    let mut connection = database.connect().await;
    unavailable(connection.commit(next(head, &small, &[])).await, "not held");
    assert_eq!(load(&mut *connection).await, (head, vec![row(1, "")], vec![]));
}

async fn revoked_leases_are_forgotten_once_compacted(database: Database) {
    let mut connection = database.open().await;
    let leases = [lease(1, 0, 1), lease(2, 60, 1), lease(3, 0, 2), lease(4, 0, 1)];
    let head = Head { compacted: 3, ..write(&mut *connection, &[], &leases).await };
    let granted_again = [lease(4, 60, 3)];
    for (forget_revoked, kept) in [(false, &[1, 2, 4, 3][..]), (true, &[2, 3, 4])] {
        let commits = connection.lock(EVERYTHING).await.unwrap().head.commits;
        let commit = next(Head { commits, ..head }, &[], if forget_revoked { &granted_again } else { &[] });
        connection.commit(Commit { forget_revoked, ..commit }).await.unwrap();
        assert_eq!(load(&mut *connection).await.2.iter().map(|lease| lease.id).collect::<Vec<_>>(), kept);
    }
}

#[tokio::test]
async fn postgres_wakes_a_listener_for_the_commits_of_others_and_for_its_own_end() {
    let database = Database::new(Engine::Postgres).await;
    let (mut listener, mut other) = (database.open().await, database.connect().await);
    let wakes = Arc::new(AtomicUsize::new(0));
    let counted = wakes.clone();
    assert!(listener.listen(Arc::new(move || _ = counted.fetch_add(1, Ordering::SeqCst))).await.unwrap());
    write(&mut *listener, &[], &[]).await;
    write(&mut *other, &[], &[]).await;
    until(async || wakes.load(Ordering::SeqCst) > 0).await;
    listener.peek(EVERYTHING).await.unwrap();
    assert_eq!(wakes.load(Ordering::SeqCst), 1);
    database.ask(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE datname = current_database() AND application_name = 'coracle'",
    );
    until(async || wakes.load(Ordering::SeqCst) == 2).await;
    unavailable(listener.peek(EVERYTHING).await, "connection");
}

#[tokio::test]
async fn postgres_keeps_usual_values_in_their_pages_and_never_scans_for_an_id() {
    let database = Database::new(Engine::Postgres).await;
    let mut connection = database.open().await;
    connection.vacuum().await.unwrap();
    database.ask("ANALYZE coracle_log");
    let scans = "SELECT seq_scan, n_tup_del FROM pg_stat_user_tables WHERE relname = 'coracle_log'";
    for id in 1..=10 {
        write(&mut *connection, &[row(id, vec![0; 2048]), row(id + 100, vec![0; 6000])], &[]).await;
        connection.values(&[id]).await.unwrap();
        connection.history(id, id + 1, 1).await.unwrap();
        connection.delete(&[id + 100]).await.unwrap();
    }
    drop(connection);
    until(async || database.ask(scans).ends_with("\t10")).await;
    // One scan built the index.
    assert_eq!(database.ask(scans), "1\t10");
    let stored = "SELECT min(pg_column_size(value)), (SELECT pg_relation_size(reltoastrelid) FROM pg_class
                  WHERE relname = 'coracle_log') FROM coracle_log";
    assert_eq!(database.ask(stored), "2052\t0");
}

#[tokio::test]
async fn mysql_shows_nobody_a_commit_that_has_not_returned() {
    let database = Database::new(Engine::Mysql).await;
    let (mut writer, mut reader) = (database.open().await, database.connect().await);
    let head = write(&mut *writer, &[row(1, "")], &[]).await;
    let url = format!("mysql://admin:secret@{}/{}?prefer_socket=false", database.host(), database.name);
    let mut admin = mysql_async::Conn::from_url(url).await.unwrap();
    let lock = format!("coracle-{}", &coracle_pki::sha256_hex(database.name.as_bytes())[..32]);

    // Standing in for the writer, between the moment that its commit shows and the flush.
    admin.query_drop(format!("DO GET_LOCK('{lock}-1', 60)")).await.unwrap();
    {
        let mut peek = reader.peek(EVERYTHING);
        let mut loading = Box::pin(load(&mut *writer));
        let either = futures::future::select(&mut peek, &mut loading);
        assert!(tokio::time::timeout(Duration::from_millis(500), either).await.is_err());
        admin.query_drop(format!("DO RELEASE_LOCK('{lock}-1')")).await.unwrap();
        assert_eq!((peek.await.unwrap().head, loading.await.0), (head, head));
    }

    // And the writer does take its fence.
    admin.query_drop(format!("DO GET_LOCK('{lock}-2', 60)")).await.unwrap();
    let mut writing = Box::pin(write(&mut *writer, &[], &[]));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut writing).await.is_err());
    admin.query_drop(format!("DO RELEASE_LOCK('{lock}-2')")).await.unwrap();
    writing.await;
}
