//! The table, its parts, and their transactions.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_supervise::{Board, Supervisor, Tier};
use tokio::sync::{Mutex, MutexGuard, Notify, watch};
use tokio::time::Instant;

use crate::census::Census;
use crate::events::Events;
use crate::inventory::{self, Inventory};
use crate::pace::Pace;
use crate::{Error, Ruleset, TABLE, TableId, Update, keeper, netlink, nft, plan};

/// From this many rules and elements on, events cost the kernel more than counting may cost us.
const LARGE: usize = 2000;

#[derive(Clone, Debug)]
pub struct Table(Arc<Shared>);

impl Table {
    /// Changes nothing in the kernel. A process has one for its network namespace: a second would be a foreigner.
    pub fn start(supervisor: &Supervisor, nft: PathBuf) -> Self {
        let board = supervisor.board().clone();
        let events = Events::open().map_err(|error| {
            board.warn("nftables events", format!("flushed firewall rules will not come back: {}", Error::from(error)));
        });
        let shared = Arc::new(Shared {
            nft,
            board,
            events: events.ok(),
            turn: Mutex::default(),
            state: watch::Sender::default(),
            foreign: watch::Sender::default(),
            copy_outdated: Notify::new(),
        });
        supervisor.background(Tier::Client, keeper::run(shared.clone()));
        Self(shared)
    }

    /// The owner of every chain, set and map whose name starts with `name` and a dash.
    pub fn part(&self, name: &'static str) -> Part {
        Part { table: self.0.clone(), name }
    }

    #[cfg(test)]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0
    }

    /// A table as `nft --json` lists it. The elements of named sets can be many.
    pub async fn list_as_json(&self, table: &TableId, with_elements: bool) -> Result<String, Error> {
        nft::list_as_json(self.program(), table, with_elements).await
    }

    pub fn program(&self) -> &std::path::Path {
        &self.0.nft
    }

    /// Returns the tables of others that have changed since the last call, once there are any, or `None` if events
    /// were lost and any may have. Cancel-safe. For one caller.
    pub async fn foreign_changes(&self) -> Option<BTreeSet<TableId>> {
        let has_news = |foreign: &Foreign| foreign.unknown || !foreign.tables.is_empty();
        drop(self.0.foreign.subscribe().wait_for(has_news).await);
        let foreign = self.0.foreign.send_replace(Foreign::default());
        (!foreign.unknown).then_some(foreign.tables)
    }
}

#[derive(Clone, Debug)]
pub struct Part {
    table: Arc<Shared>,
    name: &'static str,
}

impl Part {
    /// Afterwards the part holds exactly `rules`; a packet meets either all the old or all the new. Dynamic sets with
    /// an unchanged declaration keep their elements. On failure nothing has changed.
    pub async fn replace(&self, rules: &Ruleset) -> Result<(), Error> {
        let turn = self.table.turn.lock().await;
        self.table.replace(&turn, self.name, rules).await?;
        self.table.hand_to(self.name, Holder::Owner);
        Ok(())
    }

    /// One transaction. On failure nothing has changed, and the caller replaces.
    pub async fn update(&self, update: &Update) -> Result<(), Error> {
        update.check(self.name)?;
        if update.is_empty() {
            return Ok(());
        }
        let turn = self.table.turn.lock().await;
        self.table.apply(&turn, update).await?;
        if !matches!(self.table.holder(self.name), Holder::Owner) {
            self.table.hand_to(self.name, Holder::Nobody);
            self.table.copy_outdated.notify_one();
        }
        Ok(())
    }

    /// Returns when someone else has changed the part since its last [`replace`](Self::replace), and goes on returning,
    /// at a bounded rate, until the next. Before the first, the table itself heals what an earlier run left. Cancel-safe.
    pub async fn damaged(&self) {
        self.table.next_heal(|part, holder| part == self.name && matches!(holder, Holder::Owner)).await;
    }

