//! Finds a kubeconfig, and makes a client of it as kubectl would.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioExecutor;
use kube::Config;
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use tower::{BoxError, ServiceBuilder};

use super::kubeconfig_file;
use crate::node::locate::DataDir;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// One context of a kubeconfig.
pub struct Access {
    pub config: Config,
    pub cluster: kube::config::Cluster,
}

impl Access {
    /// The current context of the file given by `flag`, else of KUBECONFIG, else of the running server's.
    pub async fn find(flag: &str, given: Option<&Path>, data_dir: &DataDir) -> Result<Self> {
        let mut kubeconfig = Kubeconfig::default();
        for path in paths(given, data_dir)? {
            kubeconfig =
                kubeconfig.merge(read(&path, &format!("run this on a server, or name a file with {flag}"))?)?;
        }
        Self::of(kubeconfig, None).await
    }

    pub async fn of(kubeconfig: Kubeconfig, context: Option<String>) -> Result<Self> {
        let cluster = kubeconfig_file::cluster_of(&kubeconfig, context.as_deref())?.clone();
        let options = KubeConfigOptions { context, ..Default::default() };
        let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
        Ok(Self { config: config.context("the kubeconfig is damaged; copy it again from its server")?, cluster })
    }

    /// Byte for byte.
    pub fn ca(&self) -> Result<Option<Vec<u8>>> {
        Ok(match (&self.cluster.certificate_authority_data, &self.cluster.certificate_authority) {
            (Some(data), _) => Some(STANDARD.decode(data).context("the kubeconfig's CA is not base64")?),
            (None, Some(path)) => Some(coracle_host::fs::read(path.as_ref())?),
            (None, None) => None,
        })
    }

    pub fn client(&self) -> Result<kube::Client> {
        connect(&self.config, proxy(&self.config.cluster_url, self.cluster.proxy_url.clone())?)
    }
}

fn paths(given: Option<&Path>, data_dir: &DataDir) -> Result<Vec<PathBuf>> {
    if let Some(path) = given {
        return Ok(vec![path.to_owned()]);
    }
    if let Some(list) = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        // As with kubectl, some of a list may be missing.
        let present: Vec<_> = std::env::split_paths(&list).filter(|path| path.try_exists().unwrap_or(true)).collect();
        return Ok(if present.is_empty() { vec![list.into()] } else { present });
    }
    let running = crate::node::status::ask(&data_dir.layout()?).ok().and_then(|status| status.kubeconfig);
    Ok(vec![running.unwrap_or_else(|| coracle_config::Program::current().kubeconfig().into())])
}

/// `fix` is the advice for a file that is not there.
pub fn read(path: &Path, fix: &str) -> Result<Kubeconfig> {
    let shown = path.display();
    match kubeconfig_file::read(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!("this user may not read {shown}; use sudo"),
        Err(error) => bail!("cannot read {shown}: {error}; {fix}"),
        Ok(content) => kubeconfig_file::parse(&content, path).with_context(|| format!("{shown} is not a kubeconfig")),
    }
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
