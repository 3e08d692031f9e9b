//! A real gateway with a tunnel server on loopback, agents for it, and something for them to reach.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_config::EgressMode;
use coracle_gateway::{Config, Credentials, Gateway, Pem};
use coracle_pki::{Authority, Key, Lifetime, Pair, Subject, clock};
use coracle_supervise::{Backoff, Supervisor, Tier};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::session::{Session, TunnelStream};
use crate::{Stream, TunnelClient, TunnelServer, Tunnels};

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(300), future).await.expect("timed out")
}

pub async fn until<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let mut backoff = Backoff::LOCAL;
    soon(async {
        loop {
            match look() {
                Some(found) => return found,
                None => backoff.sleep().await,
            }
        }
    })
    .await
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub struct Pki {
    pub dir: TempDir,
    client_ca: Authority,
}

pub struct Server {
    pub address: SocketAddr,
    pub tunnels: Arc<TunnelServer>,
    pub supervisor: Supervisor,
}

pub struct Agent {
    pub servers: watch::Sender<BTreeSet<SocketAddr>>,
    pub tunnels: Tunnels,
    pub supervisor: Supervisor,
}

impl Pki {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [server_ca, client_ca] = ["server-ca", "client-ca"].map(|stem| {
            let authority = Authority::create(stem, Key::generate().unwrap(), clock::now()).unwrap();
            let pair = Pair::new(dir.path(), stem);
            std::fs::write(pair.certificate, authority.bundle()).unwrap();
            std::fs::write(pair.key, authority.key().pem()).unwrap();
            authority
        });
        let pki = Self { dir, client_ca };
        pki.issue(&server_ca, "serving", &Subject::server("server", ["kubernetes"]));
        pki
    }

    fn issue(&self, authority: &Authority, stem: &str, subject: &Subject) -> Pair {
        let (key, pair) = (Key::generate().unwrap(), Pair::new(self.dir.path(), stem));
        let chain = authority.sign(subject, &key.public(), Lifetime::DEFAULT, clock::now()).unwrap();
        std::fs::write(&pair.certificate, chain).unwrap();
        std::fs::write(&pair.key, key.pem()).unwrap();
        pair
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.dir.path().join(name)).unwrap()
    }

    pub fn tls(&self, who: Option<&Subject>) -> rustls::ClientConfig {
        let identity = who.map(|who| self.issue(&self.client_ca, &coracle_pki::random_hex::<8>(), who));
        coracle_pki::tls::client(&self.read("server-ca.crt"), identity).unwrap()
    }

    fn supervisor(&self) -> Supervisor {
        Supervisor::new(self.dir.path().join("logs"), self.dir.path().join("run"), false)
    }

    pub async fn server(&self) -> Server {
        self.server_on(listen().await.0)
    }

    pub fn server_on(&self, listener: TcpListener) -> Server {
        let [chain, key, client_cas] = &["serving.crt", "serving.key", "client-ca.crt"].map(|name| self.read(name));
        let credentials = Credentials::from_pem(Pem {
            serving_chain: chain,
            serving_key: key,
            client_cas,
            front_proxy_chain: chain,
            front_proxy_key: key,
            upstream_roots: client_cas,
        });
        let gateway = Gateway::new(Config {
            policy: Default::default(),
            credentials: watch::channel(Arc::new(credentials.unwrap())).1,
            upstream: None,
            ready: watch::channel(true).1,
            limits: Default::default(),
        });
        let (address, tunnels, supervisor) = (listener.local_addr().unwrap(), TunnelServer::new(), self.supervisor());
        tunnels.end_with(&supervisor);
        let routes = tunnels.clone();
        supervisor.service(Tier::Api, |stop| async move { gateway.serve(listener, vec![routes], stop).await });
        Server { address, tunnels, supervisor }
    }

    pub fn agent(&self, node: &str, servers: &[SocketAddr], kubelet: SocketAddr) -> Agent {
        self.agent_on(None, node, servers, kubelet)
    }

    pub fn agent_on(
        &self,
        own: Option<std::net::IpAddr>,
        node: &str,
        servers: &[SocketAddr],
        kubelet: SocketAddr,
    ) -> Agent {
        let (tls, supervisor) = (self.tls(Some(&Subject::kubelet_client(node))), self.supervisor());
        let unused_api = format!("https://{}", servers[0]).parse().unwrap();
        let servers = watch::Sender::new(servers.iter().copied().collect());
        let client = TunnelClient {
            servers: servers.subscribe(),
            tls: tls.clone(),
            node: node.to_owned(),
            node_addresses: Vec::new(),
            kubelet,
            mode: EgressMode::Agent,
            cluster_ranges: Vec::new(),
            client: coracle_watch::api_client(unused_api, tls),
        };
        Agent { servers, tunnels: client.start_except(own, &supervisor), supervisor }
    }

    pub async fn secure(&self, server: SocketAddr, who: Option<&Subject>) -> impl Stream + use<> {
        let tcp = TcpStream::connect(server).await.unwrap();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(self.tls(who)));
        connector.connect("kubernetes".try_into().unwrap(), tcp).await.unwrap()
    }
}

