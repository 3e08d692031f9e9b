//! Compaction keeps the database near the size of its live data.

use std::cell::Cell;
use std::path::Path;

use coracle_etcd_api::CompactionRequest;
use futures::future::join_all;

use crate::disk_rig::*;
use crate::rig::{Database, Engine, Served, scale, scratch};

fn key(number: usize) -> String {
    format!("/registry/pods/default/pod-{number:07}")
}

fn on_disk(directory: &Path) -> u64 {
    std::fs::read_dir(directory).unwrap().map(|file| length(file.unwrap().path())).sum()
}

async fn live_bytes(kv: &Kv) -> u64 {
    list(kv).await.unwrap().kvs.iter().map(|kv| (kv.key.len() + kv.value.len()) as u64).sum()
}

/// Writes `keys` values of these sizes, then replaces or deletes all but a scattered share of them.
async fn ends_within_twice_the_live_data(keys: usize, sizes: &[usize], surviving: f32) {
    let directory = scratch();
    let store = Served::start(&endpoint(directory.path()), &[]);
    let (kv, pool, mut random) = (store.kv(), noise(1, 20_000), fastrand::Rng::with_seed(1));
    let keys = keys * scale() as usize;
    let mut requests: Vec<_> =
        (0..keys).map(|n| put(key(n), pool.slice(..sizes[random.usize(..sizes.len())]))).collect();
    let doomed = (0..keys).filter(|_| random.f32() > surviving);
    requests.extend(doomed.map(|n| if n % 20 == 0 { put(key(n), pool.slice(..sizes[0])) } else { delete(key(n)) }));
    for chunk in requests.chunks(100) {
        write(&kv, chunk.to_vec()).await.unwrap();
    }
    let revision = write(&kv, [put("last", "")]).await.unwrap();

    // Each write waits for at most one step, so several fit into a compaction only if it has several.
    let (done, mut between) = (Cell::new(false), 0);
    let compaction = async {
        compact(&kv, revision).await;
        done.set(true);
    };
    let writes = async {
        while !done.get() {
            write(&kv, [put("meanwhile", "")]).await.unwrap();
            between += 1;
        }
    };
    tokio::join!(compaction, writes);
    assert!(between >= 3, "{sizes:?}: {between} writes");
    compact(&kv, revision + between).await;
    let (size, live) = (on_disk(directory.path()), live_bytes(&kv).await);
    println!("{sizes:?}, {surviving} surviving: {size} bytes for {live}, {between} writes meanwhile");
    assert!(size <= 2 * live, "{sizes:?}: {size} bytes for {live}");
}

#[tokio::test]
async fn the_file_ends_within_twice_the_live_data_and_writes_pass_meanwhile() {
    ends_within_twice_the_live_data(20_000, &[100], 0.4).await;
    ends_within_twice_the_live_data(8000, &[2048], 0.05).await;
    // SQLite merges a page only when it is under a third full, and one of these values is just over.
    ends_within_twice_the_live_data(6000, &[2800], 0.3).await;
    ends_within_twice_the_live_data(4000, &[5120], 0.1).await;
    ends_within_twice_the_live_data(5000, &[100, 500, 2048, 2800, 5120, 20_000], 0.2).await;
}

#[tokio::test]
async fn compaction_keeps_up_with_64_clients() {
    const LAG: i64 = 500;
    let directory = scratch();
    let store = Served::start(&endpoint(directory.path()), &[]);
    let (kv, value, largest) = (store.kv(), noise(1, 5120), Cell::new(0));
    let client = async |client: usize| {
        for round in 0..100 * scale() as usize {
            let revision = write(&kv, [put(key(client * 4 + round % 4), value.clone())]).await.unwrap();
            if revision % LAG == 0 {
                kv.clone().compact(CompactionRequest { revision, physical: false }).await.unwrap();
            }
            largest.set(largest.get().max(length(directory.path().join("state.db"))));
        }
    };
    join_all((0..64).map(client)).await;
    // Each value takes a page, so with no compaction the file would reach 50 MiB.
    assert!(largest.get() < 20 * MIB, "{}", largest.get());
}

async fn stays_flat_under_churn(engine: Engine) {
    const KEYS: usize = 500;
    let (database, name) = (engine.server(), Database::fresh_name());
    let stores = [(); 2].map(|()| Served::start(&database.endpoint(&name), &[]));
    let (clients, value) = (stores.each_ref().map(Served::kv), noise(1, 2048));
    let number = |sql: &str| database.ask(&name, sql).trim().parse::<u64>().unwrap();
    let size = || match engine {
        Engine::Postgres => number("SELECT pg_total_relation_size('coracle_log')"),
        _ => number(&format!(
            "SELECT sum(file_size) FROM information_schema.innodb_sys_tablespaces WHERE name LIKE '{name}/%'"
        )),
    };
    let (rounds, mut sizes) = (24 * scale() as usize, Vec::new());
    for round in 0..rounds {
        let mut revision = 0;
        // Half of the keys are updated, and half give way to new ones.
        for (turn, first) in (0..KEYS).step_by(50).enumerate() {
            let updates = (first..first + 25).map(|n| put(key(n), value.clone()));
            let replacements = (first + 25..first + 50)
                .flat_map(|n| [delete(key(round * KEYS + n)), put(key((round + 1) * KEYS + n), value.clone())]);
            revision = write(&clients[turn % 2], updates.chain(replacements)).await.unwrap();
        }
        compact(&clients[round % 2], revision).await;
        let rows = number("SELECT count(*) FROM coracle_log");
        assert!((KEYS as u64..=2 * KEYS as u64).contains(&rows), "round {round}: {rows} rows");
        if (round + 1) % (rounds / 6) == 0 {
            sizes.push(size());
        }
    }
    assert_eq!(list(&clients[0]).await.unwrap().kvs.len(), KEYS);
    // The second half writes this much. A database that reused no space would grow by more.
    let written = (rounds / 2 * KEYS * value.len()) as u64;
    println!("{}: {sizes:?}", engine.name());
    assert!(sizes[5] <= sizes[..3].iter().max().unwrap() + written * 2 / 5, "{sizes:?}");
}

#[tokio::test]
async fn postgres_stays_flat_under_churn_from_two_servers() {
    stays_flat_under_churn(Engine::Postgres).await;
}

#[tokio::test]
async fn mariadb_stays_flat_under_churn_from_two_servers() {
    stays_flat_under_churn(Engine::Mariadb).await;
}

#[test]
fn start_up_warns_of_a_database_that_does_not_sync() {
    for (engine, name, value) in
        [(Engine::Postgres, "fsync", "off"), (Engine::Mariadb, "innodb_flush_log_at_trx_commit", "2")]
    {
        let careless = Database::start(engine, &[&format!("{name}={value}")]);
        let store = Served::start(&careless.endpoint("careless"), &[]);
        let warns = |store: &Served| store.log().lines().any(|line| line.contains("warning") && line.contains(name));
        assert!(warns(&store), "{}", store.log());
        assert!(!warns(&Served::start(&engine.endpoint(), &[])));
    }
}
