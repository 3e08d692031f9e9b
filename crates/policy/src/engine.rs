//! The one task that turns what is known into rules, keeps them there, and remembers it.

use std::path::PathBuf;
use std::time::Duration;

use coracle_nftables::Part;
use coracle_supervise::{Backoff, Supervisor};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::admit::{Arrival, Order, Verdict};
use crate::decide::decide;
use crate::plan::Plan;
use crate::pod::{Attached, Attachment};
use crate::saved::{self, Known};
use crate::watches::Watches;
use crate::{Policy, bridge};

const RULES_TOPIC: &str = "network policy rules";
const BRIDGE_TOPIC: &str = "network policy bridge";
const FILE_TOPIC: &str = "network policy file";

const UNKNOWN: &str = "this node does not know the cluster's network policies; it needs to reach a server once";

/// A new pod waits this long for the watches, and then the API is read again.
const WATCH_LAG: Duration = Duration::from_secs(1);
/// Changes on other nodes reach the disk this much later, or at a clean stop.
const LAZY_SAVE: Duration = Duration::from_secs(30);
/// A sysctl cannot notify.
const BRIDGE_CHECK: Duration = Duration::from_secs(15);

pub struct Engine {
    settings: Policy,
    supervisor: Supervisor,
    part: Part,
    sysctls: PathBuf,
    watches: Watches,
    /// `None` until the API or the file has told. Meanwhile the kernel is left alone and no pod starts.
    known: Option<Known>,
    attached: Vec<Attached>,
    waiting: Vec<(Instant, Arrival)>,
    /// What the kernel holds, if we can be sure.
    applied: Option<Plan>,
    /// The kernel has an earlier run's rules, which know of later peers than the file does.
    inherited: bool,
    written: Option<Known>,
    save_at: Option<Instant>,
    retry_at: Option<Instant>,
    backoff: Backoff,
    /// In a busy cluster, changes gather until then, so that rendering takes a bounded share of a core.
    rest_until: Instant,
}

impl Engine {
    pub fn new(settings: Policy, supervisor: Supervisor, part: Part, watches: Watches, sysctls: PathBuf) -> Self {
        let known = saved::load(&saved::path(&settings.state_dir)).unwrap_or_else(|error| {
            let effect = "no new pod starts until a server has sent the network policies again";
            supervisor.board().warn(FILE_TOPIC, format!("{error}; {effect}"));
            None
        });
        let mut attached = known.as_ref().map(|known| known.attached.clone()).unwrap_or_default();
        attached.retain(|pod| pod.attachment.netns.exists());
        Self {
            settings,
            supervisor,
            part,
            sysctls,
            watches,
            written: known.clone(),
            known,
            attached,
            waiting: Vec::new(),
            applied: None,
            inherited: false,
            save_at: None,
            retry_at: None,
            backoff: Backoff::REMOTE,
            rest_until: Instant::now(),
        }
    }

    pub async fn run(&mut self, mut orders: mpsc::Receiver<Order>, ready: watch::Sender<bool>) {
        let has_policies = self.known.as_ref().is_some_and(|known| !known.specs.is_empty());
        self.inherited = has_policies && self.part.is_present().await;
        let mut detached = Vec::new();
        loop {
            self.watches.follow(&self.supervisor);
            let arrivals = self.arrivals();
            self.inherited &= arrivals.is_empty() && detached.is_empty() && !self.watches.are_live();
            let outcome = if self.inherited { Ok(()) } else { self.sync().await };
            let bridge = self.check_bridge();
            if !self.is_saved_enough() {
                self.save().await;
            }
            if outcome.is_ok() {
                ready.send_if_modified(|ready| !std::mem::replace(ready, true));
            }
            for Arrival { attachment, verdict, .. } in arrivals {
                let _ = verdict.send(self.judge(&attachment, &outcome, &bridge));
            }
            detached.drain(..).for_each(|done: oneshot::Sender<()>| _ = done.send(()));

            let mut next = self.next_cause(&mut orders).await;
            while let Some(order) = next {
                match order {
                    Order::Attach(arrival) => self.waiting.push((Instant::now() + WATCH_LAG, *arrival)),
                    Order::Detach { id, done } => {
                        self.attached.retain(|known| known.attachment.id != id);
                        self.waiting.retain(|(_, arrival)| arrival.attachment.id != id);
                        detached.push(done);
                    }
                }
                next = orders.try_recv().ok();
            }
        }
    }

    /// Returns when the rules may have to change, and does the chores until then.
    async fn next_cause(&mut self, orders: &mut mpsc::Receiver<Order>) -> Option<Order> {
        let due = self.waiting.iter().map(|(until, _)| *until).chain(self.retry_at).min();
        let rest = Some(self.rest_until).filter(|until| *until > Instant::now() && self.waiting.is_empty());
        let has_rules = self.has_rules();
        loop {
            let watches = &mut self.watches;
            let change = async {
                if let Some(rest) = rest {
                    sleep_until(rest).await;
                }
                watches.changed().await;
            };
            tokio::select! {
                Some(order) = orders.recv() => return Some(order),
                () = change => return None,
                () = at(due) => return None,
                () = self.part.damaged(), if has_rules => {
                    (self.applied, self.inherited) = (None, false);
                    return None;
                }
                () = at(self.save_at) => self.save().await,
                () = tokio::time::sleep(BRIDGE_CHECK), if has_rules => drop(self.check_bridge()),
            }
        }
    }

