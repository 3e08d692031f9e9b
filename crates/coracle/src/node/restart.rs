//! The socket on which a command asks the node to start over. To connect is to ask.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coracle_config::Layout;
use coracle_host::socket;
use coracle_supervise::{Supervisor, Tier};
use tokio::net::UnixListener;

use super::status;

const PATIENCE: Duration = Duration::from_secs(300);

fn path(layout: &Layout) -> PathBuf {
    layout.run().join("restart.sock")
}

pub(super) fn listen(layout: &Layout, supervisor: &Supervisor) -> Result<()> {
    let (listener, node) = (UnixListener::from_std(socket::bind_private(&path(layout))?)?, supervisor.clone());
    supervisor.background(Tier::Storage, async move {
        while listener.accept().await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        tracing::info!("Starting again, as a command has asked");
        node.start_over();
    });
    Ok(())
}

/// False if the node does not listen, as one of an earlier version does not.
pub fn ask(layout: &Layout) -> bool {
    socket::connect(&path(layout)).is_ok()
}

/// One run of a node, known by the socket that it made: the process id outlasts a restart.
#[derive(PartialEq)]
pub struct Run(Option<std::time::SystemTime>);

impl Run {
    pub fn present(layout: &Layout) -> Self {
        Self(path(layout).metadata().and_then(|socket| socket.modified()).ok())
    }

    /// Returns when a later run is ready and `is_done`.
    pub fn await_next(&self, layout: &Layout, is_done: impl Fn() -> bool) -> Result<()> {
        let (began, mut trouble) = (Instant::now(), "it is not running".to_owned());
        while began.elapsed() < PATIENCE {
            let is_new = Self::present(layout) != *self && is_done();
            match status::ask(layout) {
                Ok(status) if is_new && status.ready => return Ok(()),
                Ok(status) => trouble = status.report.summary(),
                Err(_) => {}
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        bail!("Coracle is not through after {} s, and goes on by itself; it says: {trouble}", PATIENCE.as_secs())
    }
}
