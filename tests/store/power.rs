//! Power cuts: the device is copied from under a loaded store, and the next store starts on the copy.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use bytes::Bytes;
use coracle_etcd_api::CompactionRequest;
use futures::future::join_all;

use crate::disk_rig::*;
use crate::rig::{Served, scale};

const CLIENTS: u64 = 8;
const KEYS_PER_CLIENT: u64 = 16;

/// What the clients know.
#[derive(Default)]
struct Ledger {
    values: BTreeMap<Bytes, Bytes>,
    /// Sent and never answered, so it may or may not have happened. `None` is a deletion.
    in_doubt: BTreeMap<Bytes, Option<Bytes>>,
    revision: i64,
    compacted: i64,
}

impl Ledger {
    async fn audit(&mut self, kv: &Kv) -> Result<(), String> {
        let found = list(kv).await.map_err(|status| status.to_string())?;
        let revision = found.header.unwrap().revision;
        if revision < self.revision {
            return Err(format!("lost: revision {} was acknowledged, and the store is at {revision}", self.revision));
        }
        let found: BTreeMap<_, _> = found.kvs.into_iter().map(|kv| (kv.key, kv.value)).collect();
        for key in found.keys().chain(self.values.keys()) {
            let value = found.get(key);
            if value != self.values.get(key) && self.in_doubt.get(key).map(Option::as_ref) != Some(value) {
                return Err(format!("lost: {key:?} is not as it was acknowledged"));
            }
        }
        *self = Self { values: found, in_doubt: BTreeMap::new(), revision, compacted: self.compacted };
        Ok(())
    }
}

/// Kills the store after `writes` answers, with more in flight.
async fn load(store: &mut Served, ledger: &RefCell<Ledger>, seed: u64, writes: u64, compact_every: i64) {
    let (kv, store, left) = (store.kv(), RefCell::new(store), Cell::new(writes));
    let pool = noise(seed, 128 << 10);
    let client = async |client: u64| {
        let mut random = fastrand::Rng::with_seed(seed * CLIENTS + client);
        while left.get() > 0 {
            let key = Bytes::from(format!("{client}/{}", random.u64(..KEYS_PER_CLIENT)));
            let (from, length) = (random.usize(..64 << 10), [100, 2048, 5120, 64 << 10][random.usize(..4)]);
            let value = (random.u8(..8) > 0).then(|| pool.slice(from..from + length));
            ledger.borrow_mut().in_doubt.insert(key.clone(), value.clone());
            let request = value.clone().map_or_else(|| delete(key.clone()), |value| put(key.clone(), value));
            let revision = match write(&kv, [request]).await {
                Ok(revision) => revision,
                Err(status) => return assert_eq!(left.get(), 0, "{status}"),
            };
            let compaction = {
                let mut ledger = ledger.borrow_mut();
                ledger.in_doubt.remove(&key);
                ledger.revision = ledger.revision.max(revision);
                match value {
                    Some(value) => ledger.values.insert(key, value),
                    None => ledger.values.remove(&key),
                };
                let due = revision - compact_every >= ledger.compacted;
                ledger.compacted = if due { revision } else { ledger.compacted };
                due.then_some(CompactionRequest { revision, physical: false })
            };
            if left.replace(left.get().saturating_sub(1)) == 1 {
                store.borrow_mut().kill();
            }
            if let Some(request) = compaction {
                let outcome = kv.clone().compact(request).await;
                assert!(outcome.is_ok() || left.get() == 0, "{outcome:?}");
            }
        }
    };
    join_all((0..CLIENTS).map(client)).await;
}

/// The kernel writes unsynced pages when it likes, so a cut can tear a commit or a checkpoint.
fn write_back_some(disk: &Disk, random: &mut fastrand::Rng) {
    for name in ["state.db", "state.db-wal"] {
        let file = File::open(disk.path().join(name)).unwrap();
        for page in (0..=file.metadata().unwrap().len() as i64 / 4096).filter(|_| random.bool()) {
            // SAFETY: the descriptor is open, and the call touches none of our memory.
            let outcome =
                unsafe { libc::sync_file_range(file.as_raw_fd(), page * 4096, 4096, libc::SYNC_FILE_RANGE_WRITE) };
            assert_eq!(outcome, 0);
        }
    }
    // Commits the file system's journal, and with it the files' new lengths.
    File::create(disk.path().join("other")).unwrap().sync_all().unwrap();
}

async fn survives(cuts: u64, coracle: impl Fn() -> Command) -> Result<(), String> {
    let mut disk = Disk::new(96 * MIB);
    let (endpoint, ledger) = (endpoint(&disk.path()), RefCell::new(Ledger::default()));
    let mut random = fastrand::Rng::with_seed(6);
    let mut store = Served::spawn(coracle(), &endpoint, &[]).serving()?;
    for cut in 1..=cuts {
        // Every fifth round is long enough, and free enough of compactions, to fill the write-ahead log.
        let (writes, compact_every) =
            if cut % 5 == 0 { (random.u64(350..550), 600) } else { (random.u64(10..200), 60) };
        load(&mut store, &ledger, cut, writes, compact_every).await;
        if cut % 2 == 0 {
            write_back_some(&disk, &mut random);
        }
        disk.cut_power();
        store = Served::spawn(coracle(), &endpoint, &[]).serving().map_err(|log| format!("cut {cut}: {log}"))?;
        let mut known = ledger.take();
        known.audit(&store.kv()).await.map_err(|fault| format!("cut {cut}: {fault}"))?;
        ledger.replace(known);
    }
    Ok(())
}

#[tokio::test]
async fn fifty_power_cuts_lose_no_acknowledged_write() {
    survives(50 * scale(), || Command::new(env!("CARGO_BIN_EXE_coracle"))).await.unwrap();
}

#[tokio::test]
async fn without_syncing_power_cuts_lose_writes() {
    let unsynced = || {
        let mut command = Command::new("eatmydata");
        command.arg(env!("CARGO_BIN_EXE_coracle"));
        command
    };
    let fault = survives(50, unsynced).await.unwrap_err();
    assert!(fault.starts_with("cut ") && (fault.contains("lost: ") || fault.contains("is damaged")), "{fault}");
}
