//! What the cluster says of its servers and nodes, asked with the node's own certificates.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use coracle_balancer::Remembered;
use coracle_config::ServerUrl;
use coracle_join::NodeLeaf;
use coracle_pki::server::{Ca, Files, Leaf};
use coracle_pki::{Chain, tls};
use futures::future::{FutureExt, select_ok};
use http::{Request, Response};
use ipnet::IpNet;
use kube::client::Body;
use rustls::pki_types::ServerName;
use serde_json::Value;

use crate::State;
use crate::examine::Case;

pub(crate) const ANSWER: Duration = Duration::from_secs(6);
/// Lists come from a server's cache, which also answers without a quorum.
const NODES: &str = "/api/v1/nodes?resourceVersion=0";
const SERVERS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices\
                       ?resourceVersion=0&labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";

#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) is_server: bool,
    /// Why it is not Ready.
    pub(crate) trouble: Option<String>,
    /// Where the overlay sends its pods' packets, by family.
    pub(crate) public: Vec<IpAddr>,
    pub(crate) pod_ranges: Vec<IpNet>,
    pub(crate) kubelet_port: u16,
    pub(crate) ingress_ports: Vec<u16>,
    pub(crate) versions: BTreeMap<&'static str, String>,
}

pub(crate) struct View {
    pub(crate) own_name: String,
    /// The API's address on the server that answered first.
    pub(crate) answered: Option<ServerUrl>,
    /// The API's addresses: those that the cluster publishes, else all that this node knows of.
    pub(crate) servers: Vec<ServerUrl>,
    pub(crate) nodes: Result<Vec<Node>, String>,
}

impl Default for View {
    fn default() -> Self {
        let nodes = Err("this node has not joined a cluster".to_owned());
        Self { own_name: String::new(), answered: None, servers: Vec::new(), nodes }
    }
}

impl View {
    pub(crate) async fn fetch(case: &Case) -> Self {
        let mut view = Self { own_name: own_name(case), servers: known_servers(case), ..Self::default() };
        if case.subject.state == State::New {
            return view;
        }
        if !case.is_root {
            return Self { nodes: Err("it needs root; use sudo".to_owned()), ..view };
        }
        let candidates: Vec<_> = own_api(case).into_iter().chain(view.servers.clone()).collect();
        let ask = |server: ServerUrl| {
            let lists = async move {
                let (nodes, slices) = tokio::join!(
                    get_json(case, &server, NodeLeaf::KubeProxy, NODES),
                    get_json(case, &server, NodeLeaf::Controller, SERVERS)
                );
                Ok::<_, String>((server, nodes?, slices.unwrap_or_default()))
            };
            lists.boxed_local()
        };
        if candidates.is_empty() {
            return Self { nodes: Err("it knows of no server that runs".to_owned()), ..view };
        }
        match select_ok(candidates.into_iter().map(ask)).await {
            Err(cause) => view.nodes = Err(format!("no server lists the nodes: {cause}")),
            Ok(((server, nodes, slices), _)) => {
                view.nodes = Ok(items(&nodes["items"]).map(node).collect());
                view.answered = Some(server);
                let published = published_servers(&slices);
                if !published.is_empty() {
                    view.servers = published;
                }
            }
        }
        view
    }

    pub(crate) fn own(&self) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.name == self.own_name)
    }

    /// Servers first.
    pub(crate) fn others(&self) -> Vec<&Node> {
        let mut others: Vec<_> = self.nodes.iter().flatten().filter(|node| node.name != self.own_name).collect();
        others.sort_by_key(|node| !node.is_server);
        others
    }

    pub(crate) fn other_servers(&self, case: &Case) -> Vec<ServerUrl> {
        let is_own = |url: &ServerUrl| {
            case.subject.server().is_some() && url.host().parse().is_ok_and(|address| case.subject.is_own(address))
        };
        self.servers.iter().filter(|url| !is_own(url)).cloned().collect()
    }
}

/// The certificate has the name with the suffix of `--with-node-id`.
fn own_name(case: &Case) -> String {
    let chain = Chain::load(&case.subject.files().leaf(NodeLeaf::KubeletClient).certificate).ok();
    let certified = chain.as_ref().and_then(|chain| chain.first().common_name.strip_prefix("system:node:"));
    certified.unwrap_or(case.subject.node().name.as_str()).to_owned()
}

pub(crate) fn own_api(case: &Case) -> Option<ServerUrl> {
    let server = case.subject.server().filter(|server| case.is_running() && !server.disabled.apiserver)?;
    Some(SocketAddr::new(server.local_supervisor().ip(), server.listen.https_port).into())
}

