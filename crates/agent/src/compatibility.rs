//! What charts, scripts and servers made for k3s expect of a node.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_config::{Layout, Program, Runtime};
use coracle_runtime::CONTAINERD_SOCKET;

use crate::Joined;

/// Names the node's runtime, in crictl's format.
pub fn crictl_config(layout: &Layout) -> PathBuf {
    layout.agent_etc().join("crictl.yaml")
}

impl Joined<'_> {
    /// The node's own settings, and the servers' `--system-default-registry`.
    pub(crate) fn runtime_settings(&self) -> Runtime {
        let mut runtime = self.settings.runtime.clone();
        runtime.use_default_registry(&self.cluster.system_default_registry);
        runtime
    }

    pub(crate) fn provide_k3s_paths(&self) -> Result<()> {
        let (layout, runtime) = (&self.settings.layout, &self.settings.runtime);
        // Pods run without these, and /var/lib may be closed to this node.
        if let Err(error) = coracle_network::chart_paths::link(layout, Path::new(Program::K3s.data_dir())) {
            tracing::info!("Charts will not find the CNI directories at k3s's paths: {error}");
        }
        let socket = runtime.endpoint.as_deref().unwrap_or(Path::new(CONTAINERD_SOCKET));
        let url = |socket: &Path| format!("{:?}", format!("unix://{}", socket.display()));
        let mut text = format!("runtime-endpoint: {}\n", url(socket));
        text.extend(runtime.image_endpoint.as_deref().map(|socket| format!("image-endpoint: {}\n", url(socket))));
        coracle_host::fs::write_if_changed(&crictl_config(layout), text, 0o600)?;
        Ok(())
    }
}
