//! The feeder, the router and its pods in a network namespace that leads nowhere.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use coracle_gateway::proxy::Io;
use coracle_gateway::{Body, body};
use coracle_netlab::Net;
use coracle_packet::PacketServer;
use coracle_supervise::Supervisor;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::Router;
use crate::server::tls::Tls;
use crate::table::{Action, Backend, Certificate, Options, Path, PathKind, Protocol, Route, Routes, Target};

pub const HTTP: &str = "192.0.2.1:80";
pub const HTTPS: &str = "192.0.2.1:443";
pub const RESOLVER: &str = "10.42.0.53:53";
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Rig {
    pub net: Net,
    pub supervisor: Supervisor,
    pub router: Router,
    pub dir: tempfile::TempDir,
}

/// Runs `test` on a thread inside a new namespace, where all of 10.42.0.0/24 is local.
pub fn within(test: impl AsyncFnOnce(&mut Rig)) {
    let net = Net::new();
    net.sh("ip address add 192.0.2.1/32 dev lo; ip address add 10.42.0.1/24 dev lo
            ip address add 2001:db8::1/128 dev lo nodad");
    net.join();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let dir = tempfile::tempdir().unwrap();
        let (supervisor, router) = start(dir.path(), "1");
        let mut rig = Rig { net, supervisor, router, dir };
        tokio::time::timeout(2 * PATIENCE, test(&mut rig)).await.expect("the test hangs");
    });
}

fn start(dir: &std::path::Path, build: &str) -> (Supervisor, Router) {
    let supervisor = Supervisor::new(dir.join("logs"), dir.join("run"), false);
    let server = PacketServer::new(&supervisor, crate::NAME).on_thread(crate::serve).as_build(build);
    let router = Router::start_with(&supervisor, server, vec![RESOLVER.parse().unwrap()]);
    (supervisor, router)
}

impl Rig {
    pub async fn restart(&mut self, build: &str) {
        self.supervisor.stop().await;
        (self.supervisor, self.router) = start(self.dir.path(), build);
    }

    pub fn endpoints(&self, name: &str, protocol: Protocol, pods: &[u8]) {
        let target = Target::Endpoints(pods.iter().map(|&number| pod_address(number)).collect());
        self.router.set_backend(name, Some(Backend { protocol, target }));
    }

    /// Sends every host to `pods`, and returns once that is in force.
    pub async fn serve(&self, protocol: Protocol, pods: &[u8], options: Options) {
        self.endpoints("web", protocol, pods);
        self.publish(Routes { default: Some(Route { options, ..to("web") }), ..Routes::default() }).await;
    }

    /// Returns once all that was set is in force.
    pub async fn publish(&self, mut routes: Routes) {
        let mark = format!("mark{}.test", fastrand::u64(..));
        routes.hosts.insert(mark.clone(), vec![prefix("/", refuse(418))]);
        self.router.set_routes(routes);
        self.router.publish();
        eventually(async || {
            let is_listening = TcpStream::connect(HTTP).await.is_ok() && TcpStream::connect(HTTPS).await.is_ok();
            is_listening && get(&mark, "/").await.0 == 418
        })
        .await;
    }
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn to(backend: &str) -> Route {
    Route { action: Action::Forward(backend.into()), options: Options::default() }
}

pub fn refuse(status: u16) -> Route {
    Route { action: Action::Refuse { status, reason: "closed".into() }, options: Options::default() }
}

pub fn prefix(path: &str, route: Route) -> Path {
    Path { path: path.into(), kind: PathKind::Prefix, route }
}

pub fn certificate(name: &str) -> Certificate {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    Certificate { chain: made.cert.pem().into(), key: made.signing_key.serialize_pem().into() }
}

pub fn pod_address(number: u8) -> SocketAddr {
    SocketAddr::from(([10, 42, 0, number], 8080))
}

/// Speaks HTTP/1.1 and HTTP/2, with or without TLS.
pub struct Pod {
    accepting: JoinHandle<()>,
    killed: CancellationToken,
}

impl Pod {
    /// Answers with its number, and then all that it was asked.
    pub async fn mirror(number: u8) -> Self {
        Self::start(number, move |request| async move {
            let (head, content) = request.into_parts();
            let headers: String = head.headers.iter().map(|(name, value)| format!("{name}: {value:?}\n")).collect();
            let content = content.collect().await.map(|all| all.to_bytes()).unwrap_or_default();
            let line = format!("{number} {} {} {:?}", head.method, head.uri, head.version);
            Response::new(body::full(format!("{line}\n{headers}\n{}", String::from_utf8_lossy(&content))))
        })
        .await
    }

