//! Starts containerd, its images and the kubelet, in that order.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_components::Program;
use coracle_host::fs;
use coracle_host::machine::Machine;
use coracle_host::notify::FileWatch;
use coracle_join::NodeLeaf;
use coracle_registries::Registries;
use coracle_runtime::{BadArchive, Containerd, Cri, Images, Kubelet, Plan, containerd_ready};
use coracle_supervise::{Backoff, Board, Child, Tier};

use crate::Joined;

impl Joined<'_> {
    /// Tells `listening` where the kubelet will be.
    pub(crate) async fn start_workloads(
        &self,
        api: &crate::servers::Api,
        listening: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<()> {
        let machine = Machine::detect();
        coracle_runtime::settle_runtime(&self.settings.layout, &self.settings.runtime).await?;
        if let Some(docker) = coracle_runtime::Docker::of(&self.settings.runtime) {
            self.start_docker_shim(&docker).await?;
        }
        let systemd_cgroups = if self.settings.runtime.endpoint.is_some() {
            self.reach_own_runtime().await
        } else {
            let plan = self.start_containerd(&machine).await?;
            self.import_images(plan.snapshotter).await;
            Some(plan.systemd_cgroups)
        };
        self.announce_taints(api).await;
        let kubelet = self.kubelet(systemd_cgroups)?.prepare(&machine)?;
        let child = self.supervisor.spawn(kubelet.process.envs(self.no_proxy()));
        if let Some((certificate, _)) = self.serving() {
            let follow = move || restart_at_renewal(child.clone(), certificate.clone());
            self.supervisor.task("following the kubelet's certificate", follow);
        }
        listening(kubelet.listeners.api)?;
        // After a restart the Node may still say Ready from before, so that alone proves nothing.
        let api = kubelet.listeners.api;
        let api = if api.ip().is_unspecified() { SocketAddr::from((Ipv4Addr::LOCALHOST, api.port())) } else { api };
        let address = kubelet.listeners.healthz.unwrap_or(api);
        self.supervisor.retry("the kubelet", Backoff::LOCAL, || tokio::net::TcpStream::connect(address)).await;
        Ok(())
    }

    async fn start_containerd(&self, machine: &Machine) -> Result<Plan> {
        check_runc(&self.components.path(Program::Runc)).await?;
        let containerd = Containerd {
            program: self.components.path(Program::Containerd),
            search_path: self.search_path()?,
            layout: self.settings.layout.clone(),
            runtime: self.runtime_settings(),
            own_cni: self.has_own_cni(),
            debug: self.settings.logging.debug,
            registries: self.apply_registries()?,
        };
        // A registry outside the cluster may well be behind the proxy, also one known by its address.
        let ranges = [self.cluster.pod_ranges(), self.cluster.service_ranges()].concat();
        let direct = ranges.iter().map(ToString::to_string).chain(self.addresses.iter().map(ToString::to_string));
        let no_proxy = coracle_host::proxy::bypass(&self.cluster.cluster_domain, direct);
        let mut plan = containerd.plan(machine)?;
        let process = containerd.prepare(&mut plan, machine)?.envs(no_proxy);
        if let Some((plugin, socket)) = plan.plugin.clone() {
            self.supervisor.spawn(plugin);
            self.supervisor.retry("the snapshotter", Backoff::LOCAL, || tokio::net::UnixStream::connect(socket)).await;
        }
        self.supervisor.spawn(process);
        if !plan.warnings.is_empty() {
            self.supervisor.board().warn("runtime", plan.warnings.join("\n"));
        }
        if plan.moves_cni {
            self.advise_on_cni();
        }
        let _wait = self.supervisor.board().wait("containerd");
        containerd_ready().await;
        Ok(plan)
    }

    fn apply_registries(&self) -> Result<Registries> {
        let registries = Registries::load(&self.settings.runtime)?;
        let warnings = [registries.warnings.clone(), registries.missing_files()].concat();
        if !warnings.is_empty() {
            self.supervisor.board().warn("registries", warnings.join("\n"));
        }
        if let Some(redirector) = registries.apply(&self.settings.layout.agent_etc_containerd())? {
            let board = self.supervisor.board().clone();
            self.supervisor.background(Tier::Api, async move {
                let Err(error) = redirector.serve().await;
                board.warn("rewrites", format!("mirrors with a rewrite are passed over ({error}); restart Coracle"));
            });
        }
        Ok(registries)
    }

    /// Before the kubelet, which would otherwise try to pull what is about to be there.
    async fn import_images(&self, snapshotter: String) {
        let (layout, runtime) = (self.settings.layout.clone(), self.runtime_settings());
        let (images, board) = (
            Images { ctr: self.components.path(Program::Ctr), layout, runtime, snapshotter },
            self.supervisor.board().clone(),
        );
        let import = || async { images.import_pause().await.and(images.sync().await) };
        report(&board, &self.supervisor.retry("the images directory to be imported", Backoff::REMOTE, import).await);
        self.supervisor.task("importing images", move || {
            let (images, board) = (images.clone(), board.clone());
            async move { images.follow(|bad| report(&board, &bad)).await.map(drop) }
        });
    }

    fn serving(&self) -> Option<(PathBuf, PathBuf)> {
        let pair = self.files.leaf(NodeLeaf::KubeletServing);
        (!self.is_plain).then_some((pair.certificate, pair.key))
    }

    fn kubelet(&self, systemd_cgroups: Option<bool>) -> Result<Kubelet> {
        Ok(Kubelet {
            program: self.components.path(Program::Kubelet),
            search_path: self.search_path()?,
            layout: self.settings.layout.clone(),
            logging: self.settings.logging.clone(),
            node: self.settings.node.clone(),
            name: self.identity.name.clone(),
            node_ips: self.addresses.clone(),
            kubeconfig: self.files.kubeconfig(NodeLeaf::KubeletClient),
            serving: self.serving(),
            client_ca: self.files.client_ca(),
            cluster_dns: self.cluster.dns_addresses(),
            cluster_domain: self.cluster.cluster_domain.clone(),
            built_in_dns: self.cluster.has_built_in_dns(),
            has_cloud_controller: !self.cluster.disable_cloud_controller,
            credential_provider: self.settings.runtime.image_credential_provider.clone(),
            runtime_socket: Cri::of(&self.settings.runtime).socket,
            image_socket: self.settings.runtime.image_endpoint.clone(),
            systemd_cgroups,
        })
    }
}

/// Nothing runs it before the first pod, so a copy that lacks a library would give a Ready node on which nothing starts.
async fn check_runc(runc: &Path) -> Result<()> {
    let output = tokio::process::Command::new(runc).arg("--version").output().await;
    let cause = match output {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    anyhow::bail!("{} does not run here ({cause}); use the static runc from its makers' releases", runc.display())
}

/// The kubelet reloads its serving certificate, but offers the new one only to callers who name a host.
/// kube-apiserver dials an address, and would get the old one past its end.
async fn restart_at_renewal(kubelet: Child, certificate: PathBuf) -> Result<()> {
    let (mut files, mut served) = (FileWatch::new([certificate.as_path()])?, fs::read(&certificate)?);
    loop {
        files.changed().await?;
        if std::mem::replace(&mut served, fs::read(&certificate)?) != served {
            kubelet.restart();
        }
    }
}

fn report(board: &Board, bad: &[BadArchive]) {
    let lines: Vec<String> =
        bad.iter().map(|archive| format!("{} was not imported: {}", archive.path.display(), archive.reason)).collect();
    if lines.is_empty() { board.clear("images") } else { board.warn("images", lines.join("\n")) }
}
