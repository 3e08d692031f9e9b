//! `coracle token rotate`: asks a server to replace the server token.

use anyhow::{Context, Result, bail};
use coracle_config::ServerUrl;
use coracle_join::Peer;
use coracle_pki::Token;

use crate::commands::print;
use crate::node::locate::DataDir;

pub const THIS_MACHINE: &str = "https://127.0.0.1:6443";

#[derive(clap::Args)]
#[command(after_help = "K3S_ works in place of CORACLE_. Unlike flags, variables do not show in process lists.")]
pub struct Args {
    /// The server to ask [default: CORACLE_URL, else https://127.0.0.1:6443]
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// The present server token [default: CORACLE_TOKEN, else that in the data directory]
    #[arg(long, short)]
    token: Option<String>,
    /// The token to replace it with [default: CORACLE_NEW_TOKEN, else a random one]
    #[arg(long, value_name = "TOKEN")]
    new_token: Option<String>,
    /// k3s takes it here too
    #[arg(long, hide = true)]
    kubeconfig: Option<String>,
    #[command(flatten)]
    data_dir: DataDir,
}

pub async fn run(args: Args) -> Result<()> {
    if args.kubeconfig.is_some() {
        eprintln!("warning: --kubeconfig is not needed, since a rotation goes by --server and --token");
    }
    let servers = flag_or_variable(args.server, "URL")?.unwrap_or_else(|| THIS_MACHINE.to_owned());
    let servers = servers.split(',').map(|url| url.trim().parse()).collect::<Result<Vec<ServerUrl>, _>>();
    let servers = servers.context("--server")?;
    let new = flag_or_variable(args.new_token, "NEW_TOKEN")?.map(|text| server_token(&text)).transpose();
    let new = new.context("--new-token")?;
    let old = match flag_or_variable(args.token, "TOKEN")? {
        Some(text) => server_token(&text).context("--token")?,
        None => stored_token(&args.data_dir)?,
    };
    if old.ca_hash.is_none() {
        eprintln!("warning: the token does not start with K10 and a hash, so the server's CA cannot be checked");
    }

    let (server, peer) = first_to_answer(&servers, &old).await?;
    peer.rotate_token(new.as_ref().and_then(Token::password)).await?;
    Ok(print(format!(
        "Token rotated. The new one is in server/token in the data directory of {}.\n\
         Give it to every server, and every agent, that was started with the old one, and restart them one at a time.\n\
         Snapshots made before now can be restored only with the old token, which is kept in server/former-tokens.\n",
        server.host()
    ))?)
}

pub async fn first_to_answer<'a>(servers: &'a [ServerUrl], token: &Token) -> Result<(&'a ServerUrl, Peer)> {
    let mut failures = Vec::new();
    for server in servers {
        match Peer::connect(server, token).await {
            Ok(peer) => return Ok((server, peer)),
            Err(error) => failures.push(error.to_string()),
        }
    }
    bail!("{}", failures.join("\n"))
}

pub fn flag_or_variable(flag: Option<String>, name: &str) -> Result<Option<String>> {
    let set = |prefix| std::env::var_os(format!("{prefix}_{name}")).filter(|value| !value.is_empty());
    match (flag, set("CORACLE").or_else(|| set("K3S"))) {
        (None, Some(value)) => value.into_string().ok().map(Some).context(format!("the {name} variable is not UTF-8")),
        (flag, _) => Ok(flag),
    }
}

pub fn server_token(text: &str) -> Result<Token> {
    if text.trim().is_empty() {
        bail!("it is empty; give a token, or leave this out");
    }
    let token: Token = text.parse()?;
    token.password().context("that has the form of a bootstrap token, which cannot be a server token")?;
    Ok(token)
}

pub fn stored_token(data_dir: &DataDir) -> Result<Token> {
    let path = data_dir.layout()?.server_token();
    let text = coracle_config::read_text(&path)
        .with_context(|| format!("give --token, or run this as root on a server: cannot read {}", path.display()))?;
    server_token(&text).with_context(|| path.display().to_string())
}
