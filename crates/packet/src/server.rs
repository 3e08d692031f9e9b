//! Adopts, starts, replaces and stops the processes of one packet server.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_supervise::{Backoff, ChildReport, ChildState, Supervisor, Tier};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::instance::{self, Instance};
use crate::keeper::{self, Keeper, PATIENCE};
use crate::launch::{self, Launch};
use crate::wire::{Descriptors, Frame, Hello, Wire};
use crate::{Control, DRAIN, Link, log};

const RESTART: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
/// After a run this long, the next start is not delayed.
const STEADY: Duration = Duration::from_secs(30);
/// From closing its socket to its exit.
const LAST_BREATH: Duration = Duration::from_secs(2);

pub(crate) struct State {
    /// Our copies, which keep the sockets bound while no process runs. `None` until we know what is out there.
    pub held: Option<Descriptors>,
    pub report: ChildReport,
    /// Ends the current link when dropped.
    link: Option<DropGuard>,
}

struct Starts {
    last: Option<Instant>,
    backoff: Backoff,
}

/// A process that has said hello.
struct Greeted {
    instance: Instance,
    wire: Wire,
    hello: Hello,
    held: Descriptors,
}

/// A handle on one packet server. Making or dropping it changes nothing about the process.
#[derive(Clone)]
pub struct PacketServer {
    supervisor: Supervisor,
    name: &'static str,
    launch: Launch,
    build: Option<String>,
    drain: Duration,
    state: Arc<Mutex<State>>,
    /// Held while processes are started or stopped.
    starts: Arc<tokio::sync::Mutex<Starts>>,
}

impl PacketServer {
    /// The process is `coracle packet-server NAME`. Needs a runtime.
    pub fn new(supervisor: &Supervisor, name: &'static str) -> Self {
        let (state, log) = (ChildState::Stopped, supervisor.logs().join(format!("{name}.log")));
        let report = ChildReport { name: name.to_owned(), state, pid: None, restarts: 0, last_exit: None, log };
        let server = Self {
            supervisor: supervisor.clone(),
            name,
            launch: Launch::Process { arguments: vec!["packet-server".to_owned(), name.to_owned()] },
            build: None,
            drain: DRAIN,
            state: Arc::new(Mutex::new(State { held: None, report, link: None })),
            starts: Arc::new(tokio::sync::Mutex::new(Starts { last: None, backoff: RESTART })),
        };
        server.list_survivor();
        server
    }

    /// How long a process may go on beside its successor, in place of [`DRAIN`].
    pub fn draining_for(self, drain: Duration) -> Self {
        Self { drain, ..self }
    }

    /// For tests: `serve` runs on a thread, with the privileges and namespaces of the one that connects.
    pub fn on_thread(self, serve: impl Fn(Control) -> anyhow::Result<()> + Send + Sync + 'static) -> Self {
        Self { launch: Launch::Thread(Arc::new(serve)), ..self }
    }

    /// For tests: the process is the test binary, running the one `test`. That test asks
    /// [`is_packet_server`](crate::is_packet_server), and if so serves.
    pub fn in_test(self, test: &str) -> Self {
        let arguments = [test, "--exact", "--nocapture", "--test-threads=1", "--quiet"].map(str::to_owned).into();
        Self { launch: Launch::Process { arguments }, ..self }
    }

    /// For tests: passes for another build, and so replaces a process that it would have adopted.
    pub fn as_build(self, build: &str) -> Self {
        Self { build: Some(build.to_owned()), ..self }
    }

    /// Adopts the running process of this build, or starts one, after a delay if the last did not live long.
    /// Either way it gets the descriptors of those before it. An earlier link ends.
    pub async fn connect(&self) -> io::Result<Link> {
        let mut starts = self.starts.lock().await;
        self.state().link = None;
        let build = self.build.clone().map_or_else(launch::own_build, Ok)?;
        let greeted = match self.survey(&build).await {
            Some(own) => own,
            None => self.start(&build, &mut starts).await?,
        };
        Ok(self.adopt(greeted))
    }

