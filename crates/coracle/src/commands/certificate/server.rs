//! The server that is asked to change what the cluster trusts.

use anyhow::{Context, Result, bail};
use coracle_config::ServerUrl;
use coracle_join::{JoinError, Peer};
use coracle_pki::Token;
use http::Method;

use crate::node::locate::DataDir;

#[derive(clap::Args)]
pub struct Server {
    /// The server to ask [default: CORACLE_URL, else https://127.0.0.1:6443]
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// The server token [default: CORACLE_TOKEN, else that in the data directory]
    #[arg(long, short)]
    token: Option<String>,
    #[command(flatten)]
    pub data_dir: DataDir,
}

fn variable(name: &str) -> Option<String> {
    ["CORACLE", "K3S"]
        .iter()
        .find_map(|prefix| std::env::var(format!("{prefix}_{name}")).ok().filter(|it| !it.is_empty()))
}

impl Server {
    fn urls(&self) -> Option<String> {
        self.server.clone().or_else(|| variable("URL"))
    }

    pub fn is_this_machine(&self) -> bool {
        self.urls().is_none()
    }

    fn token(&self) -> Result<Token> {
        if let Some(given) = self.token.clone().or_else(|| variable("TOKEN")) {
            return given.parse().context("--token");
        }
        let path = self.data_dir.layout()?.server_token();
        let text = coracle_config::read_text(&path).with_context(|| {
            format!("give --token, or run this as root on a server: cannot read {}", path.display())
        })?;
        text.parse().with_context(|| path.display().to_string())
    }

    /// `route` is below `/v1-k3s/cert/`.
    pub fn ask(&self, method: Method, route: &str, body: Vec<u8>) -> Result<Vec<u8>> {
        let (token, urls) = (self.token()?, self.urls().unwrap_or_else(|| "https://127.0.0.1:6443".to_owned()));
        if token.ca_hash.is_none() {
            eprintln!("warning: the token does not start with K10 and a hash, so the server's CA cannot be checked");
        }
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            match connect(&urls, &token).await?.certificates(method, route, body).await {
                Err(JoinError::Refused { status, server, .. }) if matches!(status.as_u16(), 403..=405) => {
                    bail!("{server} does not offer this; upgrade it, or ask another with --server")
                }
                Err(JoinError::Refused { message, .. }) => bail!(message),
                other => Ok(other?.to_vec()),
            }
        })
    }
}

async fn connect(urls: &str, token: &Token) -> Result<Peer> {
    let mut failures = Vec::new();
    for url in urls.split(',') {
        match Peer::connect(&url.trim().parse::<ServerUrl>().context("--server")?, token).await {
            Ok(peer) => return Ok(peer),
            Err(error) => failures.push(error.to_string()),
        }
    }
    bail!("{}", failures.join("\n"))
}
