//! The few fields of Kubernetes's objects that have to be known before kube-apiserver may start.
//!
//! One that is encrypted at rest cannot be read here, and is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use coracle_components::{Minor, UNRECORDED};
use coracle_etcd_api::RangeRequest;
use coracle_etcd_api::client::describe;
use coracle_etcd_api::kv_client::KvClient;
use ipnet::IpNet;
use prost::Message;
use tonic::transport::Channel;

const PAGE: i64 = 100;
const LARGEST_PAGE: usize = 256 << 20;
const SERVER_ROLES: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/etcd"];

#[derive(Debug, Default)]
pub(crate) struct Objects {
    /// False in a datastore that kube-apiserver has never had.
    pub(super) exist: bool,
    pub(crate) nodes: Vec<Node>,
    /// The names of those with a Lease.
    pub(super) live_servers: BTreeSet<String>,
    pub(crate) service_ranges: Vec<IpNet>,
    pub(crate) dns: Vec<IpAddr>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) is_server: bool,
    pub(crate) kubelet: Option<Minor>,
    pub(crate) pod_ranges: Vec<IpNet>,
}

impl Objects {
    pub(super) async fn read(channel: &Channel, prefix: &str) -> Result<Self, String> {
        let mut reader = Reader { kv: KvClient::new(channel.clone()).max_decoding_message_size(LARGEST_PAGE), prefix };
        if reader.get("namespaces/kube-system").await?.is_none() {
            return Ok(Self::default());
        }
        let ranges = reader.get("servicecidrs/kubernetes").await?.and_then(|value| decode::<ServiceCidr>(&value));
        let dns = reader.get("services/specs/kube-system/kube-dns").await?.and_then(|value| decode::<Service>(&value));
        Ok(Self {
            exist: true,
            nodes: reader.list("minions", node).await?,
            live_servers: reader.list("leases/kube-system", live_server).await?.into_iter().collect(),
            service_ranges: parsed(&ranges.and_then(|it| it.spec).unwrap_or_default().cidrs),
            dns: parsed(&dns.and_then(|it| it.spec).unwrap_or_default().cluster_ips),
        })
    }

    /// What a cluster that has recorded nothing is on. A server's kubelet is of the server's minor.
    pub(super) fn unrecorded_minor(&self) -> Minor {
        self.nodes.iter().filter(|node| node.is_server).filter_map(|node| node.kubelet).max().unwrap_or(UNRECORDED)
    }
}

struct Reader<'a> {
    kv: KvClient<Channel>,
    prefix: &'a str,
}

impl Reader<'_> {
    async fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let request = RangeRequest { key: format!("{}/{key}", self.prefix).into(), ..Default::default() };
        Ok(self.kv.range(request).await.map_err(describe)?.into_inner().kvs.pop().map(|entry| entry.value.to_vec()))
    }

    async fn list<T>(&mut self, folder: &str, slim: fn(&[u8]) -> Option<T>) -> Result<Vec<T>, String> {
        let (key, range_end) =
            (format!("{}/{folder}/", self.prefix).into(), format!("{}/{folder}0", self.prefix).into());
        let (mut request, mut items) = (RangeRequest { key, range_end, limit: PAGE, ..Default::default() }, Vec::new());
        loop {
            let page = self.kv.range(request.clone()).await.map_err(describe)?.into_inner();
            items.extend(page.kvs.iter().filter_map(|entry| slim(&entry.value)));
            let Some(last) = page.kvs.last().filter(|_| page.more) else { return Ok(items) };
            request.key = [&last.key[..], b"\0"].concat().into();
            request.revision = page.header.unwrap_or_default().revision;
        }
    }
}

fn decode<T: Message + Default>(value: &[u8]) -> Option<T> {
    T::decode(&Envelope::decode(value.strip_prefix(b"k8s\0")?).ok()?.raw[..]).ok()
}

fn parsed<T: std::str::FromStr>(texts: &[String]) -> Vec<T> {
    texts.iter().filter_map(|text| text.parse().ok()).collect()
}

pub(super) fn node(value: &[u8]) -> Option<Node> {
    let StoredNode { metadata, spec, status } = decode(value)?;
    let Metadata { name, labels } = metadata?;
    Some(Node {
        name,
        is_server: SERVER_ROLES.iter().any(|role| labels.contains_key(*role)),
        kubelet: status.and_then(|status| status.node_info?.kubelet_version.parse().ok()),
        pod_ranges: parsed(&spec.unwrap_or_default().pod_cidrs),
    })
}

fn live_server(value: &[u8]) -> Option<String> {
    let Lease { metadata, spec } = decode(value)?;
    metadata?.labels.contains_key("coracle.io/server").then_some(spec?.holder_identity)
}

/// Messages with only the fields that are read, under the numbers of Kubernetes's `generated.proto` files.
macro_rules! messages {
    ($($name:ident { $(#[$how:meta] $field:ident: $kind:ty,)* })*) => {
        $(
            #[derive(Clone, PartialEq, Message)]
            struct $name {
                $(#[$how] $field: $kind,)*
            }
        )*
    };
}

messages! {
    Envelope { #[prost(bytes = "vec", tag = "2")] raw: Vec<u8>, }
    Metadata {
        #[prost(string, tag = "1")] name: String,
        #[prost(btree_map = "string, string", tag = "11")] labels: BTreeMap<String, String>,
    }
    StoredNode {
        #[prost(message, optional, tag = "1")] metadata: Option<Metadata>,
        #[prost(message, optional, tag = "2")] spec: Option<NodeSpec>,
        #[prost(message, optional, tag = "3")] status: Option<NodeStatus>,
    }
    NodeSpec { #[prost(string, repeated, tag = "7")] pod_cidrs: Vec<String>, }
    NodeStatus { #[prost(message, optional, tag = "7")] node_info: Option<NodeInfo>, }
    NodeInfo { #[prost(string, tag = "7")] kubelet_version: String, }
    Lease {
        #[prost(message, optional, tag = "1")] metadata: Option<Metadata>,
        #[prost(message, optional, tag = "2")] spec: Option<LeaseSpec>,
    }
    LeaseSpec { #[prost(string, tag = "1")] holder_identity: String, }
    ServiceCidr { #[prost(message, optional, tag = "2")] spec: Option<ServiceCidrSpec>, }
    ServiceCidrSpec { #[prost(string, repeated, tag = "1")] cidrs: Vec<String>, }
    Service { #[prost(message, optional, tag = "2")] spec: Option<ServiceSpec>, }
    ServiceSpec { #[prost(string, repeated, tag = "18")] cluster_ips: Vec<String>, }
}