    /// Ends its processes and closes its descriptors, for a feature that is off.
    pub async fn stop(&self) -> io::Result<()> {
        let _starts = self.starts.lock().await;
        self.state().link = None;
        for instance in self.instances() {
            let heard = matches!(timeout(LAST_BREATH, instance.retire()).await, Ok(Ok(())));
            instance.end(if heard { DRAIN } else { Duration::ZERO }).await;
        }
        self.state().held = None;
        self.supervisor.board().remove_child(self.name);
        match self.instances().iter().find(|instance| instance.is_alive()) {
            Some(stuck) => Err(io::Error::other(format!("{} (process {}) does not end", self.name, stuck.record.pid))),
            None => Ok(()),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) async fn retire_all_but(&self, successor: &Instance) {
        let _starts = self.starts.lock().await;
        let instances = self.instances();
        // A successor that has been lost meanwhile replaces nobody.
        if instances.contains(successor) {
            for instance in instances.into_iter().filter(|instance| instance != successor) {
                let _ = timeout(LAST_BREATH, instance.retire()).await;
                self.see_off(instance);
            }
        }
    }

    /// While the API is away nobody connects, yet `status` should show what still serves.
    fn list_survivor(&self) {
        let Some(survivor) = self.instances().into_iter().find(Instance::is_alive) else { return };
        let (server, report) = (self.clone(), self.state().report.clone());
        let running = ChildReport { state: ChildState::Running, pid: Some(survivor.record.pid), ..report };
        self.supervisor.board().set_child(&running);
        self.supervisor.background(Tier::Client, async move {
            while server.state().report.state == ChildState::Stopped && survivor.is_alive() {
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
            let state = server.state();
            if state.report.state == ChildState::Stopped {
                server.supervisor.board().remove_child(server.name);
            }
        });
    }

    fn directory(&self) -> PathBuf {
        instance::directory(self.supervisor.records())
    }

    fn instances(&self) -> Vec<Instance> {
        Instance::all(&self.directory()).into_iter().filter(|instance| instance.record.name == self.name).collect()
    }

    fn see_off(&self, instance: Instance) {
        let grace = self.drain + LAST_BREATH;
        self.supervisor.background(Tier::Client, async move { _ = instance.end(grace).await });
    }

    /// Learns what the running processes hold, ends those of no use, and returns the one to adopt.
    async fn survey(&self, build: &str) -> Option<Greeted> {
        let (mut own, mut held) = (None, Descriptors::new());
        for instance in self.instances() {
            if !instance.is_alive() {
                instance.forget();
                continue;
            }
            match async { self.greet(&instance, instance.connect()?).await }.await {
                Ok(greeted) => {
                    // Where two have a name, the newer one's counts.
                    held = greeted.held.clone().into_iter().chain(held).collect();
                    own = own.or(Some(greeted).filter(|_| instance.record.build == build));
                }
                // It has retired, and drains.
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => self.see_off(instance),
                Err(error) => {
                    tracing::warn!("Replacing {} (process {}): {error}", self.name, instance.record.pid);
                    instance.end(Duration::ZERO).await;
                }
            }
        }
        self.state().held.get_or_insert(held);
        own
    }

    async fn greet(&self, instance: &Instance, mut wire: Wire) -> io::Result<Greeted> {
        let (hello, held) = timeout(PATIENCE, wire.greeting()).await.map_err(|_| keeper::silent())??;
        Ok(Greeted { instance: instance.clone(), wire, hello, held })
    }

    async fn start(&self, build: &str, starts: &mut Starts) -> io::Result<Greeted> {
        match starts.last {
            Some(last) if last.elapsed() < STEADY => starts.backoff.sleep().await,
            _ => starts.backoff.reset(),
        }
        starts.last = Some(Instant::now());
        let log = {
            let report = &mut self.state().report;
            report.restarts += u32::from(report.state == ChildState::Restarting);
            report.log.clone()
        };
        let failure = match Instance::start(&self.directory(), self.name, build, &self.launch, &log) {
            Ok((instance, wire)) => match self.greet(&instance, wire).await {
                Ok(greeted) => return Ok(greeted),
                Err(error) => self.bury(&instance, &error).await,
            },
            Err(error) => format!("could not start: {error}"),
        };
        self.report_exit(&failure);
        Err(io::Error::other(format!("the packet server {} {failure}", self.name)))
    }

    fn adopt(&self, Greeted { instance, mut wire, hello, held: theirs }: Greeted) -> Link {
        let mut state = self.state();
        wire.queue(Frame::Adopt);
        differences(&theirs, state.held.get_or_insert_default()).for_each(|frame| wire.queue(frame));
        (state.report.state, state.report.pid) = (ChildState::Running, Some(instance.record.pid));
        self.supervisor.board().set_child(&state.report);

        let ((orders, orders_taken), (inbox_filled, inbox)) = (mpsc::channel(1), mpsc::unbounded_channel());
        let mut keeper = Keeper { wire, orders: orders_taken, inbox: inbox_filled };
        let (server, watched, superseded) = (self.clone(), instance.clone(), CancellationToken::new());
        state.link = Some(superseded.clone().drop_guard());
        self.supervisor.background(Tier::Client, async move {
            let Some(error) = superseded.run_until_cancelled(keeper.run()).await else { return };
            let _starts = server.starts.lock().await;
            if !superseded.is_cancelled() {
                server.report_exit(&server.bury(&watched, &error).await);
            }
        });
        Link { server: self.clone(), instance, is_new: !hello.fed, orders, inbox }
    }

    /// Makes sure that a process which failed us with `error` is gone, and says what became of it.
    async fn bury(&self, instance: &Instance, error: &io::Error) -> String {
        if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::InvalidData) {
            instance.end(Duration::ZERO).await;
            return format!("was killed, since {error}");
        }
        let status = instance.end(LAST_BREATH).await;
        let log = self.state().report.log.clone();
        match (status.and_then(|status| status.exit_status()), status.and_then(|status| status.terminating_signal())) {
            (Some(code), _) => match log::last_words(&log) {
                Some(words) => format!("exited with code {code}: {words}"),
                None => format!("exited with code {code}"),
            },
            (_, Some(signal)) => format!("was killed by signal {signal}"),
            // Only its parent learns how, and that was an earlier supervisor.
            _ => "ended".to_owned(),
        }
    }

    fn report_exit(&self, how: &str) {
        let report = &mut self.state().report;
        tracing::warn!("{} {how}. Restarting it; its log is {}", self.name, report.log.display());
        (report.state, report.pid, report.last_exit) = (ChildState::Restarting, None, Some(how.to_owned()));
        self.supervisor.board().set_child(report);
    }
}

/// The frames after which a process that has `theirs` has `ours`.
fn differences<'a>(theirs: &'a Descriptors, ours: &'a Descriptors) -> impl Iterator<Item = Frame> + 'a {
    let identity = |descriptor| rustix::fs::fstat(descriptor).ok().map(|file| (file.st_dev, file.st_ino));
    let gone = theirs.keys().filter(|name| !ours.contains_key(*name)).cloned().map(Frame::DescriptorGone);
    let new =
        ours.iter().filter(move |(name, descriptor)| theirs.get(*name).and_then(identity) != identity(descriptor));
    gone.chain(new.map(|(name, descriptor)| Frame::Descriptor(name.clone(), Arc::clone(descriptor))))
}