    /// Takes in the new pods for which the watches have caught up, and sends back those that have waited enough.
    fn arrivals(&mut self) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        for (until, arrival) in std::mem::take(&mut self.waiting) {
            let new = &arrival.attachment;
            if self.watches.have_caught_up(new, &arrival.fresh, self.known.as_ref()) {
                if !self.attached.iter().any(|known| known.attachment == *new) {
                    self.attached.retain(|Attached { attachment: old, .. }| {
                        old.id != new.id && !old.addresses.iter().any(|address| new.addresses.contains(address))
                    });
                    self.attached.push(Attached { attachment: new.clone(), pod: None });
                }
                arrivals.push(arrival);
            } else if Instant::now() < until {
                self.waiting.push((until, arrival));
            } else if self.known.is_none() && arrival.fresh.specs.is_none() {
                let _ = arrival.verdict.send(Verdict::Refused(UNKNOWN.to_owned()));
            } else {
                let _ = arrival.verdict.send(Verdict::Behind);
            }
        }
        arrivals
    }

    fn judge(&self, pod: &Attachment, rules: &Result<(), String>, bridge: &Result<(), String>) -> Verdict {
        let is_selected = |plan: &Plan| pod.addresses.iter().any(|address| plan.has_verdict_for(*address));
        match (rules, bridge) {
            (Err(why), _) => Verdict::Refused(why.clone()),
            (_, Err(why)) if self.applied.as_ref().is_some_and(is_selected) => Verdict::Refused(why.clone()),
            _ => Verdict::Admitted { rules: self.has_rules() },
        }
    }

    fn has_rules(&self) -> bool {
        match &self.applied {
            Some(plan) => !plan.is_empty(),
            None => self.inherited,
        }
    }

    fn check_bridge(&self) -> Result<(), String> {
        let outcome = if self.has_rules() { bridge::ensure_filtered(&self.sysctls) } else { Ok(()) };
        self.report(BRIDGE_TOPIC, &outcome);
        outcome
    }

    fn report(&self, topic: &str, outcome: &Result<(), String>) {
        match outcome {
            Ok(()) => self.supervisor.board().clear(topic),
            Err(why) => self.supervisor.board().warn(topic, why),
        }
    }

    async fn sync(&mut self) -> Result<(), String> {
        let began = Instant::now();
        let plan = self.decide().ok_or(UNKNOWN)?;
        self.rest_until = Instant::now() + (began.elapsed() * 20).min(Duration::from_secs(1));
        let outcome = plan.apply(&self.part, self.applied.take().as_ref()).await;
        let outcome = outcome.map_err(|error| format!("cannot apply the network policies: {error}"));
        self.report(RULES_TOPIC, &outcome);
        self.retry_at = outcome.is_err().then(|| Instant::now() + self.backoff.next_delay());
        if outcome.is_ok() {
            self.applied = Some(plan);
            self.backoff.reset();
        }
        outcome
    }

    /// From the watches if they all have their lists, else from the last that is known.
    fn decide(&mut self) -> Option<Plan> {
        let last_hosts = || self.known.as_ref().map(|known| known.dns_hosts.clone()).unwrap_or_default();
        let hosts = self.watches.dns_hosts(&self.settings.node_name).unwrap_or_else(last_hosts);
        let last_routers = || self.known.as_ref().map(|known| known.routers.clone()).unwrap_or_default();
        let routers = self.watches.routers(&self.settings.node_name).unwrap_or_else(last_routers);
        let (settings, attached) = (&self.settings, &mut self.attached);
        let mut decide =
            |specs: &_, pods: &_, namespaces: &_| decide(settings, attached, specs, pods, namespaces, &hosts, &routers);
        let (plan, known) = match self.watches.read(&mut decide) {
            Some(decided) => decided,
            None => self.known.as_ref().map(|last| decide(&last.specs, &last.pods, &last.namespaces))?,
        };
        self.known = Some(known);
        Some(plan)
    }

    /// Schedules a later write if that will do.
    fn is_saved_enough(&mut self) -> bool {
        match (&self.known, &self.written) {
            (known, written) if known == written => true,
            (Some(known), Some(written)) if known.is_locally_like(written, &self.settings.node_name) => {
                self.save_at.get_or_insert(Instant::now() + LAZY_SAVE);
                true
            }
            // The last write failed, and has its next try.
            (_, None) => self.save_at.is_some(),
            _ => false,
        }
    }

    pub async fn save(&mut self) {
        self.save_at = None;
        let Some(known) = self.known.as_ref().filter(|known| Some(*known) != self.written.as_ref()) else { return };
        let (path, known) = (saved::path(&self.settings.state_dir), known.clone());
        let stored = tokio::task::spawn_blocking(move || saved::store(&path, &known).map(|()| known)).await;
        let stored = stored.unwrap_or_else(|error| Err(error.into()));
        let effect = "after a restart with no server, no new pod could start";
        self.report(FILE_TOPIC, &stored.as_ref().map(drop).map_err(|error| format!("{error}; {effect}")));
        self.written = stored.ok();
        self.save_at = self.written.is_none().then(|| Instant::now() + LAZY_SAVE);
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
