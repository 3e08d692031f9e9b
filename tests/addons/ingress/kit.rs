//! Backends that say what reached them, a client, and the objects between the two.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coracle_netlab::Net;
use serde_json::{Value, json};

use crate::harness::{IdlePod, PATIENCE, RunningPod, Sandbox, eventually, holds};

pub const SPACE: &str = "ingress";

/// Where requests go in: a node's own address, from that node.
pub struct Door {
    pub net: Net,
    pub address: IpAddr,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Door {
    pub fn of(cluster: &Sandbox, node: &str) -> Self {
        let host = cluster.host(node);
        Self { net: host.net(), address: host.address().into() }
    }

    pub fn connect(&self, port: u16) -> Result<TcpStream, String> {
        let connect = || TcpStream::connect_timeout(&(self.address, port).into(), Duration::from_secs(2));
        let stream = self.net.enter(connect).map_err(|error| error.to_string())?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Ok(stream)
    }

    /// `url` is `HOST/PATH`.
    pub fn send(&self, method: &str, url: &str, body: &str) -> Result<Reply, String> {
        exchange(self.connect(80)?, method, url, body)
    }

    /// Trusts `certificate` alone, and checks the host's name.
    pub fn get_safely(&self, url: &str, certificate: &str) -> Result<Reply, String> {
        let config = coracle_pki::tls::client(certificate.as_bytes(), None).unwrap();
        let name = url.split('/').next().unwrap().to_owned().try_into().unwrap();
        let session = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
        exchange(rustls::StreamOwned::new(session, self.connect(443)?), "GET", url, "")
    }

    /// The name of the backend that answers, or else the status.
    pub fn outcome(&self, url: &str) -> Result<String, String> {
        let Reply { status, body, .. } = self.send("GET", url, "")?;
        Ok(if status == 200 {
            body.split_whitespace().next().unwrap_or_default().to_owned()
        } else {
            status.to_string()
        })
    }

    #[track_caller]
    pub fn awaits(&self, url: &str, expected: &str) {
        eventually(&format!("{url} to give {expected}"), PATIENCE, || {
            self.outcome(url).and_then(|outcome| if outcome == expected { Ok(()) } else { Err(outcome) })
        });
    }
}

fn exchange(mut stream: impl Read + Write, method: &str, url: &str, body: &str) -> Result<Reply, String> {
    let (host, path) = url.split_once('/').unwrap();
    let request = format!(
        "{method} /{path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: tester/1\r\nConnection: close\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).map_err(|error| error.to_string())?;
    let mut all = Vec::new();
    let ending = stream.read_to_end(&mut all);
    let all = String::from_utf8_lossy(&all);
    let (head, body) = all.split_once("\r\n\r\n").ok_or_else(|| format!("{ending:?} after {all:?}"))?;
    Ok(Reply { status: head[9..12].parse().unwrap(), head: head.to_ascii_lowercase(), body: body.to_owned() })
}

/// Answers `NAME CALLER`, and then the head of the request. It keeps no connection, so each request meets the policies.
pub fn serve(net: &Net, port: u16, name: &str) {
    let (listener, name) = (net.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap()), name.to_owned());
    let answer = move |mut stream: &TcpStream| -> std::io::Result<()> {
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        let lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let body = format!("{name} {}\n{}\n", stream.peer_addr()?.ip(), lines.collect::<Vec<_>>().join("\n"));
        let head = "HTTP/1.1 200 OK\r\nServer: backend\r\nContent-Type: text/plain\r\nConnection: close";
        stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(&stream))));
}

/// Two pods labelled `role: backend`, on agent-1 and agent-2 of the shared cluster.
pub fn pods(cluster: &Sandbox) -> &'static [RunningPod] {
    static PODS: OnceLock<Vec<RunningPod>> = OnceLock::new();
    PODS.get_or_init(|| run_pods(cluster, SPACE, &["agent-1", "agent-2"]))
}

