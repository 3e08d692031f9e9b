//! The socket through which kube-apiserver reaches nodes and pods.

use std::sync::Arc;

use anyhow::Result;
use coracle_config::{EgressMode, ServerSettings};
use coracle_control_plane::{EGRESS_SOCKET, Plan};
use coracle_supervise::{Supervisor, Tier};
use coracle_tunnel::{Dial, Egress};
use tokio::net::UnixListener;

/// Comes before kube-apiserver starts, which reads the file and tries the socket.
pub(crate) fn prepare(settings: &ServerSettings, plan: &Plan, supervisor: &Supervisor) -> Result<Option<UnixListener>> {
    if settings.disabled.apiserver {
        return Ok(None);
    }
    if settings.disabled.agent && matches!(settings.network.egress_mode, EgressMode::Agent | EgressMode::Disabled) {
        supervisor.board().warn(
            "egress",
            "with --disable-agent this server has no route to pods, so webhooks and aggregated APIs that run in the \
             cluster will not work through it; start every server with --egress-selector-mode=cluster",
        );
    }
    let Some((path, configuration)) = plan.egress_configuration() else { return Ok(None) };
    coracle_host::fs::write_if_changed(&path, configuration, 0o600)?;
    let socket = coracle_host::socket::bind_private(&settings.layout.server().join(EGRESS_SOCKET))?;
    Ok(Some(UnixListener::from_std(socket)?))
}

pub(crate) fn serve(socket: UnixListener, dialer: Arc<dyn Dial>, supervisor: &Supervisor) -> Egress {
    let egress = Egress::new(dialer);
    supervisor.background(Tier::Api, egress.clone().serve(socket));
    egress
}
