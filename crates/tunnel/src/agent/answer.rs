//! Connects the streams that a server opens to their targets.

use std::net::SocketAddr;
use std::time::Duration;

use coracle_watch::{Items, Pod, View};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::allow::Rules;
use crate::session::TunnelStream;
use crate::splice::splice;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A server may hear of a new pod before this node's own watch does.
const NEW_POD_PATIENCE: Duration = Duration::from_secs(2);
/// Refusals come as fast as a server asks, so only one in this time is a warning.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Answerer {
    rules: Rules,
    /// This node's, in mode `pod`.
    pods: Option<View<Pod>>,
    warned: Mutex<Option<Instant>>,
}

impl Answerer {
    pub fn new(rules: Rules, pods: Option<View<Pod>>) -> Self {
        Self { rules, pods, warned: Mutex::new(None) }
    }

    pub async fn answer(&self, server: SocketAddr, target: &str, stream: TunnelStream) {
        let Some(address) = self.permitted(server, target).await else {
            let mode = self.rules.mode;
            self.log(&format!("refused to connect server {server} to {target}: egress mode {mode} does not allow it"));
            return stream.fail(&format!("the node does not allow {target}"));
        };
        let dialled = timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into()));
        match dialled.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp)) {
            Ok(tcp) => splice(stream, tcp).await,
            Err(error) => {
                self.log(&format!("cannot connect server {server} to {address}: {error}"));
                stream.fail(&format!("the node cannot reach {address}: {error}"));
            }
        }
    }

    async fn permitted(&self, server: SocketAddr, target: &str) -> Option<SocketAddr> {
        let gateway = || self.rules.allow_gateway(target, server.port());
        if let Some(address) = self.rules.allow(target, &Items::new()).or_else(gateway) {
            return Some(address);
        }
        let mut pods = self.pods.clone()?;
        timeout(NEW_POD_PATIENCE, pods.wait_for(|pods| self.rules.allow(target, pods))).await.ok()
    }

    fn log(&self, message: &str) {
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            tracing::warn!("{message}");
        } else {
            tracing::debug!("{message}");
        }
    }
}