/// In a new namespace, each named as its node.
pub fn run_pods(cluster: &Sandbox, namespace: &str, nodes: &[&str]) -> Vec<RunningPod> {
    cluster.kubectl(&["create", "namespace", namespace]);
    let labels = json!({"role": "backend"});
    let pod = |node: &&str| IdlePod { labels: labels.clone(), ..IdlePod::on(node, &format!("{namespace}/{node}")) };
    cluster.run_pods(&nodes.iter().map(pod).collect::<Vec<_>>())
}

/// `key` is `NAME`, in [`SPACE`], or `NAMESPACE/NAME`.
pub fn object(version: &str, kind: &str, key: &str, mut rest: Value) -> Value {
    let (namespace, name) = key.split_once('/').unwrap_or((SPACE, key));
    (rest["apiVersion"], rest["kind"]) = (version.into(), kind.into());
    (rest["metadata"]["namespace"], rest["metadata"]["name"]) = (namespace.into(), name.into());
    rest
}

/// A Service with the port `http`, 80, behind which each of the pods answers with the Service's name.
pub fn service(pods: &[RunningPod], key: &str) -> Value {
    static PORT: AtomicU16 = AtomicU16::new(9000);
    let port = PORT.fetch_add(1, Ordering::Relaxed);
    pods.iter().for_each(|pod| serve(&pod.net, port, key.rsplit('/').next().unwrap()));
    let spec = json!({"selector": {"role": "backend"}, "ports": [{"name": "http", "port": 80, "targetPort": port}]});
    object("v1", "Service", key, json!({"spec": spec}))
}

pub fn ingress(key: &str, annotations: Value, spec: Value) -> Value {
    object("networking.k8s.io/v1", "Ingress", key, json!({"metadata": {"annotations": annotations}, "spec": spec}))
}

pub fn to(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

/// Each path is its type, itself and its Service.
pub fn rule(host: &str, paths: &[(&str, &str, &str)]) -> Value {
    let path =
        |(kind, path, service): &(&str, &str, &str)| json!({"pathType": kind, "path": path, "backend": to(service)});
    json!({"host": host, "http": {"paths": paths.iter().map(path).collect::<Vec<_>>()}})
}

/// An Ingress that sends all of `host` to `service`.
pub fn site(key: &str, host: &str, service: &str) -> Value {
    ingress(key, json!({}), json!({"rules": [rule(host, &[("Prefix", "/", service)])]}))
}

/// With its certificate.
pub fn tls_secret(key: &str, host: &str) -> (Value, String) {
    let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    let data = json!({"tls.crt": made.cert.pem(), "tls.key": made.signing_key.serialize_pem()});
    (object("v1", "Secret", key, json!({"type": "kubernetes.io/tls", "stringData": data})), made.cert.pem())
}

pub fn apply(cluster: &Sandbox, objects: &[Value]) {
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
}

#[track_caller]
pub fn await_event(cluster: &Sandbox, name: &str, reason: &str, text: &str) {
    let about = format!("--field-selector=involvedObject.name={name},reason={reason}");
    eventually(&format!("{reason} on {name}"), PATIENCE, || {
        holds(&cluster.try_kubectl(&["get", "events", "-A", &about, "-o=jsonpath={.items[*].message}"])?, text)
    });
}

/// Waits until the addresses in an Ingress's status are as `wanted` says.
#[track_caller]
pub fn await_addresses(cluster: &Sandbox, key: &str, wanted: impl Fn(&[IpAddr]) -> bool) {
    let (namespace, name) = key.split_once('/').unwrap_or((SPACE, key));
    eventually(&format!("the addresses of {key}"), PATIENCE, || {
        let get = ["get", "ingress", "-n", namespace, name, "-o=jsonpath={.status.loadBalancer.ingress[*].ip}"];
        let listed = cluster.try_kubectl(&get)?;
        let addresses: Vec<_> = listed.split_whitespace().map(|address| address.parse().unwrap()).collect();
        if wanted(&addresses) { Ok(()) } else { Err(listed) }
    });
}
