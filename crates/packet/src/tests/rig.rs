//! A packet server that answers each datagram with its word, and a node to run it.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_supervise::{Backoff, ChildReport, Supervisor};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{Control, Event, Link, PacketServer};

#[derive(Serialize, Deserialize)]
pub enum Wish {
    Word(String),
    Repeat(String),
    Fail(String),
    /// Never returns from `serve`.
    Linger,
}

#[tokio::main(flavor = "current_thread")]
pub async fn serve(mut control: Control) -> anyhow::Result<()> {
    let (word, mut sockets, mut linger) = (watch::Sender::new(String::new()), BTreeMap::new(), false);
    loop {
        match control.next().await {
            Event::Connected => {}
            Event::Message(Wish::Word(new)) => _ = word.send_replace(new),
            Event::Message(Wish::Repeat(text)) => control.send(&text)?,
            Event::Message(Wish::Fail(why)) => anyhow::bail!(why),
            Event::Message(Wish::Linger) => linger = true,
            Event::Descriptor(name, socket) => {
                let socket = UdpSocket::from_std(socket.into())?;
                sockets.insert(name, AbortOnDropHandle::new(tokio::spawn(answer(socket, word.subscribe()))));
            }
            Event::DescriptorGone(name) => drop(sockets.remove(&name)),
            Event::Retire if linger => {}
            Event::Retire => return Ok(()),
        }
    }
}

async fn answer(socket: UdpSocket, mut word: watch::Receiver<String>) {
    drop(word.wait_for(|word| !word.is_empty()).await);
    let mut question = vec![0; 64 << 10];
    loop {
        let (length, from) = socket.recv_from(&mut question).await.unwrap();
        tracing::info!("asked {}", String::from_utf8_lossy(&question[..length]));
        let word = word.borrow().clone();
        socket.send_to(word.as_bytes(), from).await.unwrap();
    }
}

pub fn serve_if_asked() {
    if crate::is_packet_server() {
        let outcome = serve(Control::enter("echo").unwrap());
        let failed = outcome.inspect_err(|error| _ = writeln!(std::io::stderr(), "error: {error}")).is_err();
        std::process::exit(failed.into());
    }
}

pub fn supervisor(dir: &Path) -> Supervisor {
    Supervisor::new(dir.join("logs"), dir.join("run"), false)
}

pub fn server(supervisor: &Supervisor) -> PacketServer {
    PacketServer::new(supervisor, "echo").in_test("tests::processes::only_a_node_starts_a_packet_server")
}

/// A data directory, whose packet servers end with it.
pub struct Node(pub tempfile::TempDir);

impl Node {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn start(&self) -> (Supervisor, PacketServer) {
        let supervisor = supervisor(self.0.path());
        let server = server(&supervisor);
        (supervisor, server)
    }

    pub fn files(&self) -> Vec<PathBuf> {
        self.0.path().join("run/packet").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = crate::end_all(&self.0.path().join("run"));
    }
}

/// As an owner does after `connect`. Returns where the server answers.
pub async fn feed(link: &Link, word: &str) -> SocketAddr {
    if !link.held().contains_key("udp") {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        link.give("udp", socket.into()).await.unwrap();
    }
    link.send(&Wish::Word(word.to_owned())).await.unwrap();
    soon(link.commit()).await.unwrap();
    std::net::UdpSocket::from(link.held()["udp"].try_clone().unwrap()).local_addr().unwrap()
}

/// Sends once: a lost packet fails the test.
pub async fn send(address: SocketAddr, question: &[u8]) -> impl Future<Output = String> + use<> {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.connect(address).await.unwrap();
    socket.send(question).await.unwrap();
    async move {
        let mut answer = [0; 64];
        let length = soon(socket.recv(&mut answer)).await.unwrap();
        String::from_utf8_lossy(&answer[..length]).into_owned()
    }
}

pub async fn ask(address: SocketAddr) -> String {
    send(address, b"?").await.await
}

pub fn report(supervisor: &Supervisor) -> ChildReport {
    supervisor.board().report().processes.remove(0)
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Its threads run on for a moment after the signal.
pub async fn freeze(pid: u32) {
    signal(pid, Signal::STOP);
    let is_stopped = |thread: PathBuf| std::fs::read_to_string(thread.join("stat")).is_ok_and(|it| it.contains(") T "));
    until(|| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().all(|it| is_stopped(it.unwrap().path()))).await;
}

/// A zombie still has its directory.
pub fn is_reaped(pid: u32) -> bool {
    !Path::new(&format!("/proc/{pid}")).exists()
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.unwrap()
}

pub async fn until(mut holds: impl FnMut() -> bool) {
    let mut backoff = Backoff::LOCAL;
    soon(async {
        while !holds() {
            backoff.sleep().await;
        }
    })
    .await;
}
