//! WireGuard in user space. This is the supervisor's side: it opens what takes privileges, and feeds the server.

mod engine;
mod gate;
pub(crate) mod offload;
mod routes;
mod server;
mod tun;
mod udp;

use std::io::ErrorKind;
use std::os::fd::AsFd;

use coracle_packet::{Link, PacketServer};
use serde::{Deserialize, Serialize};
pub use server::serve;

use crate::Error;
use crate::config::Settings;

// The descriptors' names. Other builds inherit them, so one that is set up differently needs a new name.
const TUN: &str = "tun";
const UDP: &str = "udp";

/// The server's only message. The supervisor's is the whole of the [`Settings`].
#[derive(Serialize, Deserialize)]
struct LinkLost;

pub struct UserSpace {
    server: PacketServer,
    link: Option<Link>,
}

impl UserSpace {
    pub fn new(server: PacketServer) -> Self {
        Self { server, link: None }
    }

    pub async fn apply(&mut self, name: &str, settings: &Settings) -> Result<(), Error> {
        if let Some(link) = &self.link {
            match feed(link, name, settings).await {
                // It has died since, unnoticed.
                Err(Error::Failed { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => self.link = None,
                outcome => return outcome,
            }
        }
        let link = self.server.connect().await.map_err(Error::failed("serve", name))?;
        feed(self.link.insert(link), name, settings).await
    }

    pub async fn broken(&mut self) {
        let Some(link) = &mut self.link else { return std::future::pending().await };
        if link.recv::<LinkLost>().await.is_err() {
            self.link = None;
        }
    }

    pub async fn stop(&mut self, name: &str) -> Result<(), Error> {
        self.link = None;
        self.server.stop().await.map_err(Error::failed("stop serving", name))
    }
}

async fn feed(link: &Link, name: &str, settings: &Settings) -> Result<(), Error> {
    let failed = || Error::failed("serve", name);
    let (held, port) = (link.held(), settings.listen_port);
    if held.get(UDP).and_then(|socket| udp::port(socket.as_fd())) != Some(port) {
        let socket = udp::open(port).map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => Error::PortTaken(port),
            _ => Error::failed("open the port of", name)(cause),
        })?;
        link.give(UDP, socket).await.map_err(failed())?;
    }
    // Given each time: all TUN descriptors look alike to `connect`, which cannot tell if the server's is stale.
    let tun = match held.get(TUN).filter(|tun| tun::leads_to(tun.as_fd(), name)) {
        Some(tun) => tun.try_clone().map_err(failed())?,
        None => tun::open(name)?,
    };
    link.give(TUN, tun).await.map_err(failed())?;
    // A predecessor goes first, or it would swallow the answers to the new handshakes. Packets wait in the descriptors.
    link.commit().await.map_err(failed())?;
    link.send(settings).await.map_err(failed())?;
    link.commit().await.map_err(failed())
}
