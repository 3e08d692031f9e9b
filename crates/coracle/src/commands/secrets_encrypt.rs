//! `coracle secrets-encrypt`: asks a server to change how Secrets are encrypted, and shows how far that is.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coracle_config::ServerUrl;
use coracle_encryption::{Cipher, Request, Status, Verb};
use coracle_join::Peer;

use super::print;
use super::token::rotate::{THIS_MACHINE, first_to_answer, flag_or_variable, server_token, stored_token};
use crate::node::locate::DataDir;

/// A step that needs nothing new loaded is taken within this time, and worth waiting for.
const MOMENT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(500);
/// With `--wait`, a server may be away for this long, as for a restart.
const ABSENCE: Duration = Duration::from_secs(120);
const ACCEPTED: &str = "Accepted; the servers carry it out. See `coracle secrets-encrypt status`.\n";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the keys, the steps still to take, and the servers that lag
    Status {
        #[arg(long, short, value_enum, default_value = "text", ignore_case = true)]
        output: Output,
        #[command(flatten)]
        common: Common,
    },
    /// Encrypt all Secrets, also in a cluster that began without
    Enable(NewKey),
    /// Store all Secrets in plain text
    Disable(Common),
    /// Replace the key: prepare, rotate and reencrypt in one
    RotateKeys(NewKey),
    /// Add a key that only reads
    Prepare {
        #[command(flatten)]
        order: Order,
        #[command(flatten)]
        key: NewKey,
    },
    /// Write with the key that was added last
    Rotate {
        #[command(flatten)]
        order: Order,
        #[command(flatten)]
        common: Common,
    },
    /// Rewrite all Secrets, and drop the old keys
    Reencrypt {
        #[command(flatten)]
        order: Order,
        /// Keep the old keys
        #[arg(long)]
        skip: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Go on without a server that is switched off; it gets the keys when it starts
    Excuse {
        /// As `status` names it. Never one that may still be running
        name: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

#[derive(clap::Args)]
struct Order {
    /// Even if another stage is due; no check of safety is left out
    #[arg(long, short)]
    force: bool,
}

#[derive(clap::Args)]
struct NewKey {
    /// The new key's cipher, aescbc or secretbox [default: that of the server's flags, else the present one]
    #[arg(long, value_name = "NAME")]
    provider: Option<Cipher>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// Return only when no step is left; the servers go on if this is interrupted
    #[arg(long)]
    wait: bool,
    /// The server to ask [default: CORACLE_URL, else https://127.0.0.1:6443]
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// The server token [default: CORACLE_TOKEN, else that in the data directory]
    #[arg(long, short)]
    token: Option<String>,
    #[command(flatten)]
    data_dir: DataDir,
}

pub fn run(args: Args) -> Result<ExitCode> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(act(args.action))?;
    Ok(ExitCode::SUCCESS)
}

async fn act(action: Action) -> Result<()> {
    let stage = |verb, force| Request { stage: Some(verb), force, ..Request::default() };
    let enable = |wanted| Request { enable: Some(wanted), ..Request::default() };
    let with_key = |request, key: NewKey| (Request { provider: key.provider, ..request }, key.common);
    let ((request, common), done) = match action {
        Action::Status { output, common } => return show(output, &common).await,
        Action::Enable(key) => (with_key(enable(true), key), "secrets-encryption enabled"),
        Action::Disable(common) => ((enable(false), common), "secrets-encryption disabled"),
        Action::RotateKeys(key) => {
            (with_key(stage(Verb::RotateKeys, false), key), "keys rotated, reencryption finished")
        }
        Action::Prepare { order, key } => {
            (with_key(stage(Verb::Prepare, order.force), key), "prepare completed successfully")
        }
        Action::Rotate { order, common } => {
            ((stage(Verb::Rotate, order.force), common), "rotate completed successfully")
        }
        Action::Reencrypt { order, skip, common } => {
            ((Request { skip, ..stage(Verb::Reencrypt, order.force) }, common), "reencryption finished")
        }
        Action::Excuse { name, common } => ((Request { excuse: Some(name), ..Request::default() }, common), "excused"),
    };
    let peer = connect(&common).await?;
    peer.configure_encryption(serde_json::to_vec(&request)?).await?;
    let status = match follow(&peer, common.wait, MOMENT).await {
        // A script that saw a failure would give the command again.
        Err(error) if !common.wait => {
            eprintln!("warning: cannot tell how far it is: {error}");
            return Ok(print(ACCEPTED)?);
        }
        other => other.context("the command was accepted, but its state is unknown")?,
    };
    Ok(print(match status.steps.is_empty() {
        true => format!("{done}\n"),
        false => format!("{ACCEPTED}{}", status.progress()),
    })?)
}

async fn show(output: Output, common: &Common) -> Result<()> {
    let status = follow(&connect(common).await?, common.wait, Duration::ZERO).await?;
    Ok(print(match output {
        Output::Text => status.to_string(),
        Output::Json => serde_json::to_string_pretty(&status)? + "\n",
    })?)
}

/// The status once no step is left, or without `wait`, after `patience` at the latest.
async fn follow(peer: &Peer, wait: bool, patience: Duration) -> Result<Status> {
    let (began, mut heard, mut shown) = (Instant::now(), Instant::now(), String::new());
    loop {
        match peer.encryption_status::<Status>().await {
            Ok(status) if status.steps.is_empty() || (!wait && began.elapsed() >= patience) => return Ok(status),
            Ok(status) => {
                heard = Instant::now();
                if wait && std::mem::replace(&mut shown, status.progress()) != shown {
                    eprintln!("{shown}");
                }
            }
            // The first key makes kube-apiserver restart.
            Err(_) if heard.elapsed() < if wait { ABSENCE } else { patience * 10 } => {}
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(if began.elapsed() < MOMENT { POLL } else { POLL * 4 }).await;
    }
}

async fn connect(common: &Common) -> Result<Peer> {
    let servers = flag_or_variable(common.server.clone(), "URL")?.unwrap_or_else(|| THIS_MACHINE.to_owned());
    let servers = servers.split(',').map(|url| url.trim().parse()).collect::<Result<Vec<ServerUrl>, _>>();
    let token = match flag_or_variable(common.token.clone(), "TOKEN")? {
        Some(text) => server_token(&text).context("--token")?,
        None => stored_token(&common.data_dir)?,
    };
    if token.ca_hash.is_none() {
        eprintln!("warning: the token does not start with K10 and a hash, so the server's CA cannot be checked");
    }
    Ok(first_to_answer(&servers.context("--server")?, &token).await?.1)
}
