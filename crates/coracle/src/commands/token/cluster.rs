//! Finds the administrator's kubeconfig, and makes a client of it as kubectl would.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_join::tokens::{self, Tokens};
use coracle_pki::CaHash;
use http::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioExecutor;
use kube::Config;
use kube::client::{Body, ConfigExt};
use kube::config::Kubeconfig;
use tower::{BoxError, ServiceBuilder};

use super::Place;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub tokens: Tokens,
    pub ca_hash: Option<CaHash>,
    url: Uri,
}

impl Cluster {
    pub async fn open(place: &Place) -> Result<Self> {
        let mut kubeconfig = Kubeconfig::default();
        for path in paths(place)? {
            kubeconfig = kubeconfig.merge(read(path)?)?;
        }
        let cluster = current_cluster(&kubeconfig).cloned().context(
            "the kubeconfig has no current context with a cluster; choose one with `kubectl config use-context`",
        )?;
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        let ca = match (cluster.certificate_authority_data, cluster.certificate_authority) {
            (Some(data), _) => Some(STANDARD.decode(data).context("the kubeconfig's CA is not base64")?),
            (None, Some(path)) => Some(coracle_host::fs::read(path.as_ref())?),
            (None, None) => None,
        };
        let client = connect(&config, proxy(&config.cluster_url, cluster.proxy_url)?)?;
        Ok(Self { tokens: Tokens::new(client), ca_hash: ca.as_deref().map(CaHash::of), url: config.cluster_url })
    }

    pub fn explain(&self, error: tokens::Error) -> anyhow::Error {
        match error {
            tokens::Error::Api(cause) => anyhow!("the request to {} failed: {cause}", self.url),
            other => other.into(),
        }
    }
}

fn paths(place: &Place) -> Result<Vec<PathBuf>> {
    if let Some(path) = &place.kubeconfig {
        return Ok(vec![path.clone()]);
    }
    if let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        // As with kubectl, some of a list may be missing.
        let present: Vec<_> = std::env::split_paths(&list).filter(|path| path.try_exists().unwrap_or(true)).collect();
        return Ok(if present.is_empty() { vec![list.into()] } else { present });
    }
    let running = crate::node::status::ask(&place.data_dir.layout()?).ok().and_then(|status| status.kubeconfig);
    Ok(vec![running.unwrap_or_else(|| coracle_config::Program::current().kubeconfig().into())])
}

fn read(path: PathBuf) -> Result<Kubeconfig> {
    let shown = path.display();
    match std::fs::File::open(&path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!("this user may not read {shown}; use sudo"),
        Err(error) => bail!("cannot read {shown}: {error}; run this on a server, or name a file with --kubeconfig"),
        // The parser's own errors quote lines of the file, which may hold a key.
        Ok(_) => Kubeconfig::read_from(&path)
            .map_err(|_| anyhow!("{shown} is not a kubeconfig; `kubectl config view` says what is wrong with it")),
    }
}

fn current_cluster(kubeconfig: &Kubeconfig) -> Option<&kube::config::Cluster> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|context| context.name == *current)?.context.as_ref()?;
    kubeconfig.clusters.iter().find(|cluster| cluster.name == context.cluster)?.cluster.as_ref()
}

/// The kubeconfig's own proxy, else the environment's, which never applies to loopback.
fn proxy(server: &Uri, named: Option<String>) -> Result<Option<Intercept>> {
    if let Some(url) = named.filter(|url| !url.is_empty()) {
        let proxy = Matcher::builder().all(url).build().intercept(server);
        return proxy.map(Some).context("the kubeconfig's proxy-url is not a proxy's URL");
    }
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Ok(Matcher::from_env().intercept(server).filter(|_| !is_loopback))
}

fn connect(config: &Config, proxy: Option<Intercept>) -> Result<kube::Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let Some(proxy) = proxy else { return client(config, config.rustls_https_connector_with_connector(tcp)?) };
    match proxy.uri().scheme_str() {
        Some("http") => {
            let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            client(config, config.rustls_https_connector_with_connector(tunnel)?)
        }
        Some("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            client(config, config.rustls_https_connector_with_connector(socks)?)
        }
        _ => bail!("only http:// and socks5:// proxies work here, not {}; run this on a server", proxy.uri()),
    }
}

fn client(config: &Config, connector: impl Connect + Clone + Send + Sync + 'static) -> Result<kube::Client> {
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(Client::builder(TokioExecutor::new()).build::<_, Body>(connector));
    Ok(kube::Client::new(service, "default"))
}
