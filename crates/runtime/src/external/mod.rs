//! A CRI runtime that the user runs. Its process, its settings and its other containers are never touched.

mod description;
mod docker;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use coracle_config::{Layout, Runtime};
use inotify::{Inotify, WatchMask};

pub use self::description::Description;
pub use self::docker::{Docker, PodNetwork};
use crate::containerd::client::Client;
use crate::error::{Error, io_error};
use crate::{files, stopping, workloads};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Any runtime, by its socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cri {
    pub socket: PathBuf,
}

impl Cri {
    pub fn of(runtime: &Runtime) -> Self {
        Self { socket: runtime.endpoint.clone().unwrap_or_else(|| crate::CONTAINERD_SOCKET.into()) }
    }

    /// The user's own runtime, if this data directory's node last ran on one.
    pub fn last_external(layout: &Layout) -> Option<Self> {
        fs::read_link(link(layout)).ok().map(|socket| Self { socket })
    }

    pub async fn describe(&self) -> Result<Description, Error> {
        Description::ask(&mut self.connect().await?).await
    }

    /// The kubelet then makes the pod's sandbox again.
    pub async fn stop_sandbox(&self, id: &str) -> Result<(), Error> {
        stopping::stop_sandbox(&mut self.connect().await?, id).await
    }

    /// Stops and removes the kubelet's pods, which must not be at work. A runtime that is off is left so.
    pub async fn remove_pods(&self, grace: Duration) -> Result<(), Error> {
        let Ok(mut client) = self.connect().await else { return Ok(()) };
        if !grace.is_zero() {
            stopping::stop_pods_at(&self.socket, grace).await?;
        }
        stopping::remove_sandboxes(&mut client).await
    }

    async fn has_pods(&self) -> bool {
        let Ok(mut client) = self.connect().await else { return false };
        stopping::runs_containers(&mut client).await.unwrap_or(false)
    }

    async fn connect(&self) -> Result<Client, Error> {
        Client::connect_to(&self.socket, CALL_TIMEOUT).await
    }
}

fn link(layout: &Layout) -> PathBuf {
    layout.agent_etc().join("runtime.sock")
}

/// Records which runtime the node uses. Refuses a change that would run each pod twice, on the same volumes.
pub async fn settle_runtime(layout: &Layout, runtime: &Runtime) -> Result<(), Error> {
    let (last, next) = (Cri::last_external(layout), Cri::of(runtime));
    let real = |cri: &Cri| fs::canonicalize(&cri.socket).unwrap_or_else(|_| cri.socket.clone());
    let before = last.clone().unwrap_or_else(|| Cri::of(&Runtime::default()));
    if real(&before) != real(&next) {
        // The managed containerd has stopped by now, but not its shims.
        let is_busy = match Docker::last(layout) {
            Some(docker) => docker.has_pods().await,
            None if last.is_some() => before.has_pods().await,
            None => workloads::has_shims()?,
        };
        if is_busy {
            return Err(Error::OtherRuntime(before.socket));
        }
    }
    files::create_dir(&layout.agent_etc())?;
    for (socket, link) in [(&runtime.endpoint, link(layout)), (&runtime.docker, docker::link(layout))] {
        match socket {
            Some(socket) => coracle_host::fs::replace_symlink(socket, &link)?,
            None => coracle_host::fs::remove(&link)?,
        }
    }
    Ok(())
}

/// What the user has asked for that only the managed containerd can honour, as a warning.
fn unheeded(layout: &Layout, runtime: &Runtime) -> Result<Option<String>, Error> {
    let flags = [
        ("--snapshotter", runtime.snapshotter.is_some()),
        ("--default-runtime", runtime.default_runtime.is_some()),
        ("--pause-image", runtime.pause_image.is_some() && runtime.docker.is_none()),
        ("--selinux", runtime.selinux),
        ("--nonroot-devices", runtime.nonroot_devices),
        ("--disable-default-registry-endpoint", runtime.disable_default_registry_endpoint),
        ("--airgap-extra-registry", !runtime.extra_registries.is_empty()),
    ];
    let mut paths = Vec::from_iter(runtime.private_registry.clone());
    paths.extend(crate::containerd::users_files(layout)?);
    if !files::list(&layout.agent_images())?.is_empty() {
        paths.push(layout.agent_images());
    }
    let flags = flags.iter().filter(|(_, is_given)| *is_given).map(|(flag, _)| (*flag).to_owned());
    let all: Vec<_> = flags.chain(paths.iter().map(|path| path.display().to_string())).collect();
    let fix = "tell your runtime the same in its own way, and remove them here";
    let cause = if runtime.docker.is_some() { "--docker" } else { "--container-runtime-endpoint" };
    Ok((!all.is_empty()).then(|| format!("with {cause} these do nothing: {}; {fix}", all.join(", "))))
}

/// Hands `report` that warning, now and whenever the images directory changes.
pub async fn follow_unheeded(
    layout: &Layout,
    runtime: &Runtime,
    mut report: impl FnMut(Option<String>),
) -> Result<(), Error> {
    use futures::StreamExt;

    let dir = layout.agent_images();
    files::create_dir(&dir)?;
    let inotify = Inotify::init().map_err(io_error("watch", &dir))?;
    let changes = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
    inotify.watches().add(&dir, changes).map_err(io_error("watch", &dir))?;
    let mut events = inotify.into_event_stream(vec![0; 4096]).map_err(io_error("watch", &dir))?;
    loop {
        report(unheeded(layout, runtime)?);
        if events.next().await.transpose().map_err(io_error("watch", &dir))?.is_none() {
            return Ok(());
        }
    }
}
