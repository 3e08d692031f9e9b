//! Three servers that are killed, cut off and given commands at any moment, on the real decisions.

use coracle_pki::bootstrap::Bootstrap;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use time::{Duration, OffsetDateTime};

use crate::keys::{Key, Keys};
use crate::plan::{State, hash};
use crate::roster::{Report, Roster};
use crate::witness::{Knowledge, Witness};
use crate::{Cipher, Request, Verb};

#[derive(Clone, Debug)]
enum Event {
    Command(Request),
    Kill,
    Excuse,
    /// The two halves of a start.
    Enrol,
    Launch,
    Cut(bool),
    /// The keys reach the disk.
    Fetch,
    /// kube-apiserver looks at the file.
    Reload,
    Report,
    Write(usize),
    /// A webhook refuses the first Secret.
    Refuse(bool),
    /// The three parts of a step, with any time between them.
    Check,
    Scan,
    Commit,
}

struct Process {
    id: u32,
    keys: Option<Keys>,
    reloads: u64,
    witness: Witness,
    checked: Option<State>,
    scanned: Option<State>,
}

#[derive(Default)]
struct Server {
    disk: Bootstrap,
    is_enrolled: bool,
    is_cut: bool,
    running: Option<Process>,
}

#[derive(Default)]
struct World {
    stored: Bootstrap,
    /// The key that each is under.
    secrets: [Option<Key>; 3],
    roster: Roster,
    servers: [Server; 3],
    refuses: bool,
    clock: u32,
}

fn keys(data: &Bootstrap) -> Option<Keys> {
    State::read(data).unwrap().keys
}

fn writer(keys: &Option<Keys>) -> Option<Key> {
    keys.as_ref()?.writer().cloned()
}

impl World {
    fn encrypted() -> Self {
        let mut world = Self::default();
        world.apply(0, &Event::Command(Request { enable: Some(true), ..Request::default() }));
        world.settle();
        world
    }

    fn apply(&mut self, at: usize, event: &Event) {
        self.clock += 1;
        let (name, server) = (at.to_string(), &mut self.servers[at]);
        match (event, &mut server.running) {
            (Event::Command(request), _) => _ = State::edit(&mut self.stored, |state| state.accept(request, None)),
            (Event::Refuse(refuses), _) => self.refuses = *refuses,
            (Event::Cut(is_cut), _) => server.is_cut = *is_cut,
            (Event::Kill, _) => (server.running, server.is_enrolled) = (None, false),
            (Event::Excuse, None) if !server.is_enrolled => {
                self.roster.reports.insert(name, Report { excused: true, ..Report::default() });
            }
            (Event::Reload, Some(process)) if process.keys.is_some() && process.keys != keys(&server.disk) => {
                (process.keys, process.reloads) = (keys(&server.disk), process.reloads + 1);
            }
            _ if server.is_cut => {}
            (Event::Enrol, None) => {
                self.roster.reports.insert(name, Report::default());
                (server.disk, server.is_enrolled) = (self.stored.clone(), true);
            }
            (Event::Launch, None) if server.is_enrolled => {
                let (id, mut witness) = (self.clock, Witness::new(hash(&server.disk)));
                witness.see(Some(id), hash(&server.disk), true);
                let keys = keys(&server.disk);
                server.running = Some(Process { id, keys, reloads: 0, witness, checked: None, scanned: None });
            }
            (Event::Fetch, Some(process)) => {
                let both = keys(&server.disk).zip(keys(&self.stored));
                server.disk = self.stored.clone();
                let may_wait = both.is_some_and(|(old, new)| old.can_serve_beside(&new));
                process.witness.see(Some(process.id), hash(&server.disk), may_wait);
            }
            (Event::Report, Some(process)) => {
                process.witness.count(process.reloads);
                let is_loaded = process.witness.knows == Knowledge::Loaded;
                assert!(!is_loaded || process.keys == keys(&server.disk), "a server reports keys that it lacks");
                let loaded = hash(&server.disk).filter(|_| is_loaded);
                self.roster.reports.insert(name, Report { loaded, ..Report::default() });
            }
            (Event::Write(secret), Some(process)) => self.secrets[*secret] = writer(&process.keys),
            (Event::Check, Some(process)) => {
                let may = hash(&server.disk).is_none_or(|hash| self.roster.lagging(&hash).is_empty());
                process.checked = State::read(&server.disk).ok().filter(|state| may && !state.plan.todo.is_empty());
            }
            (Event::Scan, Some(process)) => {
                let Some(state) = process.checked.take() else { return };
                if state.plan.todo[0].rewrites() && self.secrets.iter().any(|key| *key != writer(&state.keys)) {
                    self.secrets[usize::from(self.refuses)..].fill(writer(&process.keys));
                } else {
                    process.scanned = Some(state);
                }
            }
            (Event::Commit, Some(process)) => {
                let Some(seen) = process.scanned.take() else { return };
                let now = OffsetDateTime::UNIX_EPOCH + Duration::seconds(self.clock.into());
                let take = |state: &mut State| {
                    state.take_step(seen.plan.done, now);
                    Ok(())
                };
                State::edit(&mut self.stored, take).unwrap();
            }
            _ => {}
        }
        // The stored keys are also what a snapshot of this moment would restore.
        let running = self.servers.iter().filter_map(|server| server.running.as_ref());
        for reader in running.map(|process| process.keys.clone()).chain([keys(&self.stored)]) {
            let known = reader.unwrap_or_default().all;
            assert!(self.secrets.iter().flatten().all(|key| known.contains(key)), "a Secret is unreadable");
        }
    }

