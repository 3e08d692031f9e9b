//! A node as k3s's agent would join it, with a stand-in for its kubelet.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Method, Response, StatusCode};
use http_body_util::Full;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use serde_json::Value;
use tokio::io::DuplexStream;
use tokio_rustls::TlsAcceptor;

use super::Style;
use super::pki::{self, Pair, Roots};
use super::tunnel::Session;
use super::wire::{self, request};

/// What the kubelet answers: more than the sockets on the way hold, and less than a server keeps for a sender that
/// cannot pause. Its period fits no frame.
pub static STREAM: LazyLock<Bytes> = LazyLock::new(|| Vec::from_iter(0..251).repeat(100_000).into());

pub struct Client {
    style: Style,
    supervisor: SocketAddr,
    server_ca: Roots,
    client_ca: Roots,
    serving: Pair,
    pub kubelet: Pair,
    pub proxy: Pair,
    pub controller: Pair,
    /// The pods' range, the Services' range, the DNS server and the domain.
    pub network: [String; 4],
}

impl Client {
    pub async fn join(style: Style, server: SocketAddr, token: &str, name: &str, address: Ipv4Addr) -> Self {
        let text = |bytes: Bytes| String::from_utf8(bytes.into()).unwrap();
        let (hash, login) = token.strip_prefix("K10").unwrap().split_once("::").unwrap();
        let (_, cacerts) = wire::call(server, pki::trust_anyone(), request(Method::GET, "/cacerts", &[], "")).await;
        let roots = Roots(text(cacerts));
        assert_eq!(roots.hash(), hash);

        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("node:{}", login.split_once(':').unwrap().1)));
        let fetch = async |route: &str, headers: &[(&str, &str)], body: Option<Vec<u8>>| loop {
            let (method, path) = (if body.is_some() { Method::POST } else { Method::GET }, format!("/v1-k3s/{route}"));
            let headers = [headers, &[("authorization", &login)]].concat();
            let request = request(method, &path, &headers, body.clone().unwrap_or_default());
            match wire::call(server, roots.trust(None), request).await {
                (StatusCode::OK, reply) => return text(reply),
                (StatusCode::SERVICE_UNAVAILABLE, _) => tokio::time::sleep(wire::RETRY).await,
                (status, reply) => panic!("{style:?}: {path}: {status} {}", text(reply)),
            }
        };
        let config: Value = serde_json::from_str(&fetch("config", &[], None).await).unwrap();
        let client_ca = Roots(fetch("client-ca.crt", &[], None).await);
        let server_ca = Roots(fetch("server-ca.crt", &[], None).await);

        let pair = async |route: &str, headers: &[(&str, &str)]| {
            let key = pki::new_key();
            let chain = fetch(route, headers, (style == Style::New).then(|| signing_request(&key))).await;
            let shared =
                pem::parse_many(&chain).unwrap().into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
            assert_eq!(shared.is_some(), style == Style::Old, "{style:?}: a key from {route}");
            Pair { chain, key: shared.as_ref().map_or(key, pem::encode) }
        };
        let address = address.to_string();
        let node = [("k3s-Node-Name", name), ("k3s-Node-Password", "0123456789abcdef"), ("k3s-Node-IP", &address)];
        let client = Self {
            style,
            supervisor: (server.ip(), config["SupervisorPort"].as_u64().unwrap() as u16).into(),
            server_ca,
            client_ca,
            serving: pair("serving-kubelet.crt", &node).await,
            kubelet: pair("client-kubelet.crt", &node).await,
            proxy: pair("client-kube-proxy.crt", &[]).await,
            controller: pair("client-k3s-controller.crt", &[]).await,
            network: network(style, &config),
        };
        let servers: Vec<SocketAddr> = serde_json::from_str(&fetch("apiservers", &[], None).await).unwrap();
        assert_eq!((servers, &config["HTTPSPort"]), (vec![server], &server.port().into()));
        assert_eq!(fetch("readyz", &[], None).await, "ok");
        client
    }

    /// Opens the tunnel, and answers as the kubelet through it.
    pub async fn serve(&self) -> Arc<Session> {
        let stream = wire::connect(self.supervisor, self.server_ca.trust(Some(&self.kubelet))).await;
        let url = format!("wss://{}/v1-k3s/connect", self.supervisor);
        let (socket, _) = tokio_tungstenite::client_async(url, stream).await.unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(self.client_ca.admit(&self.serving)));
        let session = Session::start(self.style, socket, move |target, stream| {
            assert_eq!(target, "tcp/127.0.0.1:10250");
            tokio::spawn(kubelet(acceptor.clone(), stream));
        });
        let pinging = session.clone();
        tokio::spawn(async move {
            while pinging.ping() {
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        });
        session
    }
}

async fn kubelet(acceptor: TlsAcceptor, stream: DuplexStream) -> hyper::Result<()> {
    let stream = acceptor.accept(stream).await.expect("an API server that accepts the serving certificate");
    assert!(stream.get_ref().1.peer_certificates().is_some(), "the API server showed no certificate");
    let answer = service_fn(async |_| hyper::Result::Ok(Response::new(Full::new(STREAM.clone()))));
    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), answer).await
}

/// In DER, with an empty subject.
fn signing_request(key: &str) -> Vec<u8> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.serialize_request(&KeyPair::from_pem(key).unwrap()).unwrap().der().to_vec()
}

fn network(style: Style, config: &Value) -> [String; 4] {
    let one = |key: &str| if style == Style::Old { &config[key] } else { &config[format!("{key}s")][0] };
    let text = |value: &Value| value.as_str().unwrap_or_else(|| panic!("{style:?} cannot read {config}")).to_owned();
    let range = |key: &str| {
        let mask: [u8; 4] = BASE64_STANDARD.decode(text(&one(key)["Mask"])).unwrap().try_into().unwrap();
        format!("{}/{}", text(&one(key)["IP"]), u32::from_be_bytes(mask).leading_ones())
    };
    [range("ClusterIPRange"), range("ServiceIPRange"), text(one("ClusterDNS")), text(&config["ClusterDomain"])]
}