    pub async fn start<F>(number: u8, answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let (listener, killed) = (TcpListener::bind(pod_address(number)).await.unwrap(), CancellationToken::new());
        let (acceptor, until) = (Tls::default().acceptor().clone(), killed.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                let (answer, acceptor) = (answer.clone(), acceptor.clone());
                tokio::spawn(until.clone().run_until_cancelled_owned(async move {
                    let mut first = [0];
                    tcp.peek(&mut first).await.ok()?;
                    tcp.set_nodelay(true).ok()?;
                    let io: Box<dyn Io> =
                        if first == [22] { Box::new(acceptor.accept(tcp).await.ok()?) } else { Box::new(tcp) };
                    converse(io, answer).await;
                    Some(())
                }));
            }
        });
        Self { accepting, killed }
    }

    /// Closes its connections, whatever they carry.
    pub async fn kill(self) {
        self.accepting.abort();
        self.killed.cancel();
        let _ = self.accepting.await;
    }
}

fn converse<F>(io: Box<dyn Io>, answer: impl Fn(Request<Incoming>) -> F + Send + 'static) -> BoxFuture<'static, ()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let service = service_fn(move |request| answer(request).never_error().boxed());
    let builder = auto::Builder::new(TokioExecutor::new());
    builder.serve_connection_with_upgrades(TokioIo::new(io), service).into_owned().map(drop).boxed()
}

pub enum Client {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Client {
    pub async fn plain(is_http2: bool) -> Self {
        let tcp = TcpStream::connect(HTTP).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        Self::over(tcp, is_http2).await
    }

    pub async fn over(io: impl Io, is_http2: bool) -> Self {
        if is_http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(io)).await.unwrap();
            tokio::spawn(connection);
            return Self::Two(sender);
        }
        let (sender, connection) = http1::handshake(TokioIo::new(io)).await.unwrap();
        tokio::spawn(connection);
        Self::One(sender)
    }

    pub async fn send(&mut self, request: http::request::Builder, body: Body) -> Response<Incoming> {
        let mut request = request.body(body).unwrap();
        match self {
            Self::Two(sender) => sender.send_request(request).await.unwrap(),
            Self::One(sender) => {
                let host = request.uri().authority().unwrap().as_str().parse().unwrap();
                request.headers_mut().insert("host", host);
                sender.ready().await.unwrap();
                sender.send_request(request).await.unwrap()
            }
        }
    }

    pub async fn ask(&mut self, method: &str, url: &str, content: &'static str) -> (u16, String) {
        read(self.send(Request::builder().method(method).uri(url), body::full(content)).await).await
    }
}

pub async fn read(response: Response<Incoming>) -> (u16, String) {
    let status = response.status().as_u16();
    (status, String::from_utf8_lossy(&response.collect().await.unwrap().to_bytes()).into_owned())
}

/// The status, and all that came until the router closed the connection.
pub async fn raw(address: &str, request: &str) -> (u16, String) {
    let (mut tcp, mut answer) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    // A refusal may come with a reset.
    let _ = tcp.write_all(request.as_bytes()).await;
    let _ = tcp.read_to_end(&mut answer).await;
    let answer = String::from_utf8_lossy(&answer).into_owned();
    (answer.split(' ').nth(1).and_then(|status| status.parse().ok()).unwrap_or(0), answer)
}

pub async fn get(host: &str, path: &str) -> (u16, String) {
    raw(HTTP, &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n")).await
}

/// Up to the end of a message's headers.
pub async fn read_head(tcp: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(tcp.read_u8().await.unwrap().into());
    }
    head
}

pub fn figure(supervisor: &Supervisor, name: &str) -> u64 {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &supervisor.metrics().lock()).unwrap();
    text.lines().find_map(|line| line.split_once(name)?.1.trim().parse().ok()).unwrap_or(0)
}