    /// With every fault mended, the plan must come to its end.
    fn settle(&mut self) {
        use Event::{Check, Commit, Cut, Enrol, Fetch, Kill, Launch, Refuse, Reload, Report, Scan};
        for _ in 0..40 {
            if State::read(&self.stored).unwrap().plan.todo.is_empty() {
                return;
            }
            for event in [Refuse(false), Cut(false), Enrol, Launch, Fetch, Report, Reload, Report, Check, Scan, Commit]
            {
                (0..3).for_each(|at| self.apply(at, &event));
            }
            for at in 0..3 {
                if self.servers[at].running.as_ref().is_some_and(|own| own.witness.knows != Knowledge::Loaded) {
                    self.apply(at, &Kill);
                }
            }
        }
        panic!("the plan is stuck");
    }
}

fn request() -> impl Strategy<Value = Request> {
    let verbs = vec![Verb::Prepare, Verb::Rotate, Verb::Reencrypt, Verb::RotateKeys, Verb::RotateKeys];
    let stage = prop::option::weighted(0.7, prop::sample::select(verbs));
    let provider = prop::option::of(prop::sample::select(vec![Cipher::Aescbc, Cipher::Secretbox]));
    (stage, provider, any::<[bool; 3]>()).prop_map(|(stage, provider, [enable, force, skip])| Request {
        stage,
        enable: Some(enable),
        force,
        skip,
        provider,
        excuse: None,
    })
}

/// Mostly runs of events that get somewhere, cut short at any point, so that plans advance among the faults.
fn events() -> impl Strategy<Value = Vec<Event>> {
    use Event::{Check, Commit, Enrol, Fetch, Launch, Reload, Report, Scan};
    let work = [Enrol, Launch, Fetch, Report, Reload, Report, Check, Scan, Commit];
    let whole = work.to_vec();
    prop_oneof![
        10 => Just(whole),
        6 => prop::sample::subsequence(work.to_vec(), 1..9),
        5 => (0..3usize).prop_map(|secret| vec![Event::Write(secret)]),
        2 => request().prop_map(|request| vec![Event::Command(request)]),
        1 => Just(vec![Event::Kill]),
        1 => Just(vec![Event::Kill, Event::Excuse]),
        1 => prop::bool::weighted(0.3).prop_map(|is_cut| vec![Event::Cut(is_cut)]),
        1 => prop::bool::weighted(0.3).prop_map(|refuses| vec![Event::Refuse(refuses)]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_secret_stays_readable_everywhere_and_every_plan_ends(
        begins_encrypted: bool,
        history in prop::collection::vec((0..3usize, events()), 120),
    ) {
        let mut world = if begins_encrypted { World::encrypted() } else { World::default() };
        for (at, events) in &history {
            events.iter().for_each(|event| world.apply(*at, event));
        }
        world.settle();
    }
}

#[test]
fn a_rotation_replaces_the_key_wherever_a_server_is_killed() {
    use Event::{Check, Commit, Enrol, Fetch, Launch, Reload, Report, Scan};
    let round = [Enrol, Launch, Fetch, Report, Reload, Report, Check, Scan, Commit];
    let run: Vec<_> = round.iter().cycle().take(round.len() * 4).collect();
    for moment in 0..run.len() {
        let mut world = World::encrypted();
        let old = world.secrets[0].clone();
        world.apply(0, &Event::Command(Request { stage: Some(Verb::RotateKeys), ..Request::default() }));
        for (index, event) in run.iter().enumerate() {
            (0..3).for_each(|at| world.apply(at, event));
            world.apply(index % 3, &if index == moment { Event::Kill } else { Event::Write(index % 2) });
        }
        world.settle();
        let keys = keys(&world.stored).unwrap();
        assert!(keys.all.len() == 1 && world.secrets.iter().all(|key| key.as_ref() == keys.writer() && *key != old));
    }
}