impl Server {
    pub async fn session(&self, node: &str) -> Session {
        until(|| self.tunnels.session(node)).await
    }

    pub fn url(&self) -> String {
        format!("wss://{}/v1-k3s/connect", self.address)
    }
}

pub const MIB: u64 = 1 << 20;

/// Stands for a kubelet. Sent a number, it sends as many MiB and closes; sent zero, it echoes.
pub async fn kubelet(bind: &str) -> SocketAddr {
    let listener = TcpListener::bind((bind, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut tcp, _)) = listener.accept().await {
            tokio::spawn(async move {
                let asked = tcp.read_u64().await?;
                let (mut from, mut to) = tcp.split();
                if asked == 0 {
                    tokio::io::copy(&mut from, &mut to).await?;
                }
                for number in 0..asked {
                    to.write_all(&mebibyte(number)).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    address
}

/// Each differs from the others, and its parts from each other.
fn mebibyte(number: u64) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(MIB as usize / 251 + 1);
    bytes.truncate(MIB as usize);
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

pub fn open(session: &Session, kubelet: SocketAddr) -> TunnelStream {
    session.open(&format!("127.0.0.1:{}", kubelet.port())).unwrap()
}

pub async fn assert_echoes(mut stream: impl Stream, mebibytes: u64) {
    stream.write_u64(0).await.unwrap();
    let (mut from, mut to) = tokio::io::split(stream);
    let send = async {
        for number in 0..mebibytes {
            to.write_all(&mebibyte(number)).await.unwrap();
        }
    };
    soon(async { tokio::join!(send, assert_receives(&mut from, mebibytes)) }).await;
}

pub async fn assert_receives(stream: &mut (impl AsyncReadExt + Unpin), mebibytes: u64) {
    let mut got = vec![0; MIB as usize];
    for number in 0..mebibytes {
        soon(stream.read_exact(&mut got)).await.unwrap();
        assert!(got == mebibyte(number), "MiB {number} differs");
    }
}

/// Asks for a copy and reads none of it, checks that other streams go on, and then reads it all.
/// Returns the most that was seen waiting in the session.
pub async fn stall_a_copy(session: &Session, kubelet: SocketAddr, mebibytes: u64) -> usize {
    let mut stalled = open(session, kubelet);
    stalled.write_u64(mebibytes).await.unwrap();
    until(|| (session.unread_bytes() > crate::session::WINDOW_BYTES * 3 / 4).then_some(())).await;
    // Taking turns with these, the copy would pass every limit if nothing held it back.
    for _ in 0..32 {
        assert_echoes(open(session, kubelet), 1).await;
    }
    let held = session.unread_bytes();
    assert_receives(&mut stalled, mebibytes).await;
    assert_eq!(soon(stalled.read(&mut [0])).await.unwrap(), 0);
    held
}
