//! The life of a node process, whatever its role: checks, lock, signals, status and systemd.

pub mod locate;
mod preflight;
pub mod restart;
pub mod rootless;
pub mod status;
mod variables;

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use coracle_components::{Choice, Components, Minor, Offer, Program, Request};
use coracle_config::{ComponentsSource, Layout, Logging};
use coracle_host::lock::Lock;
use coracle_rootless::Stage;
use coracle_supervise::{Leftovers, Supervisor, Tier};
pub use preflight::{Host, another_coracle, check_exclusive, check_ports};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
pub use variables::hide_secrets;

use crate::progress::FetchBars;

/// The last of the start's work ends within this time after the node is ready.
const SETTLING: std::time::Duration = std::time::Duration::from_secs(5);

/// What `coracle status` says of this node, and what it takes to run it.
pub struct Node<'a> {
    pub role: &'static str,
    pub layout: &'a Layout,
    pub logging: &'a Logging,
    pub components: Request,
    /// The administrator's, on a server.
    pub kubeconfig: Option<PathBuf>,
}

pub fn components_request(settings: &coracle_config::Components, layout: &Layout, programs: Vec<Program>) -> Request {
    Request {
        programs,
        minor: settings.kubernetes_minor.map(Minor).unwrap_or_default(),
        components_dir: settings.dir.clone(),
        source: match settings.source {
            ComponentsSource::Auto => coracle_components::Source::Auto,
            ComponentsSource::Releases => coracle_components::Source::Releases,
            ComponentsSource::Packages => coracle_components::Source::Packages,
        },
        data_dir: Some(layout.root().to_owned()),
        prefer_bundled: settings.prefer_bundled_bin,
    }
}

