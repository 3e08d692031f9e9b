//! Keeps one tunnel to one server open.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_supervise::{Backoff, Board};
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use super::answer::Answerer;
use super::{Health, Healths};
use crate::CONNECT_PATH;
use crate::session::{self, Ended, Link};

/// Every server's certificate has this name, whichever address it is reached by.
const SERVER_NAME: &str = "kubernetes";
/// Short, since the kernel's own retries soon come many seconds apart.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(2500));
/// A tunnel that lasted this long worked, and is dialled again at once.
const STEADY: Duration = Duration::from_secs(5);
/// Restarts of a server are shorter than this, and are not worth a warning.
const QUIET_OUTAGE: Duration = Duration::from_secs(20);
/// What waits in the kernel cannot be overtaken by a ping or by another stream.
const MOST_UNSENT_BYTES: u32 = 128 << 10;
/// rustls alone would take a system call for every 4 KiB.
const READ_BYTES: usize = 64 << 10;

type Connection = TlsStream<BufReader<TcpStream>>;

pub struct Keeper {
    pub server: SocketAddr,
    pub tls: TlsConnector,
    pub answerer: Arc<Answerer>,
    pub healths: watch::Sender<Healths>,
    pub board: Board,
    /// Ends the streams too.
    pub stop: CancellationToken,
}

impl Keeper {
    pub async fn run(self) {
        let topic = format!("tunnel {}", self.server);
        self.stop.run_until_cancelled(self.keep(&topic)).await;
        self.board.clear(&topic);
    }

    async fn keep(&self, topic: &str) {
        let (server, mut backoff, mut last_worked) = (self.server, BACKOFF, Instant::now());
        loop {
            let cause = match self.dial().await {
                Err(error) => error.to_string(),
                Ok(link) => {
                    let opened = Instant::now();
                    tracing::info!("Opened a tunnel to {server}");
                    self.board.clear(topic);
                    self.report(Health::Open);
                    let ended = self.carry(link).await;
                    tracing::info!("The tunnel to {server} ended: {ended}");
                    if opened.elapsed() >= STEADY {
                        (backoff, last_worked) = (BACKOFF, Instant::now());
                    }
                    ended.to_string()
                }
            };
            if last_worked.elapsed() >= QUIET_OUTAGE {
                let effect = "logs and exec through that server cannot reach this node";
                self.board.warn(topic, format!("no tunnel to {server}, so {effect}: {cause}"));
            }
            self.report(Health::Failed(cause));
            backoff.sleep().await;
        }
    }

    async fn dial(&self) -> io::Result<Link<Connection>> {
        let late = |what| io::Error::new(io::ErrorKind::TimedOut, what);
        let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(self.server)).await;
        let tcp = tcp.map_err(|_| late("no answer; check that the port is open"))??;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_notsent_lowat(MOST_UNSENT_BYTES)?;
        let tcp = BufReader::with_capacity(READ_BYTES, tcp);
        let handshakes = async {
            let tls = self.tls.connect(ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?, tcp).await?;
            session::connect(tls, format!("wss://{}{CONNECT_PATH}", self.server)).await
        };
        timeout(HANDSHAKE_TIMEOUT, handshakes).await.map_err(|_| late("the server did not finish the handshake"))?
    }

    async fn carry(&self, link: Link<Connection>) -> Ended {
        link.answer(|target, stream| {
            let (answerer, server) = (self.answerer.clone(), self.server);
            let work = async move { answerer.answer(server, &target, stream).await };
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(work));
        })
        .await
    }

    fn report(&self, health: Health) {
        self.healths.send_modify(|healths| {
            if let Some(known) = healths.get_mut(&self.server) {
                *known = health;
            }
        });
    }
}
