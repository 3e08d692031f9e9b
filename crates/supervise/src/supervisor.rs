//! One supervisor for all the children and tasks of a node.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::child::Keeper;
use crate::metrics::OwnProcess;
use crate::{Backoff, Board, Child, Process, Tier};

#[derive(Debug, Default)]
struct Stage {
    stop: CancellationToken,
    members: TaskTracker,
}

#[derive(Debug)]
struct Shared {
    logs: PathBuf,
    records: PathBuf,
    echo: bool,
    board: Board,
    metrics: Mutex<Registry>,
    stages: [Stage; 3],
    outdated: CancellationToken,
    haste: CancellationToken,
}

#[derive(Clone, Debug)]
pub struct Supervisor(Arc<Shared>);

impl Supervisor {
    /// `records` is where [`Leftovers`](crate::Leftovers) looks. With `echo`, children's output is also logged as ours.
    pub fn new(logs: PathBuf, records: PathBuf, echo: bool) -> Self {
        let (board, mut metrics) = (Board::default(), Registry::with_prefix("coracle"));
        metrics.register_collector(Box::new(board.clone()));
        metrics.register_collector(Box::new(OwnProcess));
        Self(Arc::new(Shared {
            logs,
            records,
            echo,
            board,
            metrics: Mutex::new(metrics),
            stages: Default::default(),
            outdated: CancellationToken::new(),
            haste: CancellationToken::new(),
        }))
    }

    pub fn board(&self) -> &Board {
        &self.0.board
    }

    /// Every name in it gets the prefix `coracle_`.
    pub fn metrics(&self) -> &Mutex<Registry> {
        &self.0.metrics
    }

    pub fn logs(&self) -> &Path {
        &self.0.logs
    }

    pub fn records(&self) -> &Path {
        &self.0.records
    }

    /// Starts the process, and starts it again, alone and with back-off, whenever it exits.
    pub fn spawn(&self, process: Process) -> Child {
        self.spawn_needing(process, watch::channel(true).1)
    }

    /// For a process that cannot run while `needs` is false. If it exits then, it starts again as soon as that
    /// changes: not in vain before, and not a long back-off after.
    pub fn spawn_needing(&self, process: Process, needs: watch::Receiver<bool>) -> Child {
        let stage = self.stage(process.tier);
        let log = process.log.clone().unwrap_or_else(|| self.0.logs.join(format!("{}.log", process.name)));
        let (pid, pid_seen) = watch::channel(None);
        let child = Child { wanted: watch::Sender::new(process), pid: pid_seen, stop: stage.stop.child_token() };
        let (board, records, haste) = (self.0.board.clone(), self.0.records.clone(), self.0.haste.clone());
        let keeper = Keeper { child: child.clone(), pid, needs, board, log, records, echo: self.0.echo, haste };
        stage.members.spawn(keeper.run());
        child
    }

    /// Runs `work` until it succeeds or the node stops. A failure is a warning, and it runs again.
    pub fn task<Work, Run, Error>(&self, name: &'static str, mut work: Work)
    where
        Work: FnMut() -> Run + Send + 'static,
        Run: Future<Output = Result<(), Error>> + Send,
        Error: Display + Send,
    {
        /// A run that lasts this long has recovered.
        const RECOVERED: Duration = Duration::from_secs(10);
        let board = self.0.board.clone();
        self.background(Tier::Client, async move {
            let mut backoff = Backoff::REMOTE;
            loop {
                let began = Instant::now();
                let mut run = std::pin::pin!(AssertUnwindSafe(work()).catch_unwind());
                let outcome = match tokio::time::timeout(RECOVERED, &mut run).await {
                    Ok(outcome) => outcome,
                    Err(_) => {
                        board.clear(name);
                        run.await
                    }
                };
                match outcome {
                    Ok(Ok(())) => return board.clear(name),
                    Ok(Err(error)) => board.warn(name, format!("{name}: {error:#}")),
                    Err(_) => board.warn(name, format!("{name} crashed and starts again; please report this")),
                }
                if began.elapsed() > RECOVERED {
                    backoff.reset();
                }
                backoff.sleep().await;
            }
        });
    }

    /// Runs `work` until it ends or its tier is stopped, when it is dropped.
    pub fn background(&self, tier: Tier, work: impl Future<Output = ()> + Send + 'static) {
        let stage = self.stage(tier);
        let stop = stage.stop.clone();
        stage.members.spawn(async move {
            // Work that ran once more would see its neighbours gone, and complain of it.
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = work => {}
            }
        });
    }

    /// Runs work that has to tidy up: it is told when its tier stops, and the stop waits for it.
    pub fn service<Run>(&self, tier: Tier, work: impl FnOnce(CancellationToken) -> Run)
    where
        Run: Future<Output = ()> + Send + 'static,
    {
        let stage = self.stage(tier);
        stage.members.spawn(work(stage.stop.clone()));
    }