impl Node<'_> {
    /// Runs until a signal, or until `start` fails. Either way everything but the pods is stopped.
    pub async fn run(
        self,
        choose: impl AsyncFnOnce(&Offer, &Supervisor) -> Result<Choice>,
        start: impl AsyncFnOnce(&Components, &Supervisor) -> Result<()>,
    ) -> Result<ExitCode> {
        crate::logging::init_for_node(self.logging)?;
        let (mut terminate, mut interrupt, mut hang_up) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
        coracle_host::allow_many_open_files();
        let _lock = self.take_data_dir()?;
        let supervisor = Supervisor::new(self.layout.logs(), locate::records(self.layout), self.logging.debug);
        restart::listen(self.layout, &supervisor)?;
        let reporter = status::Reporter::start(&self, &supervisor)?;
        let board = supervisor.board().clone();
        supervisor.background(Tier::Storage, async move { board.follow(tell_systemd()).await });

        let run = async {
            let offer = Offer::of(&self.components).await?;
            let choice = Box::pin(choose(&offer, &supervisor)).await?;
            let components = self.programs_for(choice, &offer, &supervisor).await?;
            let kubernetes = components.minor().describe();
            tracing::info!("Coracle {} starts Kubernetes {kubernetes}", env!("CARGO_PKG_VERSION"));
            reporter.runs(kubernetes);
            start(&components, &supervisor).await?;
            reporter.started();
            let _ = sd_notify::notify(&[NotifyState::Ready]);
            tokio::time::sleep(SETTLING).await;
            crate::cold_code::release();
            std::future::pending().await
        };
        let outcome: Result<ExitCode> = tokio::select! {
            failure = run => failure,
            () = supervisor.outdated() => return start_over(&supervisor).await,
            _ = terminate.recv() => Ok(ExitCode::SUCCESS),
            _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
            _ = hang_up.recv() => Ok(ExitCode::SUCCESS),
        };
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        // A rootless server's pods end with it.
        if outcome.is_ok() && Stage::current() == Stage::Outside {
            tracing::info!("Stopping. Pods go on running; `coracle killall` ends them too");
        }
        supervisor.stop().await;
        outcome
    }

    /// For work that ends by itself, while no node can start.
    pub async fn once<T>(self, work: impl AsyncFnOnce(&Components, &Supervisor) -> Result<T>) -> Result<T> {
        crate::logging::init_for_node(self.logging)?;
        let _lock = self.take_data_dir()?;
        let supervisor = Supervisor::new(self.layout.logs(), locate::records(self.layout), self.logging.debug);
        let outcome = work(&coracle_components::resolve(&self.components, &FetchBars::new()).await?, &supervisor).await;
        supervisor.stop().await;
        outcome
    }

    fn take_data_dir(&self) -> Result<Lock> {
        // One that holds other things, such as a disk's mount point, keeps its mode. What is secret is below it.
        let root = self.layout.root();
        if std::fs::read_dir(root).map_or(true, |mut entries| entries.next().is_none() && !is_shared(root)) {
            coracle_host::fs::create_private_dir(root)?;
        }
        for dir in [self.layout.run(), self.layout.logs()] {
            coracle_host::fs::create_private_dir(&dir)?;
        }
        let lock = Lock::acquire(&locate::lock(self.layout))?.with_context(|| preflight::in_use(self.layout, 0))?;
        Leftovers::find(&locate::records(self.layout)).end()?;
        locate::announce(self.layout);
        Ok(lock)
    }

    /// A machine that cannot get the programs of a new minor is better off running as it did.
    async fn programs_for(&self, choice: Choice, offer: &Offer, supervisor: &Supervisor) -> Result<Components> {
        let (Choice { minor, before }, _wait) = (choice, supervisor.board().wait("the upstream programs"));
        let before = before.filter(|before| *before < minor && offer.supported().check(*before, None).is_ok());
        match (self.find_programs(minor, offer).await, before) {
            (Err(error), Some(before)) => {
                let Ok(components) = self.find_programs(before, offer).await else { return Err(error) };
                let stays = format!("this {} stays on Kubernetes {before}", self.role);
                let warning = format!("{stays} until a restart finds the programs of {minor}: {error:#}");
                supervisor.board().warn("upgrade", warning);
                Ok(components)
            }
            (outcome, _) => outcome,
        }
    }

    async fn find_programs(&self, minor: Minor, offer: &Offer) -> Result<Components> {
        offer.check(minor)?;
        let mut request = Request { minor, ..self.components.clone() };
        // First, since it makes room for what is unpacked next.
        coracle_components::bundle::sweep(self.layout.root(), &FetchBars::new()).await?;
        let mut components = coracle_components::resolve(&request, &FetchBars::new()).await?;
        let wants = |program: Program| self.components.programs.contains(&program);
        if wants(Program::Nft) && !wants(Program::KubeProxy) && coracle_agent::has_old_nft(&components) {
            request.programs.push(Program::KubeProxy);
            components = coracle_components::resolve(&request, &FetchBars::new()).await?;
        }
        if wants(Program::Ctr) {
            coracle_components::bundle::place_images(&self.layout.agent_images()).await?;
        }
        components.export(&locate::programs(self.layout))?;
        Ok(components)
    }
}

/// Sticky, as /tmp is.
fn is_shared(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|dir| dir.mode() & 0o1000 != 0)
}

/// Holds the process's id, since its children inherit it.
const STARTED_OVER: &str = "CORACLE_STARTED_OVER";

/// Whether this run began by itself, so that nobody has had the chance to bring its settings up to date.
pub fn has_started_over() -> bool {
    std::env::var(STARTED_OVER).is_ok_and(|pid| pid == std::process::id().to_string())
}

/// Replaces this process with a new one of the same id, so that an init system sees no gap.
async fn start_over(supervisor: &Supervisor) -> Result<ExitCode> {
    supervisor.stop().await;
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut words = std::env::args_os();
    let mut command = Command::new(program);
    command.arg0(words.next().unwrap_or_default()).args(words).envs(variables::hidden());
    let failure = command.env(STARTED_OVER, std::process::id().to_string()).exec();
    Err(failure).context("cannot start again; start Coracle by hand")
}

fn tell_systemd() -> impl FnMut(coracle_supervise::Report) {
    let mut told = String::new();
    move |report| {
        let text = report.summary();
        if text != told {
            let _ = sd_notify::notify(&[NotifyState::Status(&text.replace('\n', " "))]);
            told = text;
        }
    }
}
