//! Real etcd and the store, asked in step.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::{self, Debug};
use std::process::Command;

use fastrand::Rng;
use tempfile::TempDir;

use super::put;
use super::side::{Answer, Ask, Side};
use crate::rig::{Engine, Port, Process, Served, channel, program, scratch};

const MOST_WATCHES: usize = 8;

pub struct Difference(pub String);

impl Debug for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

fn same<T: Debug + PartialEq>(about: &dyn Debug, etcd: &T, store: &T) -> Result<(), Difference> {
    if etcd == store {
        return Ok(());
    }
    let [about, etcd, store] = [about, etcd, store].map(|told| format!("{told:?}"));
    Err(Difference(format!("\n{about:.6000}\n\netcd:  {etcd:.6000}\n\nstore: {store:.6000}")))
}

pub struct Pair {
    pub etcd: Side,
    pub store: Side,
    /// The texts that both have refused with.
    pub refusals: BTreeSet<String>,
    /// How many both have sent.
    pub events: usize,
    compacted: i64,
    /// Revisions that changed one key twice. Compacted at one, etcd loses the key's value and crashes on reading it.
    doubled: BTreeSet<i64>,
    watches: VecDeque<i64>,
    latest_start: i64,
    turns: Rng,
    _running: (Vec<Served>, Process, [Port; 2], TempDir),
}

impl Pair {
    pub async fn start(engine: Engine, etcd_flags: &[&str]) -> Self {
        let (ports, dir) = ([Port::reserve(), Port::reserve()], scratch());
        let [client, peer] = ports.each_ref().map(|port| format!("http://{}", port.address()));
        let mut etcd = Command::new(program("etcd"));
        etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client, "--listen-peer-urls", &peer])
            .args(["--initial-advertise-peer-urls", &peer, "--initial-cluster", &format!("default={peer}")])
            .args(["--unsafe-no-fsync", "--data-dir"])
            .arg(dir.path().join("etcd"))
            .args(etcd_flags);
        let mut etcd = Process::spawn(&mut etcd);
        let (endpoint, count) = (engine.endpoint(), if engine == Engine::Sqlite { 1 } else { 2 });
        let servers: Vec<_> = (0..count).map(|_| Served::start(&endpoint, &[])).collect();
        etcd.wait_until(|log| log.contains("ready to serve client requests")).unwrap();
        Self {
            etcd: Side::new(vec![channel(&client)]).await,
            store: Side::new(servers.iter().map(Served::channel).collect()).await,
            refusals: BTreeSet::new(),
            events: 0,
            compacted: 0,
            doubled: BTreeSet::new(),
            watches: VecDeque::new(),
            latest_start: 0,
            turns: Rng::with_seed(0),
            _running: (servers, etcd, ports, dir),
        }
    }

    pub fn revision(&self) -> i64 {
        self.etcd.revision
    }

    pub fn compacted(&self) -> i64 {
        self.compacted
    }

    async fn compare(&mut self, ask: &Ask) -> Result<Option<Answer>, Difference> {
        let turn = self.turns.usize(..);
        let (etcd, store) = tokio::join!(self.etcd.ask(ask, turn), self.store.ask(ask, turn));
        same(&(ask, "revision and compaction:", self.revision(), self.compacted), &etcd, &store)?;
        Ok(etcd.map_err(|(_, text)| self.refusals.insert(text)).ok())
    }

    pub async fn ask(&mut self, ask: Ask) -> Result<(), Difference> {
        // What these two do to a watch that is behind depends on how far behind it is.
        if matches!(ask, Ask::Compact(_) | Ask::Cancel(_)) {
            self.settle().await?;
        }
        if matches!(&ask, Ask::Compact(request) if self.doubled.contains(&request.revision)) {
            return Ok(());
        }
        let answer = self.compare(&ask).await?;
        match (ask, answer) {
            (Ask::Compact(request), Some(_)) => self.compacted = request.revision,
            (Ask::Cancel(id), _) => self.watches.retain(|&open| open != id),
            (Ask::Watch(_), Some(Answer::Watch(refused))) if refused.canceled => {
                self.refusals.insert(refused.cancel_reason);
            }
            (Ask::Watch(request), Some(Answer::Watch(created))) => {
                self.opened(created.watch_id, request.start_revision).await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn opened(&mut self, id: i64, start: i64) -> Result<(), Difference> {
        if (1..self.compacted).contains(&start) {
            for side in [&mut self.etcd, &mut self.store] {
                side.until(|response| response.watch_id == id && response.canceled).await;
            }
            // As clients do. Until then etcd reports no progress on the stream.
            return self.compare(&Ask::Cancel(id)).await.map(drop);
        }
        self.latest_start = self.latest_start.max(start);
        self.watches.push_back(id);
        if self.watches.len() > MOST_WATCHES {
            self.close_oldest(MOST_WATCHES / 2).await?;
        }
        Ok(())
    }

    async fn close_oldest(&mut self, count: usize) -> Result<(), Difference> {
        self.settle().await?;
        for id in self.watches.drain(..count).collect::<Vec<_>>() {
            self.compare(&Ask::Cancel(id)).await?;
        }
        Ok(())
    }

    /// All but the one that sees every key.
    pub async fn close_watches(&mut self) -> Result<(), Difference> {
        self.close_oldest(self.watches.len()).await
    }

    /// Lets every watch catch up, and compares what each has heard.
    pub async fn settle(&mut self) -> Result<(), Difference> {
        // A new revision tells this round's progress from the last one's, and a watch that has not begun reports none.
        self.compare(&Ask::Kv(put("settled", ""))).await?;
        while self.revision() < self.latest_start {
            self.compare(&Ask::Kv(put("settled", ""))).await?;
        }
        tokio::join!(self.etcd.catch_up(), self.store.catch_up());
        let [mut etcd, mut store] = [&mut self.etcd, &mut self.store].map(|side| std::mem::take(&mut side.news));
        for id in etcd.keys().chain(store.keys()).copied().collect::<BTreeSet<_>>() {
            let [etcd, store] = [&mut etcd, &mut store].map(|news| news.remove(&id).unwrap_or_default());
            let about = ("watch", id, "compaction", self.compacted);
            etcd.events.iter().zip(&store.events).try_for_each(|(etcd, store)| same(&about, etcd, store))?;
            same(&(about, "endings"), &etcd.endings, &store.endings)?;
            same(&about, &etcd, &store)?;
            self.events += etcd.events.len();
            let (mut seen, changes) = (BTreeSet::new(), etcd.events.into_iter().filter_map(|event| event.kv));
            let again = changes.filter(|kv| !seen.insert((kv.mod_revision, kv.key.clone())));
            self.doubled.extend(again.map(|kv| kv.mod_revision));
        }
        Ok(())
    }
}