    /// Tries until it works. Meanwhile `status` lists `what` with the last error as its cause.
    pub async fn retry<T, Error, Run>(&self, what: &str, mut backoff: Backoff, mut attempt: impl FnMut() -> Run) -> T
    where
        Run: Future<Output = Result<T, Error>>,
        Error: Display,
    {
        let wait = self.0.board.wait(what);
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => _ = wait.because(format!("{error:#}")),
            }
            backoff.sleep().await;
        }
    }

    /// Asks for the whole node to stop cleanly and start again, since what it was started from has changed.
    pub fn start_over(&self) {
        self.0.outdated.cancel();
    }

    /// As [`start_over`](Self::start_over), for a node that is cut off: its children would wait in vain to say goodbye.
    pub fn start_over_in_haste(&self) {
        self.0.haste.cancel();
        self.start_over();
    }

    /// Returns once [`start_over`](Self::start_over) was called.
    pub async fn outdated(&self) {
        self.0.outdated.cancelled().await;
    }

    /// Stops everything, tier by tier, and returns when all is gone.
    pub async fn stop(&self) {
        for stage in &self.0.stages {
            stage.stop.cancel();
            stage.members.close();
            stage.members.wait().await;
        }
    }

    fn stage(&self, tier: Tier) -> &Stage {
        &self.0.stages[tier as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ChildState;

    fn supervisor(dir: &Path) -> Supervisor {
        Supervisor::new(dir.join("logs"), dir.join("run"), false)
    }

    fn shell(name: &str, script: &str, dir: &Path) -> Process {
        Process::new(name, "/bin/sh").args(["-c", script]).dir(dir)
    }

    async fn until(mut holds: impl FnMut() -> bool) {
        let mut backoff = Backoff::LOCAL;
        let wait = async {
            while !holds() {
                backoff.sleep().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
    }

    #[tokio::test]
    async fn a_failing_child_restarts_alone_and_its_complaint_is_shown() {
        let dir = tempfile::tempdir().unwrap();
        let supervisor = supervisor(dir.path());
        supervisor.spawn(shell("a-failing", "echo 'Error: unknown flag --x'; echo bye; exit 3", dir.path()));
        supervisor.spawn(shell("b-steady", "exec sleep 60", dir.path()));
        until(|| supervisor.board().report().processes.first().is_some_and(|child| child.restarts >= 2)).await;
        let report = supervisor.board().report().processes;
        assert_eq!(report[0].last_exit.as_deref(), Some("exited with code 3: Error: unknown flag --x"));
        assert_eq!((report[1].state, report[1].restarts), (ChildState::Running, 0));
        supervisor.stop().await;
        assert!(!Path::new(&format!("/proc/{}", report[1].pid.unwrap())).exists());
    }

    #[tokio::test]
    async fn a_child_that_lacks_what_it_needs_is_restarted_only_when_that_is_back() {
        let dir = tempfile::tempdir().unwrap();
        let (supervisor, needs) = (supervisor(dir.path()), watch::Sender::new(false));
        let script = "echo >>starts; test -e back && exec sleep 60";
        supervisor.spawn_needing(shell("a-needy", script, dir.path()), needs.subscribe());
        supervisor.spawn(shell("b-clock", "exit 1", dir.path()));
        let child = |place: usize| supervisor.board().report().processes.get(place).cloned();
        until(|| child(0).is_some_and(|needy| needy.state == ChildState::Restarting)).await;
        let mark = child(1).map_or(0, |clock| clock.restarts);
        until(|| child(1).is_some_and(|clock| clock.restarts >= mark + 3)).await;
        assert_eq!(std::fs::read_to_string(dir.path().join("starts")).unwrap(), "\n");
        std::fs::write(dir.path().join("back"), "").unwrap();
        needs.send_replace(true);
        until(|| child(0).is_some_and(|needy| needy.state == ChildState::Running)).await;

        let mut metrics = String::new();
        prometheus_client::encoding::text::encode(&mut metrics, &supervisor.metrics().lock()).unwrap();
        assert!(metrics.contains("coracle_child_restarts_total{name=\"a-needy\"} 1\n"), "{metrics}");
        assert!(metrics.contains("\ncoracle_process_resident_memory_bytes "), "{metrics}");
        supervisor.stop().await;
    }

    #[tokio::test]
    async fn clients_stop_before_the_api_and_the_api_before_storage() {
        let dir = tempfile::tempdir().unwrap();
        let supervisor = supervisor(dir.path());
        for (name, tier) in [("storage", Tier::Storage), ("api", Tier::Api), ("client", Tier::Client)] {
            let script = format!("trap 'echo {name} >>order; kill $!; exit' TERM; sleep 60 & touch {name}; wait");
            supervisor.spawn(shell(name, &script, dir.path()).tier(tier));
            until(|| dir.path().join(name).exists()).await;
        }
        supervisor.stop().await;
        assert_eq!(std::fs::read_to_string(dir.path().join("order")).unwrap(), "client\napi\nstorage\n");
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_shows_its_cause_and_ends_with_its_work() {
        let supervisor = supervisor(Path::new("/nowhere"));
        let mut seen = Vec::new();
        let attempt = || {
            seen.push(supervisor.board().report().waiting[0].to_string());
            std::future::ready(if seen.len() < 2 { Err("refused") } else { Ok(()) })
        };
        supervisor.retry("the API", Backoff::REMOTE, attempt).await;
        assert_eq!(seen, ["the API", "the API: refused"]);
        assert_eq!(supervisor.board().report().waiting, []);
    }
}
