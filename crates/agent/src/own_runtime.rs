//! A CRI runtime that the user runs, in place of the managed containerd.

use std::time::Duration;

use coracle_runtime::{Cri, Docker, PodNetwork};
use coracle_supervise::Backoff;

use crate::Joined;

impl Joined<'_> {
    pub(crate) async fn start_docker_shim(&self, docker: &Docker) -> anyhow::Result<()> {
        let network =
            PodNetwork { own_cni: self.has_own_cni(), has_both_families: self.cluster.pod_ranges().len() > 1 };
        let shim =
            docker.prepare_shim(&self.settings.layout, &self.runtime_settings(), network, &self.search_path()?)?;
        self.supervisor.retry("Docker", Backoff::REMOTE, || docker.load_pause()).await;
        self.supervisor.spawn(shim);
        Ok(())
    }

    /// Waits for it, and says whether it uses systemd's cgroups, if it tells.
    pub(crate) async fn reach_own_runtime(&self) -> Option<bool> {
        let (layout, runtime) = (self.settings.layout.clone(), self.settings.runtime.clone());
        let (cri, board) = (Cri::of(&runtime), self.supervisor.board().clone());
        self.supervisor.task("noting what the runtime cannot heed", move || {
            let (layout, runtime, board) = (layout.clone(), runtime.clone(), board.clone());
            let report = move |warning: Option<String>| match warning {
                Some(warning) => board.warn("runtime", warning),
                None => board.clear("runtime"),
            };
            async move { coracle_runtime::follow_unheeded(&layout, &runtime, report).await }
        });
        let what = format!("the container runtime at {}", cri.socket.display());
        let description = self.supervisor.retry(&what, Backoff::LOCAL, || cri.describe()).await;
        if self.settings.runtime.docker.is_none() {
            self.advise_on_cni();
        }
        description.systemd_cgroups
    }

    /// Warns until the runtime uses our pod network.
    pub(crate) fn advise_on_cni(&self) {
        /// A runtime gives no notice of a change.
        const POLL: Duration = Duration::from_secs(2);
        if self.has_own_cni() || self.is_plain {
            return;
        }
        let (layout, cri) = (self.settings.layout.clone(), Cri::of(&self.settings.runtime));
        let board = self.supervisor.board().clone();
        self.supervisor.background(coracle_supervise::Tier::Client, async move {
            loop {
                tokio::time::sleep(POLL).await;
                match cri.describe().await.ok().and_then(|runtime| runtime.network_verdict(&layout)) {
                    Some(Ok(())) => return board.clear("runtime's network"),
                    Some(Err(fix)) => board.warn("runtime's network", fix),
                    None => {}
                }
            }
        });
    }
}
