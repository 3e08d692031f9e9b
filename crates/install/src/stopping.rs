//! Stops a node together with its pods.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_config::Layout;
use coracle_host::process::Running;
use coracle_runtime::Docker;
use coracle_supervise::Leftovers;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The most that a pod gets of its grace period when the machine shuts down.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(300);
/// Longer than a clean stop can take.
const NODE_GRACE: Duration = Duration::from_secs(60);

/// Where a node keeps track of what it runs.
#[derive(Clone, Debug)]
pub struct Node {
    pub layout: Layout,
    pub lock: PathBuf,
    pub records: PathBuf,
    pub programs: PathBuf,
}

impl Node {
    /// Ends the node and its pods, and removes their mounts, links and rules. No data is deleted.
    /// Each pod gets its grace period, but no more than `grace`.
    pub async fn stop_with_pods(&self, grace: Duration) -> Result<()> {
        let asked = self.stop(grace).await?;
        // The pods' socket is the same for every data directory, and for k3s.
        ensure!(
            !runs_containerd(),
            "a containerd that does not belong to {} still runs this machine's pods; give that node's --data-dir, or stop k3s",
            self.layout.root().display()
        );
        if coracle_runtime::Cri::last_external(&self.layout).is_some()
            && let Some(other) = crate::removal::neighbours::running(self, &self.layout.root().canonicalize()?)?
        {
            anyhow::bail!("the pods on this machine's runtime may be those of {other}; stop that first");
        }
        self.end_pods(if asked { Duration::ZERO } else { grace }).await
    }

    /// Ends the supervisor and its children. Says whether its containerd could first be asked to stop the pods.
    pub(crate) async fn stop(&self, grace: Duration) -> Result<bool> {
        let mut asked = false;
        if let Some(pid) = coracle_host::lock::holder(&self.lock)? {
            let dir = self.layout.root().display();
            let elsewhere = || format!("the Coracle that uses {dir} runs in another container; run this there");
            let supervisor = Running::find(pid).with_context(elsewhere)?;
            let shim = self.child(Docker::SHIM).and(coracle_runtime::Cri::last_external(&self.layout));
            if shim.is_some() || (!grace.is_zero() && self.child("containerd").is_some()) {
                // Frozen, it starts no container again, and is not started again itself.
                let kubelet = self.child("kubelet");
                signal(kubelet, Signal::STOP);
                asked = match shim {
                    Some(shim) => shim.remove_pods(grace).await.is_ok(),
                    None => coracle_runtime::stop_pods(grace).await.is_ok(),
                };
                signal(kubelet, Signal::KILL);
            }
            supervisor.end(NODE_GRACE)?;
        }
        Leftovers::find(&self.records).end()?;
        Ok(asked)
    }

    pub(crate) async fn end_pods(&self, grace: Duration) -> Result<()> {
        // Cluster DNS answers until the pods have gone.
        let external = match (Docker::last(&self.layout), coracle_runtime::Cri::last_external(&self.layout)) {
            (Some(docker), _) => docker.remove_pods(grace).await,
            (None, Some(runtime)) => runtime.remove_pods(grace).await,
            (None, None) => Ok(()),
        };
        let pods = external.and(coracle_runtime::terminate_workloads(grace)).and(coracle_runtime::kill_workloads());
        coracle_packet::end_all(&self.records)?;
        let nft = Some(self.programs.join("bin/nft")).filter(|nft| nft.exists());
        let network = coracle_network::cleanup_beside(nft.as_deref(), others_have_host_ports()).await;
        pods?;
        Ok(network?)
    }

    fn child(&self, name: &str) -> Option<Running> {
        let children = Leftovers::find(&self.records);
        Running::all().into_iter().find(|process| children.contains(*process) && process.name() == name)
    }
}

/// nerdctl and Podman may use the same plugin for host ports, and so the same chains. Call it once our pods are gone.
fn others_have_host_ports() -> bool {
    let records = std::fs::read_dir("/var/lib/cni/results").into_iter().flatten().flatten();
    records.filter_map(|file| serde_json::from_slice(&std::fs::read(file.path()).ok()?).ok()).any(|record: Value| {
        let links = record["result"]["interfaces"].as_array().into_iter().flatten();
        let is_running = links.filter_map(|link| link["sandbox"].as_str()).any(|netns| Path::new(netns).exists());
        is_running && record["capabilityArgs"]["portMappings"].as_array().is_some_and(|ports| !ports.is_empty())
    })
}

pub(crate) fn runs_containerd() -> bool {
    coracle_host::socket::connect(coracle_runtime::CONTAINERD_SOCKET.as_ref()).is_ok()
}

fn signal(process: Option<Running>, signal: Signal) {
    if let Some(pid) = process.filter(|it| it.is_alive()).and_then(|it| Pid::from_raw(it.pid.cast_signed())) {
        // It may end by itself at any moment.
        let _ = kill_process(pid, signal);
    }
}
