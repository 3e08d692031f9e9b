//! First starts, damage and restores.

use std::time::Duration;

use futures::{StreamExt, stream};

use super::rig::*;
use crate::patience::SILENT_HOLDER;
use crate::{Error, Head, LeaseRow, Row};

on_both!(
    format_1_opens_and_a_newer_one_is_refused,
    a_k3s_cluster_is_left_alone,
    an_interrupted_first_start_is_finished,
    damage_is_refused_until_a_restore_succeeds,
    a_restore_is_all_or_nothing_however_slow,
);

const RESTORED: Head = Head { identity: 9, commits: 5, revision: 50, compacted: 50, sum: 0 };

fn failing() -> stream::BoxStream<'static, Result<Row, Error>> {
    let large = (1..9).map(|id| Ok(row(id, vec![b'x'; 1 << 20])));
    stream::iter(large.chain([Err(Error::Refused("bad checksum".into()))])).boxed()
}

async fn format_1_opens_and_a_newer_one_is_refused(database: Database) {
    let mut connection = database.connect().await;
    database.ask(
        database.pick(
            include_str!("../../fixtures/format-1.postgres.sql"),
            include_str!("../../fixtures/format-1.mysql.sql"),
        ),
    );
    connection.create(FIRST).await.unwrap();
    let head = Head { identity: 21, commits: 22, revision: 23, compacted: -1, sum: -15 };
    let key = Row { id: 11, key: "/key".into(), created: 12, version: 13, lease: 14, mark: -15, value: "".into() };
    let lease = LeaseRow { id: 14, ttl: 60, commits: 22, revision: 23 };
    assert_eq!(load(&mut *connection).await, (head, vec![key], vec![lease]));
    assert_eq!(connection.values(&[11]).await.unwrap(), [Some(vec![0, 255].into())]);
    write(&mut *connection, &[row(12, "")], &[lease]).await;

    database.ask("UPDATE coracle_head SET format = 2");
    refused(database.connect().await.create(FIRST).await, "format 2");
    refused(connection.replace(RESTORED, &[], stream::empty().boxed()).await, "format 2");
}

async fn a_k3s_cluster_is_left_alone(database: Database) {
    let mut connection = database.connect().await;
    database.ask("CREATE TABLE kine (id int); INSERT INTO kine VALUES (1)");
    refused(connection.create(FIRST).await, "kine");
    drop(connection);
    let schema = database.pick("'public'", "DATABASE()");
    assert_eq!(
        database.ask(&format!("SELECT count(*) FROM information_schema.tables WHERE table_schema = {schema}")),
        "1"
    );
    database.ask("DELETE FROM kine");
    database.open().await;
    database.ask("INSERT INTO kine VALUES (1)");
    database.open().await;
}

async fn an_interrupted_first_start_is_finished(database: Database) {
    database.open().await;
    for undo in ["DELETE FROM coracle_head", "DROP TABLE coracle_head", "DROP TABLE coracle_head, coracle_lease"] {
        database.ask(undo);
        assert_eq!(load(&mut *database.open().await).await, (FIRST, vec![], vec![]));
    }
}

async fn damage_is_refused_until_a_restore_succeeds(database: Database) {
    write(&mut *database.open().await, &[row(1, "")], &[]).await;
    for damage in [
        "DELETE FROM coracle_head",
        "DROP TABLE coracle_log",
        "DROP TABLE coracle_lease",
        "DROP TABLE coracle_head",
        "DROP TABLE coracle_head, coracle_log",
    ] {
        database.ask(damage);
        refused(database.connect().await.peek(EVERYTHING).await, "coracle snapshot restore");
        refused(database.connect().await.create(FIRST).await, "coracle snapshot restore");
        let bad = stream::iter([Err(Error::Refused("bad checksum".into()))]).boxed();
        refused(database.connect().await.replace(RESTORED, &[], bad).await, "bad checksum");
        refused(database.connect().await.create(FIRST).await, "coracle snapshot restore");
        database.connect().await.replace(RESTORED, &[], stream::iter([Ok(row(2, ""))]).boxed()).await.unwrap();
        assert_eq!(load(&mut *database.open().await).await, (RESTORED, vec![row(2, "")], vec![]));
    }
}

async fn a_restore_is_all_or_nothing_however_slow(database: Database) {
    let mut reader = database.open().await;
    let lease = |id| LeaseRow { id, ttl: 60, commits: 5, revision: 50 };
    let before = (write(&mut *reader, &[row(1, "")], &[lease(1)]).await, vec![row(1, "")], vec![lease(1)]);
    refused(database.connect().await.replace(RESTORED, &[], failing()).await, "bad checksum");
    assert_eq!(load(&mut *reader).await, before);

    let slow = stream::once(async {
        tokio::time::sleep(SILENT_HOLDER + Duration::from_secs(1)).await;
        assert_eq!(load(&mut *reader).await, before);
        Ok(row(2, ""))
    });
    database.connect().await.replace(RESTORED, &[lease(2)], slow.boxed()).await.unwrap();
    assert_eq!(load(&mut *reader).await, (RESTORED, vec![row(2, "")], vec![lease(2)]));
}