    /// Whether the kernel holds anything of this part, also from an earlier run. Not if it cannot be asked.
    pub async fn is_present(&self) -> bool {
        let _turn = self.table.turn.lock().await;
        Inventory::read(|part| part == self.name).is_ok_and(|found| !found.is_empty())
    }

    /// Runs no program if there is nothing to remove.
    pub async fn remove(&self) -> Result<(), Error> {
        let turn = self.table.turn.lock().await;
        if !Inventory::read(|part| part == self.name)?.is_empty() {
            self.table.replace(&turn, self.name, &Ruleset::new()).await?;
        }
        self.table.hand_to(self.name, Holder::Nobody);
        Ok(())
    }
}

/// Who heals a part.
#[derive(Clone, Debug, Default)]
pub(crate) enum Holder {
    #[default]
    Nobody,
    /// The table, from its copy of what an earlier run left.
    Copy(Arc<Ruleset>),
    Owner,
}

#[derive(Debug, Default)]
pub(crate) struct PartState {
    pub holder: Holder,
    pub damaged: bool,
    pub pace: Pace,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    pub parts: BTreeMap<String, PartState>,
    pub culprit: Option<String>,
}

#[derive(Debug, Default)]
struct Foreign {
    tables: BTreeSet<TableId>,
    unknown: bool,
}

/// The right to run a transaction. One at a time, as in the kernel.
type Turn<'a> = MutexGuard<'a, ()>;

#[derive(Debug)]
pub(crate) struct Shared {
    pub nft: PathBuf,
    pub board: Board,
    pub events: Option<Events>,
    pub turn: Mutex<()>,
    pub state: watch::Sender<State>,
    pub copy_outdated: Notify,
    foreign: watch::Sender<Foreign>,
}

impl Shared {
    pub fn holder(&self, part: &str) -> Holder {
        self.state.borrow().parts.get(part).map(|part| part.holder.clone()).unwrap_or_default()
    }

    pub fn hand_to(&self, part: &str, holder: Holder) {
        self.state.send_modify(|state| state.parts.entry(part.to_owned()).or_default().holder = holder);
    }

    /// Takes in the events that have arrived.
    pub fn catch_up(&self) {
        /// Keeps the record small when nobody asks for it.
        const MAX_TABLES: usize = 64;
        let Some(events) = &self.events else { return };
        let news = events.read();
        self.mark_damaged(|part| news.all_damaged || news.damaged_parts.contains(part));
        if news.culprit.is_some() {
            self.state.send_modify(|state| state.culprit = news.culprit);
        }
        if news.all_damaged || !news.foreign_tables.is_empty() {
            self.foreign.send_modify(|foreign| {
                foreign.tables.extend(news.foreign_tables);
                if news.all_damaged || foreign.tables.len() > MAX_TABLES {
                    *foreign = Foreign { unknown: true, ..Foreign::default() };
                }
            });
        }
    }

    fn mark_damaged(&self, is_hit: impl Fn(&str) -> bool) {
        self.state.send_if_modified(|state| {
            let hit = state.parts.iter_mut().filter(|(name, _)| is_hit(name));
            hit.fold(false, |news, (_, part)| news | !std::mem::replace(&mut part.damaged, true))
        });
    }

