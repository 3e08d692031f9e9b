//! The parts of the benchmark. In each round the peers take turns, and only one runs at a time.

use std::cell::Cell;
use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{Advice, fadvise};

use crate::meter::{measure, resident_mib};
use crate::objects::{NAMESPACES, Pods, VALUE_BYTES, Write, key};
use crate::peers::{Database, Engine, Peer, Running, sqlite_file};
use crate::process::Scratch;
use crate::report::Target::{AtLeast, AtMost, Below};
use crate::report::{Column, Figures, Report, judge, judge_ratio, median, short};
use crate::settings::Settings;
use crate::work::{self, Audience, Done};

const CLIENTS: usize = 64;
const WRITES: [(&str, Write); 2] = [("create", Write::Create), ("update", Write::Update)];
const MIB: f64 = 1024.0 * 1024.0;

pub struct Part<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    pub report: Report,
}

impl Part<'_> {
    pub async fn writes(&mut self) -> Result<()> {
        for peer in self.turns() {
            let dir = self.settings.scratch("run")?;
            let store = Running::on_file(self.settings, peer, &dir).await?;
            self.create_and_update(&store, CLIENTS, "").await?;
            store.stop().await;
        }
        self.report.print("writes: 64 clients and one watcher, on SQLite");
        for (work, _) in WRITES {
            self.compare_rates(work);
        }
        if self.settings.peers.contains(&Peer::Coracle) {
            judge("failed writes and missed events", self.report.faults(), AtMost(0.0));
        }
        Ok(())
    }

    pub async fn latency(&mut self) -> Result<()> {
        const WATCHES: [(&str, bool); 2] = [("watch, own prefixes", false), ("watch, one prefix", true)];
        let settings = self.settings;
        let watchers = settings.scaled(NAMESPACES).min(NAMESPACES);
        for peer in self.turns() {
            let dir = settings.scratch("run")?;
            let store = Running::on_file(settings, peer, &dir).await?;
            self.create_and_update(&store, 1, "").await?;
            store.stop().await;
            drop(dir);

            let (dir, pods) = (settings.scratch("run")?, Pods::default());
            let store = Running::on_file(settings, peer, &dir).await?;
            work::load(&store, &pods, Write::Create, watchers, loaders(peer)).await?;
            for (work, together) in WATCHES {
                let audience = Audience::gather(&store, watchers, together).await?;
                self.time(work, &store, audience.hear_updates(&store, &pods, settings.duration)).await?;
            }
            store.stop().await;
        }
        self.report.print(&format!("latency: one client; from its update to the events of {watchers} watchers"));
        for work in WRITES.map(|write| write.0).into_iter().chain(WATCHES.map(|watch| watch.0)) {
            for peer in [Peer::Etcd, Peer::Kine] {
                self.report.compare(work, Column::P99, peer, Below(1.0));
            }
        }
        Ok(())
    }

    pub async fn list(&mut self) -> Result<()> {
        let (settings, keys) = (self.settings, self.settings.scaled(100_000));
        let mut loaded = Vec::new();
        for &peer in &settings.peers {
            let (dir, pods, store) = self.load(peer, peer.name(), keys).await?;
            self.report.add("just loaded", peer, Figures::from([(Column::Memory, resident_mib(&store))]));
            store.stop().await;
            loaded.push((peer, dir, pods.sorted_keys()));
        }
        for (peer, dir, keys) in (0..settings.rounds).flat_map(|_| &loaded) {
            let store = Running::on_file(settings, *peer, dir).await?;
            self.time("list", &store, work::list(&store.clients[0], keys, settings.duration)).await?;
            self.time("count", &store, work::count(&store.clients[0], keys.len(), settings.duration / 2)).await?;
            store.stop().await;
        }
        self.report.print(&format!(
            "list: {keys} keys after a restart, one client; an operation is a page of 500, or a count"
        ));
        self.compare_rates("list");
        self.compare_rates("count");
        for work in ["just loaded", "list"] {
            self.report.compare(work, Column::Memory, Peer::Etcd, AtMost(0.25));
        }
        Ok(())
    }

    pub async fn shared(&mut self, engine: Engine) -> Result<()> {
        const SERVERS: [(&str, usize); 2] = [(", 1 server", 1), (", 3 servers", 3)];
        let database = Database::prepare(self.settings, engine).await?;
        for (suffix, servers) in SERVERS {
            for peer in self.turns().into_iter().filter(|peer| *peer != Peer::Etcd) {
                let dir = self.settings.scratch("run")?;
                let store = Running::on_database(self.settings, peer, &dir, &database, servers).await?;
                self.create_and_update(&store, CLIENTS, suffix).await?;
                store.stop().await;
            }
        }
        self.report.print(&format!("{}: 64 clients spread over the servers, and one watcher on each", engine.name()));
        for (suffix, _) in SERVERS {
            for (work, _) in WRITES {
                self.report.compare(&format!("{work}{suffix}"), Column::Rate, Peer::Kine, AtLeast(3.0));
            }
        }
        Ok(())
    }

    /// The small store is loaded anew for each round. The large one keeps what the rounds add.
    pub async fn million(&mut self) -> Result<()> {
        let settings = self.settings;
        let (few, many) = (settings.scaled(100_000), settings.scaled(1_000_000));
        let (large_dir, large_pods, store) = self.load(Peer::Coracle, "large", many).await?;
        store.stop().await;
        // Before the rounds add to it, and with none of the file in the page cache.
        let file = File::open(sqlite_file(&large_dir))?;
        file.sync_all()?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let store = Running::on_file(settings, Peer::Coracle, &large_dir).await?;
        let (cold, mut warm) = (store.start_up.as_secs_f64(), Vec::new());
        store.stop().await;
        // The small store's file is in the cache, so this one's must be too.
        std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, file), &mut std::io::sink())?;

        for _ in 0..settings.rounds {
            let (small_dir, small_pods, store) = self.load(Peer::Coracle, "small", few).await?;
            store.stop().await;
            for (keys, dir, pods) in [(few, &small_dir, &small_pods), (many, &large_dir, &large_pods)] {
                let store = Running::on_file(settings, Peer::Coracle, dir).await?;
                warm.extend((keys == many).then_some(store.start_up.as_secs_f64()));
                work::count(&store.clients[0], pods.len(), Duration::ZERO).await?;
                // Updates go first, since they leave the number of keys as it is.
                for (work, write) in WRITES.into_iter().rev() {
                    let writes = work::writes(&store, pods, write, CLIENTS, settings.duration);
                    self.time(&format!("{work}, {keys} keys"), &store, writes).await?;
                }
                store.stop().await;
            }
        }
        self.report.print("million: 64 clients and one watcher, on SQLite");
        for (work, _) in WRITES {
            let rate = |keys| self.report.figure(&format!("{work}, {keys} keys"), Peer::Coracle, Column::Rate);
            let [large, small] = [many, few].map(|keys| rate(keys).unwrap_or(f64::NAN));
            judge_ratio(&format!("{work}, op/s at {many} keys over {few}"), large, small, AtLeast(0.7));
        }
        judge("seconds from launch to first answer, file cached", median(warm).unwrap_or(f64::NAN), AtMost(5.0));
        judge("seconds from launch to first answer, file not cached", cold, AtMost(5.0));
        Ok(())
    }

    /// Once, whatever the number of rounds.
    pub async fn compact(&mut self) -> Result<()> {
        const WORK: &str = "update while compacting";
        let (keys, old) = (self.settings.scaled(10_000), self.settings.scaled(750_000));
        let (dir, pods, store) = self.load(Peer::Coracle, "run", keys).await?;
        work::load(&store, &pods, Write::Update, old, CLIENTS).await?;
        let size =
            |extension| fs::metadata(sqlite_file(&dir).with_extension(extension)).map(|file| file.len() as f64 / MIB);
        let (client, before, took) = (&store.clients[0], size("db")?, Cell::new(None));
        let compaction = async {
            let began = Instant::now();
            let outcome = async { client.compact(client.revision().await?).await }.await;
            took.set(Some(began.elapsed().as_secs_f64()));
            outcome
        };
        let writes = work::write_while(&store, &pods, Write::Update, 4, || took.get().is_none());
        let both = async {
            let (compacted, (done, _)) = tokio::join!(compaction, writes);
            compacted.map(|()| done)
        };
        self.time(WORK, &store, both).await?;
        // Those writes made old revisions of their own.
        client.compact(client.revision().await?).await?;
        work::list(client, &pods.sorted_keys(), Duration::from_millis(500)).await?;

        self.report.print(&format!("compact: {old} old revisions of {keys} keys, while 4 clients write"));
        println!("It took {} s, from a file of {} MiB.", short(took.get().unwrap_or(f64::NAN)), short(before));
        let longest = self.report.figure(WORK, Peer::Coracle, Column::Longest);
        judge("longest wait of a write, ms", longest.unwrap_or(f64::NAN), AtMost(1000.0));
        let live = (keys * (key(0).len() + VALUE_BYTES)) as f64 / MIB;
        judge_ratio("MiB of file over live data", size("db")?, live, AtMost(2.0));
        println!("The write-ahead log has {} MiB besides.", short(size("db-wal")?));
        store.stop().await;
        Ok(())
    }

    fn turns(&self) -> Vec<Peer> {
        self.settings.peers.repeat(self.settings.rounds)
    }

    async fn load(&self, peer: Peer, name: &str, keys: usize) -> Result<(Scratch, Pods, Running)> {
        let (dir, pods, began) = (self.settings.scratch(name)?, Pods::default(), Instant::now());
        let store = Running::for_loading(self.settings, peer, &dir).await?;
        work::load(&store, &pods, Write::Create, keys, loaders(peer)).await?;
        eprintln!("  loaded {keys} keys into {} in {} s", peer.name(), short(began.elapsed().as_secs_f64()));
        Ok((dir, pods, store))
    }

    async fn create_and_update(&mut self, store: &Running, clients: usize, suffix: &str) -> Result<()> {
        let pods = Pods::default();
        // An untimed start opens the store's connections and gives its tables some rows.
        work::load(store, &pods, Write::Create, self.settings.scaled(16 * clients), clients).await?;
        store.database.iter().try_for_each(|server| server.refresh_plans())?;
        for (work, write) in WRITES {
            let writes = work::writes(store, &pods, write, clients, self.settings.duration);
            self.time(&format!("{work}{suffix}"), store, writes).await?;
        }
        Ok(())
    }

    async fn time(&mut self, work: &str, store: &Running, load: impl Future<Output = Result<Done>>) -> Result<()> {
        let file = format!("{}-{}.data", self.name, work.replace(", ", "-").replace(' ', "-"));
        let profile = self.settings.profiles.as_ref().filter(|_| store.peer == Peer::Coracle).map(|dir| dir.join(file));
        let figures = measure(store, profile.as_deref(), load).await;
        self.report.add(
            work,
            store.peer,
            figures.map_err(|error| error.context(format!("{work}, {}", store.peer.name())))?,
        );
        Ok(())
    }

    fn compare_rates(&self, work: &str) {
        self.report.compare(work, Column::Rate, Peer::Etcd, AtLeast(2.0));
        self.report.compare(work, Column::Rate, Peer::Kine, AtLeast(5.0));
    }
}

/// kine's writers only take SQLite's lock from each other.
fn loaders(peer: Peer) -> usize {
    if peer == Peer::Kine { 2 } else { CLIENTS }
}
