//! `--docker`: the user's Docker, behind a cri-dockerd that the node runs.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use coracle_config::{Layout, Runtime};
use coracle_supervise::{Process, Tier};
use futures::future::join_all;
use reqwest::Method;
use serde::Deserialize;

use crate::containerd::handlers::which;
use crate::error::Error;
use crate::images::pause;
use crate::stopping::DEFAULT_GRACE;
use crate::{Cri, STREAM_PORT, files};

const PATIENCE: Duration = Duration::from_secs(60);
/// What cri-dockerd marks its containers with.
const OF_PODS: &str = "filters=%7B%22label%22%3A%5B%22io.kubernetes.docker.type%22%5D%7D";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Docker {
    pub socket: PathBuf,
}

/// What cri-dockerd must know of the pod network.
#[derive(Clone, Copy, Debug)]
pub struct PodNetwork {
    pub own_cni: bool,
    pub has_both_families: bool,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "Id")]
    id: String,
}

impl Docker {
    pub const SHIM: &str = "cri-dockerd";

    pub fn of(runtime: &Runtime) -> Option<Self> {
        runtime.docker.clone().map(|socket| Self { socket })
    }

    /// If this data directory's node last ran on Docker.
    pub fn last(layout: &Layout) -> Option<Self> {
        std::fs::read_link(link(layout)).ok().map(|socket| Self { socket })
    }

    pub fn find_shim(search_path: &OsStr) -> Result<String, Error> {
        which(Self::SHIM, search_path).ok_or(Error::NotOnPath { flag: "--docker", program: Self::SHIM })
    }

    pub fn prepare_shim(
        &self,
        layout: &Layout,
        runtime: &Runtime,
        network: PodNetwork,
        search_path: &OsStr,
    ) -> Result<Process, Error> {
        let (root, socket) = (layout.agent().join(Self::SHIM), Cri::of(runtime).socket);
        [Some(root.as_path()), socket.parent()].into_iter().flatten().try_for_each(files::create_dir)?;
        let (cni_conf, cni_bin) = crate::cni_dirs(layout, network.own_cni)?;
        let arguments = [
            ("cni-bin-dir", cni_bin),
            // Where containerd has its records, from which the pods' network is repaired.
            ("cni-cache-dir", "/var/lib/cni".to_owned()),
            ("cni-conf-dir", cni_conf),
            ("container-runtime-endpoint", format!("unix://{}", files::path_text(socket)?)),
            ("cri-dockerd-root-directory", files::path_text(root.clone())?),
            ("docker-endpoint", format!("unix://{}", files::path_text(self.socket.clone())?)),
            ("ipv6-dual-stack", network.has_both_families.to_string()),
            ("network-plugin", "cni".to_owned()),
            ("pod-infra-container-image", runtime.pause_image.as_deref().unwrap_or(pause::name()).to_owned()),
            ("streaming-bind-addr", format!("127.0.0.1:{STREAM_PORT}")),
        ];
        Ok(Process::new(Self::SHIM, Self::find_shim(search_path)?)
            .args(arguments.map(|(name, value)| format!("--{name}={value}")))
            .env("PATH", search_path)
            .log(root.join("cri-dockerd.log"))
            .tier(Tier::Api))
    }

    /// Gives Docker the built-in pause image, unless it has it.
    pub async fn load_pause(&self) -> Result<(), Error> {
        let inspect = format!("/images/{}/json", pause::name());
        if self.call(Method::GET, &inspect, Vec::new()).await.is_err() {
            self.call(Method::POST, "/images/load", pause::archive()?).await?;
            // A load that fails says so only in the body of a success.
            self.call(Method::GET, &inspect, Vec::new()).await?;
        }
        Ok(())
    }

    pub(super) async fn has_pods(&self) -> bool {
        self.list("").await.is_ok_and(|running| !running.is_empty())
    }

    /// For when cri-dockerd no longer runs. A Docker that is off is left so.
    pub async fn remove_pods(&self, grace: Duration) -> Result<(), Error> {
        let Ok(all) = self.list("all=1&").await else { return Ok(()) };
        let seconds = grace.min(DEFAULT_GRACE).as_secs();
        let remove = async |Listed { id }| {
            let _ = self.call(Method::POST, &format!("/containers/{id}/stop?t={seconds}"), Vec::new()).await;
            self.call(Method::DELETE, &format!("/containers/{id}?force=1"), Vec::new()).await.map(drop)
        };
        join_all(all.into_iter().map(remove)).await.into_iter().collect()
    }

    async fn list(&self, options: &str) -> Result<Vec<Listed>, Error> {
        let json = self.call(Method::GET, &format!("/containers/json?{options}{OF_PODS}"), Vec::new()).await?;
        serde_json::from_slice(&json).map_err(|error| self.failure(error))
    }

    async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Vec<u8>, Error> {
        let exchange = async {
            let client = reqwest::Client::builder().unix_socket(self.socket.clone()).tls_certs_only([]).build()?;
            let request = client.request(method, format!("http://docker{path}")).body(body).timeout(PATIENCE);
            request.send().await?.error_for_status()?.bytes().await
        };
        exchange.await.map(Into::into).map_err(|error| self.failure(error.without_url()))
    }

    fn failure(&self, cause: impl ToString) -> Error {
        Error::Docker { socket: self.socket.clone(), cause: cause.to_string() }
    }
}

pub(super) fn link(layout: &Layout) -> PathBuf {
    layout.agent_etc().join("docker.sock")
}