fn known_servers(case: &Case) -> Vec<ServerUrl> {
    let subject = &case.subject;
    let Remembered { server_url, addresses } = Remembered::load(&subject.files().remembered_servers());
    // A node that was pointed at other servers has left those.
    let given = &subject.join().servers;
    let is_same =
        given.is_empty() || server_url.split(',').any(|url| url.parse().is_ok_and(|url| given.contains(&url)));
    let remembered = if is_same { addresses } else { Vec::new() };
    let remembered = remembered.iter().filter_map(|address| address.parse::<SocketAddr>().ok()).map(ServerUrl::from);
    let split = case.config.as_ref().filter(|config| config.has_split_ports()).map(|config| config.https_port);
    let mut servers = Vec::new();
    for url in subject.join().servers.iter().cloned().chain(remembered.filter(|_| subject.server().is_none())) {
        let url = url.with_port(split.unwrap_or(url.port()));
        if !servers.contains(&url) {
            servers.push(url);
        }
    }
    servers
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn port(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}

fn published_servers(slices: &Value) -> Vec<ServerUrl> {
    let mut servers = Vec::new();
    for slice in items(&slices["items"]) {
        let Some(port) = port(&slice["ports"][0]["port"]) else { continue };
        let addresses = items(&slice["endpoints"]).filter_map(|endpoint| text(&endpoint["addresses"][0]).parse().ok());
        servers.extend(addresses.map(|address| ServerUrl::from(SocketAddr::new(address, port))));
    }
    servers
}

fn node(object: &Value) -> Node {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    let annotation = |name: &str| text(&metadata["annotations"][name]);
    let flannel = |name: &str| annotation(&format!("{}{name}", coracle_watch::FLANNEL_PREFIX)).parse().ok();
    let has_role = |role: &str| !metadata["labels"][format!("node-role.kubernetes.io/{role}")].is_null();
    let trouble = match items(&status["conditions"]).find(|condition| condition["type"] == "Ready") {
        Some(ready) if ready["status"] == "True" => None,
        Some(ready) => Some(text(&ready["message"]).to_owned()),
        None => Some("its kubelet has not reported".to_owned()),
    };
    let versions = ["kubeletVersion", "containerRuntimeVersion", "kernelVersion", "osImage", "architecture"];
    let ingress_ports = annotation(coracle_watch::INGRESS_ANNOTATION).split(',');
    Node {
        name: text(&metadata["name"]).to_owned(),
        is_server: has_role("control-plane") || has_role("etcd"),
        trouble,
        public: ["public-ip", "public-ipv6"].into_iter().filter_map(flannel).collect(),
        pod_ranges: items(&object["spec"]["podCIDRs"]).filter_map(|range| text(range).parse().ok()).collect(),
        kubelet_port: port(&status["daemonEndpoints"]["kubeletEndpoint"]["Port"])
            .unwrap_or(coracle_config::KUBELET_PORT),
        ingress_ports: ingress_ports.filter_map(|port| port.parse().ok()).collect(),
        versions: versions.into_iter().map(|name| (name, text(&status["nodeInfo"][name]).to_owned())).collect(),
    }
}

/// A server asks as the administrator, and an agent with `leaf`.
pub(crate) fn client(case: &Case, server: &ServerUrl, leaf: NodeLeaf) -> Result<kube::Client, String> {
    let (node, files) = (case.subject.files(), Files::new(&case.subject.layout().server()));
    let (roots, identity) = match case.subject.server() {
        Some(_) => (files.authority(Ca::Server).certificate, files.leaf(Leaf::Admin)),
        None => (node.server_ca(), node.leaf(leaf)),
    };
    let roots = coracle_host::fs::read(&roots).map_err(|error| error.to_string())?;
    connect(server, tls::client(&roots, Some(identity)))
}

/// Believes anyone, and so carries no credential.
pub(crate) fn anonymous_client(server: &ServerUrl) -> Result<kube::Client, String> {
    connect(server, tls::unverified_client())
}

fn connect(server: &ServerUrl, tls: Result<rustls::ClientConfig, coracle_pki::Error>) -> Result<kube::Client, String> {
    let uri = format!("https://{}", server.authority()).parse().map_err(|_| format!("{server} is not a URL"))?;
    let name = ServerName::try_from("kubernetes").ok();
    Ok(coracle_watch::api_client_expecting(uri, name, tls.map_err(|error| error.to_string())?))
}

/// Any answer, whatever its status.
pub(crate) async fn get(client: &kube::Client, path: &str) -> Result<Response<String>, String> {
    let request = Request::get(path).body(Body::empty()).map_err(|error| error.to_string())?;
    let exchange = async {
        let (head, body) = client.send(request).await?.into_parts();
        let body = body.collect_bytes().await?;
        Ok::<_, kube::Error>(Response::from_parts(head, String::from_utf8_lossy(&body).into_owned()))
    };
    let answer = tokio::time::timeout(ANSWER, exchange).await;
    answer.map_err(|_| format!("no answer in {} s", ANSWER.as_secs()))?.map_err(coracle_watch::describe)
}

pub(crate) async fn get_json(case: &Case, server: &ServerUrl, leaf: NodeLeaf, path: &str) -> Result<Value, String> {
    let answer = get(&client(case, server, leaf)?, path).await.map_err(|cause| format!("{server}: {cause}"))?;
    if !answer.status().is_success() {
        return Err(format!("{server} answers {}", answer.status()));
    }
    serde_json::from_str(answer.body()).map_err(|error| format!("{server}: {error}"))
}
