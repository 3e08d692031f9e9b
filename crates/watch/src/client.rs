//! HTTPS clients for traffic inside the cluster. They never use a proxy.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http::header::USER_AGENT;
use http::{HeaderValue, Request, Uri};
use http_body_util::Full;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Builder, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use kube::client::middleware::BaseUriLayer;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tower::ServiceBuilder;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent server is given up after both of these have passed.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

pub type Https = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

pub fn https(tls: ClientConfig) -> Https {
    builder().build(connector(tls, None))
}

pub fn api_client(server: Uri, tls: ClientConfig) -> kube::Client {
    api_client_expecting(server, None, tls)
}

/// For a server that must prove `name` in place of the address that is dialled.
pub fn api_client_expecting(server: Uri, name: Option<ServerName<'static>>, tls: ClientConfig) -> kube::Client {
    let name_us = |mut request: Request<Body>| {
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(concat!("coracle/", env!("CARGO_PKG_VERSION"))));
        request
    };
    let layers = ServiceBuilder::new().layer(BaseUriLayer::new(server)).map_request(name_us);
    kube::Client::new(layers.service(builder().build::<_, Body>(connector(tls, name))), "default")
}

fn builder() -> Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.timer(TokioTimer::new()).pool_timer(TokioTimer::new());
    builder.http2_keep_alive_interval(PING_INTERVAL).http2_keep_alive_timeout(PING_TIMEOUT);
    builder
}

fn connector(tls: ClientConfig, name: Option<ServerName<'static>>) -> HttpsConnector<HttpConnector> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
    if let Some(name) = name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    https.enable_all_versions().wrap_connector(tcp)
}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// The server's own words, or the cause at the bottom of a failed connection.
pub fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => describe_chain(&other),
    }
}

/// The innermost cause: the layers above it only say that a client failed.
pub fn describe_chain(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
