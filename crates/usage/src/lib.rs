//! The metrics API, `metrics.k8s.io`, behind `kubectl top` and the autoscaler.
//!
//! `registration` makes it known to Kubernetes, with every server's gateway as an endpoint, and `shortcut` keeps each
//! kube-apiserver with its own server. `api` answers from what `collector` has read of the kubelets, on demand.

mod api;
mod certificate;
mod collector;
mod figures;
#[doc(hidden)]
pub mod fuzz;
mod kubelet;
mod registration;
mod shortcut;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use coracle_addon::Cluster;
use coracle_gateway::Aggregated;
use coracle_pki::server::{Ca, Issuer};
use coracle_pki::{Chain, Subject};
use coracle_tunnel::Dial;
use coracle_watch::{Node, View};
use futures::future::BoxFuture;
use serde_json::json;
use tokio::sync::watch;

use certificate::Minted;
use collector::Collector;
use kubelet::Kubelets;
use registration::{Keeper, Own, Views};
use shortcut::Shortcut;

const GROUP: &str = "metrics.k8s.io";
const VERSION: &str = "v1beta1";
const GROUP_VERSION: &str = "metrics.k8s.io/v1beta1";
const PART: &str = "metrics";
/// The user whom kubelets see.
const READER: &str = "system:coracle:metrics-reader";

/// What a server with a kube-apiserver gives the metrics API.
pub struct MetricsApi {
    /// If not, it answers only until its objects are gone.
    pub is_enabled: bool,
    pub cluster: Cluster,
    pub issuer: Arc<Issuer>,
    /// The CAs behind the certificate that kube-apiserver shows as a proxy.
    pub proxy_cas: Chain,
    /// That certificate's common name.
    pub proxy_name: String,
    /// Reaches kube-apiserver past the gateway, so also before it is ready.
    pub direct: kube::Client,
    pub nodes: View<Node>,
    pub dialer: Arc<dyn Dial>,
    /// This server's gateway, as other servers reach it.
    pub endpoint: SocketAddr,
    /// The same, as this machine does.
    pub local: SocketAddr,
    /// The endpoints of the Kubernetes API, which are the servers that live.
    pub servers: watch::Receiver<BTreeSet<SocketAddr>>,
    /// Addresses that another Service needs.
    pub reserved: Vec<IpAddr>,
}

pub struct Running {
    /// For the gateway.
    pub aggregated: Aggregated,
    /// For kube-apiserver's egress, in place of the dialer that was given.
    pub egress: Arc<dyn Dial>,
    /// Returns when the API is available, or has stepped aside.
    pub settled: BoxFuture<'static, ()>,
}

impl MetricsApi {
    pub fn start(self) -> Result<Running, coracle_pki::Error> {
        let Self { is_enabled, cluster, issuer, dialer, endpoint, local, direct, .. } = self;
        let backend = if is_enabled {
            let rules = json!([
                {"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]},
                {"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]},
            ]);
            let part = cluster.part(PART, rules);
            let kubelets = Arc::new(Kubelets::new(&issuer, dialer.clone())?);
            let collector = Collector::new(kubelets, self.nodes, Some(part.troubles()));
            collector.register(&mut cluster.supervisor.metrics().lock());
            Some(api::Backend::new(part, collector))
        } else {
            None
        };

        // Nodes choose the names in their certificates from the server CA, so that one would prove nothing here.
        let authority = issuer.authority(Ca::RequestHeader);
        let own = Own {
            server: cluster.server.clone(),
            endpoint,
            bundle: authority.bundle().to_vec(),
            signer: authority.certificate().pem(),
            reserved: self.reserved,
        };
        let views = Views::start(&cluster);
        let known = is_enabled.then(|| views.clone());
        let settled = Keeper { cluster, own, views, servers: self.servers }.start(is_enabled);
        let subject = Subject::server(registration::HOST, [registration::HOST]);
        let aggregated = Aggregated {
            host: registration::HOST,
            certificate: Minted::new(issuer, Ca::RequestHeader, subject),
            proxy_cas: self.proxy_cas.certificates().iter().map(|ca| ca.der.clone()).collect(),
            proxy_name: self.proxy_name,
            routes: Arc::new(api::Api(backend)),
        };
        Ok(Running { aggregated, egress: Arc::new(Shortcut { endpoint, local, known, direct, dialer }), settled })
    }
}

/// For a server that cannot serve the API at all: it removes the objects as one does where the API is disabled.
/// `endpoint` and `servers` are as in [`MetricsApi`].
pub fn step_aside(cluster: Cluster, endpoint: SocketAddr, servers: watch::Receiver<BTreeSet<SocketAddr>>) {
    let server = cluster.server.clone();
    let own = Own { server, endpoint, bundle: Vec::new(), signer: String::new(), reserved: Vec::new() };
    drop(Keeper { views: Views::start(&cluster), cluster, own, servers }.start(false));
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