    /// Waits until one of the `wanted` parts is damaged and may be healed, and names it.
    pub async fn next_heal(&self, wanted: impl Fn(&str, &Holder) -> bool) -> String {
        let mut changes = self.state.subscribe();
        loop {
            let now = Instant::now();
            let next = (changes.borrow_and_update().parts.iter())
                .filter(|(name, part)| part.damaged && wanted(name, &part.holder))
                .map(|(name, part)| (part.pace.delay(now), name.clone()))
                .min();
            match next {
                Some((Duration::ZERO, name)) => {
                    tracing::info!("Restoring the {name} rules of the nftables table {TABLE}");
                    self.state.send_modify(|state| state.parts.entry(name.clone()).or_default().pace.count(now));
                    return name;
                }
                Some((delay, _)) => drop(tokio::time::timeout(delay, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    pub async fn replace(&self, turn: &Turn<'_>, part: &str, rules: &Ruleset) -> Result<(), Error> {
        rules.check(part)?;
        // Damage up to here is mended by what follows, unless that fails or is cancelled.
        self.catch_up();
        let mut was_damaged = false;
        self.state.send_modify(|state| {
            was_damaged = std::mem::take(&mut state.parts.entry(part.to_owned()).or_default().damaged);
        });
        let mut unfinished = OnDrop(Some(|| self.mark_damaged(|name| was_damaged && name == part)));
        if inventory::is_dormant()? {
            // The kernel does not wake a table and change its hooks in one transaction.
            self.apply(turn, format!("add table {TABLE}\n")).await?;
        }
        let found = Inventory::read(|name| name == part)?;
        let script = plan::replacement(&found, rules);
        let unheard = match &self.events {
            Some(events) if rules.size() + found.chains.len() >= LARGE => {
                self.apply_unheard(turn, events, part, script).await?
            }
            _ => self.apply(turn, script).await.map(|()| None)?,
        };
        let sweep = plan::sweep(&found, rules);
        if !sweep.is_empty()
            && let Err(error) = self.apply(turn, sweep).await
        {
            tracing::warn!("Empty chains stay in the nftables table {TABLE} for now: {error}");
        }
        if let Some(mut expected) = unheard {
            expected.include(rules);
            let differing = parts_unlike(&expected).await;
            self.mark_damaged(|name| differing.as_ref().map_or(true, |parts| parts.contains(name)));
        }
        unfinished.0.take();
        Ok(())
    }

    /// Applies a large script without listening for events. If others had transactions meanwhile, returns what the
    /// other parts held before.
    async fn apply_unheard(
        &self,
        turn: &Turn<'_>,
        events: &Events,
        part: &str,
        script: impl Display,
    ) -> Result<Option<Census>, Error> {
        let others = census(Some(part.to_owned())).await?;
        let before = netlink::generation()?;
        let is_only = |own: u32| netlink::generation().is_ok_and(|now| now.wrapping_sub(before) == own);
        let resume = |own: u32| {
            if let Err(error) = events.listen(true) {
                self.board.warn("nftables events", format!("flushed firewall rules will not come back: {error}"));
            }
            let was_alone = is_only(own);
            if !was_alone {
                self.foreign.send_modify(|foreign| foreign.unknown = true);
            }
            was_alone
        };
        let mut unfinished = OnDrop(Some(|| {
            let was_alone = resume(0);
            self.mark_damaged(|_| !was_alone);
        }));
        events.listen(false)?;
        self.apply(turn, script).await?;
        unfinished.0.take();
        Ok((!resume(1)).then_some(others))
    }

    async fn apply(&self, _turn: &Turn<'_>, script: impl Display) -> Result<(), Error> {
        let Some(events) = &self.events else { return nft::apply(&self.nft, script, |nft| nft.spawn()).await };
        let _ended = OnDrop(Some(|| {
            self.catch_up();
            events.forget_own();
        }));
        nft::apply(&self.nft, script, |nft| events.spawn_own(nft)).await
    }
}

/// A hash table goes on growing after its transaction, and meanwhile its dump misses elements. So one count that agrees
/// is believed, but not one that differs.
async fn parts_unlike(expected: &Census) -> io::Result<BTreeSet<String>> {
    const RECOUNTS: usize = 3;
    const SETTLING: Duration = Duration::from_millis(100);
    let mut parts = census(None).await?.parts_that_differ(expected);
    for _ in 0..RECOUNTS {
        if parts.is_empty() {
            break;
        }
        tokio::time::sleep(SETTLING).await;
        parts = &parts & &census(None).await?.parts_that_differ(expected);
    }
    Ok(parts)
}

/// Off the runtime's threads, as it reads every element.
async fn census(except: Option<String>) -> io::Result<Census> {
    tokio::task::spawn_blocking(move || Census::read(|part| Some(part) != except.as_deref())).await?
}

/// Tidies up after an error or a cancellation too.
struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(tidy) = self.0.take() {
            tidy();
        }
    }
}
