//! `coracle token`: bootstrap tokens for agents, and a new server token.

mod cluster;
mod listing;
pub(super) mod rotate;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use coracle_join::tokens::{DEFAULT_GROUP, Group, Id, NewToken, Usage};
use coracle_pki::{BootstrapToken, Credential, Token, TokenError, clock};

use super::print;
use crate::node::locate::DataDir;
use cluster::Cluster;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a bootstrap token, with which agents can join, and print it
    Create(Create),
    /// List the bootstrap tokens, without their secrets
    List {
        #[arg(long, short, value_name = "FORMAT", default_value = "text")]
        output: listing::Format,
        #[command(flatten)]
        place: Place,
    },
    /// Delete bootstrap tokens; nodes that joined with them stay
    Delete {
        /// IDs, or whole tokens
        #[arg(required = true, value_name = "ID")]
        tokens: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Print a random bootstrap token for a later `create`; needs no cluster
    Generate(Place),
    /// Replace the server token
    Rotate(rotate::Args),
}

#[derive(clap::Args)]
struct Place {
    /// An administrator's kubeconfig [default: KUBECONFIG, else that of the running server]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    data_dir: DataDir,
}

#[derive(clap::Args)]
struct Create {
    /// As `generate` prints it [default: a random one]
    token: Option<String>,
    /// What the token is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// How long it lasts, such as 15m or 2h; 0 is for ever
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = coracle_config::parse_duration)]
    ttl: Duration,
    /// Extra groups that it authenticates as
    #[arg(long, value_name = "GROUP", value_delimiter = ',', default_value = DEFAULT_GROUP)]
    groups: Vec<Group>,
    /// What it may be used for
    #[arg(long, value_name = "USAGE", value_delimiter = ',', default_value = "signing,authentication")]
    usages: Vec<Usage>,
    #[command(flatten)]
    place: Place,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(TIMEOUT, act(args.action)).await });
    outcome.map_err(|_| anyhow!("the server gave no answer in {TIMEOUT:?}; see `coracle status` there"))?
}

async fn act(action: Action) -> Result<ExitCode> {
    match action {
        Action::Create(args) => create(args).await?,
        Action::List { output, place } => list(output, &place).await?,
        Action::Delete { tokens, place } => return delete(&tokens, &place).await,
        Action::Generate(_) => print(BootstrapToken::generate().reveal() + "\n")?,
        Action::Rotate(args) => rotate::run(args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn create(args: Create) -> Result<()> {
    let token = match args.token.map(|text| text.parse::<Token>()) {
        None => BootstrapToken::generate(),
        Some(Ok(Token { credential: Credential::Bootstrap(token), .. })) => token,
        Some(_) => return Err(TokenError::NotBootstrap.into()),
    };
    let cluster = Cluster::open(&args.place).await?;
    let description = args.description.unwrap_or_default();
    let new = NewToken { token, description, ttl: args.ttl, usages: args.usages, groups: args.groups };
    cluster.tokens.create(&new).await.map_err(|error| cluster.explain(error))?;
    let text = match cluster.ca_hash {
        Some(hash) => Token { ca_hash: Some(hash), credential: Credential::Bootstrap(new.token) }.reveal(""),
        None => {
            eprintln!("warning: the kubeconfig names no CA, so an agent cannot check its server by this token");
            new.token.reveal()
        }
    };
    Ok(print(text + "\n")?)
}

async fn list(format: listing::Format, place: &Place) -> Result<()> {
    let cluster = Cluster::open(place).await?;
    let found = cluster.tokens.list().await.map_err(|error| cluster.explain(error))?;
    let usable = found.into_iter().filter_map(|token| token.inspect_err(|error| eprintln!("warning: {error}")).ok());
    Ok(print(listing::render(&usable.collect::<Vec<_>>(), format, clock::now())?)?)
}

/// Goes on past a failure: a token that was to be revoked must not stay because another had expired.
async fn delete(tokens: &[String], place: &Place) -> Result<ExitCode> {
    let ids = tokens.iter().map(|text| text.parse()).collect::<Result<Vec<Id>, _>>()?;
    let cluster = Cluster::open(place).await?;
    let mut code = ExitCode::SUCCESS;
    for id in &ids {
        match cluster.tokens.delete(id).await {
            Ok(()) => print(format!("bootstrap token {:?} deleted\n", id.as_str()))?,
            Err(error) => {
                eprintln!("error: {:#}", cluster.explain(error));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}
