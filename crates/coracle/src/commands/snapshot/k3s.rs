//! `coracle etcd-snapshot`: k3s's spelling of the snapshot commands, which can also ask another server.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use coracle_config::{ServerUrl, SnapshotFlags};
use coracle_join::Peer;
use coracle_pki::Token;
use coracle_server::snapshots::{Changes, Operation, Request, S3_FIELDS, file_list};
use serde_json::{Map, Value};

use super::listing::{self, Format};
use super::subject::{Options, Subject};
use crate::commands::print;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take a snapshot now
    Save(Options),
    /// Delete snapshots by name, from the directory and from S3
    Delete(super::Deletion),
    /// List the snapshots in the directory and in S3
    #[command(visible_aliases = ["ls", "l"])]
    List {
        #[arg(long, short, value_name = "FORMAT", default_value = "table")]
        output: Format,
        #[command(flatten)]
        options: Options,
    },
    /// Delete the server's snapshots of one --name, but for the newest
    Prune(Options),
}

#[tokio::main]
pub async fn run(args: Args) -> Result<ExitCode> {
    let (operation, names, format, options) = match args.command {
        Command::Save(options) => (Operation::Save, Vec::new(), Format::Table, options),
        Command::Delete(deletion) => (Operation::Delete, deletion.names, Format::Table, deletion.options),
        Command::List { output, options } => (Operation::List, Vec::new(), output, options),
        Command::Prune(options) => (Operation::Prune, Vec::new(), Format::Table, options),
    };
    if options.etcd_server.is_some() || options.flags.given("token").or(options.flags.given("token-file")).is_some() {
        ask_server(operation, names, format, options).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let subject = Subject::find(options)?;
    match operation {
        Operation::Save => super::save(&subject).await?,
        Operation::Delete => super::delete(&subject, &names).await?,
        Operation::List => super::list(&subject, |entries| listing::render_as_k3s(&file_list(entries), format)).await?,
        Operation::Prune => super::prune_all(&subject).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn ask_server(operation: Operation, names: Vec<String>, format: Format, options: Options) -> Result<()> {
    let Options { endpoint, etcd_server, flags } = options;
    let local_only = ["node-name", "datastore-endpoint", "datastore-cafile", "datastore-certfile", "datastore-keyfile"];
    let misplaced = endpoint.map(|_| "endpoint").or(local_only.into_iter().find(|name| flags.given(name).is_some()));
    if let Some(name) = misplaced {
        anyhow::bail!("--{name} cannot be used with --etcd-server or --etcd-token, since the server uses its own");
    }
    let server: ServerUrl =
        etcd_server.as_deref().unwrap_or("https://127.0.0.1:6443").parse().context("--etcd-server")?;
    let request = request(operation, names, &flags)?;
    let token = match flags.token()? {
        Some(token) => Some(token),
        None => {
            let (configured, on_disk) =
                Subject::find(Options { endpoint: None, etcd_server: None, flags })?.servers_tokens();
            on_disk.or(configured)
        }
    };
    let token: Token =
        token.context("give the server token with --etcd-token, or in CORACLE_TOKEN")?.expose().parse()?;
    ensure!(token.password().is_some(), "that is a bootstrap token; give the one in server/token");
    if token.ca_hash.is_none() {
        eprintln!("warning: the token does not start with K10 and a hash, so the server's CA cannot be checked");
    }
    let peer = Peer::connect(&server, &token).await?;
    let mut answer = peer.snapshots(&serde_json::to_value(&request)?).await?;
    if operation == Operation::List {
        return Ok(print(listing::render_as_k3s(&answer, format)?)?);
    }
    let mut changes: Changes = serde_json::from_value(answer)?;
    changes
        .created
        .iter()
        .try_for_each(|name| print(format!("Saved {} on {}\n", name.escape_debug(), server.host())))?;
    if operation == Operation::Save && request.retention.is_some() {
        answer = peer.snapshots(&serde_json::to_value(Request { operation: Operation::Prune, ..request })?).await?;
        changes = serde_json::from_value(answer)?;
    }
    Ok(changes.deleted.iter().try_for_each(|name| print(format!("Deleted {}\n", name.escape_debug())))?)
}

/// Only what is on the command line is sent: this machine's settings are not that server's.
fn request(operation: Operation, mut name: Vec<String>, flags: &SnapshotFlags) -> Result<Request> {
    let is_on =
        |flag: &str| flags.given(flag).map(|text| coracle_config::parse_bool(text).context(format!("--{flag}")));
    let number = |flag: &str| flags.given(flag).map(|text| text.parse::<u32>().context(format!("--{flag}")));
    let mut s3 = Map::new();
    for (field, flag) in S3_FIELDS {
        let value: Option<Value> = match field {
            "insecure" | "skipSSLVerify" => is_on(flag).transpose()?.map(Into::into),
            "retention" => number(flag).transpose()?.map(Into::into),
            "endpointCA" => {
                flags.given(flag).map(|ca| std::fs::read_to_string(ca).unwrap_or_else(|_| ca.into()).into())
            }
            _ => flags.given(flag).map(Into::into),
        };
        s3.extend(value.map(|value| (field.to_owned(), value)));
    }
    let uses_s3 = is_on("etcd-s3").transpose()?;
    if uses_s3 == Some(false) {
        s3 = Map::from_iter([("disabled".to_owned(), true.into())]);
    }
    if operation != Operation::Delete {
        name.extend(flags.given("etcd-snapshot-name").map(str::to_owned));
    }
    Ok(Request {
        operation,
        name,
        dir: flags.given("etcd-snapshot-dir").map(str::to_owned),
        compress: is_on("etcd-snapshot-compress").transpose()?,
        retention: number("etcd-snapshot-retention").transpose()?,
        s3: (uses_s3.is_some() || !s3.is_empty()).then_some(s3),
    })
}
