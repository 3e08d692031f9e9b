//! A supervisor as k3s's, in front of a real kube-apiserver on loopback.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rcgen::{KeyPair, SubjectPublicKeyInfo};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use x509_parser::prelude::{FromDer, X509Certificate, X509CertificationRequest};

use super::pki::{self, Cluster, Pair};
use super::tunnel::Session;
use super::{Style, wire};

/// These are not the real server's, so an agent that has them has them from here.
pub const DNS: &str = "10.43.0.53";
pub const DOMAIN: &str = "mock.test";
const PASSWORD: &str = "only-the-mock-knows";

const APISERVER: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 6444);

type Reply = Response<Either<Full<Bytes>, Incoming>>;
type Refusal = (StatusCode, &'static str);
type Named = (String, Arc<Session>);

/// From a client certificate.
#[derive(Clone)]
struct Caller {
    user: String,
    group: Option<String>,
}

pub struct Mock {
    pub style: Style,
    /// Where to send what an agent means for port 6443.
    pub api_port: u16,
    /// Each request that k3s would have refused.
    pub complaints: Mutex<Vec<String>>,
    cluster: Arc<Cluster>,
    shared_key: String,
    passwords: Mutex<HashMap<String, String>>,
    was_asked_if_ready: AtomicBool,
    opened: mpsc::UnboundedSender<Named>,
    sessions: tokio::sync::Mutex<mpsc::UnboundedReceiver<Named>>,
}

impl Mock {
    pub async fn start(style: Style, cluster: Arc<Cluster>) -> Arc<Self> {
        let api = TcpListener::bind((cluster.address, 0)).await.unwrap();
        let (opened, sessions) = mpsc::unbounded_channel();
        let mock = Arc::new(Self {
            style,
            api_port: api.local_addr().unwrap().port(),
            complaints: Mutex::default(),
            cluster,
            shared_key: pki::new_key(),
            passwords: Mutex::default(),
            was_asked_if_ready: AtomicBool::new(false),
            opened,
            sessions: sessions.into(),
        });
        let supervisor = match style {
            Style::New => api,
            Style::Old => {
                tokio::spawn(splice(api));
                TcpListener::bind((mock.cluster.address, mock.supervisor_port())).await.unwrap()
            }
        };
        tokio::spawn(mock.clone().serve(supervisor));
        mock
    }

    pub fn supervisor_port(&self) -> u16 {
        if self.style == Style::Old { 9345 } else { 6443 }
    }

    /// As in `node-token`, whose user an agent must override.
    pub fn token(&self) -> String {
        format!("K10{}::server:{PASSWORD}\n", self.cluster.server_ca.hash())
    }

    pub async fn next_session(&self, node: &str) -> Arc<Session> {
        let (name, session) = self.sessions.lock().await.recv().await.unwrap();
        assert_eq!(name, node);
        session
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let (key, address) = (pki::new_key(), self.cluster.address.to_string());
        let names = [&address, "localhost", "127.0.0.1", "kubernetes"];
        let chain = self.cluster.sign(&KeyPair::from_pem(&key).unwrap(), "k3s", Some("k3s"), &names);
        let mut config = self.cluster.client_ca.admit(&Pair { chain, key });
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        while let Ok((socket, _)) = listener.accept().await {
            let (this, accepting) = (self.clone(), acceptor.accept(socket));
            tokio::spawn(async move {
                let stream = accepting.await?;
                let caller = stream.get_ref().1.peer_certificates().map(|chain| Caller::of(&chain[0]));
                let answer = service_fn(move |request| this.clone().answer(caller.clone(), request));
                let http = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                http.serve_connection_with_upgrades(TokioIo::new(stream), answer).await
            });
        }
    }

    async fn answer(self: Arc<Self>, caller: Option<Caller>, request: Request<Incoming>) -> hyper::Result<Reply> {
        let (path, (head, body)) = (request.uri().path().to_owned(), request.into_parts());
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let outcome = match (path.as_str(), path.strip_prefix("/v1-k3s/")) {
            ("/cacerts", _) => Ok(reply(StatusCode::OK, self.cluster.server_ca.0.clone())),
            ("/ping", _) => Ok(reply(StatusCode::OK, "pong")),
            (_, Some("connect")) => self.connect(caller, request),
            (_, Some(route)) => self.route(route, caller, &request),
            _ if self.style == Style::New => return self.pass_on(caller, request).await,
            _ => Ok(status(StatusCode::NOT_FOUND, "the API has its own port")),
        };
        Ok(outcome.unwrap_or_else(|(code, message)| {
            eprintln!("the {:?} mock refused {path}: {message}", self.style);
            self.complaints.lock().push(format!("{path}: {message}"));
            status(code, message)
        }))
    }

    fn route(&self, route: &str, caller: Option<Caller>, request: &Request<Bytes>) -> Result<Reply, Refusal> {
        let node = caller.as_ref().and_then(Caller::node);
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("node:{PASSWORD}")));
        match header(request, "authorization") {
            Some(given) if given != login => return Err((StatusCode::UNAUTHORIZED, "wrong user or password")),
            None if node.is_none() => return Err((StatusCode::FORBIDDEN, "not an agent")),
            _ => {}
        }
        let body = match route {
            "config" => self.config().to_string(),
            "client-ca.crt" => self.cluster.client_ca.0.clone(),
            "server-ca.crt" => self.cluster.server_ca.0.clone(),
            "serving-kubelet.crt" => {
                let name = self.admit(node, request)?;
                let addresses = header(request, "k3s-Node-IP").into_iter().flat_map(|list| list.split(','));
                let names: Vec<_> = [name, "localhost", "127.0.0.1"].into_iter().chain(addresses).collect();
                self.issue(request, name, None, &names)?
            }
            "client-kubelet.crt" => {
                self.issue(request, &format!("system:node:{}", self.admit(node, request)?), Some("system:nodes"), &[])?
            }
            "client-kube-proxy.crt" => self.issue(request, "system:kube-proxy", None, &[])?,
            "client-k3s-controller.crt" => self.issue(request, "system:k3s-controller", None, &[])?,
            "apiservers" if self.style == Style::Old => "[]".to_owned(),
            "apiservers" => json!([SocketAddr::from((self.cluster.address, 6443))]).to_string(),
            "readyz" if !self.was_asked_if_ready.swap(true, Ordering::Relaxed) => {
                let code = if self.style == Style::Old { 500 } else { 503 };
                return Ok(status(code.try_into().unwrap(), "runtime core not ready"));
            }
            "readyz" => "ok".to_owned(),
            _ => return Ok(status(StatusCode::NOT_FOUND, "no such route")),
        };
        Ok(reply(StatusCode::OK, body))
    }

    fn config(&self) -> Value {
        let range = |address: &str| json!({"IP": address, "Mask": "//8AAA=="});
        let mut config = json!({
            "HTTPSPort": 6443,
            "SupervisorPort": self.supervisor_port(),
            "ClusterIPRange": range("10.42.0.0"),
            "ServiceIPRange": range("10.43.0.0"),
            "ClusterDNS": DNS,
            "ClusterDomain": DOMAIN,
            "FlannelBackend": "vxlan",
            "IPSECPSK": "",
            "DisableCCM": false,
            "DisableNPC": false,
            "DisableKubeProxy": false,
            "UnheardOf": {"a": [null]},
        });
        let since = json!({
            "ClusterIPRanges": [range("10.42.0.0")],
            "ServiceIPRanges": [range("10.43.0.0")],
            // The list wins.
            "ClusterDNS": "10.43.0.99",
            "ClusterDNSs": [DNS],
            "ServiceNodePortRange": {"Base": 30000, "Size": 2768},
            "EgressSelectorMode": "agent",
            "SystemDefaultRegistry": "",
            "MinTLSVersion": "",
            "CipherSuites": null,
            "FlannelIPv6Masq": false,
            "FlannelExternalIP": false,
            "EmbeddedRegistry": false,
            "SupervisorMetrics": false,
        });
        if self.style == Style::New {
            config.as_object_mut().unwrap().extend(since.as_object().unwrap().clone());
        }
        config
    }

    /// The node's name, if its headers are in order.
    fn admit<'r>(&self, certified: Option<&str>, request: &'r Request<Bytes>) -> Result<&'r str, Refusal> {
        let given = header(request, "k3s-Node-Name").zip(header(request, "k3s-Node-Password"));
        let (name, password) = given.ok_or((StatusCode::BAD_REQUEST, "no node name or password"))?;
        if certified.is_some_and(|certified| certified != name) {
            return Err((StatusCode::BAD_REQUEST, "the name differs from the certificate's"));
        }
        let is_right = self.passwords.lock().entry(name.to_owned()).or_insert(password.to_owned()) == password;
        is_right.then_some(name).ok_or((StatusCode::FORBIDDEN, "wrong node password"))
    }

    fn issue(
        &self,
        asked: &Request<Bytes>,
        user: &str,
        group: Option<&str>,
        names: &[&str],
    ) -> Result<String, Refusal> {
        if self.style == Style::Old {
            let key = KeyPair::from_pem(&self.shared_key).unwrap();
            return Ok(self.cluster.sign(&key, user, group, names) + &self.shared_key);
        }
        // k3s would fall back on the shared key, which hides the mistake.
        let parsed = X509CertificationRequest::from_der(asked.body()).ok().filter(|_| asked.method() == Method::POST);
        let (_, csr) = parsed.ok_or((StatusCode::BAD_REQUEST, "no request in DER was posted"))?;
        let key = SubjectPublicKeyInfo::from_der(csr.certification_request_info.subject_pki.raw).unwrap();
        Ok(self.cluster.sign(&key, user, group, names))
    }

    fn connect(self: &Arc<Self>, caller: Option<Caller>, request: Request<Bytes>) -> Result<Reply, Refusal> {
        let node = caller.as_ref().and_then(Caller::node).ok_or((StatusCode::FORBIDDEN, "not a node"))?.to_owned();
        let key = header(&request, "sec-websocket-key").ok_or((StatusCode::BAD_REQUEST, "not a WebSocket"))?;
        let accept = derive_accept_key(key.as_bytes());
        let mut switching = reply(StatusCode::SWITCHING_PROTOCOLS, "");
        for (name, value) in [("upgrade", "websocket"), ("connection", "Upgrade"), ("sec-websocket-accept", &accept)] {
            switching.headers_mut().insert(name, value.parse().unwrap());
        }
        let this = self.clone();
        tokio::spawn(async move {
            let stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let (socket, mock) = (WebSocketStream::from_raw_socket(stream, Role::Server, None).await, this.clone());
            let refuse = move |target: &str, _| mock.complaints.lock().push(format!("the agent dialled {target}"));
            let _ = this.opened.send((node, Session::start(this.style, socket, refuse)));
        });
        Ok(switching)
    }

    /// k3s has kube-apiserver in its own process. From outside, the way to be the caller is to impersonate it.
    async fn pass_on(&self, caller: Option<Caller>, mut request: Request<Bytes>) -> hyper::Result<Reply> {
        *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        headers.insert("host", "localhost".parse().unwrap());
        if let Some(Caller { user, group }) = &caller {
            headers.insert("impersonate-user", user.parse().unwrap());
            if let Some(group) = group {
                headers.insert("impersonate-group", group.parse().unwrap());
            }
        }
        let trust = self.cluster.server_ca.trust(caller.map(|_| &self.cluster.admin));
        let reply = wire::send(wire::connect(APISERVER.into(), trust).await, request.map(Full::new)).await?;
        Ok(reply.map(Either::Right))
    }
}

impl Caller {
    fn of(der: &[u8]) -> Self {
        let (_, certificate) = X509Certificate::from_der(der).unwrap();
        let subject = certificate.subject();
        let user = subject.iter_common_name().next().unwrap().as_str().unwrap().to_owned();
        Self { user, group: subject.iter_organization().next().map(|name| name.as_str().unwrap().to_owned()) }
    }

    fn node(&self) -> Option<&str> {
        self.user.strip_prefix("system:node:").filter(|_| self.group.as_deref() == Some("system:nodes"))
    }
}

/// Beside a supervisor port, the API's port is kube-apiserver's alone.
async fn splice(listener: TcpListener) {
    while let Ok((mut near, _)) = listener.accept().await {
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(APISERVER).await?).await
        });
    }
}

fn header<'r>(request: &'r Request<Bytes>, name: &str) -> Option<&'r str> {
    request.headers().get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

fn reply(code: StatusCode, body: impl Into<Bytes>) -> Reply {
    Response::builder().status(code).body(Either::Left(Full::new(body.into()))).unwrap()
}

fn status(code: StatusCode, message: &str) -> Reply {
    let status =
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code.as_u16()});
    reply(code, status.to_string())
}
